"""Running a stock optimizer on a few parameters at a time, and on tensors that move between devices.

`torch.optim` and `GradScaler` have no public interface for either, and the scaler reads host copies before they arrive.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from tracefit.compat import dtensor
from tracefit.errors import TracefitError
from tracefit.patching import all_replaced, around

_SCHEDULED = "_wrapped_by_lr_sched"  # A scheduler does not wrap a step that has this attribute.


def repoint(tensor: Any, local: torch.Tensor) -> None:
    """Make `local` the memory of `tensor`, on any device. `tensor` keeps its identity and its version counter."""
    vars(torch._C.TensorBase)["data"].__set__(tensor, dtensor.like(tensor, local))
    if isinstance(tensor, DTensor):
        tensor._local_tensor = local


def check_unshared(tensor: torch.Tensor, what: str) -> None:
    """Raise if another tensor shares the storage of `tensor`, which is about to be offloaded for good.

    An unshared storage has two users: the tensor and the storage's own Python object.
    """
    if torch._C._storage_Use_Count(dtensor.local(tensor).untyped_storage()._cdata) > 2:
        raise TracefitError(
            f"Fit must move {what} off the device, and another tensor shares its memory and would go stale. That may "
            "be a state_dict() that you have kept, a flat buffer, or DDP's gradient_as_bucket_view. Drop that tensor, "
            "or take a clone in its place."
        )


def set_gradient(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
    """Set `parameter.grad`, even to a gradient on another device.

    torch checks the device only on assignment, and its gradient clipping and `GradScaler` accept any mix of devices.
    """
    if gradient is None or gradient.device == parameter.device:
        parameter.grad = gradient
        return
    own = dtensor.local(gradient).detach()
    repoint(gradient, dtensor.local(parameter).detach())
    parameter.grad = gradient
    repoint(gradient, own)


def check_step(optimizer: Any) -> None:
    """Raise if other code than a learning-rate scheduler has replaced this optimizer instance's `step`."""
    if (own := vars(optimizer).get("step")) is not None and not hasattr(own, _SCHEDULED):
        raise TracefitError("This optimizer's step has been replaced by other code. Call attach before that is done.")


def replace_step(optimizer: Any, step: Callable[..., Any]) -> None:
    """Make `step(optimizer, ...)` this instance's `step`.

    Its hooks still run, and a scheduler may be created before or after.
    """
    held = weakref.ref(optimizer)
    hooked: Any = Optimizer.profile_hook_step(functools.wraps(_own_step(optimizer))(lambda *x, **y: step(*x, **y)))

    @functools.wraps(hooked)
    def method(*args: Any, **kwargs: Any) -> Any:
        """Step through a weak reference. A bound method would keep the state alive until a garbage collection."""
        vars(own := held())["_opt_called"] = True
        return hooked(own, *args, **kwargs)

    vars(method).update({_SCHEDULED: True})
    optimizer.step = method


def _own_step(optimizer: Any) -> Callable[..., Any]:
    step = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def step_without_hooks(optimizer: Any, *args: Any, **kwargs: Any) -> None:
    """Run the `step` of the optimizer's class without its step hooks, even in a subclass's `super().step()`."""
    with all_replaced(*((optimizer, f"_optimizer_step_{each}_hooks", {}) for each in ("pre", "post"))):
        _own_step(optimizer)(optimizer, *args, **kwargs)


def has_hooks_before_step(optimizer: Any) -> bool:
    """Whether the optimizer has step pre-hooks of its own. Global hooks do not count."""
    return bool(optimizer._optimizer_step_pre_hooks)


def scalers_tensors_on_host(optimizer: Any) -> contextlib.AbstractContextManager[None]:
    """In this block, the optimizer's `grad_scale` and `found_inf` are CPU copies that have fully arrived.

    A fused optimizer would otherwise read them on the host before their copy from the GPU has finished.
    """
    given = ((name, getattr(optimizer, name, None)) for name in ("grad_scale", "found_inf"))
    return all_replaced(*((optimizer, name, each.cpu()) for name, each in given if isinstance(each, torch.Tensor)))


@functools.cache
def scaler_watchers() -> "weakref.WeakSet[Any]":
    """Patch `GradScaler` once, and return the set of objects whose `before_scaling()` an enabled scaler calls."""
    watchers: weakref.WeakSet[Any] = weakref.WeakSet()

    def scale(usual: Any, scaler: Any, outputs: Any) -> Any:
        for each in watchers if scaler.is_enabled() else ():
            each.before_scaling()
        return usual(scaler, outputs)

    def get(usual: Any, copies: Any, device: torch.device) -> torch.Tensor:
        """Copy the scale to the CPU synchronously, or the scaler would unscale host gradients before it arrives."""
        if device.type == "cpu" and device not in copies._per_device_tensors:
            copies._per_device_tensors[device] = copies.master.to(device, copy=True)
        return usual(copies, device)

    around(torch.amp.GradScaler, "scale", scale)
    around(torch.amp.grad_scaler._MultiDeviceReplicator, "get", get)
    return watchers


def is_under_ddp() -> bool:
    """Whether the caller runs inside the forward pass of a `DistributedDataParallel` module."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


@contextlib.contextmanager
def hidden_gradients(optimizer: Optimizer) -> Iterator[dict[int, torch.Tensor]]:
    """Set each `.grad` to None in this block, and yield the gradients by the id of their parameters.

    An optimizer skips parameters without a gradient, so its groups can stay as they are.
    """
    owners = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
    gradients = {id(each): each.grad for each in owners}
    try:
        for each in owners:
            each.grad = None
        yield gradients
    finally:
        for each in owners:
            set_gradient(each, gradients[id(each)])
