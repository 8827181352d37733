"""Deferring Python's signal handlers, which otherwise run between any two lines of the main thread.

A handler that saves a checkpoint must not find fake tensors on the model, half of an optimizer update, or collectives
in flight. Blocking the signals would not work, since another thread would then receive them.
"""

import contextlib
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
_get, _set = signal._signal.getsignal, signal._signal.signal  # type: ignore[attr-defined]  # Ten times faster.
_holds: list["Hold"] = []


def _stack(frame: FrameType | None) -> list[FrameType]:
    return [each for each, _ in traceback.walk_stack(frame)] if frame else []


class Hold:
    """Defers the Python handlers of SIGINT, SIGTERM, SIGHUP, SIGUSR1 and SIGUSR2 from the moment it is created.

    It lasts until `release`, or until the frame `within` has returned. A second Ctrl-C is handled at once, and sets
    `was_broken`.

    Python's default Ctrl-C handler is deferred only if `takes_interrupts` is true. Outside the main thread, a hold does
    nothing.
    """

    def __init__(self, takes_interrupts: bool, within: FrameType | None = None) -> None:
        self._within, self._pending, self._handlers = within, list[int](), dict[int, Any]()
        self.was_broken = False
        is_main = threading.current_thread() is threading.main_thread()
        for number in _SIGNALS if is_main else ():
            handler = _get(number)
            is_held = isinstance(getattr(handler, "__self__", None), Hold)
            if callable(handler) and not is_held and (takes_interrupts or handler is not signal.default_int_handler):
                self._handlers[number] = _set(number, self._arrive)
        if self._handlers:
            _holds.append(self)

    def _arrive(self, number: int, frame: FrameType | None) -> None:
        if self._within is not None and self._within not in _stack(frame):
            self._pending.append(number)
            self.release()
        elif number in self._pending and number == signal.SIGINT:
            self.was_broken = True
            self.run_pending()
        elif number not in self._pending:  # A scheduler and a launcher may each send it.
            self._pending.append(number)

    def run_pending(self) -> None:
        """Run the handlers of the signals that have arrived so far, and go on deferring later ones."""
        while self._pending:
            number = self._pending.pop(0)
            _handle(self._handlers[number], number)

    def release(self) -> None:
        """Restore the original handlers, and run them for the deferred signals. A second call does nothing."""
        if self in _holds:
            _holds.remove(self)
            for number, handler in self._handlers.items():
                if _get(number) == self._arrive:
                    _set(number, handler)
            self._within = None
            self.run_pending()


def _handle(handler: Any, number: int) -> None:
    handler(number, sys._getframe(1))


@contextlib.contextmanager
def held(takes_interrupts: bool) -> Iterator[None]:
    """Defer signal handlers until the end of the block, as `Hold` describes."""
    hold = Hold(takes_interrupts)
    try:
        yield
    finally:
        hold.release()


def run_pending() -> None:
    """Run the deferred handlers of every active `Hold`, at a point where that is safe. Other threads do nothing."""
    for hold in [*_holds] if threading.current_thread() is threading.main_thread() else ():
        hold.run_pending()


def is_handling() -> bool:
    """Whether the caller runs inside a signal handler, or is handling a `KeyboardInterrupt` or `SystemExit`."""
    originals = (each for hold in _holds for each in hold._handlers.values())
    handlers = (getattr(each, "func", each) for each in (*map(_get, _SIGNALS), *originals))
    codes = {getattr(each, "__code__", None) for each in handlers}
    frames = _stack(sys._getframe())
    is_caught = isinstance(sys.exception(), KeyboardInterrupt | SystemExit)
    return is_caught or any(x.f_code is _handle.__code__ or (x.f_code in codes and _has_interrupted(x)) for x in frames)


def _has_interrupted(frame: FrameType) -> bool:
    """Whether a handler's `frame` was started by a signal, and not by an ordinary call of the same function.

    A signal passes the interrupted frame as an argument.
    """
    values = (x for each in frame.f_locals.values() for x in (each if type(each) is tuple else [each]))
    return any(each is frame.f_back for each in values)
