"""The classes of a recorded meta tensor between `meta_init` blocks, which let no write to it go unseen.

A write makes a tensor's record stale by its version. But `.data` has a version of its own, and some of
`torch.nn.init`'s functions do nothing at all to a meta tensor.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tracefit.compat import private
from tracefit.compat.tensors import with_views_as
from tracefit.materialize import history

_DATA = private.TENSOR_DESCRIPTORS["data"]


class SealedTensor(torch.Tensor):
    """`copy_recorded` is given by `meta_init`."""

    copy_recorded: Callable[[torch.Tensor, dict[int, Any]], torch.Tensor]
    only_observes = True

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Its views are sealed too. `nn.Parameter(tensor)` insists on getting the very same class from `detach`."""
        is_for_parameter = sys._getframe(1).f_code is nn.Parameter.__new__.__code__
        return with_views_as(cls if is_for_parameter else SealedTensor, torch.Tensor, func, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        history.note_use_of_data(sys._getframe(1))
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        history.note_use_of_data(sys._getframe(1))
        _DATA.__set__(self, value)

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        if sys._getframe(1).f_globals is vars(nn.init):
            torch.autograd.graph.increment_version(self)
        return self.device.type == "meta"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return SealedTensor.copy_recorded(self, memo)


class SealedParameter(SealedTensor, nn.Parameter):
    pass


_SEALED: dict[Any, type] = {torch.Tensor: SealedTensor, nn.Parameter: SealedParameter}
_PLAIN: dict[Any, type] = {new: old for old, new in _SEALED.items()}


def close(tensor: Any) -> None:
    tensor.__class__ = _SEALED.get(type(tensor), type(tensor))


def reopen(tensor: Any) -> None:
    tensor.__class__ = _PLAIN.get(type(tensor), type(tensor))
