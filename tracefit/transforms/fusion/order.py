"""Ordering a layer's two backward matmuls so that one fused region can serve both."""

import itertools

import torch
from thunder.core.trace import TraceCtx

from tracefit.executors.rules.base import kind_of
from tracefit.ir import Tag, is_view, needed_for, ops_of, rewritten, storages_of


def input_gradients_first(backward: TraceCtx) -> TraceCtx:
    """Delay the matmul that needs a cheap recomputed value, so that a kernel with the same inputs can compute it.

    h = silu(x)                         dh = mm(g, w)
    dw = mm(g, h)                 ->    h = silu(x)
    dh = mm(g, w)                       dw = mm(g, h)
    dx = silu_backward(dh, x)           dx = silu_backward(dh, x)

    Only views stand between the two matmuls, so no collective changes its place.
    """
    ops, base = ops_of(backward), storages_of(ops_of(backward))
    cheap = {each.name for op in ops if Tag.CHEAP in op.tags for each in op.flat_proxy_outs}
    kernels = [at for at, op in enumerate(ops) if not is_view(op)]
    for first, second in itertools.pairwise(kernels):
        one, other = ops[first], ops[second]
        if not all(kind_of(each) is torch.ops.aten.mm for each in (one, other)):
            continue
        reads_cheap = [any(base(x) in cheap for x in each.flat_proxy_args) for each in (one, other)]
        early = needed_for(other.output, ops[first : second + 1])
        if reads_cheap == [True, False] and early[0] is not one:
            ops[first : second + 1] = [*early, *(op for op in ops[first:second] if all(op is not x for x in early))]
    return rewritten(backward, ops)
