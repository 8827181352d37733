"""Replacing an attribute of another library, for the length of a block or for good."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


class _Patches(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[Callable[[], None], Callable[[], None]]] = []


_patches = _Patches()


@contextlib.contextmanager
def swapped(apply: Callable[[], None], undo: Callable[[], None]) -> Iterator[None]:
    apply()
    _patches.open.append(pair := (apply, undo))
    try:
        yield
    finally:
        _patches.open.remove(pair)
        undo()


def patches_from_now() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Gives a block in which the patches that were made after this call are undone."""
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
    """Set an attribute of a class or Python module for the length of the block."""
    undo = functools.partial(setattr, owner, name, vars(owner)[name]) if name in vars(owner) else None
    with swapped(functools.partial(setattr, owner, name, value), undo or functools.partial(delattr, owner, name)):
        yield


@contextlib.contextmanager
def all_replaced(*changes: tuple[Any, str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(replaced(*change))
        yield


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes the function that it replaces, and then that one's arguments."""
    usual = getattr(owner, name)
    setattr(owner, name, functools.wraps(usual)(lambda *args, **kwargs: wrapper(usual, *args, **kwargs)))
