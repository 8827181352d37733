"""The checks that every pass's result must meet. What each op's results must look like is in `transforms/check.py`."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from thunder.core.prims import PrimIDs
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.errors import InternalError
from tracefit.ir.proxies import Tensor
from tracefit.ir.tags import Tag, must_run
from tracefit.ir.traces import ops_of


class InvalidTrace(InternalError):
    """The error for a trace that breaks an invariant. It names the pass that made the trace, and the op at fault."""

    def __init__(self, trace: TraceCtx, op: BoundSymbol | None, fault: str) -> None:
        where = "" if op is None else f" at `{op.sym.name}`"
        self.fault = f"The trace from {trace.get_provenance().pss} is invalid{where}: {fault}."
        super().__init__(self.fault)


def type_of(value: Any) -> Hashable:
    """A tensor's sizes, dtype and device, for comparing two proxies. It is None for any other value."""
    return (value.sizes, value.torch_dtype, value.torch_device) if isinstance(value, Tensor) else None


def verify(trace: TraceCtx) -> TraceCtx:
    """Return the trace if it is well formed, and raise `InvalidTrace` if not.

    Values must be defined once and before use, and be read as the type that they have. Asynchronous results must be
    awaited once, and no side effect may be repeated.
    """
    defined = {arg.name: arg for arg in trace.args}
    deleted: set[str] = set()
    in_flight: set[str] = set()
    from_backward: set[str] = set()
    constants: dict[str, object] = {}
    for op in trace.bound_symbols:
        inputs = [proxy.name for proxy in op.flat_proxy_args]
        outputs = {proxy.name: proxy for proxy in op.flat_proxy_outs}
        for each in op.flat_proxy_args:
            if (made := defined.get(each.name)) is None or each.name in deleted:
                raise InvalidTrace(trace, op, f"{each.name} is not defined there")
            if made is not each and type_of(made) != type_of(each):
                raise InvalidTrace(trace, op, f"{each.name} is a {made.type_string()}, not a {each.type_string()}")
        if op.sym.id is PrimIDs.DEL:
            deleted.update(inputs)
            continue
        if redefined := [name for name in outputs if name in defined]:
            raise InvalidTrace(trace, op, f"{redefined[0]} is defined twice")
        for name, constant in (op._call_ctx or {}).items():
            if constants.setdefault(name, constant) is not constant:
                raise InvalidTrace(trace, op, f"{name} stands for two things")
        if Tag.WAIT in op.tags:
            if not in_flight.issuperset(inputs):
                raise InvalidTrace(trace, op, "it awaits something that is not in flight")
            in_flight.difference_update(inputs)
        elif early := [name for name in inputs if name in in_flight]:
            raise InvalidTrace(trace, op, f"{early[0]} has not been awaited")
        if Tag.RECOMPUTED in op.tags and must_run(op):
            raise InvalidTrace(trace, op, "it repeats a side effect")
        if Tag.BACKWARD in op.tags:
            from_backward.update(outputs)
        elif op.sym.id is not PrimIDs.RETURN and not from_backward.isdisjoint(inputs):
            raise InvalidTrace(trace, op, "the forward pass uses a result of the backward pass")
        defined |= outputs
        if Tag.ASYNC in op.tags:
            in_flight.update(outputs)
    if in_flight:
        raise InvalidTrace(trace, trace.bound_symbols[-1], f"{min(in_flight)} is never awaited")
    return trace


def verify_effects(before: TraceCtx, *after: TraceCtx) -> None:
    """Raise `InvalidTrace` if a pass has changed the number or the order of random ops and side effects.

    The traces `after`, one after the other, are compared with `before`. They may add effects of other kinds.
    """
    old = [*filter(must_run, ops_of(before))]
    counts = Counter(op.sym.name for op in old)
    new = [op for trace in after for op in ops_of(trace) if op.sym.name in counts and must_run(op)]
    for name in counts:
        if (count := sum(op.sym.name == name for op in new)) != counts[name]:
            raise InvalidTrace(
                after[0], None, f"{name} has a side effect and now runs {count} times, not {counts[name]}"
            )
    places = {each.name: at for at, op in enumerate(old) for each in op.flat_proxy_outs}
    for at, op in enumerate(new):
        if op.sym.name != old[at].sym.name or any(places.get(each.name, at) != at for each in op.flat_proxy_outs):
            raise InvalidTrace(after[0], op, "it has changed places with another random op or side effect")
