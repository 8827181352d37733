"""Gathers that users' own code causes: `full_tensor()`, an op that needs other shards, and one beside whole tensors.

Each begins with a handshake, so that a rank which is alone in it gets an error instead of waiting forever.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from tracefit.compat import dtensor
from tracefit.mesh.claims import Claim
from tracefit.mesh.layout import Layout
from tracefit.trees import leaves_in, map_leaves

aten = torch.ops.aten
# What keeps a copy or an average of the weights. DTensor refuses these ops between a shard and a whole tensor.
_AVERAGING = (
    *(aten.copy_.default, aten.sub.Tensor, aten.add.Tensor, aten.add_.Tensor, aten.lerp_.Scalar),
    *(aten._foreach_copy_.default, aten._foreach_sub.List, aten._foreach_add_.List, aten._foreach_lerp_.Scalar),
)
_ADVICE = "A whole tensor is gathered from all ranks' shards, so every rank must ask for it."
# Each mesh's ranks, its data dimensions, and the default group of its time. Entries outlive their models: ranks collect
# garbage at different times, and all must agree on whether to shake hands.
_layouts: dict[Any, tuple[Any, range, Any]] = {}


def guard(layout: Layout) -> None:
    """Turn on the handshakes and the ops beside whole tensors for the tensors on this layout's mesh."""
    _layouts[layout.mesh] = layout.ranks, layout.data_dims or range(1), dist.group.WORLD
    _patch()


def meet_for(mesh: Any, moves: Iterable[tuple[Any, Any]]) -> None:
    """Shake hands if one of the `moves`, which are pairs of placements before and after, needs other ranks.

    Tensor-parallel ranks that gather among themselves beside FSDP do not, since the other ranks need not be there.
    """
    ranks, dims, world = _layouts.get(mesh, (None, (), None))
    is_needed = any(not old[dim].is_replicate() and old[dim] != new[dim] for old, new in moves for dim in dims)
    if is_needed and ranks and world is dist.group.WORLD:
        with ranks.together(_ADVICE) as vote:
            vote.claim = Claim(["a gather of a whole tensor"])


@functools.cache
def _patch() -> None:
    dtensor.before_resharding(meet_for)
    for op in _AVERAGING:
        dtensor.handle(op, _beside_whole_tensors)


def _beside_whole_tensors(usual: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """Run an op on both shards and whole tensors: on shards if it writes to one, and otherwise on whole tensors."""
    ones, others = (each if isinstance(each, list | tuple) else [each] for each in args[:2])
    pairs = [*zip(ones, others, strict=True)]
    is_mixed = any(_is_whole_for(one, other) or _is_whole_for(other, one) for one, other in pairs)
    if not is_mixed or (torch.is_grad_enabled() and any(x.requires_grad for x in leaves_in(torch.Tensor, pairs))):
        return usual(op, args, kwargs)
    if isinstance(args[0], list | tuple):
        single = getattr(torch.Tensor, op.overloadpacket.__name__.removeprefix("_foreach_"))
        results = [single(*pair, *args[2:], **kwargs) for pair in pairs]
        return None if op._schema.is_mutable else results
    one, other = args[:2]
    if isinstance(one, DTensor) and op._schema.is_mutable:
        op(dtensor.local(one), dtensor.local(dtensor.shard_like(one, other)).to(one.device), *args[2:], **kwargs)
        return one
    device = (other if isinstance(one, DTensor) else one).device
    return op(*map_leaves(DTensor, lambda x: _whole(x).to(device), (one, other)), *args[2:], **kwargs)


def _is_whole_for(tensor: Any, shard: Any) -> bool:
    is_plain = isinstance(tensor, torch.Tensor) and not isinstance(tensor, DTensor) and tensor.dim() > 0
    return is_plain and isinstance(shard, DTensor) and shard.device_mesh in _layouts and tensor.shape == shard.shape


def _whole(shard: DTensor) -> torch.Tensor:
    part = dtensor.local(shard).to(shard.device_mesh.device_type)
    return dtensor.wrap(part, shard.device_mesh, shard.placements, shard.shape).full_tensor()
