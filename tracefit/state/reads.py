"""A guard on the values that a capture was seen to read in places where a `State` does not look.

Those places are the globals of any code, and the insides of objects of any class. An attribute counts if code that ran
names it. Nothing here is swapped for a fake tensor or written back, so everything is compared by identity.
"""

import builtins
import contextlib
import functools
import gc
import os
import re
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from operator import getitem
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy
import torch

from tracefit.state import natives
from tracefit.state.checks import PLAIN, Checks, Read
from tracefit.state.code import Author, author_of, author_of_module, names_in
from tracefit.state.kinds import has_dict, holds_state, is_constant, parts_of
from tracefit.state.stores import Fields, Store, join
from tracefit.state.walk import State

_CONTAINERS = dict, list, set, deque
_CACHED = type(functools.cache(id))
_UNNAMED = {"args", "kwargs", "defaults"}  # What lies under these reaches code by the name of a parameter.
_MOST_ITEMS = 256  # A library's larger tables are registries. Their entries are compared, and not looked into.
# Objects from these packages have no state that their methods could return, or the check of generators covers it.
_STATELESS = "thread.", "re.", "regex.", "struct.", "random.", "numpy.", "optree.", "pydantic_core.", "contextvars."


class Reached(NamedTuple):
    """A store that a function can reach. Its target is known by its id, since it may hold fake tensors."""

    kind: Any
    identity: int
    names: tuple[str, ...] | None
    is_by_user: bool

    @classmethod
    def of(cls, store: Store, is_by_user: bool) -> "Reached":
        """Describe a store without keeping its target alive. `is_by_user` says that the user's code reaches it."""
        names = getattr(store, "names", None)
        return cls(type(store), id(store.target), None if names is None else tuple(names), is_by_user)


@dataclass
class Reads:
    """What a capture was seen to run and to read.

    All keys that are numbers are object ids. In a set of names, None stands for all names.
    """

    functions: dict[int, tuple[CodeType, dict[str, Any]]] = field(default_factory=dict)  # Each with its globals.
    helpers: dict[int, CodeType] = field(default_factory=dict)  # The standard library code that they called.
    asked: dict[int, tuple[dict[str, Any], set[Any]]] = field(default_factory=dict)  # Names looked up in modules.
    variables: set[str | None] = field(default_factory=set)
    getters: dict[str, Any] = field(default_factory=dict)  # The functions that read global settings.
    receivers: dict[int, str] = field(default_factory=dict)  # The name of a native method that was called on each.
    changed: set[int] = field(default_factory=set)  # The targets of the stores that a library's function has changed.
    in_backward: dict[Reached, Any] = field(default_factory=dict)  # With the target, if no guard can supply it.

    def names_read_from(self, namespace: dict[str, Any]) -> set[Any]:
        """The mutable set of the names that code has looked up in a module's namespace."""
        return self.asked.setdefault(id(namespace), (namespace, set()))[1]

    def names(self) -> set[str]:
        """Every name that the code that ran mentions, including string constants that could be attribute names."""
        code = (*(each for each, _ in self.functions.values()), *self.helpers.values())
        return {name for each in code for name in (*names_in(each).mentioned, *names_in(each).strings)}

    def naming(self, name: str) -> list[CodeType]:
        """The functions that ran and have this name in their code. If the user's are among them, only those."""
        found = [x for x, _ in self.functions.values() if name in (*x.co_names, *x.co_freevars, *x.co_consts)]
        return [each for each in found if author_of(each.co_filename) is Author.USER] or found


class ReadGuard:
    """A guard that the values which a capture read outside its `State` have not changed.

    It holds the values as the capture left them, so it proves nothing yet if the capture `may_have_written` to them.

    `unseen` has the uses of native code that it cannot check, each with the name by which code can reach it. `owners`
    are the dicts, containers, classes and objects in which it compares something, by their ids.
    """

    def __init__(self, reads: Reads, state: State) -> None:
        walk = _Walk(reads, state)
        self._all, self._parts, self.owners, self.unseen = walk.all, walk.parts, walk.owners, walk.unseen
        foreign = (reads.changed & self.owners.keys()) - state.position.keys()
        self.may_have_written = walk.sees_foreign_state or bool(foreign)

    def failure_reason(self) -> str | None:
        """The path of a value that has changed since the capture, or None if the guard passes."""
        return None if self._all.hold() else next((x for x, own in self._parts.items() if not own.hold()), "a setting")


def _called(function: Callable[[], Any], _: None) -> Any:
    return function()


def _names_in(fields: Fields, _: None) -> tuple[str, ...]:
    return tuple(sorted(fields.read()))


def _bytes(value: Any, _: None) -> bytes:
    with memoryview(value) as view:
        return view.tobytes()


class _Walk:
    """The walk that builds a `ReadGuard`'s checks, both all together and in `parts` by path.

    The user's objects are walked first. Their side ends where the walk enters a library's namespace.
    """

    def __init__(self, reads: Reads, state: State) -> None:
        self.all, self.parts = Checks(), dict[str, Checks]()
        self.owners, self.unseen, self.sees_foreign_state = dict[int, Any](), dict[str, str](), False
        self._reads, self._state, self._names = reads, state, reads.names()
        self._seen: dict[int, object] = {id(sys.modules): None, id(os.environ): None}
        self._seen |= {id(array): array for _, array in state.arrays}
        self._places, self._in_modules = set[tuple[int, str]](), set[str]()
        users = [code for code, _ in reads.functions.values() if author_of(code.co_filename) is Author.USER]
        self._users_strings = {name for code in users for name in names_in(code).strings}
        self._users_names = self._users_strings.union(*(names_in(code).mentioned for code in users))
        self._computes_names = any("getattr" in x.co_names and {"type", "__class__"} & {*x.co_names} for x in users)
        self._pending: dict[bool, list[tuple[Any, str]]] = {True: [], False: []}

        for path, contents in zip(state.store_paths, state.contents, strict=True):
            self._pending[True] += ((x, join(path, key)) for key, x in contents.items() if type(x) not in PLAIN)
        for code, namespace in reads.functions.values():
            self._is_users = author_of(code.co_filename) is Author.USER
            self._namespace(namespace, namespace, names := names_in(code).globals, "")
            added = (x for x in names if not isinstance(vars(builtins).get(x), type | BuiltinFunctionType))
            self._namespace(builtins, vars(builtins), (x for x in added if x not in namespace), "")
            for name in filter(sys.modules.__contains__, names_in(code).modules(namespace.get("__package__"))):
                if author_of_module(name) is Author.LIBRARY and isinstance(module := sys.modules[name], ModuleType):
                    self._namespace(vars(module), vars(module), names_in(code).mentioned, name)
        self._is_users = True
        for namespace, asked in reads.asked.values():
            path = str(namespace.get("__name__"))
            self._namespace(namespace, namespace, [*namespace] if None in asked else sorted(asked), path)
            self._check(path, Checks.absent, namespace, asked - namespace.keys())
            if None in asked:
                self._check(path, Checks.same_length, namespace)
        self._own(os.environ)
        for variable in reads.variables:
            self._variable(variable)
        for name, getter in reads.getters.items():
            self._getter(name, getter)
        rest = [(each, type(each).__name__) for each in state.objects]  # Last, since these have no path.
        for is_users, pending in (True, self._pending[True]), (True, rest), (False, self._pending[False]):
            self._pending[is_users] = pending
            self._is_users = is_users
            for value, path in pending:  # It grows as the loop runs.
                if id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._look_into(value, path)

    def _check(self, path: str, add: Callable[..., Any], *args: Any) -> None:
        add(self.all, *args)
        add(self.parts.setdefault(path, Checks()), *args)

    def _own(self, *owners: Any) -> None:
        """Record objects in which the guard compares something.

        They must never be objects that the walk itself has made, which could reuse the id of one that died with the
        capture.
        """
        self.owners.update((id(each), each) for each in owners)

    def _follow(self, value: Any, path: str) -> None:
        if type(value) not in PLAIN:
            self._pending[self._is_users].append((value, path))

    def _place(self, read: Read, owner: Any, name: Any, path: str) -> None:
        if isinstance(value := read(owner, name), torch.Tensor | torch.nn.Module):  # Too heavy to keep alive.
            held = weakref.ref(value)
            self._check(path, Checks.same, _called, lambda: read(owner, name) is held(), None, True)
        else:
            self._check(path, Checks.same, read, owner, name, value)
        self._follow(value, path)

    def _variable(self, name: str | None) -> None:
        if name is None:
            self._place(_called, lambda: repr(os.environ), None, "the environment")
        else:
            self._check(f"the environment variable {name}", Checks.same_variable, name)

    def _getter(self, name: str, getter: Any) -> None:
        try:
            is_plain = type(getter()) in PLAIN
        except (TypeError, RuntimeError, AssertionError):  # It takes arguments, or needs a device.
            return
        if is_plain:
            self._place(_called, getter, None, name)

    def _namespace(self, owner: Any, contents: Mapping[str, Any], names: Iterable[str], path: str) -> None:
        known = self._state.lookups.namespaces.get(id(owner))
        for name in names:
            if name in contents and (id(owner), name) not in self._places and not name.startswith("__"):
                self._places.add((id(owner), name))
                self._in_modules.update([join(path, name)] * ("__builtins__" in contents or "__spec__" in contents))
                if known and (known.is_whole or name in known.names):
                    self._follow(contents[name], join(path, name))
                else:
                    self._own(owner, *[contents] * (type(contents) is dict))
                    self._place(getitem, contents, name, join(path, name))

    def _named_in(self, contents: Mapping[str, Any]) -> list[str]:
        return sorted(self._names.intersection(contents))

    def _look_into(self, value: Any, path: str) -> None:
        cls: Any = type(value)
        is_known = id(value) in self._state.position
        if issubclass(cls, type) and self._is_named_by_user(path):
            self._note_unseen(natives.unseen_use_of_class(value, self._users_names), path)
        if issubclass(cls, type | ModuleType):
            return self._class(value) if issubclass(cls, type) else self._module(value)
        self._follow(cls, path)
        if isinstance(value, torch.Tensor):
            if not (is_known or value.is_inference()):
                self._place(getattr, value, "_version", path)
        elif cls is FunctionType:
            self._function(value, path)
        elif isinstance(value, ContextVar):
            self._place(ContextVar.get, value, None, path) if not self._is_users else None
        elif (parts := value if isinstance(value, tuple | frozenset) else parts_of(value)) is not None:
            if cls is functools.partial and type(value.func) is BuiltinFunctionType:
                self._note_unseen(None if natives.is_understood(name := natives.name_of(value.func)) else name, path)
            for part in parts:
                self._follow(part, path)
        elif cls in (BuiltinFunctionType, MethodWrapperType):
            if (
                cls is BuiltinFunctionType
                and self._is_mapped(path)
                and not natives.is_understood(x := natives.name_of(value))
            ):
                self._note_unseen(x, path)
            self._follow(None if isinstance(value.__self__, ModuleType) else value.__self__, path)
        elif cls is _CACHED:
            self._cache(value, path)
        elif isinstance(value, torch.nn.Module) and is_known:
            pass
        elif is_known and holds_state(cls):
            for inner in (*_items_of(value), *getattr(value, "__dict__", {}).values()):
                self._follow(inner, path)
            self._buffer(value, path)
            self._fields(value, path, GetSetDescriptorType)
            self._note_unseen(natives.unseen_use_of(value, self._names), path)
        elif not is_constant(value):
            self._instance(value, path)

    def _is_named_by_user(self, path: str) -> bool:
        """Whether the path ends in a global, or a module's attribute, that the user's own code names."""
        return path.rpartition(".")[2] in self._users_names and path in self._in_modules

    def _is_mapped(self, path: str) -> bool:
        """Whether the user's code names the path's function beside one such as `map`, which would call it from C."""
        users = self._reads.naming(path.rpartition(".")[2]) if self._is_named_by_user(path) else ()
        return any(not {"map", "filter", "starmap", "iter"}.isdisjoint(each.co_names) for each in users)

    def _note_unseen(self, use: str | None, path: str) -> None:
        """Record a use of native code that no guard can check.

        It is left out if no code that ran names the object, since the walk then only reached it by going through all of
        its holder.
        """
        words = re.findall(r"[^\W\d]\w*", path) if use is not None else []
        if use is not None and words and (self._reads.naming(words[-1]) or {words[0], words[-1]} & _UNNAMED):
            self.unseen.setdefault(words[-1], use)

    def _class(self, cls: type) -> None:
        is_users = self._is_users
        for base in cls.__mro__:
            is_layer = issubclass(base, torch.nn.Module) and base is not torch.nn.Module
            if (author := author_of_module(base.__module__)) in (Author.USER, Author.LIBRARY) or is_layer:
                if (id(base), "") in self._places:
                    continue
                self._places.add((id(base), ""))
                self._is_users, contents = is_users and author is Author.USER, vars(base)
                names = [*contents] if self._is_users and self._computes_names else self._named_in(contents)
                self._namespace(base, contents, names, base.__name__)
                for name, member in contents.items():  # Python calls these without their names.
                    if name.startswith("__") and id(getattr(member, "__code__", None)) in self._reads.functions:
                        self._place(getitem, contents, name, join(base.__name__, name))
                self._check(base.__name__, Checks.same_length, contents)
        self._is_users = is_users

    def _module(self, module: ModuleType) -> None:
        """Guard the attributes of a Python module that the code names.

        The user's modules are skipped, since the names that were looked up in them are known exactly.
        """
        contents, is_users = vars(module), self._is_users
        author = author_of_module(name := str(contents.get("__name__")))
        if author is not Author.USER and (is_users or author is not Author.PYTHON):
            self._is_users = False
            self._namespace(contents, contents, self._named_in(contents), name)
            self._check(name, Checks.absent, contents, self._users_strings - contents.keys() if is_users else set())
            self._settings(module, name)
            self._is_users = is_users

    def _function(self, function: FunctionType, path: str) -> None:
        code = function.__code__
        if (id(code) in self._reads.functions or id(code) in self._reads.helpers) and not (
            code in self._state.lookups.code and self._is_users
        ):
            is_users, self._is_users = self._is_users, author_of(code.co_filename) is Author.USER and self._is_users
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if name != "__class__" and Fields(cell, ("cell_contents",)).read():
                    self._own(cell)
                    self._place(getattr, cell, "cell_contents", name)
            for name in ("__defaults__", "__kwdefaults__") if self._is_users else ():
                self._place(getattr, function, name, join(path, "defaults"))
            self._is_users = is_users
        elif id(code) in self._reads.functions:
            self._follow((function.__defaults__, *(function.__kwdefaults__ or {}).values()), join(path, "defaults"))
        self._follow(vars(function).get("__wrapped__"), path)

    def _cache(self, cached: Any, path: str) -> None:
        """Guard that the entries of a `functools` cache stay. New entries change no result."""
        tables = (each for each in gc.get_referents(cached) if type(each) is dict and each is not vars(cached))
        for table in tables:
            for key in list(table)[-_MOST_ITEMS:]:
                self._place(getitem, table, key, f"the cache of {path}")
        self._follow(cached.__wrapped__, path)

    def _instance(self, value: Any, path: str) -> None:
        cls, count = type(value), len(self.all)
        if isinstance(value, _CONTAINERS):
            self._container(value, path)
        elif isinstance(value, numpy.ndarray):
            self._check(path, Checks.same, _called, value.tobytes, None, value.tobytes())
            self._follow(tuple(value.ravel().tolist()) if value.dtype.hasobject else None, path)
        elif not (self._buffer(value, path) or cls.__dictoffset__):  # A view of a dict, for one.
            for inner in gc.get_referents(value) if hasattr(cls, "__iter__") else ():
                self._follow(inner, path)
        if has_dict(cls):
            contents = object.__getattribute__(value, "__dict__")
            self._namespace(value, contents, self._named_in(contents), path)
        elif cls.__dictoffset__:  # Only asking shows which attributes it has.
            fields = Fields(value, self._users_names.difference(dir(cls)))
            self._check(path, Checks.same, _names_in, fields, None, _names_in(fields, None))
            for name in _names_in(fields, None):
                self._place(object.__getattribute__, value, name, join(path, name))
        self._fields(value, path, MemberDescriptorType | GetSetDescriptorType)
        self._settings(value, path)
        if self._is_users and author_of_module(cls.__module__) is not Author.FRAMEWORK and cls.__module__ != "_thread":
            self.sees_foreign_state |= len(self.all) > count and id(value) in self._state.position
        if callable(value) or not (isinstance(value, (*_CONTAINERS, numpy.ndarray)) or _has_buffer(value)):
            method = self._reads.receivers.get(id(value), "")
            is_stateless = method.startswith(_STATELESS)
            self._note_unseen(
                natives.unseen_use_of(value, self._names) or (None if is_stateless else method or None), path
            )

    def _container(self, value: Any, path: str) -> None:
        self._own(value)
        for view in (dict.keys(value), dict.values(value)) if isinstance(value, dict) else (value,):
            self._check(path, Checks.same_elements, view)
        items = _items_of(value)
        if self._is_users or len(items) <= _MOST_ITEMS:
            for each in items if self._is_users else (x for x in items if not isinstance(x, type | ModuleType)):
                self._follow(each, path)

    def _buffer(self, value: Any, path: str) -> bool:
        if has_buffer := _has_buffer(value):
            self._check(path, Checks.same, _bytes, value, None, _bytes(value, None))
        return has_buffer

    def _fields(self, value: Any, path: str, kind: Any) -> None:
        for base in type(value).__mro__[:-1]:
            for name in self._named_in(vars(base)):
                if isinstance(member := vars(base)[name], kind):
                    self._field(member, value, name, path)

    def _settings(self, owner: Any, path: str) -> None:
        """Guard the settings of a `torch.backends` object that the user's code names, which are computed attributes."""
        if type(owner).__module__.startswith("torch.backends"):
            for name in sorted(self._users_names - vars(owner).keys()):
                with warnings.catch_warnings(action="ignore"), contextlib.suppress(AttributeError, RuntimeError):
                    if type(getattr(owner, name)) in PLAIN:
                        self._place(getattr, owner, name, join(path, name))
                    else:
                        self._follow(getattr(owner, name), join(path, name))

    def _field(self, member: Any, value: Any, name: str, path: str) -> None:
        try:
            one, other = member.__get__(value), member.__get__(value)
        except Exception:  # It is unset, or its object is closed.
            return
        if not name.startswith("__") and (one is other or (type(one) in PLAIN and one == other)):
            self._own(value)
            self._place(type(member).__get__, member, value, join(path, name))


def _items_of(value: Any) -> list[Any]:
    return [*dict.values(value)] if isinstance(value, dict) else [*value] if isinstance(value, _CONTAINERS) else []


def _has_buffer(value: Any) -> bool:
    try:
        memoryview(value).release()
    except (TypeError, ValueError):
        return False
    return True
