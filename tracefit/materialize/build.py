"""Giving each tensor of a model its place: this rank's shard goes in, and the original is freed."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from tracefit.errors import TracefitError
from tracefit.executors.collectives import from_first_rank
from tracefit.materialize.slots import Slot
from tracefit.materialize.source import Source
from tracefit.transforms.sharding.layout import Layout

# Parameters that have been replaced, but that someone still holds.
_replaced = WeakTensorKeyDictionary()


def build(slots: Sequence[Slot], layout: Layout, source: Source | None, device: torch.device) -> None:
    def rows(slot: Slot) -> range | None:
        return layout.own_rows(slot.tensor.shape) if slot.is_parameter else None

    with torch.no_grad():
        if source is None:
            for slot in slots:
                if not slot.tensor.is_meta:
                    _install(slot, _first_ranks(slot.tensor, rows(slot), layout.group, device), layout)
        else:
            with layout.ranks.together():  # Nothing is installed until every rank has read everything.
                parts = [source.load(slot, rows(slot), device) for slot in slots]
            for slot, part in zip(slots, parts, strict=True):
                computed = layout.group is not None and not slot.keys and not slot.is_parameter
                _install(slot, _first_ranks(part, None, layout.group, device) if computed else part, layout)
    if _replaced:
        _watch_optimizers()


def _first_ranks(
    tensor: torch.Tensor, rows: range | None, group: dist.ProcessGroup | None, device: torch.device
) -> torch.Tensor:
    assert group is not None
    whole = from_first_rank(tensor.detach(), group, device)
    return (whole if rows is None else whole[rows.start : rows.stop]).clone()


def _install(slot: Slot, local: torch.Tensor, layout: Layout) -> None:
    old = slot.tensor
    if slot.is_parameter:
        new: torch.Tensor = layout.as_parameter(local, old.shape, old.requires_grad)
        for hook in (old._backward_hooks or {}).values():
            new.register_hook(hook)
        for hook in (old._post_accumulate_grad_hooks or {}).values():
            new.register_post_accumulate_grad_hook(hook)
        _replaced[old] = slot.name
    else:
        new = torch.nn.Parameter(local, old.requires_grad) if isinstance(old, torch.nn.Parameter) else local
    vars(new).update(vars(old))
    slot.replace(new)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_replaced_parameters)


def _refuse_replaced_parameters(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """They never get a gradient, so the optimizer would silently train nothing."""
    if _replaced:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter in _replaced and parameter.grad is None:
                    raise TracefitError(
                        f"This optimizer holds the {_replaced[parameter]} that thunder.jit has replaced. "
                        "Make the optimizer after thunder.jit."
                    )
