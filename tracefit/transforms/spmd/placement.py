"""How a tensor is divided among ranks or tiles. As in DTensor, it is replicated, a partial sum, or sharded."""

import functools
import itertools
import math
from enum import Enum
from typing import NamedTuple, TypeAlias

import numpy
import sympy

from tracefit.executors.reshard import Runs
from tracefit.ir import Size, Tensor, normal
from tracefit.mesh.shards import rows_by_rank


@functools.lru_cache(maxsize=4096)
def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, or None unless that is a whole number for all values of the symbols."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    numerator, denominator = sympy.fraction(sympy.together(sympy.cancel(sympy.sympify(size) / divisor)))
    return normal(numerator) if denominator == 1 else None


class Length(NamedTuple):
    """A size, which may be an expression, with its value in the call that was captured."""

    size: Size = 1
    example: int = 1

    def times(self, other: "Length") -> "Length":
        """This length multiplied by `other`."""
        return Length(normal(self.size * other.size), self.example * other.example)

    def over(self, other: "Length") -> "Length | None":
        """This length divided by `other`, or None unless the division is exact at all sizes."""
        size = quotient(self.size, other.size) if other.example and not self.example % other.example else None
        return None if size is None else Length(size, self.example // other.example)


class Shard(NamedTuple):
    """A sharded placement: `dim` is seen as [outer, axis, inner], and each rank or tile has a part of the axis.

    That part is one range, and about equal for all. Or else `runs` lists (rank, length) along the axis. Unlike
    DTensor's `Shard`, this survives a reshape. For two ranks:

        the tokens of [batch * tokens, features]            Shard(0, axis=tokens, outer=batch)
        half of each third of a fused [q, k, v] weight      Shard(0, axis=2, outer=3, runs=((0, 1), (1, 1)))
    """

    dim: int
    axis: Length
    outer: Length = Length()
    runs: Runs = ()
    batch_dim: int | None = None  # Only where padding is dropped: the dimension of rows, which become one row.

    @staticmethod
    def along(tensor: Tensor, dim: int) -> "Shard":
        """The shard that divides all of the tensor's dimension `dim` into about equal ranges."""
        return Shard(dim, Length(tensor.sizes[dim], tensor.shape[dim]))

    @staticmethod
    def of(dim: int, owners: numpy.ndarray) -> "Shard":
        """The shard in which index `i` belongs to rank `owners[i]`. Equal owners give equal shards."""
        runs = runs_of(owners)
        inner = math.gcd(*(length for _, length in runs))
        periods = (count for count in range(1, len(runs) + 1) if len(runs) % count == 0)
        period = next(count for count in periods if runs[count:] == runs[:-count])
        axis, outer = len(owners) // inner // (len(runs) // period), len(runs) // period
        return Shard(dim, Length(axis, axis), Length(outer, outer), tuple((x, n // inner) for x, n in runs[:period]))

    def owners(self, size: int) -> numpy.ndarray:
        """The rank of each index of a dimension of this size. It needs `runs`."""
        ranks, lengths = numpy.array(self.runs).T
        return numpy.tile(numpy.repeat(ranks, lengths * (size // self.outer.size // self.axis.size)), self.outer.size)

    def reaches(self, ranks: int) -> bool:
        """Whether `runs` gives a part of the axis to each of `ranks` ranks."""
        return len({rank for rank, _ in self.runs}) == ranks

    def inner(self, tensor: Tensor) -> Size | None:
        """The third factor of the tensor's dimension, or None if the other two do not divide it."""
        return quotient(tensor.sizes[self.dim], self.outer.size * self.axis.size)

    def is_all_of(self, tensor: Tensor) -> bool:
        """Whether the axis is the whole dimension."""
        return tensor.sizes[self.dim] == self.axis.size


class GroupEnds(NamedTuple):
    """The placement of a grouped matmul's offsets if its rows are this sharded axis.

    Each shard counts the offsets from its own first row.
    """

    axis: Length


class Unsharded(Enum):
    """The placements in which a tensor has its full size everywhere."""

    REPLICATE = "every rank or tile has all of it"
    PARTIAL = "it is the sum of what the ranks or tiles have"


REPLICATE, PARTIAL = Unsharded
Placement: TypeAlias = Shard | GroupEnds | Unsharded


def runs_of(owners: numpy.ndarray) -> Runs:
    """The run-length encoding of `owners`: (rank, length) for each run of equal ranks."""
    starts = numpy.flatnonzero(numpy.diff(owners, prepend=-1))
    return tuple(zip(owners[starts].tolist(), numpy.diff(starts, append=len(owners)).tolist(), strict=True))


@functools.lru_cache(maxsize=256)
def chunked(dim: int, size: int, ranks: int) -> Shard:
    """The shard that DTensor's `Shard(dim)` gives to a dimension of this size."""
    return Shard.of(dim, numpy.repeat(numpy.arange(ranks), rows_by_rank(size, ranks)))


def narrowed(shard: Shard, other: Shard) -> Shard | None:
    """`shard` with only the part of its axis that `other` has too: [batch * tokens] and [tokens] share the tokens."""
    starts, ends = zip(*((each.outer, each.outer.times(each.axis)) for each in (shard, other)), strict=True)
    start, end = max(starts, key=lambda each: each.example), min(ends, key=lambda each: each.example)
    if end.example <= start.example or not all([*map(start.over, starts), *(each.over(end) for each in ends)]):
        return None
    return (axis := end.over(start)) and shard._replace(axis=axis, outer=start)


def reshaped(shard: Shard, source: Tensor, target: Tensor) -> tuple[Shard, Shard] | None:
    """The shards of `source` and of its reshape `target` that have the same elements.

    If the axis comes to lie in several dimensions, both are narrowed to the longest of those.
    """
    return _reshaped(shard, *(tuple(map(Length, each.sizes, each.shape)) for each in (source, target)))


@functools.lru_cache(maxsize=4096)
def _reshaped(shard: Shard, old: tuple[Length, ...], new: tuple[Length, ...]) -> tuple[Shard, Shard] | None:
    before, found = functools.reduce(Length.times, old[: shard.dim], Length()), []
    flat = shard._replace(outer=before.times(shard.outer))
    for dim, start in enumerate(itertools.accumulate(new[:-1], Length.times, initial=Length()) if new else ()):
        part = narrowed(flat, Shard(dim, new[dim], start))
        if part and (own := part.outer.over(before)) and (other := part.outer.over(start)):
            found.append((part._replace(outer=own), part._replace(dim=dim, outer=other)))
    return max(reversed(found), key=lambda each: each[0].axis.example, default=None)
