"""How a tensor lies across the tensor-parallel ranks. This sees plain data, and imports no trace."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, TypeAlias

import numpy
import sympy

from tracefit.ir import Size, normal

Box = tuple[range, ...]  # The indices in each dimension.


def rows_by_rank(rows: int, ranks: int) -> list[int]:
    """As DTensor's `Shard(0)` deals them: `ceil(rows / ranks)` to each rank, and the rest to the last."""
    most = -(-rows // ranks)
    full, rest = divmod(rows, most or 1)
    return ([most] * full + [rest] + [0] * ranks)[:ranks]


@functools.lru_cache(maxsize=4096)
def quotient(size: Size, divisor: Size) -> Size | None:
    """None unless it is a whole number for all values of the symbols."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    numerator, denominator = sympy.fraction(sympy.together(sympy.cancel(sympy.sympify(size) / divisor)))
    return normal(numerator) if denominator == 1 else None


@dataclass(frozen=True)
class Pattern:
    """Who owns each index of a dimension: `runs` of (rank, length) in units of `inner` indices, `outer` times over.

    Fused queries, keys and values of 4 heads of 8 on two ranks are `Pattern(((0, 1), (1, 1)), outer=3, inner=16)`.
    A rank keeps its indices in their order.
    """

    runs: tuple[tuple[int, int], ...]
    outer: Size = 1
    inner: Size = 1

    @classmethod
    def of(cls, owners: numpy.ndarray) -> "Pattern":
        starts = numpy.flatnonzero(numpy.diff(owners, prepend=-1))
        lengths = numpy.diff(starts, append=len(owners))
        inner = int(numpy.gcd.reduce(lengths))
        runs = tuple(zip(owners[starts].tolist(), (lengths // inner).tolist(), strict=True))
        periods = (count for count in range(1, len(runs) + 1) if len(runs) % count == 0)
        period = next(count for count in periods if runs[count:] == runs[:-count])
        return cls(runs[:period], len(runs) // period, inner)

    @property
    def period(self) -> int:
        return sum(length for _, length in self.runs)

    def share(self, rank: int) -> int:
        return sum(length for owner, length in self.runs if owner == rank)

    def size_on(self, rank: int) -> Size:
        return normal(self.outer * self.share(rank) * self.inner)

    def reaches(self, ranks: int) -> bool:
        return len({owner for owner, _ in self.runs}) == ranks

    def is_fixed(self) -> bool:
        return isinstance(self.outer, int) and isinstance(self.inner, int)

    def owners(self) -> numpy.ndarray:
        owners, lengths = numpy.array(self.runs).T
        return numpy.tile(numpy.repeat(owners, lengths * self.inner), self.outer)

    def resized(self, old: Size, new: Size) -> "Pattern | None":
        """For a dimension whose indices each go with several of this one's, as key heads do with query heads."""
        if not (isinstance(old, int) and isinstance(new, int)) or old == new:
            return self
        inner = quotient(self.inner * new, old)
        return None if inner is None else replace(self, inner=inner)


@functools.lru_cache(maxsize=256)
def chunks(size: int, ranks: int) -> Pattern:
    """As DTensor's `Shard` deals them."""
    return Pattern.of(numpy.repeat(numpy.arange(ranks), rows_by_rank(size, ranks)))


@dataclass(frozen=True)
class Split:
    dim: int
    pattern: Pattern


class Spread(Enum):
    WHOLE = "every rank has all of it"
    PARTIAL = "it is the sum of what the ranks have"


WHOLE, PARTIAL = Spread
Placement: TypeAlias = Split | Spread


@functools.lru_cache(maxsize=4096)
def reshaped(split: Split, old: tuple[Size, ...], new: tuple[Size, ...]) -> Split | None:
    """None if the owners would change along more than one of the `new` dimensions."""
    pattern = split.pattern
    before, after = math.prod(old[: split.dim]) * pattern.outer, pattern.inner * math.prod(old[split.dim + 1 :])
    for dim in range(len(new)):
        outer, inner = quotient(before, math.prod(new[:dim])), quotient(after, math.prod(new[dim + 1 :]))
        if outer is not None and inner is not None and new[dim] != 1:
            return Split(dim, Pattern(pattern.runs, outer, inner))
    return None


@functools.lru_cache(maxsize=1024)
def sliced(pattern: Pattern, start: Any, stop: Any, step: int, ranks: int) -> tuple[Pattern, list[slice]] | None:
    """The owners of a slice, and each rank's slice of what it has. None if one would get nothing, or no slice."""
    owners = pattern.owners()
    chosen = numpy.zeros(len(owners), bool)
    chosen[start:stop:step] = True
    slices = []
    for rank in range(ranks):
        own = numpy.flatnonzero(chosen[owners == rank])
        steps = set(numpy.diff(own).tolist())
        if not len(own) or len(steps) > 1:
            return None
        slices.append(slice(int(own[0]), int(own[-1]) + 1, min(steps, default=1)))
    return Pattern.of(owners[chosen]), slices


def joined(patterns: Sequence[Pattern]) -> Pattern:
    return Pattern.of(numpy.concatenate([each.owners() for each in patterns]))


@functools.lru_cache(maxsize=256)
def overlaid(source: Pattern, target: Pattern) -> tuple[int, int, list[tuple[int, int, int]]]:
    """The `outer` and `inner` that both have, and in those the runs of (source rank, target rank, length)."""
    outer, inner = math.gcd(source.outer, target.outer), math.gcd(source.inner, target.inner)
    one, other = (Pattern(each.runs, each.outer // outer, each.inner // inner).owners() for each in (source, target))
    groups = itertools.groupby(zip(one.tolist(), other.tolist(), strict=True))
    return outer, inner, [(*pair, len(list(group))) for pair, group in groups]
