"""Everything that a call can depend on, found by walking the objects that its code can reach.

The walk starts at the model and the arguments. It follows containers and attributes and, in the user's own code,
closures, globals and class attributes. Two calls whose `key`s are equal differ at most in their tensors' sizes and
values, and have the same tensors and objects at the same positions.
"""

import argparse
import contextlib
import copyreg
import functools
import itertools
import os
import sys
import threading
import weakref
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from enum import Enum
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch import nn

from tracefit.capture.code import is_users_file, is_users_module, names_in
from tracefit.capture.signature import global_hooks, tensor_signature
from tracefit.capture.stores import Contents, Elements, Fields, Items, Store, changes_between
from tracefit.capture.tree import REGISTRIES, Tree, is_plain_module

_CALLED_BY_PYTHON = ("__call__", "__getattr__", "__getitem__")
_OWN_TOKENS = frozenset({type(None), bool, str})
_CONTAINERS = frozenset({dict, OrderedDict, set})
_PLAIN_HOLDERS = (nn.Module, SimpleNamespace, argparse.Namespace, UserDict, UserList, threading.local)
_TORCH_HOLDERS = ("torch.nn.", "torch.distributions.", "torch.ao.", "torch.optim.")


@functools.lru_cache(maxsize=4096)
def holds_state(cls: type) -> bool:
    """Whether to look inside instances. Loggers, locks and process groups count by identity instead."""
    if issubclass(cls, (*_PLAIN_HOLDERS, dict, list, set, deque)) or cls.__module__.startswith(_TORCH_HOLDERS):
        return True
    if issubclass(cls, Enum | type) or not (cls.__dictoffset__ or _slots(cls)):
        return False
    return cls.__module__.partition(".")[0] not in {*sys.stdlib_module_names, "torch", "thunder", "tracefit", "numpy"}


class _Kind(Enum):
    """The classes that fill most of a model, and need few questions."""

    DICT = 0
    TENSOR = 1
    FUNCTION = 2
    OTHER = 3


@functools.lru_cache(maxsize=4096)
def _kind_of(cls: type) -> _Kind:
    if cls is dict or cls is OrderedDict:
        return _Kind.DICT
    return _Kind.TENSOR if issubclass(cls, torch.Tensor) else _Kind.FUNCTION if cls is FunctionType else _Kind.OTHER


def _slots(cls: type) -> list[str]:
    return copyreg._slotnames(cls)  # type: ignore[attr-defined]


class _Identity:
    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


class State:
    """`attributes` limits the walk to module attributes of these names; None follows all of them.

    Without `code`, the walk only looks for the tensors that the roots hold, and its `key` means nothing.
    With `attributes` it serves a guard and runs before every call. So empty containers get no store, and the modules
    are found by a `tree`, which may be an earlier walk's. Such a walk cannot `substitute` or restore.
    """

    def __init__(
        self,
        roots: dict[str, Any],
        attributes: tuple[str, ...] | None = None,
        *,
        code: bool = True,
        tree: Tree | None = None,
    ) -> None:
        self._follows_code, self._watches_empty = code, code and attributes is None
        self.tensors: list[torch.Tensor] = []
        self.tensor_paths: list[str] = []
        self.objects: list[Any] = []
        self.stores: list[Store] = []
        self.store_paths: list[str] = []
        self.contents: list[Contents] = []
        self.key: list[dict[Any, Any]] = []
        self.position: dict[int, int] = {}
        self._attributes = attributes
        self._followed: set[tuple[int, str]] = set()
        # The user's classes and Python modules can be read by any name that the user's code mentions.
        self._namespaces: dict[type | ModuleType, None] = {}
        self._mentioned: dict[str, None] = {}
        self.arrays: list[tuple[str, numpy.ndarray]] = []

        self.tree: Tree | None = None

        if attributes is not None and is_plain_module(roots["self"]):
            self._start_from_tree(roots["self"], attributes, tree)
        self._add(Items(roots), "")
        if code and any(global_hooks()):
            self._add(Items({"hooks": global_hooks()}), "the global module")
        token = self._token
        for store, path in zip(self.stores, self.store_paths, strict=True):  # Both grow as the loop runs.
            contents = store.read()
            self.contents.append(contents)
            tokens = {key: x if type(x) in _OWN_TOKENS else token(x, path, key) for key, x in contents.items()}
            if type(store) is Items and store.names is None and path != "kwargs":
                tokens[Items] = tuple(contents)  # Dicts compare equal in any order, but code can see the order.
            self.key.append(tokens)
        if self.tree is not None:
            self.key[0] = self.tree.key

    def _start_from_tree(self, root: nn.Module, attributes: tuple[str, ...], tree: Tree | None) -> None:
        if (visit := None if tree is None else tree.visit(root)) is None:
            visit = (tree := Tree(root, attributes)).visit(root)
        assert visit is not None and tree is not None
        self.tree, self.objects = tree, visit.objects
        self.position = dict(zip(map(id, visit.objects), itertools.count()))
        if len(self.position) < len(self.objects):
            visit.leaves["what modules share"] = tuple(self.position[id(each)] for each in self.objects)
        self._add(Items({}), "")  # Its place in the key is the tree's.
        self._add(Items(visit.leaves), "")
        for each in tree.users_classes:
            self._class(each, attributes)

    def _add(self, store: Store, path: str) -> None:
        self.stores.append(store)
        self.store_paths.append(path)

    def _is_new(self, value: object) -> bool:
        if id(value) in self.position:
            return False
        self.position[id(value)] = len(self.objects)
        self.objects.append(value)
        return True

    def _token(self, value: Any, parent: str, key: Any) -> Any:
        cls: Any = type(value)
        if cls in _OWN_TOKENS:
            return value
        if cls is int:
            return cls, value
        if cls is float:
            return cls, value.hex()
        if (identity := id(value)) in self.position:
            return self.position[identity], None
        if cls in _CONTAINERS and not value and not self._watches_empty:  # Each module has a dozen, for hooks.
            self.position[identity] = len(self.objects)
            self.objects.append(value)
            return cls, ()

        path, kind = join(parent, key), _kind_of(cls)
        if kind is _Kind.OTHER:
            if isinstance(value, tuple):
                return cls, *(self._token(item, path, index) for index, item in enumerate(value))
            if (parts := _parts(value)) is not None:
                return cls, *(self._token(part, parent, key) for part in parts)
            if isinstance(value, numpy.ndarray | numpy.generic):
                self.arrays += [(path, value)] if isinstance(value, numpy.ndarray) else []
                return cls, value.dtype, value.shape, value.tobytes()
            if _is_constant(value):
                return cls, value

        self.position[identity] = len(self.objects)
        self.objects.append(value)
        if kind is _Kind.DICT:
            self._add(Items(value), path)
            return cls
        if kind is _Kind.TENSOR:
            self.tensors.append(value)
            self.tensor_paths.append(path)
            if vars(value):
                self._add_dict(vars(value), None, path)
            return tensor_signature(value)
        if kind is _Kind.FUNCTION:
            return self._function(value, path)
        if isinstance(value, type):
            self._class(value, None)
        elif isinstance(value, ModuleType):
            self._namespace(value)
        elif holds_state(cls):
            self._instance(value, path)
            return cls
        return _Identity(value)

    def _add_dict(self, target: dict[str, Any], names: Iterable[str] | None, path: str) -> None:
        self._is_new(target)
        self._add(Items(target, names), path)

    def _instance(self, value: Any, path: str) -> None:
        cls = type(value)
        if isinstance(value, dict):
            self._add(Items(value), path)
        elif isinstance(value, list | set | deque):
            self._add(Elements(value), path)
        if cls.__module__ in ("builtins", "collections") and not isinstance(value, _PLAIN_HOLDERS):
            return
        names = self._attributes if isinstance(value, nn.Module) else None
        if cls.__dictoffset__ or isinstance(value, threading.local):
            self._add_dict(vars(value), names, path)
        if slots := _slots(cls):
            self._add(Fields(value, slots), path)
        if (id(cls), "") not in self._followed:
            self._followed.add((id(cls), ""))
            self._class(cls, names)

    def _class(self, cls: type, names: Iterable[str] | None) -> None:
        for base in cls.__mro__:
            if not is_users_module(base.__module__):
                # Replacing a library module's forward is common enough to watch for.
                wanted: Iterable[str] = ("forward",) if issubclass(base, nn.Module) else ()
            elif names is None:
                wanted = (*(name for name in vars(base) if not name.startswith(("__", "_abc_"))), *_CALLED_BY_PYTHON)
            else:
                wanted = (*names, *_CALLED_BY_PYTHON)
            if new := self._not_followed(base, wanted):
                self._add(Fields(base, new), base.__name__)
            self._namespace(base)

    def _function(self, function: FunctionType, path: str) -> Any:
        code = function.__code__
        if not (self._follows_code and is_users_file(code.co_filename)):
            return _Identity(function), self._token(getattr(function, "__wrapped__", None), path, "__wrapped__")

        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and self._is_new(cell):
                self._add(Fields(cell, ("cell_contents",)), name)
        names = names_in(code)
        if new := self._not_followed(function.__globals__, names.globals):
            self._add_dict(function.__globals__, new, "")
        if new := [name for name in names.mentioned if name not in self._mentioned]:
            self._mentioned.update(dict.fromkeys(new))
            for owner in self._namespaces:
                self._follow(owner, new)
        modules = tuple(sys.modules.get(name) for name in names.modules(function.__globals__.get("__package__")))
        environment = tuple(map(os.environ.get, names.environment))
        return (
            code,
            environment,
            self._token((function.__defaults__, function.__kwdefaults__, modules), path, "defaults"),
            self._token(vars(function) or None, path, "__dict__"),
        )

    def _namespace(self, owner: type | ModuleType) -> None:
        name = owner.__module__ if isinstance(owner, type) else owner.__name__
        if self._follows_code and owner not in self._namespaces and is_users_module(name):
            self._namespaces[owner] = None
            self._follow(owner, self._mentioned)

    def _follow(self, owner: type | ModuleType, names: Iterable[str]) -> None:
        present = (name for name in names if name in vars(owner) and not name.startswith("__"))
        if isinstance(owner, type):
            if new := self._not_followed(owner, present):
                self._add(Fields(owner, new), owner.__name__)
        elif new := self._not_followed(vars(owner), present):
            self._add_dict(vars(owner), new, owner.__name__)

    def _not_followed(self, owner: object, names: Iterable[str]) -> list[str]:
        new = [name for name in dict.fromkeys(names) if (id(owner), name) not in self._followed]
        self._followed.update((id(owner), name) for name in new)
        return new

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Afterwards, everything holds again what the walk found in it."""
        try:
            yield
        finally:
            for store, contents in zip(self.stores, self.contents, strict=True):
                if changes := changes_between(store.read(), contents):
                    store.write(changes)

    def substitute(self, new: Callable[[Any], Any], kind: Any = torch.Tensor) -> None:
        """Put `new(tensor)` wherever a tensor, or an instance of another `kind`, was found."""
        for store, contents in zip(self.stores, self.contents, strict=True):
            mapped = {key: map_tensors(new, value, kind) for key, value in contents.items()}
            if changes := {key: value for key, value in mapped.items() if value is not contents[key]}:
                store.write(changes)


def join(parent: str, key: Any) -> str:
    if key in REGISTRIES or key == "cell_contents":
        return parent
    if isinstance(key, str):
        return f"{parent}.{key}" if parent not in ("", "kwargs") else key
    return f"{parent}[{key if isinstance(key, int) else '...'}]"


def _is_constant(value: Any) -> bool:
    """A dtype, a device, a path, a range: immutable, and equal by value."""
    cls: Any = type(value)
    return (
        isinstance(value, Hashable)
        and cls.__eq__ is not object.__eq__
        and not (isinstance(value, torch.Tensor) or holds_state(cls))
    )


def _parts(value: Any) -> tuple[Any, ...] | None:
    """What an immutable wrapper is made of."""
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if type(value) is weakref.ref:
        return (value(),)
    if isinstance(value, ContextVar):
        return (value.get(None),)
    return None


def map_tensors(new: Callable[[Any], Any], value: Any, kind: Any = torch.Tensor) -> Any:
    if isinstance(value, kind):
        return new(value)
    if type(value) is weakref.ref and isinstance(target := value(), kind):
        return weakref.ref(new(target))
    if isinstance(value, functools.partial):
        args = map_tensors(new, value.args, kind)
        return value if args is value.args else functools.partial(value.func, *args, **value.keywords)
    if isinstance(value, tuple):
        items = [map_tensors(new, item, kind) for item in value]
        if any(item is not old for item, old in zip(items, value, strict=True)):
            return getattr(type(value), "_make", type(value))(items)
    return value
