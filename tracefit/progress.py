"""Progress bars on the first rank's standard error. TQDM_DISABLE=1 hides them."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from tqdm import tqdm

QUIET_SECONDS = 10.0


class _Bar(tqdm):
    """A tqdm progress bar that starts no monitor thread."""

    monitor_interval = 0  # No thread of its own.


_Bar.set_lock(threading.RLock())  # The default lock spans processes, and outlives a rank that is killed.
_stages: ContextVar[list[Callable[[], str]] | None] = ContextVar("stages", default=None)


def progress(what: str, total_bytes: int, is_first: bool) -> tqdm:
    """Return a progress bar that counts bytes. It is hidden on all ranks but the first, and if the total is zero."""
    hidden = {} if is_first and total_bytes else {"disable": True}  # Left unset, TQDM_DISABLE decides.
    return _Bar(desc=what, total=total_bytes, unit="B", unit_scale=True, unit_divisor=1024, **hidden)


@contextlib.contextmanager
def compiling(name: str, is_first: bool, quiet_seconds: float | None = None) -> Iterator[None]:
    """Show the elapsed time and the current `stage` on the first rank, once the block has run for `quiet_seconds`.

    A nested block shows nothing of its own.
    """
    if not is_first or _stages.get() is not None:
        yield
        return
    stages: list[Callable[[], str]] = [lambda: "planning"]
    quiet = quiet_seconds or QUIET_SECONDS
    done, token = threading.Event(), _stages.set(stages)

    def show() -> None:
        with _Bar(bar_format="{desc} [{elapsed}]", delay=quiet, leave=False, miniters=0) as bar:
            while not done.wait(min(1 if sys.stderr.isatty() else 10, quiet)):
                bar.set_description_str(f"Compiling {name}: {stages[-1]()}", refresh=False)
                bar.update(0)

    (thread := threading.Thread(target=show, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        _stages.reset(token)


@contextlib.contextmanager
def stage(describe: Callable[[], str]) -> Iterator[None]:
    """Name the current stage of `compiling` for the duration of the block. `describe` is called from another thread."""
    stages = _stages.get() or []
    stages.append(describe)
    try:
        yield
    finally:
        stages.pop()
