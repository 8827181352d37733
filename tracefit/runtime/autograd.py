"""Connecting a compiled forward and backward to torch's autograd.

Thunder's own connection turns each missing gradient into zeros, as large as the logits. Here the backward is told
which outputs have a gradient:

    an _Output for each output  ->  _Saved  ->  _Inputs

The engine holds a node's incoming gradients and saved tensors until it returns. So the first two only hand them over,
and the last, which runs the trace, can free them as it goes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tracefit.capture.gradients import Output
from tracefit.compat import engine
from tracefit.errors import TracefitError
from tracefit.runtime.incomplete import Incomplete, from_outside

# Takes the saved values and the outputs' gradients by index, empties both, and returns the inputs' gradients.
Backward = Callable[[list[Any], dict[int, torch.Tensor]], Sequence[torch.Tensor | None]]


@dataclass
class _Handover:
    """What the autograd nodes of one call pass to each other during one run of the engine."""

    run: int | None = None
    saved: list[Any] = field(default_factory=list)
    gradients: dict[int, torch.Tensor] = field(default_factory=dict)
    senders: dict[int, set[int]] = field(default_factory=dict)

    def current(self) -> "_Handover":
        """This handover, emptied first if its contents are from another run of the engine."""
        if self.run != engine.current_graph_task():
            self.run, self.saved, self.gradients, self.senders = engine.current_graph_task(), [], {}, {}
        return self


def _link(device: torch.device) -> torch.Tensor:
    return torch.empty(0, dtype=torch.float32, device=device)


class _Inputs(torch.autograd.Function):
    """The autograd node that runs the backward trace and returns the inputs' gradients."""

    @staticmethod
    def forward(ctx: Any, backward: Backward, handover: _Handover, device: torch.device, *inputs: Any) -> Any:
        ctx.run, ctx.handover, ctx.is_cuda = backward, handover, device.type == "cuda"
        ctx.set_materialize_grads(False)
        return _link(device)

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        with engine.counting_node_hooks(node for node, _ in ctx.next_functions):
            gradients = ctx.run(ctx.handover.saved, ctx.handover.gradients)
        pairs = zip(ctx.next_functions, gradients, strict=True)
        skipped = [node for (node, _), gradient in pairs if gradient is None and hasattr(node, "variable")]
        for node in skipped:
            engine.skip_hooks_without_gradient(node.variable)
        if skipped and ctx.is_cuda:
            engine.order_after_current_stream(skipped)
        return None, None, None, *gradients


class _Saved(torch.autograd.Function):
    """The autograd node that holds the saved values, and hands them over when the backward pass starts."""

    @staticmethod
    def forward(ctx: Any, link: torch.Tensor, handover: _Handover, saved: list[Any]) -> Any:
        ctx.set_materialize_grads(False)
        ctx.handover, ctx.device = handover, link.device
        ctx.others = {index: value for index, value in enumerate(saved) if not isinstance(value, torch.Tensor)}
        ctx.save_for_backward(*(None if index in ctx.others else value for index, value in enumerate(saved)))
        return _link(link.device)

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        if torch.is_grad_enabled():
            raise TracefitError(
                "create_graph=True is not supported: a compiled backward pass cannot be differentiated again. "
                "Take the inner gradient inside the module's forward, where it is captured too."
            )
        ctx.handover.current().saved = [ctx.others.get(index, value) for index, value in enumerate(ctx.saved_tensors)]
        ctx.maybe_clear_saved_tensors()
        if not engine.keeps_graph():
            ctx.others = {}
        return _link(ctx.device), None, None


class _Output(torch.autograd.Function):
    """The autograd node of one output, which hands over the gradient that reaches it from outside the model."""

    @staticmethod
    def forward(ctx: Any, handover: _Handover, output: Output, box: list[Any], link: Any, *made_from: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.handover, ctx.output, ctx.device = handover, output, link.device
        ctx.likes = [(each.shape, each.dtype, each.device) for each in made_from]
        # Autograd refuses a write to a view made here. That is wanted only where another tensor would change with it.
        return box[0].view_as(box[0]) if output.is_aliased else box[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        handover, output = ctx.handover.current(), ctx.output
        if (outside := from_outside(gradient, handover.senders.get(output.index, set()))) is not None:
            handover.gradients[output.index] = outside
        if gradient is None:
            return (None,) * (4 + len(ctx.likes))
        for index in output.made_from:
            handover.senders.setdefault(index, set()).add(output.index)
        link = None if outside is None else _link(ctx.device)
        return None, None, None, link, *(Incomplete(*like, {output.index}) for like in ctx.likes)


def connect(
    inputs: Sequence[torch.Tensor], values: list[Any], outputs: Sequence[Output], saved: list[Any], backward: Backward
) -> Any:
    """Connect the `outputs` among `values` to `inputs` in autograd's graph, with `backward` as their backward pass.

    They are replaced in `values`. Each output must come after those that it is computed from. Returns the node that
    runs `backward`.
    """
    handover = _Handover()
    with torch.enable_grad():
        link = _Inputs.apply(backward, handover, values[outputs[0].index].device, *inputs)
        node, link = link.grad_fn, _Saved.apply(link, handover, saved)
        for output in outputs:
            made_from = (values[index] for index in output.made_from)
            values[output.index] = _Output.apply(handover, output, [values[output.index]], link, *made_from)
            if output.retains_grad:
                values[output.index].retain_grad()
    return node
