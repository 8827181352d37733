"""Connecting a compiled forward and backward to torch's autograd.

Thunder's own connection turns each missing gradient into zeros, as large as the logits. Here the backward is told
which outputs have a gradient. There are two autograd nodes, because the engine holds a node's incoming gradients until
it returns: the first only hands them over, so that the second can free them as it goes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tracefit.errors import TracefitError

# Takes the saved values and the outputs' gradients, empties both lists, and returns the inputs' gradients.
Backward = Callable[[list[Any], list[torch.Tensor | None]], Sequence[torch.Tensor | None]]


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Backward, handover: list[Any], link: list[torch.Tensor], *inputs: Any) -> Any:
        ctx.run, ctx.handover = backward, handover
        ctx.set_materialize_grads(False)
        return link.pop()

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        gradients, saved = ctx.handover.pop(), ctx.handover.pop()
        return None, None, None, *ctx.run(saved, gradients)


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: torch.Tensor, handover: list[Any], saved: list[Any], outputs: list[Any], aliased: Any
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.handover, ctx.device = handover, link.device
        ctx.others = {index: value for index, value in enumerate(saved) if not isinstance(value, torch.Tensor)}
        ctx.save_for_backward(*(None if index in ctx.others else value for index, value in enumerate(saved)))
        # Autograd refuses a write to a view made here. That is wanted only where another tensor would change with it.
        return tuple(out.view_as(out) if shares else out.detach() for out, shares in zip(outputs, aliased, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise TracefitError(
                "create_graph=True is not supported: a compiled backward pass cannot be differentiated again. "
                "Take the inner gradient inside the module's forward, where it is captured too."
            )
        saved = [ctx.others.get(index, value) for index, value in enumerate(ctx.saved_tensors)]
        ctx.maybe_clear_saved_tensors()
        ctx.handover[:] = saved, list(gradients)
        return torch.empty(0, dtype=torch.float32, device=ctx.device), None, None, None, None


def connect(
    inputs: Sequence[torch.Tensor],
    outputs: list[torch.Tensor],
    aliased: Sequence[bool],
    saved: list[Any],
    backward: Backward,
) -> Sequence[torch.Tensor]:
    """`outputs`, with `backward` as their way back to `inputs`."""
    handover: list[Any] = []
    link = torch.empty(0, dtype=torch.float32, device=outputs[0].device)
    with torch.enable_grad():
        return _Outputs.apply(_Inputs.apply(backward, handover, [link], *inputs), handover, saved, outputs, aliased)
