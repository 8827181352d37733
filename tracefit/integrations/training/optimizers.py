"""Handling a trainer's optimizer: attaching it, checking that it is correct on shards, and sharding its state."""

import warnings
from typing import Any

import torch

from tracefit.compat import dtensor
from tracefit.errors import TracefitError
from tracefit.integrations import quantized
from tracefit.materialize.formats.stored import slice_box
from tracefit.mesh.layout import Layout
from tracefit.runtime.jitted import JittedModule
from tracefit.runtime.resident import optimizer_for
from tracefit.runtime.updates.attach import attach
from tracefit.runtime.updates.probe import maker_of
from tracefit.runtime.updates.shard_state import own_part
from tracefit.transforms.requests import Fit


def attach_or_count(jitted: JittedModule, optimizer: torch.optim.Optimizer, fit: Fit) -> None:
    """Attach the optimizer to the model, or failing that, have `Fit` count its memory in the budget.

    An optimizer that cannot be attached steps as it would without tracefit.
    """
    try:
        attach(jitted, optimizer)
        return
    except TracefitError as error:
        if fit.offload_to is not None:
            warnings.warn(f"The trainer's optimizer keeps its state on the device. {error}", stacklevel=2)
    if fit.optimizer is None:
        runner, make = jitted._forward_fn, maker_of(optimizer)
        try:
            optimizer_for(make, [*jitted.parameters()], runner.compiler.policy.tiers.device)
        except TracefitError as error:
            warnings.warn(f"Fit does not count the trainer's optimizer. Name it there. {error}", stacklevel=2)
        else:
            runner.count_optimizer(make)


def check_on_shards(optimizer: torch.optim.Optimizer, layout: Layout, device: torch.device) -> None:
    """Raise unless two optimizer steps on a small sharded matrix match the same steps on the full matrix.

    Low-bit optimizers are not checked, and neither are those that fail on the full matrix.
    """
    if quantized.is_low_bit(optimizer):
        return
    shape = torch.Size([4 * layout.ranks.count, 8])
    placements = layout.placements(shape, None if layout.tensor_group is None else 0)
    box, make = layout.box(shape, placements), maker_of(optimizer)
    start, *gradients = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0), device="cpu") / 99

    def moved(lay_out: Any) -> torch.Tensor:
        parameter = lay_out(start.to(device, copy=True)).requires_grad_()
        stepper = make([parameter])
        getattr(stepper, "train", bool)()  # Schedule-free optimizers need it.
        for each in gradients:
            parameter.grad = lay_out(each.to(device, copy=True))
            stepper.step()
        return dtensor.local(parameter).detach().cpu() - dtensor.local(lay_out(start))

    refusal = f"{type(optimizer).__name__} does not work on shards{{}}. Choose an elementwise optimizer, such as AdamW."
    with layout.ranks.together(), torch.random.fork_rng([]):
        try:
            whole = moved(lambda tensor: tensor)
        except Exception:  # It cannot be probed like this, so its first real step must tell.
            return
        try:
            part = moved(lambda tensor: dtensor.wrap(slice_box(tensor, box), layout.mesh, placements, shape))
        except Exception as error:  # It is the user's code.
            raise TracefitError(refusal.format(f" ({type(error).__name__}: {str(error)[:200]})")) from error
        if (part - slice_box(whole, box)).abs().max() > 0.05 * whole.abs().max():
            raise TracefitError(refusal.format(": it gives other numbers there"))


def shard_state_dict(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Copy this rank's shards out of an unsharded optimizer's `state_dict`. The tensors stay on their devices."""
    if quantized.is_low_bit(optimizer):
        raise TracefitError(
            "A quantized optimizer's state from whole tensors cannot be cut into shards. Resume without FSDP(), or "
            "start a new run from the checkpoint's weights with Materialize."
        )
    indices = (index for group in saved["param_groups"] for index in group["params"])
    parameters = dict(
        zip(indices, (each for group in optimizer.param_groups for each in group["params"]), strict=False)
    )

    def part(parameter: Any, key: str, value: Any) -> Any:
        own = own_part(parameter, key, value)
        return value.clone() if own is value and isinstance(value, torch.Tensor) else own

    state = {
        at: {key: part(parameters.get(at), key, x) for key, x in own.items()} for at, own in saved["state"].items()
    }
    return saved | {"state": state}
