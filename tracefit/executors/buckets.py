"""Packing several small tensors into one, so that they share a collective.

A packed tensor has one row for each rank, which holds that rank's rows of each member in turn, padded with zeros.
"""

import math
from collections.abc import Iterator, Sequence

import torch

from tracefit.executors.collectives import as_bytes
from tracefit.executors.symbols import Named, Operator
from tracefit.mesh.shards import rows_by_rank


class Bucket(Named):
    """The layout of one packed tensor: how many elements and bytes of each row belong to each member.

    `shapes` are those of the whole members, and `dtypes` those in which they are unpacked.
    """

    def __init__(
        self, name: str, shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype], rank: int, ranks: int
    ) -> None:
        super().__init__(name)
        self.shapes, self.dtypes, self.ranks = shapes, dtypes, ranks
        counts = [rows_by_rank(shape[0], ranks) if shape else [1] for shape in shapes]
        self.own_shapes = [(each[rank], *shape[1:])[: len(shape)] for each, shape in zip(counts, shapes, strict=True)]
        self.elements = [each[0] * math.prod(shape[1:]) for each, shape in zip(counts, shapes, strict=True)]
        self.bytes = [count * dtype.itemsize for count, dtype in zip(self.elements, dtypes, strict=True)]


def _pairs(columns: torch.Tensor, whole: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield matching views: a part of one member's `columns` in a packed tensor, and that part of the `whole`."""
    if columns.numel() == whole.numel():
        shape = (len(columns), len(whole) // len(columns), *whole.shape[1:]) if len(columns) > 1 else whole.shape
        yield columns.view(shape), whole.view(shape)
    else:  # Only the last rank is short.
        rows = rows_by_rank(len(whole), len(columns))
        first, last = whole.split([sum(rows[:-1]), rows[-1]])
        yield from _pairs(columns[:-1], first)
        yield columns[-1, : last.numel()].view(last.shape), last


def _pack_shards(shards: Sequence[torch.Tensor], bucket: Bucket) -> torch.Tensor:
    """Pack this rank's shards into one row. They are packed as bytes, so they need not share a dtype."""
    parts = []
    for shard, size in zip(shards, bucket.bytes, strict=True):
        parts.append(as_bytes(shard.contiguous()))
        if shard.nbytes < size:
            parts.append(parts[-1].new_zeros(size - shard.nbytes))
    return torch.cat(parts)[None]


def _unpack_weights(packed: torch.Tensor, bucket: Bucket) -> list[torch.Tensor]:
    """Unpack the whole weights. Each gets memory of its own, so each is freed after its own last use."""
    weights = []
    for columns, shape, dtype in zip(packed.split(bucket.bytes, 1), bucket.shapes, bucket.dtypes, strict=True):
        weights.append(packed.new_empty(shape, dtype=dtype))
        for source, target in _pairs(columns, as_bytes(weights[-1]).view(shape[0], -1)):
            target.copy_(source)
    return weights


def _pack_gradients(gradients: Sequence[torch.Tensor], dtype: torch.dtype, bucket: Bucket) -> torch.Tensor:
    packed = gradients[0].new_empty(bucket.ranks, sum(bucket.elements), dtype=dtype)
    for columns, gradient in zip(packed.split(bucket.elements, 1), gradients, strict=True):
        if columns.numel() != gradient.numel():
            columns[-1].zero_()
        for target, source in _pairs(columns, gradient):
            target.copy_(source)
    return packed


def _unpack_gradients(packed: torch.Tensor, bucket: Bucket) -> list[torch.Tensor]:
    members = zip(packed[0].split(bucket.elements), bucket.own_shapes, bucket.dtypes, strict=True)
    return [own[: math.prod(shape)].view(shape).to(dtype, copy=True) for own, shape, dtype in members]


pack_shards = Operator("pack_shards", _pack_shards)
unpack_weights = Operator("unpack_weights", _unpack_weights)
pack_gradients = Operator("pack_gradients", _pack_gradients)
unpack_gradients = Operator("unpack_gradients", _unpack_gradients)
