"""Monkey-patching other libraries, either for the duration of a block or permanently."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


class _Patches(threading.local):
    """The `(apply, undo)` pairs of the temporary patches that this thread has in force, oldest first."""

    def __init__(self) -> None:
        self.open: list[tuple[Callable[[], None], Callable[[], None]]] = []


_patches = _Patches()


@contextlib.contextmanager
def swapped(apply: Callable[[], None], undo: Callable[[], None]) -> Iterator[None]:
    """Call `apply` on entry and `undo` on exit, and record the pair so that `patches_from_now` can suspend it."""
    apply()
    _patches.open.append(pair := (apply, undo))
    try:
        yield
    finally:
        _patches.open.remove(pair)
        undo()


def patches_from_now() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Return a function whose context manager suspends the temporary patches that this thread makes after this call."""
    count = len(_patches.open)

    @contextlib.contextmanager
    def undone() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for apply, undo in _patches.open[count:][::-1]:
                undo()
                stack.callback(apply)
            yield

    return undone


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a class, module or instance for the duration of the block."""
    undo = functools.partial(setattr, owner, name, vars(owner)[name]) if name in vars(owner) else None
    with swapped(functools.partial(setattr, owner, name, value), undo or functools.partial(delattr, owner, name)):
        yield


@contextlib.contextmanager
def all_replaced(*changes: tuple[Any, str, Any]) -> Iterator[None]:
    """Apply `replaced` to each `(owner, name, value)` for the duration of the block."""
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(replaced(*change))
        yield


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Permanently wrap the function `owner.name`, so that each call runs `wrapper(original, *args, **kwargs)`."""
    usual = getattr(owner, name)
    setattr(owner, name, functools.wraps(usual)(lambda *args, **kwargs: wrapper(usual, *args, **kwargs)))
