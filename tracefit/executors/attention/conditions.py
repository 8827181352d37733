"""What an attention mask says, as a condition on a query and a key, and the range of keys that each query can see.

causal                   query - key >= 0
a window of 1024         key - query + 1023 >= 0
padding                  is_token[key] - 1 >= 0
packed documents         document[query] - document[key] >= 0, and the reverse
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy

Array = Any
_WIDEST_SPAN = 2**31  # Of the values that are searched, so that a run's number fits beside them in 64 bits.


@dataclass(frozen=True)
class AtLeast:
    """Holds where `constant`, plus each term's factor times its vector, is at least zero.

    A vector has a whole number for each query, or for each key.
    """

    terms: tuple[tuple[int, Hashable], ...]
    constant: int


@dataclass(frozen=True)
class AllOf:
    """Holds where all of its parts do."""

    parts: tuple["Condition", ...]


@dataclass(frozen=True)
class AnyOf:
    """Holds where any of its parts does."""

    parts: tuple["Condition", ...]


Condition = AtLeast | AllOf | AnyOf
ALWAYS = AllOf(())


def joined(kind: type[AllOf] | type[AnyOf], *parts: Condition) -> Condition:
    """`kind(parts)`, flattened and without repeats."""
    flat = dict.fromkeys(each for part in parts for each in (part.parts if isinstance(part, kind) else [part]))
    return next(iter(flat)) if len(flat) == 1 else kind(tuple(flat))


def negated(condition: Condition) -> Condition:
    """The condition that holds wherever this one does not."""
    if isinstance(condition, AtLeast):
        return AtLeast(tuple((-factor, vector) for factor, vector in condition.terms), -condition.constant - 1)
    return joined(AnyOf if isinstance(condition, AllOf) else AllOf, *map(negated, condition.parts))


def comparisons_in(condition: Condition) -> Iterator[AtLeast]:
    """All comparisons that a condition is made of."""
    if isinstance(condition, AtLeast):
        yield condition
    else:
        yield from (each for part in condition.parts for each in comparisons_in(part))


class Sides(NamedTuple):
    """A comparison's values in one call. It holds where `keys[row, key] >= least[row, query]`."""

    keys: Array
    least: Array


class Ranges(NamedTuple):
    """Each query sees no key outside [start, stop), and where it `is_exact`, all inside. All are [batch, queries]."""

    start: Array
    stop: Array
    is_exact: Array

    @property
    def is_empty(self) -> Array:
        """For each query, whether its range has no key."""
        return self.start >= self.stop


def ranges_for(condition: Condition, sides: Mapping[AtLeast, Sides], start: Array, stop: Array) -> Ranges:
    """Narrow each query's range of keys to those for which the condition can hold."""
    if isinstance(condition, AtLeast):
        return _compared(sides[condition], start, stop)
    if isinstance(condition, AnyOf):
        found = Ranges(stop, stop, numpy.ones_like(start, bool))
        for part in condition.parts:
            found = _united(found, ranges_for(part, sides, start, stop))
        return found
    # Positions rise only within a document, so a part that was not exact gets a second try in the narrower range.
    is_exact = dict.fromkeys(condition.parts, numpy.zeros_like(start, bool))
    for part in condition.parts * 2:
        if not is_exact[part].all():
            start, stop, now = ranges_for(part, sides, start, stop)
            is_exact[part] = is_exact[part] | now
    return Ranges(start, stop, numpy.all([numpy.ones_like(start, bool), *is_exact.values()], 0) | (start >= stop))


def _united(one: Ranges, other: Ranges) -> Ranges:
    start = numpy.where(one.is_empty | (~other.is_empty & (other.start < one.start)), other.start, one.start)
    stop = numpy.where(one.is_empty | (~other.is_empty & (other.stop > one.stop)), other.stop, one.stop)
    has_no_gap = one.is_empty | other.is_empty | ((one.start <= other.stop) & (other.start <= one.stop))
    return Ranges(start, stop, one.is_exact & other.is_exact & has_no_gap)


def _compared(sides: Sides, start: Array, stop: Array) -> Ranges:
    """The rows of the batch are laid end to end, so that one search serves all."""
    offsets = numpy.arange(len(start))[:, None] * sides.keys.shape[1]
    narrow = _by_key_alone if (sides.least == sides.least[:, :1]).all() else _by_search
    start, stop, is_exact = narrow(sides, start + offsets, stop + offsets)
    return Ranges(start - offsets, stop - offsets, is_exact | (start >= stop))


def _by_key_alone(sides: Sides, start: Array, stop: Array) -> Ranges:
    """The range from the first to the last key that passes, which is exact if it has no hole."""
    holds = (sides.keys >= sides.least[:, :1]).ravel()
    before, places = numpy.concatenate([[0], holds.cumsum()]), numpy.append(numpy.flatnonzero(holds), 0)
    count = before[stop] - before[start]
    start, stop = (
        numpy.where(count > 0, places[before[start]], start),
        numpy.where(count > 0, places[before[stop] - 1] + 1, start),
    )
    return Ranges(start, stop, count == stop - start)


def _by_search(sides: Sides, start: Array, stop: Array) -> Ranges:
    """Where the keys' values only rise or only fall within a range, a binary search finds its new end."""
    is_exact = start >= stop
    for values, target, is_rising in (
        (sides.keys.ravel(), sides.least, True),
        (-sides.keys.ravel(), 1 - sides.least, False),
    ):
        lowest = int(values.min())
        if is_exact.all() or (span := int(values.max()) - lowest + 2) > _WIDEST_SPAN:
            break
        runs = numpy.concatenate([[0], (numpy.diff(values) < 0).cumsum()])
        own = runs.take(start, mode="clip")
        is_sorted = ~is_exact & (own == runs.take(stop - 1, mode="clip"))
        wanted = own * span + target.clip(lowest, lowest + span - 1) - lowest
        found = numpy.searchsorted(runs * span + (values - lowest), wanted).clip(start, stop)
        start, stop = (
            numpy.where(is_sorted & is_rising, found, start),
            numpy.where(is_sorted & (not is_rising), found, stop),
        )
        is_exact = is_exact | is_sorted
    return Ranges(start, stop, is_exact)
