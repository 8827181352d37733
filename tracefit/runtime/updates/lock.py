"""Locking a parameter against edits between its update in the backward pass and `step()`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from tracefit.compat import private
from tracefit.compat.tensors import written_by
from tracefit.errors import TracefitError
from tracefit.trees import leaves_in


class _Locked:
    """A parameter that refuses writes, and assignments to its `.data` and its `.grad`, for this `reason`."""

    reason: str

    def _refuse(self, *_: Any) -> NoReturn:
        raise TracefitError(self.reason)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in leaves_in(_Locked, written_by(func, args, kwargs or {})):
            each._refuse()
        with private.without_subclass_torch_function():
            return func(*args, **kwargs or {})

    grad = property(private.TENSOR_DESCRIPTORS["grad"].__get__, _refuse, _refuse)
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
    """Make writes to the parameter raise a `TracefitError` with `reason`, by changing its class in place."""
    unlock(parameter)
    parameter.__class__ = _locked_class(parameter.__class__, reason)


def unlock(parameter: Any) -> None:
    """Give a locked parameter its own class back. Any other is left as it is."""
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
