"""Sharding strategies: the placements of an op's tensors under which it can run on a shard."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules.base import Factors, Trait, has, kind_of, tensors_of
from tracefit.executors.rules.sharding import GROUP_ENDS, GROUPED_ROWS, dims_of, has_constant_tensor, rule_of
from tracefit.ir import Tag, Tensor
from tracefit.transforms.spmd.placement import PARTIAL, REPLICATE, GroupEnds, Placement, Shard, reshaped

aten = torch.ops.aten


class Strategy(NamedTuple):
    """A placement for each tensor among an op's operands, and for each among its results."""

    operands: Sequence[Placement]
    results: Sequence[Placement]


def results_in(op: BoundSymbol) -> list[Tensor]:
    """The tensors among an op's results."""
    return [each for each in op.flat_proxy_outs if isinstance(each, Tensor)]


def uniform(op: BoundSymbol, placement: Placement) -> Strategy:
    """The strategy with one placement for all tensors. With `REPLICATE`, it is right for any op."""
    return Strategy([placement] * len(tensors_of(op)), [placement] * len(results_in(op)))


def strategy_for(op: BoundSymbol, position: int, shard: Shard) -> Strategy | None:
    """The strategy in which one tensor has this shard, or None if the op mixes what lies in different shards.

    `position` counts through the operands, and then through the results.
    """
    operands = tensors_of(op)
    tensors = [*operands, *results_in(op)]
    given = tensors[position]
    if (source := copied_by(op, shard)) is not None and given.sizes == source.sizes:
        return Strategy([shard if each is source else REPLICATE for each in operands], [shard])
    if has(op, Trait.RESHAPE) and operands:
        own, other = reshaped(shard, given, tensors[1 - position]) or (None, shard)
        return None if own != shard else Strategy([other], [shard]) if position else Strategy([shard], [other])
    if (rule := rule_of(op)) is None:
        return None
    factors = [*rule.operands, *rule.results]
    if (own_factors := factors[position]) is None or (factor := own_factors[shard.dim]) in (None, GROUP_ENDS):
        return None
    is_sum = factor not in (rule.results[0] or ())

    def placement(at: int, tensor: Tensor, own: Factors | None) -> Placement | None:
        if own is None:
            return REPLICATE
        if factor in own:
            moved = shard._replace(dim=own.index(factor))
            is_grouped_query = has(op, Trait.ATTENTION) and moved.inner(tensor) is not None
            return moved if is_grouped_query or tensor.sizes[moved.dim] == given.sizes[shard.dim] else None
        if own == (GROUP_ENDS,) and factor == GROUPED_ROWS:
            return GroupEnds(shard.axis) if shard.is_all_of(given) and not shard.runs else None
        return PARTIAL if at >= len(operands) or (is_sum and at < rule.addends) else REPLICATE

    found = [*filter(None, map(placement, range(len(tensors)), tensors, factors))]
    return Strategy(found[: len(operands)], found[len(operands) :]) if len(found) == len(tensors) else None


def strategy_giving(op: BoundSymbol, name: str, placement: Placement) -> Strategy | None:
    """The strategy in which the result of this name comes out replicated, or in this shard."""
    if not isinstance(placement, Shard):
        return uniform(op, REPLICATE) if placement is REPLICATE else None
    return strategy_for(op, len(tensors_of(op)) + [each.name for each in results_in(op)].index(name), placement)


def keeps_partial(op: BoundSymbol, placements: Sequence[Placement]) -> bool:
    """Whether an all-reduce can be delayed past this view, addition or cast, so that several sums share one."""
    if PARTIAL not in placements or not (results := results_in(op)) or has_constant_tensor(op):
        return False
    source, result = tensors_of(op)[0], results[0]
    if kind_of(op) in (aten.add, aten.sub):
        others = {PARTIAL, REPLICATE} if Tag.ACCUMULATE in op.tags else {PARTIAL}
        return len(placements) == 2 and others.issuperset(placements) and result.torch_dtype.is_floating_point
    if kind_of(op) is aten._to_copy:
        is_wider = result.torch_dtype.is_floating_point and result.torch_dtype.itemsize > source.torch_dtype.itemsize
        return is_wider and result.torch_device == source.torch_device
    return has(op, Trait.RESHAPE) or (Tag.VIEW in op.tags and rule_of(op) is not None)


def copied_by(op: BoundSymbol, shard: Shard) -> Tensor | None:
    """The operand that an op only copies along the shard's dimension, as `x[:, 0:]` or `cat([empty_cache, x])` do."""
    if kind_of(op) not in (aten.slice, aten.slice_backward, aten.cat) or has_constant_tensor(op):
        return None
    given = [each for each in tensors_of(op) if 0 not in each.sizes]
    is_same = len(given) == 1 and (given[0].sizes, given[0].torch_dtype) == (op.output.sizes, op.output.torch_dtype)
    return given[0] if is_same and shard.dim in dims_of(op) else None
