"""Everything that a call can depend on, found by walking the objects that its code can reach.

The walk starts at the model and the arguments. It follows containers and attributes and, in the user's own code,
closures, globals and class attributes. Two calls whose `key`s are equal, and for which one `Snapshot` holds, differ at
most in their tensors' sizes and values, and have the same tensors and objects at the same positions.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch import nn

from tracefit.compat.calls import COMPILED_CALL
from tracefit.state.code import is_users_file
from tracefit.state.kinds import Identity, has_attributes, has_dict, holds_state, is_constant, parts_of, slots_of
from tracefit.state.lookups import Lookups
from tracefit.state.signature import global_hooks, tensor_signature
from tracefit.state.snapshot import Snapshot
from tracefit.state.stores import Contents, Elements, Fields, Items, Store, changes_between, join
from tracefit.state.tree import Tree, is_plain_module
from tracefit.state.watch.attributes import ALL_NAMES

_OWN_TOKENS = frozenset({type(None), bool, str})
_CONTAINERS = frozenset({dict, OrderedDict, set})


class _Kind(Enum):
    """The kinds of class that make up most of a model, for which the walk has fast paths."""

    DICT = 0
    TENSOR = 1
    FUNCTION = 2
    OTHER = 3


@functools.lru_cache(maxsize=4096)
def _kind_of(cls: type) -> _Kind:
    if cls is dict or cls is OrderedDict:
        return _Kind.DICT
    return _Kind.TENSOR if issubclass(cls, torch.Tensor) else _Kind.FUNCTION if cls is FunctionType else _Kind.OTHER


class State:
    """The tensors, objects and stores that one walk from `roots` has found, with a `key` that a guard compares.

    `attributes` limits the walk to the module attributes of these names, and None follows all of them. Without `code`,
    the walk only looks for the tensors that the roots hold.

    With `attributes` the walk serves a guard. So empty containers get no store, and the modules are found by a `tree`,
    which may be an earlier walk's. Such a walk cannot `substitute` or restore.

    The walk notes in `lookups` which globals and class attributes the code names, and follows them. Before each call it
    takes them from a `snapshot` instead, and only then can its `key` be compared.
    """

    def __init__(
        self,
        roots: dict[str, Any],
        attributes: tuple[str, ...] | None = None,
        *,
        code: bool = True,
        tree: Tree | None = None,
        lookups: Lookups | None = None,
        snapshot: Snapshot | None = None,
    ) -> None:
        self._follows_code, self._watches_empty = code, code and attributes is None
        self._finds_lookups = snapshot is None
        self.lookups = snapshot.lookups if snapshot else lookups or Lookups(follows_names=code)
        self.tensors: list[torch.Tensor] = []
        self.tensor_paths: list[str] = []
        self.objects: list[Any] = snapshot.objects.copy() if snapshot else []
        self.stores: list[Store] = []
        self.store_paths: list[str] = []
        self.contents: list[Contents] = []
        self.key: list[dict[Any, Any]] = []
        self.position: dict[int, int] = snapshot.position.copy() if snapshot else {}
        self._attributes = attributes
        self.arrays: list[tuple[str, numpy.ndarray]] = []
        self.tree: Tree | None = None
        self.derived: dict[str, int] = {}  # The symbols that follow from this call's values, once a guard has passed.

        if attributes is not None and is_plain_module(roots["self"]):
            self._start_from_tree(roots["self"], attributes, tree)
        self._add(Items(roots), "")
        if code and any(global_hooks()):
            self._add(Items({"hooks": global_hooks()}), "the global module")
        self._walk()
        if snapshot is None:
            while self._add_lookups(self.lookups.late()):
                self._walk()
        elif leaves := snapshot.leaves():
            self._add(Items(leaves), "")
            self._walk()
        if self.tree is not None:
            self.key[0] = self.tree.key
        if attributes is not None and ALL_NAMES in attributes:
            modules = (each for each in self.objects if isinstance(each, nn.Module))
            self.key.append({ALL_NAMES: [vars(each).keys() - {COMPILED_CALL} for each in modules]})

    def follow(self, code: CodeType, its_globals: dict[str, Any]) -> None:
        """Extend the walk to the globals of a function that will run though nothing names it, such as `__enter__`."""
        if code not in self.lookups.code and self._add_lookups(self.lookups.of_function(code, its_globals)):
            self._walk()

    def _walk(self) -> None:
        token = self._token
        pending = zip(self.stores, self.store_paths, strict=True)  # Both grow as the loop runs.
        for store, path in itertools.islice(pending, len(self.key), None):
            contents = store.read()
            self.contents.append(contents)
            tokens = {key: x if type(x) in _OWN_TOKENS else token(x, path, key) for key, x in contents.items()}
            if type(store) is Items and store.names is None and path != "kwargs":
                tokens[Items] = tuple(contents)  # Dicts compare equal in any order, but code can see the order.
            self.key.append(tokens)

    def _start_from_tree(self, root: nn.Module, attributes: tuple[str, ...], tree: Tree | None) -> None:
        if (found := None if tree is None else tree.traverse(root)) is None:
            found = (tree := Tree(root, attributes)).traverse(root)
        assert found is not None and tree is not None
        self.tree = tree
        self.position.update(zip(map(id, found.objects), itertools.count(len(self.objects))))
        self.objects += found.objects
        if len(self.position) < len(self.objects):
            found.leaves["what modules share"] = tuple(self.position[id(each)] for each in self.objects)
        self._add(Items({}), "")  # Its place in the key is the tree's.
        self._add(Items(found.leaves), "")
        for each in tree.users_classes if self._finds_lookups else ():
            self._class(each, attributes)

    def _add(self, store: Store, path: str) -> None:
        self.stores.append(store)
        self.store_paths.append(path)

    def _add_lookups(self, found: list[tuple[Store, str]]) -> bool:
        for store, path in found:
            if isinstance(store, Items):
                self._is_new(store.target)
            self._add(store, path)
        return bool(found)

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
            if (parts := parts_of(value)) is not None:
                return cls, *(self._token(part, parent, key) for part in parts)
            if isinstance(value, numpy.ndarray | numpy.generic):
                self.arrays += [(path, value)] if isinstance(value, numpy.ndarray) else []
                held = tuple(value.ravel().tolist()) if value.dtype.hasobject else None
                return (
                    cls,
                    value.dtype,
                    value.shape,
                    value.tobytes() if held is None else self._token(held, parent, key),
                )
            if is_constant(value):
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
            if self._finds_lookups:
                self.lookups.note_module(value)
        elif holds_state(cls):
            self._instance(value, path)
            return cls
        return Identity(value)

    def _add_dict(self, target: dict[str, Any], names: Iterable[str] | None, path: str) -> None:
        self._is_new(target)
        self._add(Items(target, names), path)

    def _instance(self, value: Any, path: str) -> None:
        cls = type(value)
        if isinstance(value, dict):
            self._add(Items(value), path)
        elif isinstance(value, list | set | deque):
            self._add(Elements(value), path)
        if not has_attributes(cls):
            return
        names = self._attributes if isinstance(value, nn.Module) else None
        if has_dict(cls) or isinstance(value, threading.local):
            self._add_dict(vars(value), names, path)
        if slots := slots_of(cls):
            self._add(Fields(value, slots), path)
        self._class(cls, names)

    def _class(self, cls: type, names: tuple[str, ...] | None) -> None:
        if self._finds_lookups:
            self._add_lookups(self.lookups.of_class(cls, names))

    def _function(self, function: FunctionType, path: str) -> Any:
        code = function.__code__
        if not (self._follows_code and is_users_file(code.co_filename)):
            return Identity(function), self._token(getattr(function, "__wrapped__", None), path, "__wrapped__")

        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and self._is_new(cell):
                self._add(Fields(cell, ("cell_contents",)), name)
        if self._finds_lookups:
            self._add_lookups(self.lookups.of_function(code, function.__globals__))
        return (
            code,
            self.position.get(id(function.__globals__)),
            self._token((function.__defaults__, function.__kwdefaults__), path, "defaults"),
            self._token(vars(function) or None, path, "__dict__"),
        )

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """On leaving the block, put back into every store the contents that the walk found in it."""
        try:
            yield
        finally:
            for store, contents in zip(self.stores[::-1], self.contents[::-1], strict=True):
                if changes := changes_between(store.read(), contents):
                    store.write(changes)

    def substitute(self, new: Callable[[Any], Any], kind: Any = torch.Tensor) -> None:
        """Put `new(tensor)` wherever a tensor, or an instance of another `kind`, was found."""
        for store, contents in zip(self.stores, self.contents, strict=True):
            mapped = {key: map_tensors(new, value, kind) for key, value in contents.items()}
            if changes := {key: value for key, value in mapped.items() if value is not contents[key]}:
                store.write(changes)


def map_tensors(new: Callable[[Any], Any], value: Any, kind: Any = torch.Tensor) -> Any:
    """`value` with `new` applied to each tensor, or each instance of another `kind`, that it is or directly wraps.

    It looks into tuples, weak references and a `partial`'s positional arguments. Mutable containers are stores of their
    own, and are left alone.
    """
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
