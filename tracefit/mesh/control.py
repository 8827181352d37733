"""The control channel, which carries the ranks' handshakes. It uses CPU tensors, so it never waits for a GPU."""

import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from enum import IntEnum
from typing import Any, NamedTuple

import numpy
import torch
import torch.distributed as dist

from tracefit.compat.functional import without_callers_hooks
from tracefit.mesh import groups, stalls
from tracefit.mesh.forecast import Forecast

_TAG = 0x7D16
_MOST_PEERS = 8  # Up to here a message to each rank is quicker than gloo's all-reduce.
_channels: "weakref.WeakKeyDictionary[dist.ProcessGroup, ControlChannel]" = weakref.WeakKeyDictionary()


class Status(IntEnum):
    """The state of a rank when it sends its row: waiting for the others, failed, already running, or absent."""

    WAITING = 0
    FAILED = 1
    RUNNING = 2  # It has begun the pass that was forecast, and will read this round after the pass.
    ABSENT = 3  # It waits in a collective of the user's own, and another thread answers for it.


class Row(NamedTuple):
    """The integers that one rank sends to all others in a round of the handshake.

    Every exchange begins with such a round, and `place` is a digest of where in the code the rank is. So no exchange
    can be mistaken for another.
    """

    place: int
    status: int = Status.WAITING
    patience: int = 0  # How many more rounds it will wait for ranks that are at another place in the code.
    lines: int = 0  # These three are a claim's digests.
    data: int = 0
    batch: int = 0
    setting: int = 0  # These three are the vote's own.
    number: int = 0
    generators: int = 0
    hint: int = 0  # Twice the vote's hint, plus 1 if the pass may be forecast.


class ControlChannel:
    """A gloo group for the handshakes of a process group's ranks, with the `forecast` of their next pass.

    `rounds` counts the rounds in which this rank has waited for the others.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._own, self._given, self.members = None, weakref.ref(group), dist.get_process_group_ranks(group)
        if (
            dist.get_backend(group) != "gloo" or len(self.members) > _MOST_PEERS
        ):  # Its all-reduce must not meet a user's.
            self._own = groups.new_group(self.members, group, "gloo")
        self.forecast, self.rounds = Forecast(), 0
        self.posts, self.is_waiting, self._lock = 0, False, threading.RLock()
        stalls.watch(self)

    @property
    def group(self) -> Any:
        """The gloo group that carries the messages: the given group if it is one, or else a new one of its ranks."""
        return self._own or self._given()

    def post(self, row: Row) -> Callable[..., list[Row]]:
        """Start a round by sending this rank's row, without waiting.

        Returns the function that waits for all ranks' rows. That function takes an optional timeout in seconds.
        """
        group, rank, count = self.group, self.group.rank(), len(self.members)
        table = numpy.zeros((count, len(row)), dtype=numpy.int64)
        table[rank] = row
        with self._lock, groups.closing_on_error(), groups.lost_contact(), without_callers_hooks():
            self.posts += 1
            if count > _MOST_PEERS:
                works = [dist.all_reduce(torch.from_numpy(table), group=group, async_op=True)]
            else:
                rows, peers = [*map(torch.from_numpy, table)], [peer for peer in range(count) if peer != rank]
                works = [group.recv([rows[peer]], peer, _TAG) for peer in peers]
                works += [group.send([rows[rank]], peer, _TAG) for peer in peers]

        def rows_of_all(seconds: float | None = None) -> list[Row]:
            with groups.closing_on_error(), groups.lost_contact():
                for work in works:
                    work.wait() if seconds is None else work.wait(timedelta(seconds=seconds))
            return [Row(*each) for each in table.tolist()]

        return rows_of_all

    def round(self, row: Row, seconds: float | None = None) -> list[Row]:
        """Send this rank's row, and wait at most `seconds` for the rows of all ranks."""
        self.rounds += 1
        rows, self.is_waiting = self.post(row), True
        try:
            return rows(seconds)
        finally:
            self.is_waiting = False

    def answer_as_absent(self, posts: int) -> None:
        """Take part in the next round on the main thread's behalf, unless that has begun one since `posts`."""
        with self._lock:
            if posts == self.posts:
                self.forecast.note_difference()
                self.post(Row(0, Status.ABSENT))()

    def objects(self, own: object) -> list[Any]:
        """All-gather one picklable object from each rank.

        Call it only after a round from which all ranks know that this follows.
        """
        values: list[Any] = [None] * len(self.members)
        with groups.closing_on_error(), groups.lost_contact(), without_callers_hooks(), torch.device("cpu"):
            dist.all_gather_object(values, own, group=self.group)
        return values


def control_channel_of(group: dist.ProcessGroup) -> ControlChannel:
    """The group's one control channel, which is made on first use. All members must make that first call."""
    if group not in _channels:
        _channels[group] = ControlChannel(group)
    return _channels[group]
