"""Tracing `tolist()` of a tensor whose values follow from the arguments.

Reading such a list specializes the trace on its values. One use does not: splitting a tensor by the list and joining
the pieces again, as vision models do with their images' features.
"""

import contextlib
import functools
import sys
from collections import UserList
from collections.abc import Callable
from typing import Any

import torch

from tracefit.capture import values
from tracefit.capture.recorder import Recorder
from tracefit.compat import functional
from tracefit.patching import all_replaced

_LONG = 64  # A longer list is unlikely to have the same values in another call.
_split, _cat = torch.Tensor.split, torch.cat


class _Lazy(UserList[Any]):
    """A list or tuple, as `kind` says, that is made only if code looks into it. An epilogue rebuilds it by `recipe`."""

    def __init__(self, kind: type, make: Callable[[], Any], recipe: tuple[Any, ...]) -> None:
        self._kind, self._make, self.recipe = kind, make, recipe

    @functools.cached_property
    def data(self) -> Any:  # type: ignore[override]
        """The real list or tuple. Making it specializes the trace on the values."""
        return self._make()

    def is_unopened(self) -> bool:
        """Whether no code has looked at the items yet."""
        return "data" not in vars(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _Lazy if sys._getframe(1).f_globals.get("__name__", "").startswith("tracefit.") else self._kind

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.recipe if self.is_unopened() else (self._kind, (self.data,))


def class_of_list(value: Any) -> type:
    """The class of any value, and for a lazy list the one that it passes for."""
    return value._kind if type(value) is _Lazy else type(value)


def _is_unopened(value: Any, maker: Callable[..., Any]) -> bool:
    return type(value) is _Lazy and value.is_unopened() and value.recipe[0] is maker


def _listed(tensor: torch.Tensor) -> list[int]:
    return tensor.tolist()


def _pieces(tensor: torch.Tensor, lengths: torch.Tensor, dim: int) -> tuple[torch.Tensor, ...]:
    return tensor.split(lengths.tolist(), dim)


def followed_lists(
    recorder: Recorder, reader: values.ValueReader, generalises: bool, varies: Callable[[str], bool]
) -> contextlib.AbstractContextManager[Any]:
    """In this block, `tolist()` of a tensor whose values a guard can compute returns those values, or a lazy list.

    `varies` is called for a list on which the trace should not specialize. It may restart the capture, or return
    whether the list can be lazy.
    """
    usual = functional.FunctionalTensor.tolist

    def fixed(tensor: torch.Tensor) -> Any:
        return reader.read(reader.read_op(values.tolist, recorder.proxy(functional.unwrap(tensor))))

    def tolist(tensor: Any) -> Any:
        if not tensor.dim() or not reader.knows(proxy := recorder.proxy(functional.unwrap(tensor))):
            return usual(tensor)
        is_general = generalises or proxy.example_bytes > _LONG * tensor.itemsize
        is_lazy = is_general and varies("It lists a tensor's values, so a trace would serve no others.")
        if is_lazy and generalises and tensor.dim() == 1 and tensor.dtype in (torch.int64, torch.int32):
            return _Lazy(list, functools.partial(fixed, copy := tensor.clone()), (_listed, (copy,)))
        return fixed(tensor)

    def split(tensor: torch.Tensor, split_size: Any, dim: int = 0) -> Any:
        if not _is_unopened(split_size, _listed):
            return _split(tensor, split_size.data if type(split_size) is _Lazy else split_size, dim)
        (lengths,) = split_size.recipe[1]
        if not ((lengths.sum() == tensor.size(dim)) & (lengths >= 0).all()):
            return _split(tensor, split_size.data, dim)
        return _Lazy(tuple, lambda: _split(tensor, split_size.data, dim), (_pieces, (tensor, lengths, dim)))

    def cat(tensors: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if _is_unopened(tensors, _pieces) and kwargs.keys() <= {"dim"}:
            tensor, _, dim = tensors.recipe[1]
            if (*args, *kwargs.values(), 0)[0] % tensor.dim() == dim % tensor.dim():
                return _cat([tensor], dim)
        return _cat(tensors.data if type(tensors) is _Lazy else tensors, *args, **kwargs)

    joins = [(torch.Tensor, "split", split), (torch, "cat", cat)] if generalises else []
    return all_replaced((functional.FunctionalTensor, "tolist", tolist), *joins)
