"""Tagging the ops that regions repeat, and those that they must leave alone."""

from collections.abc import Collection

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.rules.base import Trait, has
from tracefit.ir import Tag, Tensor, needed_for, ops_of, rewritten


def mark_exact(joint: TraceCtx, recomputed: Collection[str]) -> TraceCtx:
    """Keep from fusion what leads to a choice in the backward pass, such as of experts or of a maximum's place.

    Two kernels for one value may differ in the last bit, and a choice may depend on that.
    """
    again = [op for op in ops_of(joint) if any(each.name in recomputed for each in op.flat_proxy_outs)]
    read = [op.flat_proxy_args for op in ops_of(joint) if Tag.BACKWARD in op.tags and chooses(op)]
    exact = set(map(id, needed_for(read, again, keep=chooses)))
    marked = (op.from_bsym(tags=op.tags | {Tag.EXACT}) if id(op) in exact else op for op in ops_of(joint))
    return rewritten(joint, "tracefit's mark_exact", marked)


def chooses(op: BoundSymbol) -> bool:
    """Whether a tiny change of its inputs can change its result by much."""
    inputs, outputs = (
        [each.torch_dtype.is_floating_point for each in proxies if isinstance(each, Tensor) and each.ndim]
        for proxies in (op.flat_proxy_args, op.flat_proxy_outs)
    )
    return any(inputs) and (not all(outputs) or has(op, Trait.STEPPED)) and not has(op, Trait.NO_CHOICE)


def mark_cheap(joint: TraceCtx, cheap: Collection[str]) -> TraceCtx:
    """Tag the ops that each region of the backward pass repeats for itself."""

    def marked(op: BoundSymbol) -> BoundSymbol:
        is_cheap = any(each.name in cheap for each in op.flat_proxy_outs)
        return op.from_bsym(tags=op.tags | {Tag.CHEAP}) if is_cheap else op

    return rewritten(joint, "tracefit's mark_cheap", map(marked, ops_of(joint)))
