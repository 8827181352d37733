"""The SPMD partitioner for a group of ranks, which reshards by collectives."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.compat.symbolic import FloorDiv
from tracefit.executors import reshard
from tracefit.executors.channels import awaited, wait
from tracefit.executors.collectives import Group
from tracefit.executors.rules.base import tensors_of
from tracefit.executors.symbols import Operator
from tracefit.ir import Names, Size, Tag, Tensor, Value, normal, ops_of
from tracefit.transforms.spmd.partitioner import Partitioner, is_dropout, memory_order
from tracefit.transforms.spmd.placement import PARTIAL, REPLICATE, Length, Placement, Shard, runs_of
from tracefit.transforms.spmd.strategy import Strategy

aten = torch.ops.aten


class DistributedPartitioner(Partitioner):
    """Propagates placements through a joint trace, op by op, so that the backward pass needs no rules of its own."""

    def __init__(self, joint: TraceCtx, group: Group) -> None:
        super().__init__(Names(joint), joint.args)
        self.group, self.rank, self.ranks = group, group.rank, group.size

    @abc.abstractmethod
    def choose(self, op: BoundSymbol, placements: Sequence[Placement]) -> None:
        """Emit an op whose operands are available in these placements, usually by calling `run` with a strategy."""

    def place(self, op: BoundSymbol) -> None:
        """Rewrite the next op of the trace."""
        self.begin(op)
        placements = [*map(self.placement_of, tensors_of(op))]
        if is_dropout(op) and isinstance(shard := placements[0], Shard):
            self.dropout(op, shard)
        else:
            self.choose(op, placements)

    def append(self, op: BoundSymbol, strategy: Strategy) -> None:
        """Add an op that has been localized. A collective from `ops_to_place` gets its wait back."""
        if Tag.ASYNC in op.tags:
            self.ops.append(op.from_bsym(output=(pending := Value(self.names.numbered("pending"), "pending"))))
            op = wait.bind([pending], op.output, op.tags - {Tag.ASYNC})
        super().append(op, strategy)

    def local_length(self, shard: Shard) -> Length:
        """The length of this rank's part of the shard's axis.

        A symbolic length gets an example of at least 2, since passes take 1 for a constant.
        """
        size = sum(n for x, n in shard.runs if x == self.rank) if shard.runs else self._share(shard.axis, self.rank)
        return Length(size, size if isinstance(size, int) else max(2, -(-shard.axis.example // self.ranks)))

    def local_start(self, axis: Length) -> int | Value:
        """Where this rank's range of an evenly sharded axis starts: the sum of the earlier ranks' lengths."""
        return self.number(self.start_of(axis))

    def start_of(self, axis: Length) -> Size:
        """The same offset as `local_start`, but as a size expression and not as a value of the trace."""
        return normal(sum(self._share(axis, rank) for rank in range(self.rank)))

    def _share(self, axis: Length, rank: int) -> Size:
        """The length of a rank's range of the axis, as `mesh.shards.even_range` divides it."""
        total = axis.size + self.ranks - 1 - rank
        return total // self.ranks if isinstance(total, int) else normal(FloorDiv(total, self.ranks))

    def reshard(self, tensor: Tensor, target: Placement) -> None:
        """Emit the ops that give `tensor` in the `target` placement.

        They start from a local tensor that exists already, or else go through the replicated tensor.
        """
        held = self.held(tensor)
        source = REPLICATE if REPLICATE in held else next((x for x in held if x is not PARTIAL), PARTIAL)
        places = self.place_of(tensor, source), self.place_of(tensor, target)
        if isinstance(source, Shard) and isinstance(target, Shard) and source.dim == target.dim:
            is_fixed = source.runs and target.runs and isinstance(tensor.sizes[source.dim], int)
            source, places = (source, _overlaid(tensor, source, target)) if is_fixed else (REPLICATE, (None, places[1]))
        given = self.local(tensor, REPLICATE if target is PARTIAL else source)
        result, order = self.declare_dense(tensor, target), memory_order(tensor)
        if target is PARTIAL:  # The first rank has the whole value, and the others have zeros.
            self.emit(aten.zeros_like.default if self.rank else aten.clone.default, [given], result)
        elif source is REPLICATE:
            self.emit(reshard.own_shard, (given, order, *places, self.rank, self.ranks), result)
        else:
            self.exchange(reshard.collective_for(*places), (given, order, *places), result)

    def place_of(self, tensor: Tensor, placement: Placement) -> tuple[Any, ...] | None:
        """A shard as an argument of a reshard op, which reads it as a `reshard.Place`."""
        if not isinstance(placement, Shard):
            return None
        factors = placement.outer.size, placement.axis.size, placement.inner(tensor)
        return placement.dim, *map(self.number, factors), placement.runs

    def exchange(self, operator: Operator, args: Sequence[Any], result: Tensor) -> None:
        """Add a collective over the group, and its wait."""
        self.ops += awaited(operator, (*args, self.group), result, self.names, self.tags, None)


def ops_to_place(joint: TraceCtx) -> list[BoundSymbol]:
    """A trace's ops, where each collective of an earlier axis is joined with its wait into an op like any other."""
    ops = ops_of(joint)
    pairs = ((op, following) for op, following in zip(ops, [*ops[1:], None], strict=True) if Tag.WAIT not in op.tags)
    return [
        op.from_bsym(output=following.output) if following and Tag.ASYNC in op.tags else op for op, following in pairs
    ]


def _overlaid(tensor: Tensor, *shards: Shard) -> tuple[Any, Any]:
    """The places of two shards of one dimension, over an axis that is fine enough for both."""
    size = tensor.sizes[shards[0].dim]
    outer, inner = math.gcd(*(x.outer.size for x in shards)), math.gcd(*(x.inner(tensor) or 1 for x in shards))
    runs = (runs_of(each.owners(size)[: size // outer : inner]) for each in shards)
    source, target = ((shards[0].dim, outer, size // outer // inner, inner, each) for each in runs)
    return source, target
