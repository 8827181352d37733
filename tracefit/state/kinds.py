"""Classifying values for a guard: as holders of state, wrappers, constants, or objects compared by identity."""

import argparse
import copyreg
import functools
import sys
import threading
import weakref
from collections import UserDict, UserList, deque
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from enum import Enum
from types import MappingProxyType, MethodType, SimpleNamespace
from typing import Any

import torch
from thunder.core.module import ThunderModule
from torch import nn

_PLAIN_HOLDERS = (nn.Module, SimpleNamespace, argparse.Namespace, UserDict, UserList, threading.local)
_VIEWS = MappingProxyType, memoryview  # Their types have a hash, but what they show may change.
_TORCH_HOLDERS = ("torch.nn.", "torch.distributions.", "torch.ao.", "torch.optim.")


@functools.lru_cache(maxsize=4096)
def holds_state(cls: type) -> bool:
    """Whether a guard looks inside instances of this class. Loggers, locks and process groups count by identity."""
    if issubclass(cls, (*_PLAIN_HOLDERS, dict, list, set, deque)) or cls.__module__.startswith(_TORCH_HOLDERS):
        return True
    if issubclass(cls, Enum | type) or not (has_dict(cls) or slots_of(cls)):
        return False
    return cls.__module__.partition(".")[0] not in {*sys.stdlib_module_names, "torch", "thunder", "tracefit", "numpy"}


def _has_dict(cls: type) -> bool:
    """Whether instances show their attributes as `__dict__`. Some built-in types, such as `TypeVar`, hide theirs."""
    return bool(cls.__dictoffset__) and any("__dict__" in vars(base) for base in cls.__mro__)


has_dict: Callable[[type], bool] = functools.lru_cache(maxsize=4096)(_has_dict)


def slots_of(cls: type) -> list[str]:
    """The names of the `__slots__` of a class and its bases, without `__dict__` and `__weakref__`."""
    return copyreg._slotnames(cls)  # type: ignore[attr-defined]


class Identity:
    """A wrapper that is equal only to a wrapper of the very same object, whatever that object's `__eq__` says."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


def is_constant(value: Any) -> bool:
    """Whether the value is immutable and compared by value, as a dtype, a device, a path or a range is."""
    cls: Any = type(value)
    return (
        isinstance(value, Hashable)
        and cls.__eq__ is not object.__eq__
        and not (isinstance(value, (torch.Tensor, *_VIEWS)) or holds_state(cls))
    )


def parts_of(value: Any) -> tuple[Any, ...] | None:
    """The values inside a wrapper such as a bound method, a `partial` or a weak reference. None for a non-wrapper."""
    if type(value) in weakref.ProxyTypes:
        return (value.__repr__.__self__,)
    if isinstance(value, ThunderModule):
        return (value._model,)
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


def has_attributes(cls: type) -> bool:
    """Whether instances hold more than their items."""
    return cls.__module__ not in ("builtins", "collections") or issubclass(cls, _PLAIN_HOLDERS)
