"""Patches for what DTensor silently gets wrong: writes to `.data` or to a gathered view, and another rank's shard.

Only tensors on tracefit's own meshes change their behaviour.
"""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tracefit.compat import dtensor, private
from tracefit.compat.fake import storage_id
from tracefit.compat.tensors import with_views_as, written_by
from tracefit.errors import OWN_PART, TracefitError
from tracefit.mesh import gathers
from tracefit.patching import around
from tracefit.signals import Hold
from tracefit.trees import leaves_in

# The aten ops that may have to gather a shard to take their view.
_VIEWS = "slice select narrow split split_with_sizes tensor_split chunk unbind diagonal unfold view as_strided squeeze"
_meshes: set[Any] = set()  # Not weak: meshes compare by value, so a model's entry may be an earlier model's mesh.
_holds: "weakref.WeakKeyDictionary[Any, Hold]" = weakref.WeakKeyDictionary()
_steps: Counter[Any] = Counter()
_data = private.TENSOR_DESCRIPTORS["data"]


def protect(mesh: Any) -> None:
    """Turn on this module's checks for the tensors on `mesh`. The first call patches DTensor."""
    _meshes.add(mesh)
    _patch()


def steps_on(mesh: Any) -> int:
    """How many steps optimizers have taken on this rank's shards."""
    return _steps[mesh]


def reset_steps(mesh: Any) -> None:
    """Forget the mesh's count of steps, and any interrupted step, because all ranks have loaded one state."""
    _steps.pop(mesh, None)
    for hold in _holds.values():
        hold.was_broken = False


def check_no_half_step(mesh: Any) -> None:
    """Raise if an optimizer's step on this mesh was interrupted, and left only some weights updated."""
    if any(hold.was_broken and _mesh_of(optimizer) == mesh for optimizer, hold in _holds.items()):
        raise TracefitError(
            "A second Ctrl-C has come in the middle of the optimizer's step, so only some weights are updated. "
            "The last checkpoint stays, and tracefit.load goes back to it."
        )


@functools.cache
def _patch() -> None:
    for packet in (getattr(torch.ops.aten, name) for name in _VIEWS.split()):
        for op in (each for name in packet.overloads() if (each := getattr(packet, name)).is_view):
            dtensor.handle(op, _view)
    around(DeviceMesh, "__eq__", _same_mesh)
    around(DTensor, "redistribute", _redistribute)
    around(DTensor, "__setitem__", _set_item)
    DTensor.data = property(_data.__get__, _set_data)  # type: ignore[assignment]
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def is_ours(tensor: Any) -> bool:
    """Whether this is a DTensor on one of tracefit's meshes. It raises for another rank's shard."""
    return isinstance(tensor, DTensor) and tensor.device_mesh in _meshes


def on_mesh(shard: DTensor, mesh: DeviceMesh) -> DTensor:
    """Move a shard that was loaded from a file, with a mesh of its own, onto this rank's `mesh`.

    It raises for another rank's shard.
    """
    if shard.device_mesh is mesh:
        return shard
    saved, is_split = shard.device_mesh, not all(each.is_replicate() for each in shard.placements)
    if saved.shape != mesh.shape or (is_split and _coordinate_in(saved) != _coordinate_in(mesh)):
        raise _misplaced(saved, mesh)
    return dtensor.wrap(shard._local_tensor, mesh, shard.placements, shard.shape)


def _coordinate_in(mesh: DeviceMesh) -> list[int]:
    return [*(mesh.get_coordinate() or ())]


def _misplaced(saved: DeviceMesh, own: DeviceMesh) -> TracefitError:
    return TracefitError(
        f"This is the shard for the coordinate {_coordinate_in(saved)} in a mesh of shape {[*saved.shape]}, and this "
        f"rank has the coordinate {_coordinate_in(own)} in {[*own.shape]}. {OWN_PART}"
    )


def _same_mesh(usual: Any, one: DeviceMesh, other: Any) -> Any:
    """Compare two meshes, and raise if one is another rank's copy of a protected mesh.

    Every op on shards compares their meshes, and torch leaves out on which rank a mesh was pickled.
    """
    is_equal = usual(one, other)
    if (
        is_equal is True
        and type(one) is type(other)
        and one is not other
        and _coordinate_in(one) != _coordinate_in(other)
    ):
        for own in (each for each in _meshes if usual(each, one)):
            raise _misplaced(other if _coordinate_in(one) == _coordinate_in(own) else one, own)
    return is_equal


def _redistribute(
    usual: Any, tensor: DTensor, device_mesh: Any = None, placements: Any = None, **options: Any
) -> DTensor:
    """Redistribute a tensor, after checking that it is not another rank's shard.

    `full_tensor()` compares no meshes, and would join one rank's shard with itself.
    """
    if is_ours(tensor) and placements is not None:
        gathers.meet_for(tensor.device_mesh, [(tensor.placements, placements, tensor.shape)], tensor)
    return usual(tensor, device_mesh, placements, **options)


def _mesh_of(optimizer: Any) -> Any:
    firsts = (each for group in optimizer.param_groups for each in group["params"][:1])
    return next((each.device_mesh for each in firsts if is_ours(each)), None)


def _before_step(optimizer: Any, *_: Any) -> None:
    """Hold signals during an optimizer's step, so that a handler that saves never finds half of it done."""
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
    """A view of a sharded tensor that had to be gathered, and so is a copy. A write to it raises."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if leaves_in(cls, written_by(func, args, kwargs)):
            raise TracefitError(
                "This part of a sharded tensor had to be gathered, so a write to it would be lost. On every rank, "
                "assign to the tensor itself: `weight[0] = 0`."
            )
        return with_views_as(cls, DTensor, func, args, kwargs)


def _view(usual: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """Run a view op as DTensor would, and mark results that are copies. Functions and methods alike come here."""
    result = usual(op, args, kwargs)
    for each in leaves_in(DTensor, result) if is_ours(args[0]) else ():
        if storage_id(each._local_tensor) != storage_id(args[0]._local_tensor):
            each.__class__ = _Gathered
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
    is_cast = value.dtype != tensor.dtype and value.is_floating_point() and tensor.is_floating_point()
    if value.shape != tensor.shape or (value.dtype != tensor.dtype and not is_cast):
        raise TracefitError(
            f"A shard of {tensor.dtype}{list(tensor.shape)} cannot become {value.dtype}{list(value.shape)}. "
            "Resize or cast the model before thunder.jit."
        )
    if is_cast:
        dtensor.take_over(tensor, tensor.detach().to(value.dtype))
    if isinstance(value, DTensor) and value.placements == tensor.placements:
        tensor._local_tensor.detach().copy_(on_mesh(value, tensor.device_mesh)._local_tensor.detach())
    else:
        _put(tensor, _whole(value.detach()))
