"""Ending the deadlock in which some ranks wait for a handshake, and the others in a collective of the user's own.

A script that saves on the main process alone gets there, at its next barrier. A timeout would also hit ranks that are
only late. So a thread on each rank publishes where the rank is stuck, and once all are, those in the collective answer
the handshake as absent. The waiting ranks then raise, and the job can go on.
"""

import atexit
import contextlib
import functools
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

_TICK_SECONDS, _TICKS = 0.7, 3
_COLLECTIVE = re.compile("barrier|broadcast|gather|reduce|scatter|all_to_all")


class Channel(Protocol):
    """What is needed of a control channel. `posts` counts the rounds that this rank has begun."""

    members: list[int]
    posts: int
    is_waiting: bool

    @property
    def group(self) -> Any:
        """The gloo group of its members."""

    def answer_as_absent(self, posts: int) -> None:
        """Take part in the next round on the main thread's behalf, unless that has begun one since `posts`."""


class _Collective(NamedTuple):
    """A call of `torch.distributed` in which the main thread is. `frame` tells it from a later call."""

    frame: Any
    is_barrier: bool
    members: Collection[int]


def _users_collective() -> _Collective | None:
    """The collective in which the main thread is, unless tracefit has started it."""
    frames = [x for x, _ in traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])]
    name = frames[0].f_code.co_name
    if frames[0].f_globals is not vars(dist.distributed_c10d) or not _COLLECTIVE.search(name):
        return None
    modules = (each.f_globals.get("__name__", "") for each in frames)
    if next((each for each in modules if not each.startswith("torch.")), "").startswith("tracefit."):
        return None
    members = dist.get_process_group_ranks(frames[0].f_locals.get("group") or dist.group.WORLD)
    return _Collective(frames[0], "barrier" in name, members)


class _Watch:
    """Follows where this rank is, as far as one channel is concerned."""

    def __init__(self) -> None:
        self._device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._seen: Any = None
        self._published, self._ticks = "", 0

    def tick(self, channel: Channel, collective: _Collective | None) -> None:
        """Publish this rank's state if it has lasted a tick, and answer for the rank if all are stuck."""
        seen, state = (channel.posts, channel.is_waiting, collective), ""
        is_same, self._seen = seen == self._seen, seen
        if is_same and channel.is_waiting:  # While its GPU works, the others may be waiting for that.
            is_idle = self._device is None or torch.cuda.default_stream(self._device).query()
            state = f"round {channel.posts}" * is_idle
        elif is_same and collective and (collective.is_barrier or {*collective.members} <= {*channel.members}):
            state = "collective"
        if state != self._published:
            channel.group.get_group_store().set(_key(dist.get_rank()), state or "-")
            self._published = state
        is_stuck = collective is not None and state == "collective" and _is_deadlock(channel, collective)
        self._ticks = is_stuck * (self._ticks + 1)
        if self._ticks == _TICKS:
            self._ticks = 0
            channel.answer_as_absent(seen[0])


def _key(rank: int) -> str:
    return f"tracefit/stall/{rank}"


def _is_deadlock(channel: Channel, collective: _Collective) -> bool:
    store, keys = channel.group.get_group_store(), [*map(_key, channel.members)]
    states = dict(zip(channel.members, store.multi_get(keys), strict=True)) if store.check(keys) else {}
    waiting = {rank for rank, state in states.items() if state == f"round {channel.posts + 1}".encode()}
    others = (state for rank, state in states.items() if rank not in waiting)
    return not waiting.isdisjoint(collective.members) and all(state == b"collective" for state in others)


_watches: "weakref.WeakKeyDictionary[Channel, _Watch]" = weakref.WeakKeyDictionary()


def watch(channel: Channel) -> None:
    """Watch this channel for as long as it lives."""
    _watches[channel] = _Watch()
    _start()


def _tick() -> None:
    with contextlib.suppress(RuntimeError, ValueError):  # The groups are closing, which the main thread finds out.
        collective = _users_collective()
        for channel, each in [*_watches.items()]:
            if channel.group is not None:
                each.tick(channel, collective)


@functools.cache
def _start() -> None:
    def run() -> None:
        while not stop.wait(_TICK_SECONDS):
            _tick()

    stop, thread = threading.Event(), threading.Thread(target=run, name="tracefit-stalls", daemon=True)
    thread.start()
    atexit.register(thread.join, _TICK_SECONDS)
    atexit.register(stop.set)
