"""The part of a guard's walk that belongs to the code: globals, class attributes, and the settings that they hold.

It seldom changes, so it is described once and then checked by identity, from a flat list. A `Snapshot` holds no tensor
and no module. Those, and whatever leads to one, are its leaves: it reads them anew in each call, for the general walk.
"""

import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from operator import getitem
from types import FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch import nn

from tracefit.state.checks import PLAIN, Checks, Read
from tracefit.state.code import is_users_file, is_users_module
from tracefit.state.kinds import Identity, has_attributes, has_dict, holds_state, is_constant, parts_of, slots_of
from tracefit.state.lookups import Lookups, Namespace, public_names
from tracefit.state.stores import Fields, join

# Each of these is too large to keep alive, or changes in a way that no identity shows.
_LEAVES = (torch.Tensor, nn.Module, numpy.ndarray, numpy.generic, threading.local, ContextVar, weakref.ref, Iterator)
_DEEPEST = 12  # What nests deeper, or in a cycle, is left to the general walk.


class Snapshot:
    """The values that the names in `lookups` had at a capture.

    While the snapshot holds, the same kinds of `objects` are at the same positions.
    """

    def __init__(self, lookups: Lookups) -> None:
        self.lookups = lookups
        self._now = _Description(lookups)

    @property
    def objects(self) -> list[Any]:
        """The objects that the snapshot has numbered, with which the `objects` of a `State` begin."""
        return self._now.objects

    @property
    def position(self) -> dict[int, int]:
        """The index in `objects` of each object, by its id."""
        return self._now.position

    def leaves(self) -> dict[str, Any]:
        """The present values, by path, that the snapshot does not compare and leaves to the general walk."""
        return {path: read(owner, name) for path, (read, owner, name) in self._now.leaves.items()}

    def holds(self) -> bool:
        """Whether nothing has changed. A container or function that is equal but not the same object is a change."""
        return self._now.checks.hold()

    def renew(self) -> bool:
        """Whether everything is at least equal. If so, `holds` checks for the present objects from now on."""
        if self.holds():
            return True
        if is_equal := (now := _Description(self.lookups)).key == self._now.key:
            self._now = now
        return is_equal

    def can_replace(self, other: "Snapshot") -> bool:
        """Whether both snapshots cover the same lookups with equal values, so that cache entries can share one."""
        return self.lookups.reads_the_same(other.lookups) and self._now.key == other._now.key

    def first_difference(self, other: "Snapshot") -> str | None:
        """The path of the first value that differs between the two snapshots, or None if none does."""
        old, new = self._now.key, other._now.key
        return next((path for path in new | old if new.get(path, ...) != old.get(path, ...)), None)

    @property
    def size(self) -> int:
        """How many values `holds` compares."""
        return len(self._now.checks)


class _Description:
    """The result of one walk from `lookups`: a `key` to compare by value, and `checks` to compare by identity.

    It looks into the same things as a `State`, up to the leaves.
    """

    def __init__(self, lookups: Lookups) -> None:
        self.key: dict[str, Any] = {}
        self.objects: list[Any] = []
        self.position: dict[int, int] = {}
        self.leaves: dict[str, tuple[Read, Any, Any]] = {}
        self.checks = Checks()
        self._lookups = lookups
        self._functions: list[tuple[FunctionType, str]] = []
        self._settled: dict[int, tuple[bool, Any]] = {}  # The value is kept, so that its id is not reused.
        self._repeats: dict[str, int] = {}

        for namespace in lookups.namespaces.values():
            self._is_new(namespace.owner)
        for namespace in lookups.namespaces.values():
            self._namespace(namespace)
        for cls in lookups.classes.values():
            self._place(getattr, cls, "__mro__", f"the bases of {cls.__name__}")
        self.checks.absent(sys.modules, lookups.imports.keys() - sys.modules.keys())
        for name in lookups.imports:
            if name in sys.modules and is_users_module(name):
                self._place(getitem, sys.modules, name, name)
        for index, function in enumerate(lookups.unreferenced):
            self._place(getitem, lookups.unreferenced, index, function.__name__)
        for function, path in self._functions:  # It grows as the loop runs.
            self._function(function, path)
        self._settled.clear()

    def _namespace(self, namespace: Namespace) -> None:
        owner, contents = namespace.owner, namespace.contents
        mentioned = self._lookups.mentioned if namespace.is_open else set()
        paths = {name: namespace.path for name in sorted(contents.keys() & mentioned) if not name.startswith("__")}
        paths |= namespace.names
        if isinstance(owner, type):
            self.checks.same_elements(contents.keys())
        else:
            self.checks.absent(contents, (mentioned | paths.keys()).difference(contents))
        for name in public_names(owner) if isinstance(owner, type) and namespace.is_whole else ():
            if name not in paths and self._is_idle_method(method := contents[name]):
                self.checks.same(getitem, contents, name, method)
                self._note(join(namespace.path, name), method.__code__)
            else:
                paths.setdefault(name, namespace.path)
        for name, parent in paths.items():
            if name in contents:
                self._place(getitem, contents, name, join(parent, name))

    def _is_idle_method(self, value: Any) -> bool:
        """Whether this is a function of the user's that did not run, and wraps nothing that could have."""
        if type(value) is not FunctionType or vars(value) or _cells(value):
            return False
        return is_users_file(value.__code__.co_filename) and value.__code__ not in self._lookups.code

    def _function(self, function: FunctionType, path: str) -> None:
        self._place(getattr, function, "__dict__", path)
        self.checks.same(getattr, function, "__code__", function.__code__)
        for name in ("__defaults__", "__kwdefaults__"):
            self._place(getattr, function, name, join(path, "defaults"))
        for name, cell in _cells(function):
            if self._is_new(cell):
                self._place(getattr, cell, "cell_contents", name)
            else:
                self._note(name, self.position[id(cell)])

    def _place(self, read: Read, owner: Any, name: Any, path: str) -> None:
        value = read(owner, name)
        if self._is_settled(value, 0):
            self.checks.same(read, owner, name, value)
            self._note(path, self._token(value, path))
        else:
            self.checks.present(read, owner, name)
            self.leaves[self._note(path, _LEAVES)] = read, owner, name

    def _note(self, path: str, token: Any) -> str:
        unique = path
        while unique in self.key:
            self._repeats[path] = self._repeats.get(path, 1) + 1
            unique = f"{path} ({self._repeats[path]})"
        self.key[unique] = token
        return unique

    def _is_new(self, value: object) -> bool:
        if id(value) in self.position:
            return False
        self.position[id(value)] = len(self.objects)
        self.objects.append(value)
        return True

    def _is_settled(self, value: Any, depth: int) -> bool:
        """Whether identity checks show every change in the value, and it leads to no leaf.

        A leaf behind a function or a class does not count.
        """
        cls = type(value)
        if cls in PLAIN or id(value) in self.position:
            return True
        if id(value) not in self._settled:
            self._settled[id(value)] = False, value
            inner = None if depth > _DEEPEST else _inside(value)
            self._settled[id(value)] = inner is not None and all(self._is_settled(x, depth + 1) for x in inner), value
        return self._settled[id(value)][0]

    def _token(self, value: Any, path: str) -> Any:
        cls: Any = type(value)
        if cls in PLAIN:
            return cls, value.hex() if cls is float else value
        if id(value) in self.position:
            return self.position[id(value)], None
        if isinstance(value, tuple):
            return cls, *(self._token(item, join(path, index)) for index, item in enumerate(value))
        if (parts := parts_of(value)) is not None:
            return cls, *(self._token(part, path) for part in parts)
        if is_constant(value):
            return cls, value

        self._is_new(value)
        if cls is FunctionType and is_users_file(value.__code__.co_filename):
            self._functions.append((value, path))
            return value.__code__, self.position.get(id(value.__globals__))
        if cls is FunctionType and hasattr(value, "__wrapped__"):
            self._place(getattr, value, "__wrapped__", join(path, "__wrapped__"))
        if cls is FunctionType or isinstance(value, type | ModuleType) or not holds_state(cls):
            return Identity(value)
        return self._instance(value, path)

    def _instance(self, value: Any, path: str) -> Any:
        cls = type(value)
        items: Iterable[tuple[Any, Any]] = ()
        if isinstance(value, dict):
            base = _dict_type(value)
            items = list(base.items(value))
            self.checks.same_elements(base.keys(value))
            if items:
                self.checks.same_elements(base.values(value))
        elif isinstance(value, list | set | deque):
            items = list(enumerate(value))
            self.checks.same_elements(value)
        for key, item in items:
            self._note(join(path, key), self._token(item, join(path, key)))
        attributes = None
        if has_attributes(cls):
            self.checks.same(object.__getattribute__, value, "__class__", cls)
            if has_dict(cls):
                self.checks.same(object.__getattribute__, value, "__dict__", vars(value))
                attributes = self._token(vars(value), path)
        return cls, tuple(key for key, _ in items), attributes


def _dict_type(value: dict[Any, Any]) -> Any:
    return OrderedDict if isinstance(value, OrderedDict) else dict


def _cells(function: FunctionType) -> list[tuple[str, Any]]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [(name, cell) for name, cell in cells if name != "__class__"]


def _inside(value: Any) -> Collection[Any] | None:
    """What a value holds, as far as that decides whether it is a leaf. None if it is one in any case."""
    cls: Any = type(value)
    if issubclass(cls, _LEAVES):
        return None
    if cls is FunctionType:
        return () if all(Fields(cell, ("cell_contents",)).read() for _, cell in _cells(value)) else None
    if isinstance(value, tuple):
        return value
    if (parts := parts_of(value)) is not None:
        return parts
    if isinstance(value, type | ModuleType) or not holds_state(cls):
        return ()
    inner = [*_dict_type(value).values(value)] if isinstance(value, dict) else []
    inner += value if isinstance(value, list | set | deque) else ()
    if not has_attributes(cls):
        return inner
    if slots_of(cls) or (has_dict(cls) and vars(value) is not object.__getattribute__(value, "__dict__")):
        return None
    return [*inner, vars(value)] if has_dict(cls) else inner
