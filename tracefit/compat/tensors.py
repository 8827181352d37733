"""Detecting writes to a tensor, for which torch has no hook. The tensor temporarily gets a subclass that sees them."""

from typing import Any

import torch

from tracefit.compat.fake import storage_id
from tracefit.trees import leaves_in

_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors that a `__torch_function__` call writes to, judging by its name, `inplace` and `out`."""
    name = getattr(func, "__name__", "").partition(".")[0]
    writes = name in _OPERATORS or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
    writes |= bool(kwargs.get("inplace"))
    return leaves_in(torch.Tensor, [kwargs.get("out"), *([*args, *kwargs.values()][:1] if writes else ())])


def with_views_as(cls: type, plain: type, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a `__torch_function__` call. Results of the type `plain` that view an argument of `cls` become `cls`."""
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
