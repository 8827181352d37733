"""The Python state that an opaque call finds in the forward pass, and must find again if it is recomputed."""

import contextlib
import random
from collections.abc import Iterator, Sequence

import numpy

from tracefit.state.stores import Store, changes_between


class PythonSnapshot:
    """The contents of some stores, and the states of Python's and NumPy's generators, before an opaque call."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores, self._contents = stores, [each.read() for each in stores]
        self._random, self._numpy = random.getstate(), numpy.random.get_state()
        self.is_past = False  # The call has run once.

    def put_back(self) -> None:
        """Restore the stores and the generators to the snapshot."""
        for store, contents in zip(self._stores, self._contents, strict=True):
            if changes := changes_between(store.read(), contents):
                store.write(changes)
        random.setstate(self._random)
        numpy.random.set_state(self._numpy)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A context for one run of the call. The first run's changes stay.

        A later run, which is a recomputation, starts from the snapshot and leaves nothing behind.
        """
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
