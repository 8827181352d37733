"""Making another optimizer like the user's, and trying out on it whether its step can be cut into pieces."""

import functools
import inspect
from typing import Any

import torch

from tracefit.compat import quantized
from tracefit.compat.functional import without_callers_hooks
from tracefit.errors import TracefitError


def maker_of(optimizer: torch.optim.Optimizer, group: dict[str, Any] | None = None) -> "functools.partial[Any]":
    """It has the first learning rate, and the other settings of this group or else of the largest."""
    group = group or max(optimizer.param_groups, key=lambda group: sum(each.numel() for each in group["params"]))
    own = {name: value for name, value in group.items() if name not in ("params", "lr")}
    options = optimizer.defaults | own | quantized.options_of(optimizer)
    names = inspect.signature(type(optimizer)).parameters.keys() - {"capturable"}  # That is for GPUs alone.
    plain = {name: x.item() if isinstance(x, torch.Tensor) else x for name, x in options.items() if name in names}
    make: Any = type(optimizer)
    return functools.partial(make, **plain)


def check_pieces(optimizer: torch.optim.Optimizer, by_rows: bool) -> None:
    """A step for each parameter, or for each half of its rows, must give what one step for all gives."""
    if quantized.is_low_bit(optimizer):
        return
    name, make = type(optimizer).__name__, maker_of(optimizer)
    values = torch.randn(4, 2, 8, 8, generator=torch.Generator().manual_seed(0), device="cpu")
    start, *gradients = values * torch.tensor([1, 0.01, 100, 1], device="cpu").view(-1, 1, 1, 1)

    def moved(rows: int, at_once: int) -> torch.Tensor:
        torch.default_generator.manual_seed(0)
        parameters = [each.clone().requires_grad_() for each in start.flatten(0, 1).split(rows)]
        stepper = make(parameters)
        for whole in gradients:
            for first in range(0, len(parameters), at_once):
                for at, (each, gradient) in enumerate(zip(parameters, whole.flatten(0, 1).split(rows), strict=True)):
                    each.grad = gradient.clone() if first <= at < first + at_once else None
                stepper.step()
        return torch.cat(parameters).detach() - start.flatten(0, 1)

    try:
        with without_callers_hooks(), torch.inference_mode(False), torch.device("cpu"), torch.random.fork_rng([]):
            whole, in_pieces, in_halves = moved(8, 2), moved(8, 1), moved(4 if by_rows else 8, 1)
    except Exception as error:  # It is the user's code.
        raise TracefitError(
            f"attach cannot try out {name} on small tensors ({type(error).__name__}: {error}), so it does not know "
            "whether its step can run in pieces. Use it without attach."
        ) from error
    for found, how in (in_pieces, "a few parameters at a time"), (in_halves, "each rank's rows alone"):
        if not torch.allclose(found, whole, rtol=1e-5, atol=1e-5 * float(whole.abs().max()), equal_nan=True):
            raise TracefitError(
                f"{name} gives other numbers if it updates {how}, as attach would have it. Use it without attach."
            )
