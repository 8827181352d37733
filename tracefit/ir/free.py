"""Freeing each value after its last use."""

from thunder.core import prims
from thunder.core.trace import TraceCtx

from tracefit.compat.bound import Bound
from tracefit.ir import ops_of, proxies_in, results_of, rewritten


def del_last_used(trace: TraceCtx) -> TraceCtx:
    """Delete each value right after its last use, so that its memory is freed.

    It does what Thunder's pass of this name does, with ops that are quicker to verify and to print.

    y = exp(x)    ->    y = exp(x)
                        del x
    """
    needed = {proxy.name for proxy in proxies_in(results_of(trace))}
    ops = []
    for op in reversed(ops_of(trace)):
        if last := {each.name: each for each in (*op.flat_proxy_outs, *op.flat_proxy_args) if each.name not in needed}:
            needed.update(last)
            ops.append(Bound(prims.python_del, tuple(last.values()), {}, None))
        ops.append(op)
    return rewritten(trace, ops[::-1], "tracefit's del_last_used")
