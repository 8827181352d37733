"""Seeing writes to a tensor, for which torch has no hook: the tensor gets a class of its own for a while."""

from typing import Any

import torch

from tracefit.compat.fake import storage_id
from tracefit.trees import leaves_in

_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}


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
