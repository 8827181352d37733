"""The few stores that one function can reach from its variables, by the names in its code."""

import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch import nn

from tracefit.state.checks import PLAIN
from tracefit.state.code import Author, author_of, author_of_module, names_in
from tracefit.state.kinds import has_dict, parts_of, slots_of
from tracefit.state.stores import Contents, Elements, Fields, Items

_MOST_ITEMS = 64  # A library's larger containers are not looked into.
_COMPUTE_NAMES = frozenset({"getattr", "attrgetter", "vars", "__dict__"})


@dataclass(slots=True)
class Value:
    """A NumPy array or a context variable, wrapped so that it can be read like a store."""

    target: Any

    def read(self) -> Contents:
        """A dict with one entry: the array's bytes, or the variable's present value."""
        is_array = isinstance(self.target, numpy.ndarray)
        return {"a NumPy array": self.target.tobytes()} if is_array else {self.target.name: self.target.get(None)}


def stores_near(values: Iterable[Any], code: CodeType) -> Iterator[Any]:
    """The stores that `code` can reach from `values`, following only the attributes that it names.

    Tensors are skipped. So are `nn.Module`s, whose attributes `AttributeUse` tracks more exactly.
    """
    own, is_users = names_in(code), author_of(code.co_filename) is Author.USER
    names = (
        None
        if is_users and _COMPUTE_NAMES.intersection(own.mentioned)
        else dict.fromkeys((*own.mentioned, *own.strings))
    )
    keys = None if own.computes_keys else [each for each in code.co_consts if type(each) in PLAIN]
    pending, seen = [*values], set[int]()
    for value in pending:
        if type(value) in PLAIN or issubclass(type(value), torch.Tensor | nn.Module) or id(value) in seen:
            continue
        seen.add(id(value))
        if is_users and isinstance(value, numpy.ndarray | ContextVar):
            yield Value(value)
        if (parts := value if isinstance(value, tuple) else parts_of(value)) is not None:
            pending += parts
            continue
        for store in _stores_of(value, names, keys, own.mentioned):
            yield store
            if len(contents := store.read()) <= _MOST_ITEMS or is_users:
                pending += contents.values()


def _stores_of(value: Any, names: Collection[str] | None, keys: Any, named: Collection[str]) -> Iterator[Any]:
    """The stores of one value, limited to the attribute `names` and the dict `keys`. None stands for all of either.

    For a class or a Python module, `named` is used where there are no `names`.
    """
    cls, named = type(value), names or named
    if cls is FunctionType:
        yield from (Fields(cell, ("cell_contents",)) for cell in value.__closure__ or ())
    elif issubclass(cls, ModuleType):
        yield from [Items(vars(value), named)] if _is_models(vars(value).get("__name__", "")) else ()
    elif issubclass(cls, dict | list | set | deque):
        yield Items(value, keys if cls is dict else None) if isinstance(value, dict) else Elements(value)
    if issubclass(cls, threading.local) or (not issubclass(cls, type | ModuleType) and has_dict(cls)):
        yield Items(vars(value), names)
    if not issubclass(cls, type) and (slots := [name for name in slots_of(cls) if names is None or name in names]):
        yield Fields(value, slots)
    yield from class_stores(value if issubclass(cls, type) else cls, named)


def class_stores(cls: type, names: Collection[str]) -> Iterator[Fields]:
    """A store of the attributes `names` for each class in the MRO of `cls` that is the user's or a library's."""
    return (Fields(base, names) for base in cls.__mro__ if _is_models(base.__module__))


def _is_models(module: Any) -> bool:
    return isinstance(module, str) and author_of_module(module) in (Author.USER, Author.LIBRARY)
