"""Stores: one interface to read and write the mutable parts of Python objects, be they items, elements or fields."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from tracefit.state.watch.classes import EagerType

Contents = dict[Any, Any]
REGISTRIES = ("_parameters", "_buffers", "_modules")


class Absent(Enum):
    """The marker, in a dict of changes, for a key that was deleted."""

    KEY = 0


@dataclass(slots=True)
class Items:
    """A store for the items of a dict, or just for the keys in `names`."""

    target: Any
    names: Iterable[str] | None = None

    def read(self) -> Contents:
        """A shallow copy of the items, without the `type` that a capture may have put into a module's globals."""
        if self.names is None:
            return dict(self._base().items(self.target))
        contents = {name: self.target[name] for name in self.names if name in self.target}
        if contents.get("type") is EagerType:  # A capture has put it there.
            del contents["type"]
        return contents

    def write(self, changes: Contents) -> None:
        """Set or delete the keys in `changes`, bypassing the methods of a dict subclass."""
        for key, value in changes.items():
            if value is not Absent.KEY:
                self._base().__setitem__(self.target, key, value)
            elif key in self.target:
                self._base().__delitem__(self.target, key)

    def _base(self) -> Any:
        # A subclass's own methods may mirror a write into attributes, which are a store of their own.
        return OrderedDict if isinstance(self.target, OrderedDict) else dict


@dataclass(slots=True)
class Elements:
    """A store for the elements of a list, deque or set."""

    target: Any

    def read(self) -> Contents:
        """The elements by their position."""
        return dict(enumerate(self.target))

    def write(self, changes: Contents) -> None:
        """Refill the container in place, with `changes` applied by position."""
        if not changes:  # Filling a set anew can change its order.
            return
        values = [value for value in (self.read() | changes).values() if value is not Absent.KEY]
        self.target.clear()
        (self.target.update if isinstance(self.target, set) else self.target.extend)(values)


@dataclass(slots=True)
class Fields:
    """A store for attributes that no writable dict holds: slots, a closure's cell, a class's own attributes."""

    target: Any
    names: Iterable[str]

    def read(self) -> Contents:
        """The values of those of `names` that are set."""
        if isinstance(self.target, type):
            return Items(vars(self.target), self.names).read()
        contents = {}
        for name in self.names:
            try:
                contents[name] = object.__getattribute__(self.target, name)
            except (AttributeError, ValueError):  # An empty cell raises ValueError.
                continue
        return contents

    def write(self, changes: Contents) -> None:
        """Set or delete the attributes in `changes`, bypassing the target's own `__setattr__` and `__delattr__`."""
        base: Any = type if isinstance(self.target, type) else object
        for name, value in changes.items():
            if value is Absent.KEY:
                base.__delattr__(self.target, name)
            else:
                base.__setattr__(self.target, name, value)


Store = Items | Elements | Fields


def join(parent: str, key: Any) -> str:
    """The path, for messages, of the value under `key` in the object at `parent`, such as `self.layers[0]`."""
    if key in REGISTRIES or key == "cell_contents":
        return parent
    if isinstance(key, str):
        return f"{parent}.{key}" if parent not in ("", "kwargs") else key
    return f"{parent}[{key if isinstance(key, int) else '...'}]"


def changes_between(before: Contents, after: Contents) -> Contents:
    """The changes that turn `before` into `after`, by identity. A deleted key has the value `Absent.KEY`."""
    changes = {key: value for key, value in after.items() if before.get(key, Absent.KEY) is not value}
    return changes | dict.fromkeys(before.keys() - after.keys(), Absent.KEY)
