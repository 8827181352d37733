"""What it takes to run a stock optimizer in pieces, on tensors that move between devices."""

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

_SCHEDULED = "_wrapped_by_lr_sched"  # A scheduler leaves such a step as it is.


def repoint(tensor: Any, local: torch.Tensor) -> None:
    """Gives it other memory, on any device. It stays the same object, with the same version."""
    vars(torch._C.TensorBase)["data"].__set__(tensor, dtensor.like(tensor, local))
    if isinstance(tensor, DTensor):
        tensor._local_tensor = local


def check_unshared(tensor: torch.Tensor, what: str) -> None:
    """Before it moves to a tier for good. The other user of a storage is its own Python object."""
    if torch._C._storage_Use_Count(dtensor.local(tensor).untyped_storage()._cdata) > 2:
        raise TracefitError(
            f"Fit must move {what} off the device, and another tensor shares its memory and would go stale. That may "
            "be a state_dict() that you have kept, a flat buffer, or DDP's gradient_as_bucket_view. Drop that tensor, "
            "or take a clone in its place."
        )


def set_gradient(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
    """torch checks a gradient's device only as it is assigned. Its clipping and its scaler take any mix of devices."""
    if gradient is None or gradient.device == parameter.device:
        parameter.grad = gradient
        return
    own = dtensor.local(gradient).detach()
    repoint(gradient, dtensor.local(parameter).detach())
    parameter.grad = gradient
    repoint(gradient, own)


def check_step(optimizer: Any) -> None:
    if (own := vars(optimizer).get("step")) is not None and not hasattr(own, _SCHEDULED):
        raise TracefitError("This optimizer's step has been replaced by other code. Call attach before that is done.")


def replace_step(optimizer: Any, step: Callable[..., Any]) -> None:
    """`step` takes the optimizer first. The hooks run around it, and a scheduler may be made before or after."""
    held = weakref.ref(optimizer)
    hooked: Any = Optimizer.profile_hook_step(functools.wraps(_own_step(optimizer))(lambda *x, **y: step(*x, **y)))

    @functools.wraps(hooked)
    def method(*args: Any, **kwargs: Any) -> Any:
        """A bound method would keep the optimizer's state alive until the next collection."""
        vars(own := held())["_opt_called"] = True
        return hooked(own, *args, **kwargs)

    vars(method).update({_SCHEDULED: True})
    optimizer.step = method


def _own_step(optimizer: Any) -> Callable[..., Any]:
    step = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def step_without_hooks(optimizer: Any, *args: Any, **kwargs: Any) -> None:
    """A subclass's `super().step()` would run them too."""
    with all_replaced(*((optimizer, f"_optimizer_step_{each}_hooks", {}) for each in ("pre", "post"))):
        _own_step(optimizer)(optimizer, *args, **kwargs)


def has_hooks_before_step(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks)


def scalers_tensors_on_host(optimizer: Any) -> contextlib.AbstractContextManager[None]:
    """A fused optimizer would read them on the host before their copy from the GPU has arrived."""
    given = ((name, getattr(optimizer, name, None)) for name in ("grad_scale", "found_inf"))
    return all_replaced(*((optimizer, name, each.cpu()) for name, each in given if isinstance(each, torch.Tensor)))


@functools.cache
def scaler_watchers() -> "weakref.WeakSet[Any]":
    """Each gets `before_scaling()` from a `GradScaler` that is enabled."""
    watchers: weakref.WeakSet[Any] = weakref.WeakSet()

    def scale(usual: Any, scaler: Any, outputs: Any) -> Any:
        for each in watchers if scaler.is_enabled() else ():
            each.before_scaling()
        return usual(scaler, outputs)

    def get(usual: Any, copies: Any, device: torch.device) -> torch.Tensor:
        """The same race, for the gradients that it unscales on the host."""
        if device.type == "cpu" and device not in copies._per_device_tensors:
            copies._per_device_tensors[device] = copies.master.to(device, copy=True)
        return usual(copies, device)

    around(torch.amp.GradScaler, "scale", scale)
    around(torch.amp.grad_scaler._MultiDeviceReplicator, "get", get)
    return watchers


def is_under_ddp() -> bool:
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


@contextlib.contextmanager
def hidden_gradients(optimizer: Optimizer) -> Iterator[dict[int, torch.Tensor]]:
    """By the id of their parameters. An optimizer skips those that have none, and its groups stay as they are."""
    owners = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
    gradients = {id(each): each.grad for each in owners}
    try:
        for each in owners:
            each.grad = None
        yield gradients
    finally:
        for each in owners:
            set_gradient(each, gradients[id(each)])
