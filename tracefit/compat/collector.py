"""Works around CPython's cycle collector, which rescans all of torch's objects while many new ones are created."""

import contextlib
import gc
from collections.abc import Iterator

_NEW_OBJECTS = 500_000


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """Raise the collector's first threshold in this block. A threshold of 0, which turns collection off, is kept."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _NEW_OBJECTS))
    try:
        yield
    finally:
        gc.set_threshold(*usual)
