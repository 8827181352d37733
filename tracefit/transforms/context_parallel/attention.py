"""Attention across ranks that each have a shard of the tokens."""

import math
from collections.abc import Sequence
from typing import Any

from thunder.core.symbol import BoundSymbol

from tracefit.executors.attention.heads import repeat_heads, sum_heads
from tracefit.executors.rules.attention import Attention, named_tensors
from tracefit.ir import Tensor, placed_like
from tracefit.transforms.attention.rewrite import TOKENS_OUTERMOST
from tracefit.transforms.spmd.distributed import DistributedPartitioner
from tracefit.transforms.spmd.partitioner import dense_strides
from tracefit.transforms.spmd.placement import PARTIAL, REPLICATE, Placement, Shard
from tracefit.transforms.spmd.strategy import Strategy, strategy_for


def place_attention(op: BoundSymbol, own: DistributedPartitioner, shows_logsumexp: bool) -> bool:
    """Give each rank all tokens of some heads, as Ulysses does, or else its own queries and all keys.

    Return False if neither can be done: a kernel generates its dropout mask for all heads and tokens at once, and may
    pad its log-sum-exp.
    """
    call, (operands, results) = Attention.of(op), named_tensors(op)
    query, key, value, mask = call[:4]
    if call.dropout_p != 0 or query.ndim != 4 or (isinstance(query.sizes[2], int) and query.sizes[2] < own.ranks):
        return False
    has_fixed_heads = all(isinstance(each.sizes[1], int) for _, each in (*operands, *results) if each.ndim == 4)
    divides = has_fixed_heads and key.sizes[1] % own.ranks == 0 and value.sizes[1] == key.sizes[1]
    if call.visible is not None and has_fixed_heads and not divides and value.sizes[1] == key.sizes[1]:
        heads = math.lcm(key.shape[1], own.ranks)
        if query.shape[1] % heads == 0:
            for each in _with_more_key_heads(op, own, heads):
                own.place(each)
            return True
    by_heads = strategy_for(op, 1, Shard.along(key, 1)) if divides else None
    by_queries = not (shows_logsumexp or (call.is_causal and (mask is not None or key.sizes[2] != query.sizes[2])))
    if by_heads and not (by_queries and mask is not None and _is_square_for_all_heads(mask)):
        own.run(op, by_heads)
        for name, each in results:
            if name in ("out", "query", "key", "value") and each.sizes[2] != 1:
                own.local(each, tokens := Shard.along(each, 2))
                own.placements[each.name] = tokens
    elif by_queries:
        strategy = Strategy(
            [_by_queries(*each, query, REPLICATE) for each in operands],
            [_by_queries(*each, query, PARTIAL) for each in results],
        )
        local = own.localized(op, strategy)
        own.ops.append(local.from_bsym(kwargs=local.kwargs | {"query_shard": (own.rank, own.ranks)}))
    return bool(by_heads or by_queries)


def _with_more_key_heads(op: BoundSymbol, own: DistributedPartitioner, heads: int) -> list[BoundSymbol]:
    """The same attention with keys and values that are repeated to so many `heads`, which divide among the ranks.

    Sharded by queries instead, it would leave most of the work to the ranks that have the ends of long documents.
    """
    times, tags = heads // op.args[1].shape[1], placed_like(op)

    def widened(tensors: Sequence[Any]) -> tuple[Any, ...]:
        made = [own.new(x, (x.sizes[0], heads, *x.sizes[2:]), (x.shape[0], heads, *x.shape[2:])) for x in tensors[1:3]]
        for each in made:
            each.strides = dense_strides(each.shape, TOKENS_OUTERMOST)
        return tensors[0], *made, *tensors[3:]

    args = widened(op.args)
    repeats = [repeat_heads.bind((op.args[at], times), args[at], tags) for at in (1, 2)]
    if not Attention.of(op).is_backward:
        return [*repeats, op.from_bsym(args=args)]
    results = widened(op.output)
    sums = [sum_heads.bind((results[at], times), op.output[at], tags) for at in (1, 2)]
    return [*repeats, op.from_bsym(args=args, output=results), *sums]


def _is_square_for_all_heads(mask: Tensor) -> bool:
    """Whether each rank that took some heads would need all of a mask that has a row for each query."""
    varies = [size != 1 and step != 0 for size, step in zip(mask.sizes, mask.strides, strict=True)]
    return all(varies[-2:]) and mask.ndim > 1 and not any(varies[-3:-2])


def _by_queries(name: str, tensor: Tensor, query: Tensor, otherwise: Placement) -> Placement:
    if name == "mask":
        return Shard.along(tensor, tensor.ndim - 2) if tensor.ndim > 1 and tensor.sizes[-2] != 1 else otherwise
    if name in ("key", "value") or not name or tensor.ndim < 3:
        return otherwise if name in ("key", "value") else REPLICATE
    return Shard.along(query if name == "logsumexp" else tensor, 2)
