"""Making another optimizer like the user's, and probing with it whether the step can be split into pieces."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tracefit.compat.functional import without_callers_hooks
from tracefit.errors import TracefitError, listing
from tracefit.integrations import quantized
from tracefit.planner.optimizer import Shard, optimizer_cost

_RATE = 0.01  # The user's may be 0, or too small to move anything.


def maker_of(optimizer: torch.optim.Optimizer, group: dict[str, Any] | None = None) -> "functools.partial[Any]":
    """A function that builds an optimizer like this one for other parameters.

    That optimizer has the initial learning rate, and the other settings of `group`, or else of the largest group.
    """
    group = group or max(optimizer.param_groups, key=lambda group: sum(each.numel() for each in group["params"]))
    own = {name: value for name, value in group.items() if name not in ("params", "lr")}
    options = _simple(vars(optimizer)) | optimizer.defaults | own | quantized.options_of(optimizer)
    names = inspect.signature(type(optimizer)).parameters.keys() - {"capturable"}  # That is for GPUs alone.
    plain = {name: x.item() if isinstance(x, torch.Tensor) else x for name, x in options.items() if name in names}
    make: Any = type(optimizer)
    return functools.partial(make, **plain)


def _is_simple(value: object) -> bool:
    return all(map(_is_simple, value)) if type(value) is tuple else isinstance(value, int | float | str | None)


def _simple(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in values.items() if _is_simple(each)}


def _settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    skipped = "lr", "initial_lr", "capturable"
    return {name: each for name, each in _simple(group).items() if name not in skipped}


def _twin(optimizer: torch.optim.Optimizer, group: dict[str, Any], parameters: Sequence[torch.Tensor]) -> Any:
    twin = maker_of(optimizer, group)(parameters)
    own = {name: vars(optimizer).get(name, each) for name, each in vars(twin).items()}
    vars(twin).update(_simple(own))
    if unlike := [name for name, each in own.items() if type(each) is not type(vars(twin)[name]) and name != "state"]:
        raise ValueError(f"its {listing(unlike)} cannot be made again")
    for each in twin.param_groups:
        each.update(_settings_of(group), **{"lr": _RATE} if each.get("lr") is not None else {})
    return twin


def _shared_state(optimizer: Any) -> dict[str, Any]:
    """The optimizer's values that belong to no single parameter, so that each piece's step would advance them."""
    holders = vars(optimizer), optimizer.defaults, optimizer.state, *optimizer.param_groups
    entries = ((name, x) for each in holders for name, x in each.items() if isinstance(name, str))
    return {name: x.tolist() if torch.is_tensor(x) else x for name, x in entries if torch.is_tensor(x) or _is_simple(x)}


def check_pieces(optimizer: torch.optim.Optimizer, by_rows: bool) -> bool:
    """Raise unless stepping each parameter alone gives the same numbers as one step for all.

    With `by_rows`, so must stepping each half of a parameter's rows alone.

    Returns whether the state can move to a tier: it must be plain tensors, each an entry of its own.
    """
    is_plain = True
    for group in {repr(_settings_of(each)): each for each in optimizer.param_groups if each["params"]}.values():
        is_plain = not quantized.is_low_bit(optimizer) and _check_group(optimizer, group, by_rows) and is_plain
        kinds = {Shard((4,) * x.dim(), x.dtype, (4,) * x.dim()) for x in group["params"] if x.requires_grad}
        try:
            optimizer_cost(maker_of(optimizer, group), tuple(kinds), "cpu")
        except TracefitError as error:
            raise _probe_failure(optimizer, error.__cause__) from error
    return is_plain


def _probe_failure(optimizer: torch.optim.Optimizer, error: BaseException | None) -> TracefitError:
    return TracefitError(
        f"attach cannot try out {type(optimizer).__name__} on small tensors ({type(error).__name__}: {error}), so it "
        "does not know whether its step can run in pieces. Use it without attach."
    )


def _check_group(optimizer: torch.optim.Optimizer, group: dict[str, Any], by_rows: bool) -> bool:
    values = torch.randn(4, 2, 8, 8, generator=torch.Generator().manual_seed(0), device="cpu")
    start, *gradients = values * torch.tensor([1, 0.01, 100, 1], device="cpu").view(-1, 1, 1, 1)
    shared, entries = [], []

    def moved(rows: int, at_once: int) -> torch.Tensor:
        torch.default_generator.manual_seed(0)
        parameters = [each.clone().requires_grad_() for each in start.flatten(0, 1).split(rows)]
        stepper = _twin(optimizer, group, parameters)
        for whole in gradients:
            for first in range(0, len(parameters), at_once):
                for at, (each, gradient) in enumerate(zip(parameters, whole.flatten(0, 1).split(rows), strict=True)):
                    each.grad = gradient.clone() if first <= at < first + at_once else None
                stepper.step()
            shared.append(_shared_state(stepper))
        entries.extend(stepper.state[parameters[0]].values())
        return torch.cat(parameters).detach() - start.flatten(0, 1)

    try:
        with without_callers_hooks(), torch.inference_mode(False), torch.device("cpu"), torch.random.fork_rng([]):
            whole, in_pieces, in_halves = moved(8, 2), moved(8, 1), moved(4 if by_rows else 8, 1)
        if not whole.any():
            raise ValueError("its step changes nothing")
    except Exception as error:  # It is the user's code.
        raise _probe_failure(optimizer, error) from error
    name = type(optimizer).__name__
    if changed := [key for key, each in shared[1].items() if each != shared[0].get(key)]:
        raise TracefitError(
            f"Each step of {name} changes its {listing(changed)}, which all parameters share, so it cannot update a "
            "few of them at a time, as attach would have it. Use it without attach."
        )
    for found, how in (in_pieces, "a few parameters at a time"), (in_halves, "each rank's rows alone"):
        if not torch.allclose(found, whole, rtol=1e-5, atol=1e-5 * float(whole.abs().max()), equal_nan=True):
            raise TracefitError(
                f"{name} gives other numbers if it updates {how}, as attach would have it. Use it without attach."
            )
    return all(type(each) is torch.Tensor or _is_simple(each) for each in entries)
