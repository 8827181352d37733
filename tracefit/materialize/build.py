"""Installing a model's real tensors: each one is replaced by this rank's shard, and the original is freed."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from tracefit.compat import dtensor, engine
from tracefit.errors import TracefitError
from tracefit.executors.collectives import from_first_rank
from tracefit.executors.offload.tier import Tier
from tracefit.materialize.formats.stored import slice_box
from tracefit.materialize.slots import Slot
from tracefit.materialize.source import Source
from tracefit.mesh.layout import Layout
from tracefit.progress import progress
from tracefit.state.signature import overlap

# Parameters that have been replaced, but that someone still holds.
_replaced = WeakTensorKeyDictionary()


def build(
    slots: Sequence[Slot], layout: Layout, source: Source, device: torch.device, tiers: Mapping[str, Tier]
) -> None:
    """Replace the tensor of each slot by this rank's shard, on `device` or on the offload tier that `tiers` names.

    The values come from `source`, or from the model if it has them already, and are quantized shard by shard.
    Reading, initialising and offloading, which
    can fail, come first, and nothing is installed until they have worked on every rank.
    """
    parts: dict[Slot, torch.Tensor] = {}
    views, slots = ([x for x in slots if bool(x.transposes) is kind] for kind in (True, False))
    stored = [slot for slot in slots if source.is_stored(slot)]
    made = [slot for slot in slots if source.is_initialised(slot)]
    total = sum(slot.tensor.nbytes for slot in (*stored, *made))
    with torch.no_grad(), progress("Loading" if stored else "Initialising", total, layout.is_first) as bar:
        with layout.ranks.together():
            for slot in stored:
                tier = tiers.get(slot.name)
                part = slot.packed(source.read(slot, torch.device("cpu") if tier and not slot.packing else device))
                parts[slot] = tier.relocate(part) if tier else part
                del part
                bar.update(slot.tensor.nbytes)
        # A generator's stream cannot be entered midway, so every rank would have to repeat all the random ops.
        for slot in made:
            with layout.ranks.together():
                whole = source.initial_value(slot) if layout.is_first else slot.tensor
            parts[slot] = _relocated(_local_shard(whole, slot, layout, device), tiers.get(slot.name), layout)
            del whole
            bar.update(slot.tensor.nbytes)
        for slot in slots:
            if slot.name in tiers and slot not in parts:
                own = _local_shard(slot.tensor.detach(), slot, layout, device)
                parts[slot] = _relocated(own, tiers[slot.name], layout)
        source.finish()

        for slot in slots:
            if slot in parts:
                _install(slot, parts.pop(slot), layout)
            elif not slot.tensor.is_meta and (layout.mesh is not None or slot.tensor.device != device or slot.packing):
                _install(slot, _local_shard(slot.tensor.detach(), slot, layout, device), layout)
        for slot in views:
            assert slot.transposes is not None
            if not overlap(local := dtensor.local(slot.transposes.tensor).detach(), slot.tensor) or layout.mesh:
                _install(slot, local.T, layout)
    if _replaced:
        _watch_optimizers()


def _local_shard(whole: torch.Tensor, slot: Slot, layout: Layout, device: torch.device) -> torch.Tensor:
    """Broadcast the first rank's `whole` and return this rank's shard, which is never a view of a larger storage."""
    group, box = layout.ranks.group, slot.box(layout, whole.shape)
    with layout.ranks.or_closing():
        part = slot.packed(slice_box(whole.to(device) if group is None else from_first_rank(whole, group, device), box))
        return part if part.untyped_storage().nbytes() == part.nbytes else part.clone()


def _relocated(part: torch.Tensor, tier: Tier | None, layout: Layout) -> torch.Tensor:
    if tier is None:
        return part
    with layout.ranks.together():
        return tier.relocate(part)


def _install(slot: Slot, local: torch.Tensor, layout: Layout) -> None:
    old = slot.tensor
    if slot.is_parameter:
        new: torch.Tensor = slot.as_parameter(local, layout)
        if old.requires_grad:
            engine.move_hooks(old, new)
            old.register_hook(functools.partial(_refuse_gradient, slot.name))
        _replaced[old] = slot.name
    else:
        new = torch.nn.Parameter(local, old.requires_grad) if isinstance(old, torch.nn.Parameter) else local
    vars(new).update(vars(old))
    slot.replace(new)


def _refuse_gradient(name: str, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        raise TracefitError(
            f"A gradient flows to the {name} that thunder.jit has replaced, where it would be lost. A variable, "
            "closure or view from before thunder.jit still holds it. Read it from the model each time."
        )


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_replaced_parameters)


def _refuse_replaced_parameters(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Raise if the optimizer holds a parameter that has been replaced.

    Such a parameter never gets a gradient, so the optimizer would silently train nothing.
    """
    if _replaced:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter in _replaced and parameter.grad is None:
                    raise TracefitError(
                        f"This optimizer holds the {_replaced[parameter]} that thunder.jit has replaced. "
                        "Make the optimizer after thunder.jit."
                    )
