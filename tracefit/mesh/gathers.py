"""Gathers that users' own code causes: `full_tensor()`, an op that needs other shards, and one beside whole tensors.

Each begins with a handshake, so that a rank which is alone in it gets an error instead of waiting forever.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from tracefit.compat import dtensor
from tracefit.compat.fake import storage_id
from tracefit.errors import TracefitError
from tracefit.mesh.claims import Claim, digest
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
# For each shape, the names of the parameters in each module. A weak reference to a parameter would break `to()`.
_owners = defaultdict[torch.Size, "weakref.WeakKeyDictionary[nn.Module, dict[str, str]]"](weakref.WeakKeyDictionary)


def guard(model: nn.Module, layout: Layout) -> None:
    """Turn on the handshakes and the ops beside whole tensors for the tensors on this layout's mesh."""
    _layouts[layout.mesh] = layout.ranks, layout.data_dims or range(1), dist.group.WORLD
    for path, module in model.named_modules():
        for own, each in module.named_parameters(recurse=False):
            _owners[each.shape].setdefault(module, {})[own] = f"{path}.{own}".lstrip(".")
    _patch()


def meet_for(mesh: Any, moves: Sequence[tuple[Any, Any, torch.Size]], tensor: DTensor | None = None) -> None:
    """Shake hands if one of the `moves` needs other ranks. Each has the placements before and after, and the shape.

    It raises if the ranks gather different shapes, or if their `tensor`s are different weights or gradients.
    Tensor-parallel ranks that gather among themselves beside FSDP do not meet, since the others need not be there.
    """
    ranks, dims, world = _layouts.get(mesh, (None, (), None))
    is_needed = any(not old[dim].is_replicate() and old[dim] != new[dim] for old, new, _ in moves for dim in dims)
    if not (is_needed and ranks and world is dist.group.WORLD):
        return
    name = None if tensor is None else _name_of(tensor)
    with ranks.together(_ADVICE) as vote:
        vote.claim = Claim([f"a gather of the shape {' and '.join(str([*shape]) for *_, shape in moves)}"])
        vote.number = 0 if name is None else digest([name])
    if len({each.number for each in vote.rows} - {0}) > 1:
        raise TracefitError(f"The ranks gather different tensors: this one {name or 'another'}. {_ADVICE}")


def _name_of(shard: DTensor) -> str | None:
    """The name of the weight or gradient whose memory this is, if it is one."""
    if not (part := dtensor.local(shard)).numel():
        return None
    place = storage_id(part), part.storage_offset()
    for module, names in [*_owners.get(shard.shape, {}).items()]:
        for own, name in names.items():
            parameter = module._parameters.get(own)
            for each, text in (parameter, name), (getattr(parameter, "grad", None), f"the gradient of {name}"):
                if isinstance(each, DTensor) and (storage_id(x := dtensor.local(each)), x.storage_offset()) == place:
                    return text
    return None


@functools.cache
def _patch() -> None:
    dtensor.before_resharding(meet_for)
    for op in _AVERAGING:
        dtensor.handle(op, _beside_whole_tensors)
    dtensor.handle(aten._local_scalar_dense.default, _item)


def _item(usual: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """Read the whole value of a sum or a norm of shards. DTensor's `item()` would give this rank's part of it."""
    is_partial = args[0].device_mesh in _layouts and not all(each.is_replicate() for each in args[0].placements)
    return _whole(args[0]).item() if is_partial else usual(op, args, kwargs)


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
