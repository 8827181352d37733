"""The classes of a recorded meta tensor between `meta_init` blocks, which let no write to it go unseen.

A write makes a tensor's record stale by its version. But `.data` has a version of its own, and some of
`torch.nn.init`'s functions do nothing at all to a meta tensor.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tracefit.compat.trees import leaves_in
from tracefit.materialize import history

_VIEWS = ("__getitem__", "chunk", "detach", "narrow", "select", "split", "t", "transpose", "unbind", "view", "view_as")
_DATA = vars(torch._C.TensorBase)["data"]


class SealedTensor(torch.Tensor):
    """`copy_recorded` is given by `meta_init`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    copy_recorded: Callable[[torch.Tensor, dict[int, Any]], torch.Tensor]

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


def _sealing(name: str) -> Callable[..., Any]:
    def view(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = getattr(torch.Tensor, name)(tensor, *args, **kwargs)
        # `nn.Parameter(tensor)` insists on getting the same class from `detach`.
        is_for_parameter = sys._getframe(1).f_code is nn.Parameter.__new__.__code__
        for each in leaves_in(torch.Tensor, result):
            each.__class__ = type(tensor) if is_for_parameter else SealedTensor
        return result

    return view


for _name in _VIEWS:
    setattr(SealedTensor, _name, _sealing(_name))


_SEALED: dict[Any, type] = {torch.Tensor: SealedTensor, nn.Parameter: SealedParameter}
_PLAIN: dict[Any, type] = {new: old for old, new in _SEALED.items()}


def close(tensor: Any) -> None:
    tensor.__class__ = _SEALED.get(type(tensor), type(tensor))


def reopen(tensor: Any) -> None:
    tensor.__class__ = _PLAIN.get(type(tensor), type(tensor))
