"""Moving the ops that follow from a call's labels, mask and positions into a function that runs on the host."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import host, reshard, sizes
from tracefit.ir import Names, Size, is_symbol, ops_of, producers

_ALLOWED = sizes.arithmetic.symbol, reshard.own_shard.symbol


class OnHost:
    """Makes the host functions of one trace.

    `examples` has the captured call's value for each argument of the trace that they may read, by its name.
    """

    def __init__(self, joint: TraceCtx, examples: Mapping[str, Any]) -> None:
        self.names, self._examples, self._makers = Names(joint), examples, producers(ops_of(joint))
        self._symbols = {each.name: each for each in joint.args if is_symbol(each)}

    def reuse(self, function: host.HostFunction) -> None:
        """Let new functions read the values of one that the pass before has made, and has taken out of the trace."""
        for name, op in producers(function.ops).items():
            self._makers.setdefault(name, op)
            self.names.like(name)

    def function(self, values: Sequence[Any], lengths: Sequence[Size] = ()) -> host.HostFunction | None:
        """The function that gives the `lengths` and the `values` as two lists, or None if the host cannot."""
        if any(each.name not in self._symbols for size in lengths for each in getattr(size, "free_symbols", ())):
            return None
        results = [size if isinstance(size, int) else self._evaluated(size).output for size in lengths], [*values]
        if (ops := host.ops_behind(results, self._makers, _ALLOWED)) is None:
            return None
        function = host.HostFunction.of(self.names.numbered("host"), ops, results, _ALLOWED)
        return function if function and all(each.name in self._examples for each in function.inputs) else None

    def _evaluated(self, size: Any) -> BoundSymbol:
        op = sizes.evaluate(size, self._symbols, self.names.numbered("n"), ())
        return self._makers.setdefault(op.output.name, op)

    def example(self, function: host.HostFunction) -> Any:
        """The function's results in the captured call. None if that had no values, or will raise an error itself."""
        values = [self._examples[each.name] for each in function.inputs]
        with contextlib.suppress(IndexError, RuntimeError):
            return None if any(getattr(each, "is_meta", False) for each in values) else function.now(*values)
        return None
