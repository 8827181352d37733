"""Seeing writes to a tensor, for which torch has no hook: the tensor gets a class of its own for a while."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from tracefit.compat.fake import storage_id
from tracefit.compat.trees import leaves_in
from tracefit.errors import TracefitError

_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
_GRAD = vars(torch._C.TensorBase)["grad"]


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a call in `__torch_function__` writes to."""
    name = getattr(func, "__name__", "").partition(".")[0]
    writes = name in _OPERATORS or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
    writes |= bool(kwargs.get("inplace"))
    return leaves_in(torch.Tensor, [kwargs.get("out"), *([*args, *kwargs.values()][:1] if writes else ())])


def with_views_as(cls: type, plain: type, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Makes a call in `__torch_function__`. Its `plain` results that view an argument of `cls` get that class."""
    with torch._C.DisableTorchFunctionSubclass():
        result = func(*args, **kwargs)
        new: list[Any] = [each for each in leaves_in(torch.Tensor, result) if type(each) is plain]
        given = {_memory_of(each) for each in leaves_in(cls, (args, kwargs))} if new else set()
        for each in new:
            if each.layout is torch.strided and _memory_of(each) in given:
                each.__class__ = cls
    return result


def _memory_of(tensor: torch.Tensor) -> int:
    return storage_id(getattr(tensor, "_local_tensor", tensor))


class _Locked:
    """A parameter that refuses writes, and assignments to its `.data` and its `.grad`, for this `reason`."""

    reason: str

    def _refuse(self, *_: Any) -> NoReturn:
        raise TracefitError(self.reason)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in leaves_in(_Locked, written_by(func, args, kwargs or {})):
            each._refuse()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    grad = property(_GRAD.__get__, _refuse, _refuse)
    data = property(torch.Tensor.detach, _refuse)  # Unlike `.data`, that shares the parameter's version.

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with _unlocked(self):
            return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _unlocked(self):
            return self.__reduce_ex__(protocol)


@functools.cache
def _locked_class(cls: type, reason: str) -> type:
    return type(cls)(cls.__name__, (_Locked, cls), {"reason": reason})


def lock(parameter: Any, reason: str) -> None:
    unlock(parameter)
    parameter.__class__ = _locked_class(parameter.__class__, reason)


def unlock(parameter: Any) -> None:
    if isinstance(parameter, _Locked):
        parameter.__class__ = type(parameter).__bases__[1]


@contextlib.contextmanager
def _unlocked(parameter: _Locked) -> Iterator[None]:
    reason = parameter.reason
    unlock(parameter)
    try:
        yield
    finally:
        lock(parameter, reason)
