"""Python's collector of cycles, which walks all of torch's objects again and again while many new ones are made."""

import contextlib
import gc
from collections.abc import Iterator

_NEW_OBJECTS = 500_000


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """A threshold of 0 says that the program wants none at all."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _NEW_OBJECTS))
    try:
        yield
    finally:
        gc.set_threshold(*usual)
