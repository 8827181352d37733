"""Letting collectives run beside computation."""

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import collectives
from tracefit.ir import Tag, ops_of, rewritten


def overlap_collectives(trace: TraceCtx, ahead: int) -> TraceCtx:
    """Keep `ahead` gathers and one reduction in flight.

    a = wait(gather_a)                a = wait(gather_a)
    y = mm(x, a)                ->    gather_b = all_gather(b_shard)
    gather_b = all_gather(b_shard)    y = mm(x, a)

    Likewise, a reduction is awaited only when the next one is about to start.
    """
    gathers = [op for op in ops_of(trace) if op.sym is collectives.all_gather.symbol]
    following = {earlier.output.name: later for earlier, later in zip(gathers, gathers[ahead:], strict=False)}
    gathered = {op.output.name for op in gathers}

    ops: list[BoundSymbol] = []
    put_off: list[BoundSymbol] = []
    for op in ops_of(trace):
        if op.sym is collectives.all_gather.symbol:
            ops += gathers[:ahead] if op is gathers[0] else []
        elif Tag.ASYNC in op.tags:
            ops += [*put_off, op]
            put_off = []
        elif Tag.WAIT in op.tags and op.args[0].name not in gathered:
            put_off.append(op)
        elif Tag.WAIT in op.tags and op.args[0].name in following:
            ops += [op, following[op.args[0].name]]
        else:
            ops.append(op)
    return rewritten(trace, "tracefit's overlap_collectives", [*ops, *put_off])
