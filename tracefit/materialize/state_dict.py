"""Whole tensors out of a sharded model."""

from typing import Any

import torch
from thunder.core.module import ThunderModule
from torch import nn
from torch.distributed.tensor import DTensor

from tracefit.compat import dtensor
from tracefit.executors.collectives import finish, from_first_rank, start_all_gather
from tracefit.ranks import Claim, Ranks


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The original model's `state_dict()`, as whole CPU tensors that training no longer changes.

    Every rank must call it, and every rank gets all of it. Buffers are rank 0's, and tied names share one tensor.
    """
    module = model._model if isinstance(model, ThunderModule) else model
    mesh = next((each.device_mesh for each in module.parameters() if isinstance(each, DTensor)), None)
    group = None if mesh is None else mesh.get_group()
    with Ranks(group).together("Every rank must call full_state_dict.") as vote:
        state = module.state_dict(keep_vars=True)
        vote.claim = Claim(["a call of full_state_dict", *state])

    def whole(tensor: torch.Tensor) -> torch.Tensor:
        local = dtensor.local(tensor).detach()
        if group is not None and isinstance(tensor, DTensor) and tensor.placements[0].is_shard():
            return finish(start_all_gather(local, len(tensor), group)).cpu()
        return (local if group is None else from_first_rank(local, group, local.device)).to("cpu", copy=True)

    tensors = {id(value): value for value in state.values() if isinstance(value, torch.Tensor)}
    wholes = {key: whole(tensor) for key, tensor in tensors.items()}
    for key, value in state.items():
        state[key] = wholes.get(id(value), value)
    return state
