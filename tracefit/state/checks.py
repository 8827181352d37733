"""A flat list of guard checks, most of which say that an attribute or item must still hold the same object."""

import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from operator import is_, is_not
from typing import Any

PLAIN = frozenset({type(None), bool, int, float, str})
_GONE = (KeyError, AttributeError, ValueError)  # An empty cell raises ValueError.
Read = Callable[[Any, Any], Any]


class Checks:
    """A set of conditions on Python objects, which are added one by one and then tested together by `hold`.

    While nothing changes, `hold` loops over them in C.
    """

    def __init__(self) -> None:
        self._places: dict[Read, tuple[list[Any], list[Any], list[Any]]] = {}
        self._views: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._filled: list[Collection[Any]] = []
        self._elements: list[Any] = []
        self._absent: list[tuple[Any, set[str]]] = []
        self._present: list[tuple[Read, Any, Any]] = []
        self._variables: dict[str, str | None] = {}
        self._environment: Any = None

    def __len__(self) -> int:
        return len(self._elements) + sum(len(values) for _, _, values in self._places.values())

    def same(self, read: Read, owner: Any, name: Any, value: Any) -> None:
        """Require that `read(owner, name)` still returns `value`, or an equal number or string."""
        for column, each in zip(self._places.setdefault(read, ([], [], [])), (owner, name, value), strict=True):
            column.append(each)

    def same_elements(self, view: Collection[Any]) -> None:
        """Require that `view`, a container or a live view of one, keeps its present elements in order."""
        self.same_length(view)
        self._filled += [view] if len(view) else []
        self._elements += view

    def same_length(self, view: Collection[Any]) -> None:
        """Require that `view`, a container or a live view of one, keeps its present length."""
        self._views.append(view)
        self._lengths.append(len(view))

    def present(self, read: Read, owner: Any, name: Any) -> None:
        """Require that `read(owner, name)` still finds a value, whichever that is."""
        self._present.append((read, owner, name))

    def absent(self, contents: Mapping[str, Any], names: set[str]) -> None:
        """Require that none of `names` is a key of `contents`."""
        self._absent += [(contents.keys(), names)] if names else []

    def same_variable(self, name: str) -> str | None:
        """Require that an environment variable keeps its value, and return that value, or None if it is unset."""
        return self._variables.setdefault(name, os.environ.get(name))

    def hold(self) -> bool:
        """Whether all the conditions are still true."""
        try:
            for read, (owners, names, values) in self._places.items():
                if not (all(map(is_, map(read, owners, names), values)) or _adopt(map(read, owners, names), values)):
                    return False
            for read, owner, name in self._present:
                read(owner, name)
        except _GONE:
            return False
        elements = functools.partial(itertools.chain.from_iterable, self._filled)
        return (
            [*map(len, self._views)] == self._lengths
            and (all(map(is_, elements(), self._elements)) or _adopt(elements(), self._elements))
            and all(keys.isdisjoint(names) for keys, names in self._absent)
            and (not self._variables or self._environment_holds())
        )

    def _environment_holds(self) -> bool:
        # Comparing the dict behind `os.environ` costs as much as reading two variables.
        if (now := getattr(os.environ, "_data", os.environ)) != self._environment:
            if any(os.environ.get(name) != value for name, value in self._variables.items()):
                return False
            self._environment = dict(now)
        return True


def _adopt(values: Iterable[Any], held: list[Any]) -> bool:
    """Whether `values` equal `held` by `is_equal`. If so, they replace `held`, so that identity suffices next time."""
    now = [*values]
    others = itertools.compress(zip(now, held, strict=True), map(is_not, now, held))
    if are_equal := all(itertools.starmap(is_equal, others)):
        held[:] = now
    return are_equal


def is_equal(one: Any, other: Any) -> bool:
    """Whether two values are the same object, or equal numbers, strings or bytes, alone or in tuples."""
    if (cls := type(one)) is not type(other):
        return False
    if cls is tuple:
        return len(one) == len(other) and all(map(is_equal, one, other))
    return (
        one.hex() == other.hex() if cls is float else one is other or ((cls in PLAIN or cls is bytes) and one == other)
    )
