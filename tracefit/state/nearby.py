"""The few stores that one function can reach from its variables, by the names in its code."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from tracefit.state.checks import PLAIN
from tracefit.state.code import Author, author_of_module
from tracefit.state.kinds import has_dict, parts_of, slots_of
from tracefit.state.stores import Elements, Fields, Items, Store

_MOST_ITEMS = 64  # The items of a larger container are not looked into.


def stores_near(values: Iterable[Any], names: Collection[str]) -> Iterator[Store]:
    """Containers count whole, and other objects with their attributes of these `names`."""
    pending, seen = [*values], set[int]()
    for value in pending:
        if type(value) in PLAIN or isinstance(value, torch.Tensor) or id(value) in seen:
            continue
        seen.add(id(value))
        if (parts := value if isinstance(value, tuple) else parts_of(value)) is not None:
            pending += parts
            continue
        if isinstance(value, nn.Module):
            pending += (child for name, child in vars(value).get("_modules", {}).items() if name in names)
        for store in _stores_of(value, names):
            yield store
            if len(contents := store.read()) <= _MOST_ITEMS:
                pending += contents.values()


def _stores_of(value: Any, names: Collection[str]) -> Iterator[Store]:
    cls = type(value)
    if cls is FunctionType:
        yield from (Fields(cell, ("cell_contents",)) for cell in value.__closure__ or ())
    elif issubclass(cls, ModuleType):
        yield from [Items(vars(value), names)] if _is_models(vars(value).get("__name__", "")) else ()
    elif issubclass(cls, dict | list | set | deque):
        yield Items(value) if isinstance(value, dict) else Elements(value)
    if not issubclass(cls, type | ModuleType) and has_dict(cls):
        own = object.__getattribute__(value, "__dict__")
        yield from (Items(each, names) for each in (own, *([own["_buffers"]] if own.get("_buffers") else ())))
    if not issubclass(cls, type) and (slots := [name for name in slots_of(cls) if name in names]):
        yield Fields(value, slots)
    bases = (value if issubclass(cls, type) else cls).__mro__
    yield from (Fields(base, names) for base in bases if _is_models(base.__module__))


def _is_models(module: Any) -> bool:
    return isinstance(module, str) and author_of_module(module) in (Author.USER, Author.LIBRARY)
