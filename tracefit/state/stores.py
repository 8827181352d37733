"""One way to read and write the mutable parts of Python objects: items, elements and fields."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from tracefit.state.watch.classes import EagerType

Contents = dict[Any, Any]
REGISTRIES = ("_parameters", "_buffers", "_modules")


class Absent(Enum):
    """In a change: the key was deleted."""

    KEY = 0


@dataclass(slots=True)
class Items:
    """A dict, or just the `names` in it."""

    target: Any
    names: Iterable[str] | None = None

    def read(self) -> Contents:
        if self.names is None:
            return dict(self._base().items(self.target))
        contents = {name: self.target[name] for name in self.names if name in self.target}
        if contents.get("type") is EagerType:  # A capture has lent it.
            del contents["type"]
        return contents

    def write(self, changes: Contents) -> None:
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
    """A list, deque or set."""

    target: Any

    def read(self) -> Contents:
        return dict(enumerate(self.target))

    def write(self, changes: Contents) -> None:
        if not changes:  # Filling a set anew can change its order.
            return
        values = [value for value in (self.read() | changes).values() if value is not Absent.KEY]
        self.target.clear()
        (self.target.update if isinstance(self.target, set) else self.target.extend)(values)


@dataclass(slots=True)
class Fields:
    """Attributes that no writable dict holds: slots, a closure's cell, a class's own attributes."""

    target: Any
    names: Iterable[str]

    def read(self) -> Contents:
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
        base: Any = type if isinstance(self.target, type) else object
        for name, value in changes.items():
            if value is Absent.KEY:
                base.__delattr__(self.target, name)
            else:
                base.__setattr__(self.target, name, value)


Store = Items | Elements | Fields


def join(parent: str, key: Any) -> str:
    """The path by which messages call what lies under `key`."""
    if key in REGISTRIES or key == "cell_contents":
        return parent
    if isinstance(key, str):
        return f"{parent}.{key}" if parent not in ("", "kwargs") else key
    return f"{parent}[{key if isinstance(key, int) else '...'}]"


def changes_between(before: Contents, after: Contents) -> Contents:
    changes = {key: value for key, value in after.items() if before.get(key, Absent.KEY) is not value}
    return changes | dict.fromkeys(before.keys() - after.keys(), Absent.KEY)
