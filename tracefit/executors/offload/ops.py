"""The ops that move a tensor to a tier and back. Each starts a copy, and `wait` gives its result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.errors import TracefitError
from tracefit.executors.channels import asynchronous
from tracefit.executors.offload.tier import Tier, dense, memory_of
from tracefit.executors.rules.base import Footprint, Rules, Sizes


@dataclass(frozen=True)
class Ticket:
    """The handle for an offloaded tensor: its storage on a tier, and the dtype, device and layout to restore."""

    stored: Any
    bytes: int
    dtype: torch.dtype
    device: torch.device
    layout: tuple[Any, ...]


def _offload(tensor: torch.Tensor, tier: Tier) -> Callable[[], Ticket]:
    """Start to copy the tensor's whole storage to the tier, so that every view of it can be taken again."""
    if tensor.device != tier.copier.device:  # The tier's events would not wait for another device's copies.
        raise TracefitError(
            f"The model was on {tier.copier.device} at thunder.jit, and now saves a tensor on {tensor.device}. "
            "Offloading works on one device: move the whole model there before thunder.jit."
        )
    source = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    layout, finish = (tensor.storage_offset(), tensor.shape, tensor.stride()), tier.start_out(source)
    return lambda: Ticket(finish(), len(source), tensor.dtype, tensor.device, layout)


def _reload(ticket: Ticket, tier: Tier) -> Callable[[], torch.Tensor]:
    target = torch.empty(ticket.bytes, dtype=torch.uint8, device=ticket.device)
    finish = tier.start_in(target, ticket.stored)

    def result() -> torch.Tensor:
        finish()
        return target.new_empty(0, dtype=ticket.dtype).set_(target.untyped_storage(), *ticket.layout)

    return result


def _fetch(shard: torch.Tensor, tier: Tier) -> Callable[[], torch.Tensor]:
    shard = dense(shard)
    target = torch.empty_strided(shard.shape, shard.stride(), dtype=shard.dtype, device=tier.copier.device)
    finish = tier.start_fetch(memory_of(target), memory_of(shard))

    def result() -> torch.Tensor:
        finish()
        return target

    return result


def _fetch_footprint(op: BoundSymbol, sizes: Sizes, input_bytes: int) -> Footprint:
    return Footprint(sizes.rounded(op.args[0].example_bytes))


offload = asynchronous("offload", _offload, Rules(footprint=lambda *_: Footprint(0, holds_input=True)))
reload = asynchronous("reload", _reload, Rules(footprint=lambda op, sizes, away: Footprint(away)))
fetch = asynchronous("fetch", _fetch, Rules(footprint=_fetch_footprint))
