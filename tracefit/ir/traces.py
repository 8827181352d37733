"""Making, reading and rewriting traces."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from thunder.core import prims
from thunder.core.codeutils import SigInfo
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceProvenance

from tracefit.compat.bound import map_proxies, proxies_in
from tracefit.ir.proxies import Tensor, Value
from tracefit.ir.tags import Tag, must_run


def substitute(tree: Any, new: Mapping[str, Any]) -> Any:
    """A copy of the nested containers in `tree`, with each proxy whose name is in `new` replaced by that entry."""
    return map_proxies(lambda proxy: new.get(proxy.name, proxy), tree)


def with_inputs(op: BoundSymbol, new: Mapping[str, Proxy]) -> BoundSymbol:
    """The op with its inputs replaced, by name, by those in `new`. It is the same object if none is replaced."""
    if not any(proxy.name in new for proxy in op.flat_proxy_args):
        return op
    return op.from_bsym(args=substitute(op.args, new), kwargs=substitute(op.kwargs, new))


def producers(ops: Iterable[BoundSymbol]) -> dict[str, BoundSymbol]:
    """The op that defines each value, by the value's name."""
    return {proxy.name: op for op in ops for proxy in op.flat_proxy_outs}


def storages_of(ops: Iterable[BoundSymbol]) -> Callable[[Proxy], str]:
    """A function that names the value whose storage a value shares: itself, unless it is a view."""
    base: dict[str, str] = {}
    for op in ops:
        if Tag.VIEW in op.tags and isinstance(op.args[0], Tensor):
            source: str = op.args[0].name
            base.update((each.name, base.get(source, source)) for each in op.flat_proxy_outs)
    return lambda value: base.get(value.name, value.name)


def weights_in(joint: TraceCtx, own: Iterable[str]) -> set[str]:
    """The names of the model's `own` tensors, and of all values that are made from those alone."""
    found = set(own)
    for op in ops_of(joint):
        read = [x.name for x in op.flat_proxy_args if not isinstance(x, Value) or x.expression is None]
        if read and found.issuperset(read):
            found.update(each.name for each in op.flat_proxy_outs)
    return found


def in_order(ops: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Sort the ops topologically: an op that stands after one of its users moves to just before the first of them."""
    later = producers(ops)
    placed: dict[int, BoundSymbol] = {}

    def place(op: BoundSymbol) -> None:
        for proxy in op.flat_proxy_args:
            if proxy.name in later and id(later[proxy.name]) not in placed:
                place(later[proxy.name])
        placed.setdefault(id(op), op)

    for op in ops:
        place(op)
    return list(placed.values())


def needed_for(
    results: Any, ops: Sequence[BoundSymbol], keep: Callable[[BoundSymbol], bool] = must_run
) -> list[BoundSymbol]:
    """Remove dead code: return, in order, the ops that `results` depend on, and those that `keep` accepts."""
    live = {proxy.name for proxy in proxies_in(results)}
    kept = []
    for op in reversed(ops):
        if keep(op) or any(proxy.name in live for proxy in op.flat_proxy_outs):
            live.update(proxy.name for proxy in op.flat_proxy_args)
            kept.append(op)
    return kept[::-1]


def make_trace(name: str, provenance: str, args: Sequence[Proxy], ops: Iterable[BoundSymbol], results: Any) -> TraceCtx:
    """A trace of a function called `name` that runs `ops` on `args` and returns `results`.

    `provenance` names the pass that made it, for the printed trace and for the verifier's errors.
    """
    trace = TraceCtx()
    trace.args = tuple(args)
    trace._siginfo = SigInfo.from_name_and_args(name, trace.args)
    trace.bound_symbols = [*ops, prims.python_return.bind(results, output=None)]
    trace.set_provenance(TraceProvenance(provenance))
    return trace


def rewritten(
    trace: TraceCtx, ops: Iterable[BoundSymbol], provenance: str = "", *, args: Any = None, results: Any = None
) -> TraceCtx:
    """A new trace like `trace` with other ops and, where given, other arguments or results."""
    return make_trace(trace.siginfo().name, provenance, args or trace.args, ops, results or results_of(trace))


def ops_of(trace: TraceCtx) -> list[BoundSymbol]:
    """The trace's ops, without its final `return`."""
    return trace.bound_symbols[:-1]


def halves(joint: TraceCtx) -> tuple[list[BoundSymbol], list[BoundSymbol]]:
    """The ops of a joint trace in two lists: those of the forward pass, and those of the backward pass."""
    ops = ops_of(joint)
    return [op for op in ops if Tag.BACKWARD not in op.tags], [op for op in ops if Tag.BACKWARD in op.tags]


def values_of(trace: TraceCtx) -> list[Any]:
    """All proxies that the trace defines: its arguments, and then its ops' results."""
    return [*trace.args, *(each for op in trace.bound_symbols for each in op.flat_proxy_outs)]


def results_of(trace: TraceCtx) -> Any:
    """The value that the trace returns, with its containers as they are."""
    return trace.bound_symbols[-1].args[0]


class Names:
    """A source of names that no proxy or constant of `trace` has."""

    def __init__(self, trace: TraceCtx | None = None) -> None:
        self._taken = {each.name for each in values_of(trace)} if trace else set()
        self._taken.update(name for op in (ops_of(trace) if trace else ()) for name in op._call_ctx or ())
        self._counter = itertools.count()

    def like(self, wish: str) -> str:
        """Reserve and return the name `wish`, with a number appended if it is taken."""
        name = wish
        while name in self._taken:
            name = f"{wish}_{next(self._counter)}"
        self._taken.add(name)
        return name

    def numbered(self, prefix: str) -> str:
        """Reserve and return a new name of the prefix and a number, such as `t12`."""
        return self.like(f"{prefix}{next(self._counter)}")
