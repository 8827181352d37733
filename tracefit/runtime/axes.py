"""Combining the device meshes of the parallel transforms into one layout of ranks."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tracefit.compat import dtensor
from tracefit.errors import TracefitError, listing
from tracefit.integrations import quantized
from tracefit.mesh.groups import check_tasks_are_ranks, is_launched, start_process_group
from tracefit.mesh.layout import Layout, joined_mesh, with_replicas
from tracefit.transforms.requests import FSDP, ContextParallel, ExpertParallel, Parallel, TensorParallel, first_of


def layout_for(axes: Sequence[Parallel], device: torch.device) -> Layout:
    """The layout of ranks for these requests, with the process group started if need be.

    Without requests, or outside a distributed launch, it is the layout of a single process.
    """
    if not axes:
        return Layout.on(None)
    if not is_launched():
        check_tasks_are_ranks()
        return Layout.on(None)
    start_process_group(device)
    dtensor.support_optimizers()
    quantized.support_shards()
    requests: list[Any] = [first_of(axes, kind) for kind in (FSDP, TensorParallel, ContextParallel)]
    shards, tensor, context = (None if each is None else _mesh_of(each, device) for each in requests)
    if (experts := first_of(axes, ExpertParallel)) is not None:
        shards = _with_experts(shards, experts, device)
    for name, short, mesh in ("FSDP", "dp", shards), ("ContextParallel", "cp", context):
        if mesh is not None and tensor is not None and len(both := _shared_ranks(mesh, tensor)) > 1:
            raise TracefitError(
                f"The meshes of {name} and TensorParallel overlap in the ranks {listing(both)}. Give each its own "
                f'dimension of one mesh: {name}(mesh["{short}"]), TensorParallel(mesh["tp"]).'
            )
    data = shards if context is None else context if shards is None else _including(shards, context)
    layout = Layout.on(data if tensor is None else joined_mesh(tensor, data))
    parents = (dtensor.parent_of(each).size() for each in (shards, tensor, context) if each is not None)
    layout = dataclasses.replace(layout, left_out=max(0, max(parents) - layout.ranks.count))
    return layout if context is None else layout.with_context(context.get_group(), replicates=shards is None)


def _shared_ranks(one: DeviceMesh, other: DeviceMesh) -> list[int]:
    return sorted({*one.mesh.flatten().tolist()} & {*other.mesh.flatten().tolist()})


def _with_experts(shards: DeviceMesh | None, request: ExpertParallel, device: torch.device) -> DeviceMesh:
    """The mesh over whose last dimension the weights are sharded. A rank's shard of a stack is its experts."""
    if shards is None:
        return _mesh_of(request, device)
    if request.mesh is not None:
        ranks, own = (
            dist.get_process_group_ranks(x.get_group(x.ndim - 1)) for x in (shards, _mesh_of(request, device))
        )
        if ranks != own:
            raise TracefitError(
                f"FSDP shards over the ranks {listing(ranks)}, and ExpertParallel's mesh has {listing(own)}. "
                "They must be the same. For fewer expert-parallel ranks than ranks, use "
                'FSDP(mesh["dp", "ep"]), ExpertParallel(mesh["ep"]).'
            )
    return shards


def _including(shards: DeviceMesh, context: DeviceMesh) -> DeviceMesh:
    """FSDP's mesh, extended to the context-parallel ranks. The ranks that it lacked hold replicas of its shards."""
    if len(both := _shared_ranks(shards, context)) == context.size():
        return shards
    if len(both) > 1 or shards.ndim > 1:
        raise TracefitError(
            f"FSDP's mesh has only the ranks {listing(both)} of ContextParallel's. Give FSDP a mesh that has all of "
            'them, or another single dimension of the same mesh: FSDP(mesh["dp"]), ContextParallel(mesh["cp"]).'
        )
    return with_replicas(context, shards)


def _mesh_of(request: Parallel, device: torch.device) -> DeviceMesh:
    world: Any = dist.group.WORLD
    if (
        request.mesh is None and f"{device.type}:" in dist.get_backend_config()
    ):  # A new group would have its own timeout.
        return DeviceMesh.from_group(world, device.type)
    mesh = request.mesh or init_device_mesh(device.type, (dist.get_world_size(),))
    if mesh.get_coordinate() is None:
        raise TracefitError(
            f"Rank {dist.get_rank()} is not in {type(request).__name__}'s mesh. Give each rank one that it is part of."
        )
    return mesh
