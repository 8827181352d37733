"""Gathering the shards of a model into whole tensors, and the checks that saving, loading and exporting share."""

import abc
import copy
from collections.abc import Callable
from typing import Any

import torch
from thunder.core.module import ThunderModule
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from tracefit.compat import dtensor
from tracefit.compat.module import callable_of
from tracefit.errors import TracefitError, listing
from tracefit.executors.collectives import finish, from_first_rank, start_all_gather
from tracefit.executors.quantized.formats import TARGETS, Packing, packing_of
from tracefit.mesh import protection
from tracefit.mesh.claims import Claim
from tracefit.mesh.layout import Layout
from tracefit.state.signature import overlap
from tracefit.state.walk import State


class TrainingState(abc.ABC):
    """What saving and loading need of a jitted model beyond its tensors. The runtime's `Runner` is one."""

    layout: Layout

    @abc.abstractmethod
    def check_not_interrupted(self) -> None:
        """Raise if the step of an attached optimizer was interrupted."""

    @abc.abstractmethod
    def forget_updates(self) -> None:
        """Drop what is pending from updates in backward, since the weights are about to be replaced."""

    @abc.abstractmethod
    def placer_for(self, optimizer: torch.optim.Optimizer) -> Callable[[torch.Tensor, str, Any], Any] | None:
        """For an attached optimizer, the function that puts (parameter, key, loaded value) where that state lives."""


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The original model's `state_dict()`, as whole CPU tensors that training no longer changes.

    Every rank must call it, and every rank gets all of it. Buffers are rank 0's, and tied names share one tensor.
    Quantized weights have their rounded values, in the model's dtype.

    Args:
        model: The jitted model, or the module that was jitted.

    Example:
        state = tracefit.full_state_dict(model)  # On every rank.
        if torch.distributed.get_rank() == 0:
            torch.save(state, "weights.pt")
    """
    module = original(model)
    layout = Layout.of(module)
    with layout.ranks.together("Every rank must call full_state_dict.") as vote:
        state = module.state_dict(keep_vars=True)
        vote.claim = Claim(["a call of full_state_dict", *state])

    tensors = {id(value): value for value in state.values() if isinstance(value, torch.Tensor)}
    with layout.ranks.signals_held(), layout.ranks.or_closing():
        wholes = {key: whole(tensor, layout) for key, tensor in tensors.items()}
    for key, value in state.items():
        state[key] = wholes.get(id(value), value)
    return state


def whole(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A CPU copy of all of a sharded tensor, or of the first rank's value of any other. Every rank must call it."""
    gathered = joined(tensor, layout)
    if (packing := packing_of(tensor)) is not None:
        return packing.unpack(gathered).cpu().contiguous()
    return gathered.to("cpu", copy=overlap(gathered, dtensor.local(tensor)))


def joined(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Like `whole`, but on the mesh's device, not always a copy, and packed if the tensor is."""
    local, group = dtensor.local(tensor).detach(), layout.ranks.group
    if layout.mesh is not None and local.device.type != layout.mesh.device_type:
        local = local.to(layout.mesh.device_type)
    if isinstance(tensor, DTensor) and local.shape != tensor.shape:
        for axis, placement in reversed(list(enumerate(tensor.placements))):
            if isinstance(placement, Shard):
                box, dim = layout.box(tensor.shape, tensor.placements[:axis]), placement.dim
                size, group = len(box[dim]) if box else tensor.size(dim), tensor.device_mesh.get_group(axis)
                local = finish(start_all_gather(local.movedim(dim, 0), size, group)).movedim(0, dim)
        return local.contiguous()
    return local if group is None else from_first_rank(local, group, local.device)


def packings_in(module: nn.Module) -> dict[str, Packing]:
    """How each quantized weight is packed, by each of its names."""
    return {name: x for name, each in module.named_parameters(remove_duplicate=False) if (x := packing_of(each))}


def repacked(name: str, parameter: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    """What to copy into this rank's shard of a parameter, so that it has the values in `part`."""
    if (packing := packing_of(parameter)) is None or not part.is_floating_point():
        return part
    own = dtensor.local(parameter).detach()
    part = part.detach().to(own.device, packing.dtype)
    if packing.format in TARGETS:
        return packing.pack(part)
    if not torch.equal(packing.unpack(own), part):
        raise TracefitError(
            f"{name} is frozen and stored in {packing.format}, so it cannot take other values. Build the model anew, "
            "with Materialize of the checkpoint that has them."
        )
    return own


def on_first_rank(state: Any) -> Any:
    """A copy of `state` with each shard, at any depth, gathered whole. Without shards, it is `state` itself.

    Every rank must call it. All but the first get empty tensors in place of the shards.
    """
    memo: dict[int, Any] = {id(each): each for each in State({"state": state}, code=False).tensors}
    found = {key: each for key, each in memo.items() if protection.is_ours(each)}
    if not found:
        return state
    layout = Layout.on(next(iter(found.values())).device_mesh)
    with layout.ranks.together("Every rank must save, also those that write nothing.") as vote:
        vote.claim = Claim(["a save of whole tensors", *(str([*each.shape]) for each in found.values())])
    with layout.ranks.signals_held(), layout.ranks.or_closing():
        for key, shard in found.items():
            result = whole(shard, Layout.on(shard.device_mesh))
            memo[key] = result if layout.is_first else result.new_empty(0)
    return copy.deepcopy(state, memo)


def trainings_in(model: nn.Module) -> list[TrainingState]:
    """The `TrainingState` of each jitted module in a model."""
    return [each for each in map(callable_of, model.modules()) if isinstance(each, TrainingState)]


def layout_of(model: nn.Module) -> Layout:
    """The model's layout, which is taken from its runner if it is jitted.

    Only a jitted model knows which ranks share a batch.
    """
    shown, runner = Layout.of(original(model)), callable_of(model)
    return runner.layout if isinstance(runner, TrainingState) and runner.layout.mesh == shown.mesh else shown


def steps_taken(layout: Layout) -> str:
    """The number of optimizer steps on the shards, as text that the ranks compare before they save.

    A signal may find one rank before an optimizer's step and another after it.
    """
    protection.check_no_half_step(layout.mesh)
    return f"shards after {protection.steps_on(layout.mesh)} steps of an optimizer since the start or the last load"


def check_not_interrupted(model: nn.Module) -> None:
    """Raise if the step of an optimizer that is attached to the model was interrupted."""
    for each in trainings_in(model):
        each.check_not_interrupted()


def original(model: nn.Module) -> nn.Module:
    """The user's own module, which holds the weights. It raises if a parameter is still on the meta device."""
    if not isinstance(model, nn.Module):
        raise TracefitError(f"A model is needed here, not a {type(model).__name__}. Check the order of the arguments.")
    module = model._model if isinstance(model, ThunderModule) else model
    if meta := [name for name, each in module.named_parameters() if each.is_meta]:
        raise TracefitError(f"{listing(meta, 3)} are on the meta device. Jit the model with Materialize() first.")
    return module
