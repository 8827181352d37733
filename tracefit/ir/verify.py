"""The checks that every pass's result must meet."""

import itertools
from collections import Counter
from collections.abc import Sequence

from thunder.core.prims import PrimIDs
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.errors import TracefitError
from tracefit.ir import Tag, must_run, ops_of


def verify(trace: TraceCtx) -> TraceCtx:
    """Values are defined once and before use, async results are awaited once, and no side effect is repeated."""
    defined = {arg.name for arg in trace.args}
    deleted: set[str] = set()
    in_flight: set[str] = set()
    from_backward: set[str] = set()
    constants: dict[str, object] = {}

    for op in trace.bound_symbols:
        inputs = [proxy.name for proxy in op.flat_proxy_args]
        outputs = [proxy.name for proxy in op.flat_proxy_outs]
        if missing := [name for name in inputs if name not in defined or name in deleted]:
            raise _broken(trace, op, f"{missing[0]} is not defined there")
        if op.sym.id is PrimIDs.DEL:
            deleted.update(inputs)
            continue
        if again := [name for name in outputs if name in defined]:
            raise _broken(trace, op, f"{again[0]} is defined twice")
        for name, constant in (op._call_ctx or {}).items():
            if constants.setdefault(name, constant) is not constant:
                raise _broken(trace, op, f"{name} stands for two things")
        if Tag.WAIT in op.tags:
            if not in_flight.issuperset(inputs):
                raise _broken(trace, op, "it awaits something that is not in flight")
            in_flight.difference_update(inputs)
        elif early := [name for name in inputs if name in in_flight]:
            raise _broken(trace, op, f"{early[0]} has not been awaited")
        if Tag.RECOMPUTED in op.tags and must_run(op):
            raise _broken(trace, op, "it repeats a side effect")
        if Tag.BACKWARD in op.tags:
            from_backward.update(outputs)
        elif op.sym.id is not PrimIDs.RETURN and not from_backward.isdisjoint(inputs):
            raise _broken(trace, op, "the forward pass uses a result of the backward pass")
        defined.update(outputs)
        if Tag.ASYNC in op.tags:
            in_flight.update(outputs)

    if in_flight:
        raise _broken(trace, trace.bound_symbols[-1], f"{min(in_flight)} is never awaited")
    return trace


def verify_effects(before: TraceCtx, *after: TraceCtx) -> None:
    """The traces `after`, taken together, draw and have side effects exactly as `before` did."""
    old = Counter(op.sym.name for op in ops_of(before) if must_run(op))
    new = Counter(op.sym.name for trace in after for op in ops_of(trace) if must_run(op))
    for name in old:
        if new[name] != old[name]:
            raise _broken(after[0], None, f"{name} has a side effect and now runs {new[name]} times, not {old[name]}")


def verify_all(traces: Sequence[TraceCtx]) -> None:
    for trace in traces:
        verify(trace)
    for before, after in itertools.pairwise(traces):
        verify_effects(before, after)


def _broken(trace: TraceCtx, op: BoundSymbol | None, fault: str) -> TracefitError:
    where = "" if op is None else f" at `{op.sym.name}`"
    return TracefitError(
        f"The trace from {trace.get_provenance().pss} is invalid{where}: {fault}. "
        "This is a fault in tracefit; please report it with the model."
    )
