"""The gradient of an output from which the model computed another, as the logits are for the loss.

What flows between the two stays inside the trace. Whoever asks for the inner one's gradient, by a hook, `retain_grad`
or `torch.autograd.grad`, would silently get only the part that comes from outside. They get this instead, which the
engine can add to, and which raises on any other use.
"""

from typing import Any

import torch

from tracefit.compat import private
from tracefit.errors import TracefitError

aten = torch.ops.aten

_REFUSAL = (
    "This needs the gradient of an output from which the model computed another output, such as the logits or a hidden "
    "state, and the gradient between the two stays inside the trace. Compute the later output outside the model, or "
    "use the gradient in a hook that the model's forward registers."
)


class Incomplete(torch.Tensor):
    """A gradient of which only the part from `outside` the model is known, and which raises if it is read.

    The rest would come from the outputs whose indices are in `senders`, and stays inside the trace.
    """

    senders: set[int]
    outside: torch.Tensor | None

    __torch_function__ = private.NO_TORCH_FUNCTION  # type: ignore[assignment]

    def __new__(
        cls, shape: torch.Size, dtype: torch.dtype, device: torch.device, senders: set[int], outside: Any = None
    ) -> "Incomplete":
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.senders, self.outside = senders, outside
        return self

    def __init__(self, *args: Any) -> None:
        super().__init__()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<unavailable: {_REFUSAL}>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        like = next((each for each in args if isinstance(each, cls)), None)
        if func is aten.isnan.default:  # Anomaly detection looks at every gradient.
            return torch.zeros(args[0].shape, dtype=torch.bool, device=args[0].device)
        if like is not None and func is aten.add.Tensor and not kwargs and len(args) == 2:
            (senders, one), (others, other) = map(_parts, args)
            if senders.isdisjoint(others) and all(getattr(each, "shape", None) == like.shape for each in args):
                outside = other if one is None else one if other is None else one + other
                return cls(like.shape, like.dtype, like.device, senders | others, outside)
        raise TracefitError(_REFUSAL)


def _parts(gradient: Any) -> tuple[set[int], Any]:
    return (gradient.senders, gradient.outside) if isinstance(gradient, Incomplete) else (set(), gradient)


def from_outside(gradient: torch.Tensor | None, senders: set[int]) -> torch.Tensor | None:
    """The part of an output's `gradient` that comes from outside the model, if there is one.

    It raises if the parts from `senders` are no longer in `gradient`, since a hook has then replaced it.
    """
    found, outside = _parts(gradient)
    if found != senders:
        raise TracefitError(_REFUSAL)
    return outside
