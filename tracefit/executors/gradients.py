"""Handing a gradient to its parameter from inside the backward trace, on the device or on a tier."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from torch.distributed.tensor import DTensor

from tracefit.compat import dtensor, engine, optimizers
from tracefit.errors import TracefitError
from tracefit.executors.channels import asynchronous
from tracefit.executors.offload.tier import Tier, memory_of
from tracefit.executors.rules.base import Footprint, Rules, Sizes
from tracefit.executors.rules.elementwise import VIEW
from tracefit.executors.symbols import Operator

Inputs = Sequence[torch.Tensor | None]


def can_add_in_place(tensor: torch.Tensor) -> bool:
    """Whether a new gradient may be added straight to the tensor's `.grad`, since autograd would do no more."""
    return (
        isinstance(tensor, torch.nn.Parameter)
        and type(tensor.grad) in (torch.Tensor, DTensor)
        and tensor.grad is not None
        and tensor.grad.layout is torch.strided
        and getattr(tensor.grad, "placements", None) == getattr(tensor, "placements", None)
        and not (tensor.grad.requires_grad or engine.has_hooks(tensor))
    )


def with_strides_of(tensor: torch.Tensor | None, gradient: torch.Tensor) -> torch.Tensor:
    """The gradient with the strides of `tensor`, or contiguous if that is None. It is copied only if need be."""
    if tensor is None or (like := dtensor.local(tensor)).is_contiguous():
        return gradient.contiguous()
    if gradient.stride() == like.stride():
        return gradient
    return torch.empty_like(like, device=gradient.device).copy_(gradient)


def add_gradient(parameter: torch.Tensor, own: torch.Tensor) -> None:
    """Accumulate into `.grad` this rank's rows of a gradient that none of this rank's traces has computed."""
    if can_add_in_place(parameter) and parameter.grad is not None:
        total = dtensor.local(parameter.grad)
        total.add_(own.to(total.device))
        return
    gradient: Any = dtensor.like(parameter, own.to(parameter.device, parameter.dtype, copy=True))
    if parameter.requires_grad:
        parameter.backward(gradient)  # Through its hooks.
    else:
        parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient


def _deliver(gradient: torch.Tensor, inputs: Inputs, index: int) -> torch.Tensor | None:
    tensor = inputs[index]
    if tensor is None or tensor.grad is None or not (can_add_in_place(tensor) and engine.accumulates_everywhere()):
        return with_strides_of(tensor, gradient)  # Or autograd would copy it while all the others are alive.
    dtensor.local(tensor.grad).add_(gradient)
    return None


def _store(gradient: torch.Tensor, inputs: Inputs, index: int, tier: Tier) -> Callable[[], torch.Tensor | None]:
    """Start to move a gradient to a tier, where it becomes the parameter's `.grad` or is added to it.

    Each new `.grad` gets memory of its own, since the user may still hold the last one.
    """
    parameter, is_usual = inputs[index], engine.accumulates_everywhere()
    assert parameter is not None
    if parameter.grad is not None and is_usual and can_add_in_place(parameter):
        total = dtensor.local(parameter.grad)
        if not tier.maps(total):
            optimizers.check_unshared(total, "a gradient")
            optimizers.repoint(parameter.grad, total := tier.relocate(total))
        return tier.start_add(total, with_strides_of(total, gradient))
    if not parameter.is_cpu and (engine.has_hooks(parameter) or not is_usual or parameter.grad is not None):
        raise TracefitError(
            "Fit has moved this weight's gradient to the host, where hooks on the weight and torch.autograd.grad "
            "cannot have it. Use backward(), and register hooks before the first call."
        )
    stored = tier.blank_like(gradient := with_strides_of(parameter, gradient))
    finish = tier.start_store(memory_of(stored), memory_of(gradient))

    def result() -> torch.Tensor | None:
        finish()
        if parameter.is_cpu:
            return stored
        optimizers.set_gradient(parameter, dtensor.like(parameter, stored))
        return None

    return result


def _store_footprint(op: BoundSymbol, sizes: Sizes, input_bytes: int) -> Footprint:
    """The memory for storing a gradient. A GPU also brings back an earlier gradient to add to it."""
    return Footprint(0, input_bytes * ((not op.args[0].is_contiguous()) + (not sizes.is_cpu)), holds_input=True)


deliver = Operator("deliver", _deliver, rules=VIEW)
store = asynchronous("store_gradient", _store, Rules(footprint=_store_footprint))
