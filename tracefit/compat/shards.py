"""Writes to a shard that DTensor loses in silence: to `.data`, and to a view that it has had to gather.

Only tensors on tracefit's own meshes behave otherwise.
"""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tracefit.compat import dtensor
from tracefit.compat.fake import storage_id
from tracefit.compat.imports import around
from tracefit.compat.signals import Hold
from tracefit.compat.trees import leaves_in
from tracefit.errors import TracefitError

_VIEWS = "__getitem__ select narrow split tensor_split vsplit chunk unbind diagonal unfold view flatten unflatten"
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
_meshes: "weakref.WeakSet[Any]" = weakref.WeakSet()
_holds: "weakref.WeakKeyDictionary[Any, Hold]" = weakref.WeakKeyDictionary()
_steps: Counter[Any] = Counter()
_data = vars(torch._C.TensorBase)["data"]


def protect(mesh: Any) -> None:
    _meshes.add(mesh)
    _patch()


def steps_on(mesh: Any) -> int:
    """How many steps optimizers have taken on this rank's shards."""
    return _steps[mesh]


def start_anew(mesh: Any) -> None:
    """All ranks have loaded one state."""
    _steps.pop(mesh, None)
    for hold in _holds.values():
        hold.was_broken = False


def check_no_half_step(mesh: Any) -> None:
    if any(hold.was_broken and _mesh_of(optimizer) == mesh for optimizer, hold in _holds.items()):
        raise TracefitError(
            "A second Ctrl-C has come in the middle of the optimizer's step, so only some weights are updated. "
            "The last checkpoint stays, and tracefit.load goes back to it."
        )


@functools.cache
def _patch() -> None:
    for name in _VIEWS.split():
        around(DTensor, name, _view)
    around(DTensor, "__setitem__", _set_item)
    DTensor.data = property(_data.__get__, _set_data)  # type: ignore[assignment]
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def is_ours(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and tensor.device_mesh in _meshes


def _mesh_of(optimizer: Any) -> Any:
    firsts = (each for group in optimizer.param_groups for each in group["params"][:1])
    return next((each.device_mesh for each in firsts if is_ours(each)), None)


def _before_step(optimizer: Any, *_: Any) -> None:
    """A handler that saves must not find half of the weights updated."""
    if _mesh_of(optimizer) is not None:
        if earlier := _holds.pop(optimizer, None):  # That step has raised, or has called another.
            earlier.release()
        _holds[optimizer] = Hold(takes_interrupts=True, within=sys._getframe(1))


def _after_step(optimizer: Any, *_: Any) -> None:
    if hold := _holds.pop(optimizer, None):
        _steps[_mesh_of(optimizer)] += any(
            x.grad is not None for each in optimizer.param_groups for x in each["params"]
        )
        hold.release()


class _Gathered(DTensor):
    """It stands for a view of a shard, and is a copy."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
        targets = [kwargs.get("out"), *([*args, *kwargs.values()][:1] if writes else ())]
        if leaves_in(cls, targets):
            raise TracefitError(
                "This part of a sharded tensor had to be gathered, so a write to it would be lost. On every rank, "
                "assign to the tensor itself: `weight[0] = 0`."
            )
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            copies = {storage_id(each._local_tensor) for each in leaves_in(cls, args)}
            _mark(result, lambda storage: storage in copies)
        return result


def _mark(result: Any, is_copy: Callable[[int], bool]) -> None:
    for each in leaves_in(DTensor, result):
        if is_copy(storage_id(dtensor.local(each))):
            each.__class__ = _Gathered


def _view(usual: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    result = usual(tensor, *args, **kwargs)
    if is_ours(tensor) and all(each._is_view() for each in leaves_in(DTensor, result)):
        _mark(result, storage_id(tensor._local_tensor).__ne__)
    return result


def _whole(value: Any) -> Any:
    return value.full_tensor() if isinstance(value, DTensor) else value


def _put(tensor: Any, whole: torch.Tensor) -> None:
    mesh = tensor.device_mesh
    everywhere = dtensor.wrap(whole.to(mesh.device_type), mesh, [Replicate()] * mesh.ndim, tensor.shape)
    tensor._local_tensor.detach().copy_(everywhere.redistribute(placements=tensor.placements).to_local())


def _set_item(usual: Callable[..., Any], tensor: Any, index: Any, value: Any) -> None:
    if not is_ours(tensor) or type(tensor) is _Gathered or (tensor.requires_grad and torch.is_grad_enabled()):
        return usual(tensor, index, value)
    whole = tensor.detach().full_tensor().clone()
    whole[tuple(map(_whole, index)) if isinstance(index, tuple) else _whole(index)] = _whole(value)
    _put(tensor, whole)
    torch.autograd.graph.increment_version(tensor)


def _set_data(tensor: Any, value: Any) -> None:
    is_same = isinstance(value, DTensor) and value._local_tensor.is_set_to(tensor._local_tensor)
    if not (is_ours(tensor) and getattr(tensor, "_is_param", False)) or is_same:
        return _data.__set__(tensor, value)
    if (value.shape, value.dtype) != (tensor.shape, tensor.dtype):
        raise TracefitError(
            f"A shard of {tensor.dtype}{list(tensor.shape)} cannot become {value.dtype}{list(value.shape)}. "
            "Resize or cast the model before thunder.jit."
        )
    if isinstance(value, DTensor) and value.placements == tensor.placements:
        tensor._local_tensor.detach().copy_(value._local_tensor.detach())
    else:
        _put(tensor, _whole(value.detach()))
