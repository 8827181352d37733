"""The classes that a recorded meta tensor has outside `meta_init` blocks, which detect every write to it.

A write raises a tensor's version, which marks its record as stale. But `.data` has a version of its own, and some of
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
    """A recorded meta tensor whose version also counts writes through `.data` and by `torch.nn.init`.

    `record.py` sets `copy_recorded`, which makes a deep copy together with its record.
    """

    copy_recorded: Callable[[torch.Tensor, dict[int, Any]], torch.Tensor]
    only_observes = True

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run `func`, and seal the views that it returns.

        `nn.Parameter(tensor)` insists on getting the very same class from `detach`.
        """
        is_for_parameter = sys._getframe(1).f_code is nn.Parameter.__new__.__code__
        return with_views_as(cls if is_for_parameter else SealedTensor, torch.Tensor, func, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        """A detached alias that shares this tensor's version, so that a write through it is noticed."""
        history.note_use_of_data(sys._getframe(1))
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        history.note_use_of_data(sys._getframe(1))
        _DATA.__set__(self, value)

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        """Whether the tensor is on the meta device.

        If `torch.nn.init` asks, that counts as a write, since it is about to skip one.
        """
        if sys._getframe(1).f_globals is vars(nn.init):
            torch.autograd.graph.increment_version(self)
        return self.device.type == "meta"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return SealedTensor.copy_recorded(self, memo)


class SealedParameter(SealedTensor, nn.Parameter):
    """The `SealedTensor` class for an `nn.Parameter`."""


_SEALED: dict[Any, type] = {torch.Tensor: SealedTensor, nn.Parameter: SealedParameter}
_PLAIN: dict[Any, type] = {new: old for old, new in _SEALED.items()}


def close(tensor: Any) -> None:
    """Change the class of a plain tensor or parameter to its sealed one. Other subclasses stay as they are."""
    tensor.__class__ = _SEALED.get(type(tensor), type(tensor))


def reopen(tensor: Any) -> None:
    """Change the class of a sealed tensor or parameter back to the plain one."""
    tensor.__class__ = _PLAIN.get(type(tensor), type(tensor))
