"""Tagging the ops that each fused region recomputes for itself, and the ops that must not be fused."""

from collections.abc import Callable, Collection

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.rules.base import Trait, has
from tracefit.ir import Tag, Tensor, halves, needed_for, ops_of, rewritten


def mark_exact(joint: TraceCtx, recomputed: Collection[str]) -> TraceCtx:
    """Tag as `EXACT` the recomputed ops that lead to a discrete choice, such as of experts or of a maximum's index.

    They are then neither fused nor tiled. Two kernels for one value may differ in the last bit, and the backward pass
    could then choose differently from the forward pass.
    """
    recomputing = [op for op in ops_of(joint) if any(each.name in recomputed for each in op.flat_proxy_outs)]
    read = [op.flat_proxy_args for op in halves(joint)[1] if chooses(op)]
    exact = set(map(id, needed_for(read, recomputing, keep=chooses)))
    return _marked(joint, Tag.EXACT, lambda op: id(op) in exact)


def _marked(joint: TraceCtx, tag: Tag, chosen: Callable[[BoundSymbol], bool]) -> TraceCtx:
    return rewritten(joint, (op.from_bsym(tags=op.tags | {tag}) if chosen(op) else op for op in ops_of(joint)))


def chooses(op: BoundSymbol) -> bool:
    """Whether `op` makes a discrete choice, so that a tiny change of its inputs can change its result by much."""
    inputs, outputs = (
        [each.torch_dtype.is_floating_point for each in proxies if isinstance(each, Tensor) and each.ndim]
        for proxies in (op.flat_proxy_args, op.flat_proxy_outs)
    )
    return any(inputs) and (not all(outputs) or has(op, Trait.DISCONTINUOUS)) and not has(op, Trait.INERT_INTEGERS)


def mark_cheap(joint: TraceCtx, cheap: Collection[str]) -> TraceCtx:
    """Tag as `CHEAP` the ops that make these values. Each region of the backward pass recomputes them for itself."""
    return _marked(joint, Tag.CHEAP, lambda op: any(each.name in cheap for each in op.flat_proxy_outs))
