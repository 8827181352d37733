"""Adding a gradient to a parameter's `.grad` from inside the backward trace."""

from collections.abc import Sequence

import torch

from tracefit.compat import dtensor, engine
from tracefit.executors.rules.elementwise import VIEW
from tracefit.executors.symbols import Operator


def can_add_in_place(tensor: torch.Tensor) -> bool:
    """Whether autograd would do nothing else with a new gradient."""
    return (
        isinstance(tensor, torch.nn.Parameter)
        and tensor.grad is not None
        and tensor.grad.layout is torch.strided
        and getattr(tensor.grad, "placements", None) == getattr(tensor, "placements", None)
        and not (tensor.grad.requires_grad or engine.has_hooks(tensor))
    )


def _deliver(gradient: torch.Tensor, inputs: Sequence[torch.Tensor | None], index: int) -> torch.Tensor | None:
    tensor = inputs[index]
    if tensor is None or tensor.grad is None or not (can_add_in_place(tensor) and engine.accumulates_everywhere()):
        # In the parameter's layout, or autograd would copy it while all the others are alive.
        like = None if tensor is None else dtensor.local(tensor)
        if like is None or like.is_contiguous():
            return gradient.contiguous()
        return gradient if gradient.stride() == like.stride() else torch.empty_like(like).copy_(gradient)
    dtensor.local(tensor.grad).add_(gradient)
    return None


deliver = Operator("deliver", _deliver, rules=VIEW)
