"""What tensor-parallel ranks run beside aten ops: sums over the ranks, exchanges of features, and split lookups.

An exchange sees a tensor as (before, split dimension, after), so that its `Move` is the same at every batch size.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from thunder.core.symbol import BoundSymbol

from tracefit.executors.collectives import (
    Messages,
    collective,
    exchange,
    has_native_collectives,
    start_all_to_all,
    start_sum_in_place,
)
from tracefit.executors.rules import dimensions
from tracefit.executors.rules.base import Footprint, Rules, Sizes
from tracefit.executors.symbols import Named, Operator


class Move(Named):
    """`runs` of (the rank that has it, the rank that needs it, length). None stands for all ranks."""

    def __init__(self, name: str, runs: Sequence[tuple[int | None, int | None, int]], rank: int) -> None:
        super().__init__(name)
        self.held = [(target, length) for source, target, length in runs if source in (rank, None)]
        self.needed = [(source, length) for source, target, length in runs if target in (rank, None)]
        self.rank = rank

    def parts_for(self, tensor: torch.Tensor, rank: int) -> list[torch.Tensor]:
        parts = tensor.split([length for _, length in self.held], 1) if self.held else ()
        return [part for part, (target, _) in zip(parts, self.held, strict=True) if target in (rank, None)]


def _joined(parts: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    return torch.cat(list(parts), 1).contiguous() if parts else like.new_empty(len(like), 0, like.size(2))


def _own_part(whole: torch.Tensor, move: Move) -> torch.Tensor:
    """A copy, or saving it would keep all of the whole."""
    return _joined(move.parts_for(whole, move.rank), whole)


def _start_redistribute(own: torch.Tensor, move: Move, group: dist.ProcessGroup) -> Messages:
    ranks = range(group.size())
    if move.held and move.held[0][0] is None:
        outgoing = [own.contiguous()] * len(ranks)
    else:
        outgoing = [_joined(move.parts_for(own, peer), own) for peer in ranks]
    lengths = [[length for source, length in move.needed if source == peer] for peer in ranks]
    is_native = has_native_collectives(own.device, group)
    incoming = [
        outgoing[peer] if peer == move.rank and not is_native else own.new_empty(len(own), sum(each), own.size(2))
        for peer, each in enumerate(lengths)
    ]

    def assemble() -> torch.Tensor:
        parts = [iter(tensor.split(each, 1) if each else ()) for tensor, each in zip(incoming, lengths, strict=True)]
        return _joined([next(parts[source or 0]) for source, _ in move.needed], incoming[0])

    return start_all_to_all(outgoing, incoming, group, assemble)


def _start_sum(part: torch.Tensor, group: dist.ProcessGroup) -> Messages:
    """Every rank gets the same bits."""
    if group.size() == 2 and not has_native_collectives(part.device, group):
        own, other = part.contiguous(), part.new_empty(part.shape)
        return exchange([own] * 2, [other] * 2, group, lambda: other.add_(own))
    return start_sum_in_place(part.clone(memory_format=torch.contiguous_format), group)


def own_indices(indices: torch.Tensor, first: int, count: int, total: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Counted from this rank's `first`, and which of them are not among its `count`. Raises for any past `total`."""
    torch.zeros(1, dtype=torch.bool, device=indices.device).expand(total).index_select(0, indices.reshape(-1))
    shifted = indices - first
    is_foreign = (shifted < 0) | (shifted >= count)
    return shifted.masked_fill(is_foreign, 0), is_foreign


def _embed(table: torch.Tensor, indices: torch.Tensor, first: int, total: int) -> torch.Tensor:
    own, is_foreign = own_indices(indices, first, len(table), total)
    return torch.embedding(table, own).masked_fill_(is_foreign[..., None], 0)


def _embed_backward(
    gradient: torch.Tensor, indices: torch.Tensor, first: int, rows: int, padding: int, by_frequency: bool
) -> torch.Tensor:
    """The other ranks' indices go to one more row, which is the padding."""
    own = indices - first
    own = own.masked_fill((own < 0) | (own >= rows) | (indices == padding), rows)
    return torch.ops.aten.embedding_dense_backward(gradient, own, rows + 1, rows, by_frequency)[:rows]


def _sum_footprint(op: BoundSymbol, sizes: Sizes, input_bytes: int) -> Footprint:
    return Footprint(input_bytes, input_bytes * (not op.args[0].is_contiguous()), holds_input=True)


def _move_footprint(op: BoundSymbol, sizes: Sizes, input_bytes: int) -> Footprint:
    held, needed = (sum(length for _, length in runs) for runs in (op.args[1].held, op.args[1].needed))
    result = math.ceil(input_bytes * needed / max(1, held))
    return Footprint(result, result + input_bytes, holds_input=True)


_MOVE = Rules(tokens=dimensions.product("a_b->a_b"))
own_part = Operator("own_part", _own_part, rules=_MOVE)
redistribute = collective("redistribute", _start_redistribute, _MOVE.but(footprint=_move_footprint))
all_reduce_sum = collective(
    "all_reduce_sum", _start_sum, Rules(footprint=_sum_footprint, trips=2, tokens=dimensions.elementwise)
)
embed = Operator("embedding_of_own_rows", _embed, rules=Rules(tokens=dimensions.looked_up))
embed_backward = Operator("embedding_backward_of_own_rows", _embed_backward, rules=Rules(tokens=dimensions.added_up))
