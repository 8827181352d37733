"""The Python state that an opaque call finds in the forward pass, and must find again if it is recomputed."""

import contextlib
import random
from collections.abc import Iterator, Sequence

import numpy

from tracefit.state.stores import Store, changes_between


class PythonSnapshot:
    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores, self._contents = stores, [each.read() for each in stores]
        self._random, self._numpy = random.getstate(), numpy.random.get_state()
        self.is_past = False  # The call has run once.

    def put_back(self) -> None:
        for store, contents in zip(self._stores, self._contents, strict=True):
            if changes := changes_between(store.read(), contents):
                store.write(changes)
        random.setstate(self._random)
        numpy.random.set_state(self._numpy)

    @contextlib.contextmanager
    def visited(self) -> Iterator[None]:
        """The first time, what the block changes stays. Later it leaves nothing behind."""
        if not self.is_past:
            yield
            self.is_past = True
            return
        now = PythonSnapshot(self._stores)
        self.put_back()
        try:
            yield
        finally:
            now.put_back()
