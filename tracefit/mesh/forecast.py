"""Predicting which pass, forward or backward, the ranks will run next, from the passes that they have run so far.

A rank that is about to run the predicted pass does not wait for the handshake before it. So a rank that is about to do
anything else must first join that pass's collectives, if it finds that another rank has begun.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

_MOST_KEPT = 256


class Pass(NamedTuple):
    """A forward or backward pass that all ranks have run, and may run again.

    `key` is the same on all ranks. `join` runs the pass's collectives, with this rank's shards and with zeros.
    """

    key: Hashable
    join: Callable[[], None]


class Forecast:
    """A record of which pass has followed which, that predicts the next one.

    All ranks tell it the same things in the same order, so they all predict the same.
    """

    def __init__(self) -> None:
        self._after: dict[Hashable, Pass] = {}
        self._last: Hashable = None
        self._alike, self._needed = 0, 1  # Passes in a row in which the ranks did the same.

    def next(self) -> Pass | None:
        """The predicted pass, or None if there is none or the ranks have not agreed for enough passes in a row."""
        return self._after.get(self._last) if self._alike >= self._needed else None

    def note(self, run: Pass, hint: int, may_forecast: bool) -> None:
        """Record that all ranks have begun the pass `run`.

        The `hint` tells apart runs of one pass after which different passes follow.
        """
        if len(self._after) > _MOST_KEPT:
            self._after.clear()
        if may_forecast:
            self._after[self._last] = run
        else:
            self._after.pop(self._last, None)
        self._last, self._alike = (run.key, hint), self._alike + 1

    def note_difference(self, has_cost: bool = False) -> None:
        """Record that the ranks did different things, which suspends the predictions.

        The difference `has_cost` if some ranks had already begun a pass. Predictions then resume only after eight times
        as many passes in agreement.
        """
        self._last, self._alike = None, 0
        self._needed *= 8 if has_cost else 1
