"""The keys that each query sees in one call. This takes the place of a square mask, in memory that is linear."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from tracefit.executors.attention import varlen
from tracefit.executors.attention.conditions import (
    AllOf,
    AtLeast,
    Condition,
    Ranges,
    Sides,
    comparisons_in,
    joined,
    ranges_for,
)
from tracefit.executors.host import to_device
from tracefit.executors.rules.attention import FEWEST_ROWS, SMALL_MASK
from tracefit.executors.rules.base import Sizes
from tracefit.ir import Size

# An integer at the end of its range, such as a sentinel, moves inwards so that adding a constant cannot overflow.
_HUGE, _MARGIN = 2**63 - 2**33, 2**34
_ALIGNMENT = 8  # A GPU's kernel reads a bias without a copy if its rows are multiples of this.
# What a block costs beside its scores: for each key as much as so many queries, and a fixed count of multiplications.
_ROWS_FOR_KEYS, _START = 64, {"cpu": 2e6, "cuda": 1e10}


class Vector(NamedTuple):
    """A tensor of the trace that a mask is made from, or for no `name`, the positions.

    `roles` has a letter for each of its dimensions: b for the batch, q for queries, k for keys, and . for a size of 1.
    """

    name: str | None
    roles: str


class Mask(NamedTuple):
    """A mask that has been recognised. Where its `condition` fails, `fill` is added to the score, or `replaces` it."""

    condition: Condition
    fill: float
    dtype: torch.dtype
    replaces: bool = False
    zeroes_empty_rows: bool = False  # A query without keys gets zeros, and not NaN or the mean of all values.

    def vectors(self) -> list[Any]:
        """The tensors and sizes of the trace that the condition reads."""
        vectors: list[Any] = [vector for each in comparisons_in(self.condition) for _, vector in each.terms]
        return [each for each in dict.fromkeys(vectors) if each.name is not None]

    def padding(self) -> list[AtLeast]:
        """The comparisons that every visible key must pass, and that read only tensors with a value for each key."""
        parts = self.condition.parts if isinstance(self.condition, AllOf) else [self.condition]
        comparisons: list[Any] = [each for each in parts if isinstance(each, AtLeast) and each.terms]
        return [x for x in comparisons if all(vector.name and "k" in vector.roles for _, vector in x.terms)]

    def held_bytes(self, shape: Sequence[Size], sizes: Sizes) -> int:
        """What its `VisibleKeys` may keep on the device: two vectors for each comparison, indices, and a small mask."""
        batch, queries, keys = values = [*map(sizes.value, shape)]
        vectors = (len({*comparisons_in(self.condition)}) + 4) * sum(
            sizes.rounded(8 * batch * x) for x in (queries, keys)
        )
        is_small = math.prod(values) <= SMALL_MASK[sizes.profile.type]
        return vectors + is_small * sizes.rounded(math.prod(values) * self.dtype.itemsize) + (not sizes.is_cpu) * 2**14


def sides_of(comparison: AtLeast, shape: Sequence[int], values: Mapping[Any, Any]) -> Sides:
    """A comparison's values in a call with this batch, these queries and these keys, from those of its vectors."""
    batch, queries, keys = shape
    values = {Vector(None, "q"): numpy.arange(queries), Vector(None, "k"): numpy.arange(keys), **values}
    sides = Sides(numpy.zeros((batch, keys), numpy.int64), numpy.full((batch, queries), -comparison.constant))
    for factor, vector in comparison.terms:
        assert isinstance(vector, Vector)
        own = numpy.asarray(values[vector]).astype(numpy.int64).reshape(batch if "b" in vector.roles else 1, -1)
        own = own - _MARGIN * numpy.sign(own) * ((own > _HUGE) | (own < -_HUGE))
        side, sign = (sides.keys, 1) if "k" in vector.roles else (sides.least, -1)
        side += sign * factor * own
    return sides


class VisibleKeys:
    """A mask's values in one call. `shape` is the batch, the queries and the keys."""

    def __init__(self, mask: Mask, device: torch.device, shape: Sequence[int], sides: Mapping[AtLeast, Sides]) -> None:
        self.mask, self.device, self.shape, self._sides = mask, device, tuple(shape), sides
        self._blocks: dict[Any, list[tuple[slice, slice]]] = {}
        self._whole_bias: torch.Tensor | None = None

    @staticmethod
    def of(mask: Mask, device: torch.device, shape: Sequence[int], values: Sequence[Any]) -> "VisibleKeys":
        """The mask for these `values` of its vectors."""
        given = dict(zip(mask.vectors(), values, strict=True))
        return VisibleKeys(mask, device, shape, {x: sides_of(x, shape, given) for x in comparisons_in(mask.condition)})

    def among(self, index: Any, count: int) -> "VisibleKeys":
        """The mask for one row that has the tokens at this `index` of the flattened batch.

        After the first `count`, the index starts again. Those copies attend only to each other.
        """
        rows = (index // self.shape[2] + self.shape[0] * (numpy.arange(len(index)) // count))[None]
        own = {AtLeast(((sign, "row"),), 0): Sides(sign * rows, sign * rows) for sign in (1, -1)}
        sides = {key: Sides(*(x.ravel()[index][None] for x in each)) for key, each in self._sides.items()}
        mask = self.mask._replace(condition=joined(AllOf, *own, self.mask.condition))
        return VisibleKeys(mask, self.device, (1, len(index), len(index)), own | sides)

    @functools.cached_property
    def ranges(self) -> Ranges:
        """The range of keys of each query."""
        start = numpy.zeros(self.shape[:2], numpy.int64)
        return ranges_for(self.mask.condition, self._sides, start, start + self.shape[2])

    @functools.cached_property
    def segments(self) -> varlen.Segments | None:
        """The mask as sequences for flash attention, or None if it is too irregular for that."""
        has_other_rows = self.ranges.is_empty.any() and not self.mask.zeroes_empty_rows
        return (
            None if has_other_rows or not self.ranges.is_exact.all() else varlen.segments_of(self.ranges, self.shape[2])
        )

    @functools.cached_property
    def flash(self) -> varlen.Flash | None:
        """The calls of flash attention, or None if it cannot be used. Both passes get the same answer."""
        return varlen.Flash(self.segments, self.device) if varlen.has_flash(self.device) and self.segments else None

    @functools.cached_property
    def needed(self) -> tuple[Any, Any]:
        """For each query, the start and the stop of the keys that it needs in any row of the batch.

        Under a finite `fill`, a query that sees no key attends to all of them.
        """
        (start, stop, is_exact), is_empty, keys = self.ranges, self.ranges.is_empty, self.shape[2]
        needs_all = (is_empty | ~is_exact) & (not self.mask.zeroes_empty_rows)
        start = numpy.where(needs_all, 0, numpy.where(is_empty, keys, start))
        return start.min(0), numpy.where(needs_all, keys, numpy.where(is_empty, 0, stop)).max(0)

    @property
    def is_small(self) -> bool:
        """Whether the whole mask is so small that it is made once, and kept for all layers."""
        return math.prod(self.shape) <= SMALL_MASK[self.device.type]

    def blocks(self, queries: range, most_scores: int, work: int) -> list[tuple[slice, slice]]:
        """Blocks of these queries, each with its range of keys, in the size that costs least.

        A block has at most `most_scores` pairs of a query and a key, and each pair takes `work` multiplications.
        """
        if (key := (queries, most_scores, work)) not in self._blocks:
            counts = (
                FEWEST_ROWS << shift for shift in range((max(0, len(queries) - 1) // FEWEST_ROWS).bit_length() + 1)
            )
            choices = [self._blocks_of(queries, rows) for rows in counts] if queries else [[]]
            sizes = [[(x.stop - x.start, y.stop - y.start) for x, y in each] for each in choices]
            costs = {
                at: sum((rows + _ROWS_FOR_KEYS) * keys * work + _START[self.device.type] for rows, keys in own)
                for at, own in enumerate(sizes)
                if all(rows * keys <= most_scores for rows, keys in own)
            }
            self._blocks[key] = choices[min(costs, key=costs.__getitem__)]
        return self._blocks[key]

    def _blocks_of(self, queries: range, rows: int) -> list[tuple[slice, slice]]:
        (start, stop), firsts = (each[: queries.stop] for each in self.needed), queries[::rows]
        stops = (-(-numpy.maximum.reduceat(stop, firsts) // _ALIGNMENT) * _ALIGNMENT).clip(1, self.shape[2])
        starts = numpy.minimum(numpy.minimum.reduceat(start, firsts), stops - 1) // _ALIGNMENT * _ALIGNMENT
        bounds = zip(firsts, starts.tolist(), stops.tolist(), strict=True)
        return [(slice(first, min(first + rows, queries.stop)), slice(*keys)) for first, *keys in bounds]

    def cost_hints(self) -> dict[str, Any]:
        """The options by which the planner estimates attention's time in calls like this one."""
        lengths = (self.ranges.stop - self.ranges.start).clip(0)
        longest = max(1, int(lengths.max()))
        hints = {"share": round(float(lengths.mean()) / longest, 2), "is_regular": self.segments is not None}
        return hints | ({"longest": longest} if 2 * longest <= self.shape[2] else {})

    def describe(self) -> str:
        """What the mask says in this call, for `explain`."""
        (batch, queries, keys), segments = self.shape, self.segments
        share = f"at most {(self.ranges.stop - self.ranges.start).clip(0).mean() / keys:.0%} of the scores"
        if segments is None:
            return f"irregular, {share}"
        count = int(segments.is_own[segments.bounds[:-1]].sum()) if queries == keys else 0
        facts = {
            "causal": segments.right == 0 and count,
            f"a window of {(segments.left or 0) + 1 + (segments.right or 0)}": segments.left is not None,
            f"{count} documents": count > batch,
            "padding": self.ranges.is_empty.any() or (segments.sees >= 0).any() if queries == keys else False,
        }
        return ", ".join([*(fact for fact, holds in facts.items() if holds), share])

    @functools.cached_property
    def _on_device(self) -> dict[AtLeast, Sides]:
        return {key: Sides(*(to_device(each, self.device) for each in sides)) for key, sides in self._sides.items()}

    def holds(self, queries: slice, keys: slice, condition: Condition | None = None) -> torch.Tensor:
        """Whether each of these queries sees each of these keys, as [batch, 1, queries, keys]."""
        condition = self.mask.condition if condition is None else condition
        if isinstance(condition, AtLeast):
            sides = self._on_device[condition]
            return sides.keys[:, None, None, keys] >= sides.least[:, None, queries, None]
        if not condition.parts:
            shape = self.shape[0], 1, queries.stop - queries.start, keys.stop - keys.start
            return torch.full(shape, isinstance(condition, AllOf), device=self.device)
        parts = (self.holds(queries, keys, each) for each in condition.parts)
        return functools.reduce(operator.iand if isinstance(condition, AllOf) else operator.ior, parts)

    def bias(self, queries: slice, keys: slice) -> torch.Tensor:
        """The block of the additive mask for these queries and keys."""
        is_kept = self.is_small and (queries, keys) == (slice(0, self.shape[1]), slice(0, self.shape[2]))
        if is_kept and self._whole_bias is not None:
            return self._whole_bias
        holds = self.holds(queries, keys)
        bias = torch.full_like(holds, self.mask.fill, dtype=self.mask.dtype).masked_fill_(holds, 0)
        self._whole_bias = bias if is_kept else self._whole_bias
        return bias
