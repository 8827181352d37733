"""Which of an op's sharding strategies a loop over tiles can use."""

import math
from collections.abc import Collection

from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules.attention import HEAD
from tracefit.executors.rules.base import Trait, has, tensors_of
from tracefit.executors.rules.sharding import GROUP_ENDS, rule_of
from tracefit.ir import Tag, Tensor
from tracefit.transforms.spmd.placement import PARTIAL, GroupEnds, Length, Shard
from tracefit.transforms.spmd.strategy import Strategy, strategy_for


def can_tile(op: BoundSymbol) -> bool:
    """Whether an op may stand in a loop over tiles.

    An op that leads to a discrete choice may not, since it must round alike in the forward and backward passes.
    """
    values = op.flat_proxy_outs
    if op.tags & {Tag.EXACT, Tag.EFFECT} or not values or not all(isinstance(each, Tensor) for each in values):
        return False
    if not has(op, Trait.ATTENTION) and any(0 in each.shape for each in (*tensors_of(op), *values)):
        return False
    return has(op, Trait.RESHAPE) or (rule_of(op) is not None and not has(op, Trait.UNTILED))


def suits_tiles(op: BoundSymbol, strategy: Strategy | None, weights: Collection[str]) -> bool:
    """Whether a strategy shards no weight, needs no partial operand, and shards a grouped matmul only by its rows."""
    if strategy is None or PARTIAL in strategy.operands:
        return False
    is_grouped = (rule := rule_of(op)) is not None and (GROUP_ENDS,) in rule.operands
    pairs = zip(tensors_of(op), strategy.operands, strict=True)
    shards_weight = any(isinstance(each, Shard) and x.name in weights for x, each in pairs)
    return not shards_weight and is_grouped == any(isinstance(each, GroupEnds) for each in strategy.operands)


def first_strategy(op: BoundSymbol, weights: Collection[str]) -> tuple[Strategy, Length] | None:
    """The strategy and axis for an op that starts a loop: its longest dimension, apart from that of the features."""
    rule, tensors = rule_of(op), [*tensors_of(op), op.flat_proxy_outs[0]]
    has_weight = [each.name in weights for each in tensors[:-1]]
    if rule is None or has(op, Trait.ATTENTION) or all(has_weight) or not tensors[-1].torch_dtype.is_floating_point:
        return None
    if rule.is_matmul and tensors[-1].ndim == 2 and not any(has_weight):  # It is a weight's gradient.
        return None
    largest = max(range(len(has_weight)), key=lambda at: math.prod(tensors[at].shape))
    tensor = tensors[position := len(has_weight) if rule.is_matmul else largest]
    for dim in sorted(range(tensor.ndim - 1), key=lambda dim: (tensor.shape[dim], dim), reverse=True):
        strategy = strategy_for(op, position, shard := Shard.along(tensor, dim)) if tensor.shape[dim] > 1 else None
        if strategy and suits_tiles(op, strategy, weights) and isinstance(strategy.results[0], Shard):
            return strategy, shard.axis
    return None


def by_heads(op: BoundSymbol) -> tuple[Strategy, Length] | None:
    """The strategy and axis that tile attention along the keys' heads. A single key head serves all query groups."""
    if (rule := rule_of(op)) is None or HEAD not in rule.operands[0]:
        return None
    counts = [x.sizes[own.index(HEAD)] for x, own in zip(tensors_of(op), rule.operands, strict=True) if HEAD in own]
    if not all(isinstance(each, int) for each in counts):
        return None
    strategy = strategy_for(op, 0, Shard(1, axis := Length(count := math.gcd(*counts), count)))
    return strategy and (strategy, axis)
