"""Which pass the ranks will run next, as they all know from what they have run so far.

A rank that is about to run that very pass does not wait for the others' word. So a rank that is about to do anything
else must first join that pass's collectives, if it finds that another has begun.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

_MOST_KEPT = 256


class Pass(NamedTuple):
    """`key` is the same on all ranks. `join` runs its collectives, with this rank's shards and with zeros."""

    key: Hashable
    join: Callable[[], None]


class Forecast:
    """All ranks tell it the same things in the same order."""

    def __init__(self) -> None:
        self._after: dict[Hashable, Pass] = {}
        self._last: Hashable = None
        self._alike, self._needed = 0, 1  # Passes in a row in which the ranks did the same.

    def next(self) -> Pass | None:
        return self._after.get(self._last) if self._alike >= self._needed else None

    def note(self, run: Pass, hint: int, may_forecast: bool) -> None:
        """All ranks have begun this pass. The `hint` tells apart those after which different ones follow."""
        if len(self._after) > _MOST_KEPT:
            self._after.clear()
        if may_forecast:
            self._after[self._last] = run
        else:
            self._after.pop(self._last, None)
        self._last, self._alike = (run.key, hint), self._alike + 1

    def note_difference(self, has_cost: bool = False) -> None:
        """It `has_cost` if some ranks had begun, and then a longer run of like passes is needed."""
        self._last, self._alike = None, 0
        self._needed *= 8 if has_cost else 1
