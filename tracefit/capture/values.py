"""Tracing code that reads a tensor's value, as `if mask.all():` does, or makes a size from one.

Where the value follows from the arguments and buffers alone, it is computed for real, and the few ops that compute it
become a guard that runs before every later call. The guard either expects the same value, or gives it to the trace as a
symbol. A value that depends on weights or on random ops cannot be known without running the model.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from thunder.core.symbol import BoundSymbol

from tracefit.capture.origins import Line, Origins
from tracefit.capture.recorder import Recorder
from tracefit.compat import functional
from tracefit.executors import sizes
from tracefit.executors.aten import operator_for
from tracefit.executors.codegen import to_function
from tracefit.executors.host import HostFunction
from tracefit.executors.symbols import Operator
from tracefit.ir import Tensor, Value, make_trace, must_run, needed_for, producers, proxies_in
from tracefit.trees import leaves_in

aten = torch.ops.aten


class _Differs(Exception):
    """Raised in a value guard when a value is not the expected one. Its argument is the index of the read."""


def _expect(value: Any, expected: str, read_op: int) -> None:
    if repr(value) != expected:
        raise _Differs(read_op)


_expecting = Operator("expect", _expect)
tolist = Operator("tolist", torch.Tensor.tolist)
_HOST_SYMBOLS = [each.symbol for each in (_expecting, tolist, sizes.arithmetic, sizes.size, sizes.same)]


class _ValueRead(NamedTuple):
    """One read of a tensor's value or size, which the last of its `ops` gives.

    `expected` is the `repr` that the value must have, or None if the value becomes a symbol.
    """

    position: int  # Among the recorded ops.
    ops: Sequence[BoundSymbol]
    expected: str | None
    line: Line | None


@dataclass(frozen=True)
class ValueGuard:
    """All of a capture's value reads as one function of the `inputs`, which gives the `derived` symbols' values."""

    ops: Sequence[BoundSymbol]
    function: Callable[..., Any] | None
    inputs: tuple[str, ...]
    derived: Mapping[str, int]  # With their values in the captured call.
    lines: Sequence[Line | None]
    fixes_numbers: bool  # A symbol or an opaque call could take the place of a value that it expects.

    def guard_values(self, values: Mapping[str, Any]) -> dict[str, int] | str:
        """Run the guard. Return the values of the derived symbols, or else a string that says what has changed."""
        if self.function is None:
            return {}
        try:
            return dict(zip(self.derived, self.function(*(values[name] for name in self.inputs)), strict=True))
        except _Differs as error:
            return f"the tensor value that is read at {self.lines[error.args[0]]}"
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):  # A capture will say what is wrong.
            return "the values that the model's code computes from its arguments"


class ValueReader:
    """Computes the real values that a traced model reads, and builds the `ValueGuard` that checks them in later calls.

    `known` gives the real value of each trace input that a guard may read, and `run` calls a function outside the
    capture's modes. Without `has_symbols`, each size that it follows is fixed. With `generalises`, an int that is read
    becomes a symbol too.
    """

    def __init__(
        self,
        recorder: Recorder,
        origins: Origins,
        known: Mapping[str, Callable[[], Any]],
        run: Callable[[Callable[[], Any]], Any],
        has_symbols: bool,
        generalises: bool,
    ) -> None:
        self._recorder, self._origins, self._run = recorder, origins, run
        self._has_symbols, self._generalises = has_symbols, generalises
        self._values = dict(known)
        self._known, self._seen = {*known}, 0
        self._reads: list[_ValueRead] = []
        self._derived: dict[str, int] = {}
        self._fixes_numbers = False

    def knows(self, tree: Any) -> bool:
        """Whether these proxies follow from the arguments and the buffers."""
        for op in self._recorder.ops[self._seen :]:
            if not must_run(op) and all(each.name in self._known for each in op.flat_proxy_args):
                self._known.update(each.name for each in op.flat_proxy_outs)
        self._seen = len(self._recorder.ops)
        return all(each.name in self._known for each in proxies_in(tree))

    def real(self, tree: Any, extra: Sequence[BoundSymbol] = ()) -> Any:
        """Compute the real values of proxies that it `knows`, or that the `extra` ops make from such proxies."""
        ops = (
            op for op in (*self._recorder.ops, *extra) if not any(x.name in self._values for x in op.flat_proxy_outs)
        )
        needed = needed_for(tree, [*ops], keep=lambda op: False)
        inputs = _inputs_of(needed, tree)
        function = to_function(make_trace("guard", "tracefit", inputs, needed, tree))
        return self._run(lambda: function(*(self._values[each.name]() for each in inputs)))

    def remember(self, proxy: Tensor, value: torch.Tensor) -> None:
        """Store the real value of a proxy, so that `real` does not compute it again."""
        self._values[proxy.name] = lambda: value

    def forget(self) -> None:
        """Release all real tensors."""
        self._values.clear()

    def read_op(self, operator: Operator, *args: Any) -> BoundSymbol:
        """An op that applies `operator` to `args` to read a Python value. It is for the guard, and is not recorded."""
        return operator.bind(args, Value(self._recorder.names.numbered("guard_value"), "number"))

    def read(self, read_op: BoundSymbol) -> Any:
        """Return the op's real result, or a new symbol for it, and guard it. Return None if it cannot be known."""
        if not self.knows(read_op.flat_proxy_args):
            return None
        guard_value = self.real(read_op.output, [read_op])
        if type(guard_value) is int and self._generalises:
            number = self._recorder.symbols.new_number(guard_value)
            self.define(number, [read_op])
            return number
        self._fixes_numbers |= type(guard_value) in (int, list)
        self.define(guard_value, [read_op])
        return guard_value

    def assume(self, condition: torch.Tensor, useful: Callable[[], bool]) -> bool:
        """Return whether `condition` is known to hold and `useful()` is true. Only then is the condition guarded."""
        scalar = self._recorder.proxy(functional.unwrap(condition))
        read_op = self.read_op(operator_for(aten._local_scalar_dense.default), scalar)
        if not (self.knows(scalar) and self.real(read_op.output, [read_op]) and useful()):
            return False
        self.define(True, [read_op])
        return True

    def new_size(self, value: int) -> Any:
        """A new symbol for a size, or `value` itself if it is 0 or 1 or symbols are off.

        Pass the result to `define`.
        """
        return self._recorder.symbols.new_size(value) if self._has_symbols and value > 1 else value

    def define(self, guard_value: Any, ops: Sequence[BoundSymbol]) -> None:
        """Add `ops` to the guard. The last of them gives this new symbol its value, or must give this fixed value."""
        expected = None if isinstance(guard_value, torch.SymInt) else repr(guard_value)
        if expected is None:
            symbol = self._recorder.bind(guard_value.node._expr)
            value = self._derived[symbol.name] = guard_value.node.hint
            self._known.add(symbol.name)
            self._values[symbol.name] = lambda: value
            ops = [*ops[:-1], ops[-1].from_bsym(output=symbol)]
        self._reads.append(_ValueRead(len(self._recorder.ops), ops, expected, self._origins.line()))

    def size_reads(self, op: BoundSymbol, unknowns: Collection[sympy.Symbol]) -> dict[str, list[BoundSymbol]]:
        """The ops that compute each data-dependent size of `op`'s results, by symbol. Empty if they cannot be known."""
        if self.knows(op.flat_proxy_args):
            dims = ((size, x, dim) for x in op.flat_proxy_outs for dim, size in enumerate(x.sizes) if size in unknowns)
            found = {size.name: [op, self.read_op(sizes.size, tensor, dim)] for size, tensor, dim in dims}
            return found if len(found) == len(unknowns) else {}
        is_index = op.sym is operator_for(aten.index.Tensor).symbol and len(unknowns) == 1
        masks = [x for x in proxies_in(op.args[1]) if x.torch_dtype is torch.bool] if is_index else []
        if len(masks) != 1 or not self.knows(op.args[1]):
            return {}
        count = Tensor(self._recorder.names.numbered("t"), (), (), torch.int64, masks[0].torch_device)
        item = self.read_op(operator_for(aten._local_scalar_dense.default), count)
        return {each.name: [operator_for(aten.sum.default).bind(masks, count), item] for each in unknowns}

    def follow(self, ops: Sequence[BoundSymbol]) -> Any:
        """Compute a data-dependent size by these ops, add them to the guard, and return the size or its symbol."""
        size = self.new_size(self.real(ops[-1].output, ops))
        self.define(size, ops)
        return size

    def guard(self, conditions: Iterable[sympy.Basic]) -> ValueGuard:
        """Build the guard for all reads so far.

        Each of the `conditions` on derived symbols is checked as soon as it can be, since later ops rely on it.
        """
        recorded, names, bound = self._recorder.ops, self._recorder.names, self._recorder.bound
        order = {name: at for at, name in enumerate(self._derived)}
        after: dict[str, dict[sympy.Basic, None]] = {}
        for each in conditions:
            if own := order.keys() & map(str, each.free_symbols):
                after.setdefault(max(own, key=order.__getitem__), {})[each] = None
        ops, start = list[BoundSymbol](), 0
        for at, (position, read_ops, expected, _) in enumerate(self._reads):
            ops += (*recorded[start:position], *read_ops)
            start, guard_value = position, read_ops[-1].output
            ops += [] if expected is None else [_expecting.bind((guard_value, expected, at), None)]
            for each in after.get(guard_value.name, ()):
                ops.append(holds := sizes.evaluate(each, bound, names.numbered("n"), ()))
                ops.append(_expecting.bind((holds.output, "True", at), None))
        results = [bound[name] for name in self._derived]
        ops = needed_for(results, [*{id(op): op for op in ops}.values()], lambda op: op.sym is _expecting.symbol)
        inputs = _inputs_of(ops, results)
        function = None
        if inputs or results or any(map(_reads_outer_tensor, ops)):  # Otherwise it cannot fail.
            function = to_function(make_trace("guard", "tracefit", inputs, ops, results))
        on_gpu = [each for each in inputs if isinstance(each, Tensor) and each.torch_device.type == "cuda"]
        is_on_gpu = bool(on_gpu) and not any(each.torch_dtype.is_floating_point for each in on_gpu)
        if is_on_gpu and (on_host := HostFunction.of("guard", ops, results, _HOST_SYMBOLS)):
            inputs, function = [*on_host.inputs], on_host.now  # It waits once, and not for each read.
        lines = [each.line for each in self._reads]
        fixes_numbers = self._fixes_numbers and function is not None
        return ValueGuard(ops, function, tuple(x.name for x in inputs), self._derived, lines, fixes_numbers)


def _inputs_of(ops: Sequence[BoundSymbol], results: Any) -> list[Any]:
    made, used = producers(ops), proxies_in([[op.flat_proxy_args for op in ops], results])
    return [*{each.name: each for each in used if each.name not in made}.values()]


def _reads_outer_tensor(op: BoundSymbol) -> bool:
    """Whether the op reads a real tensor that is no input. A clone does not count: `torch.tensor(...)` records one."""
    return op.sym is not operator_for(aten.clone.default).symbol and bool(leaves_in(torch.Tensor, (op.args, op.kwargs)))
