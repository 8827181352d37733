"""A dry run's layout, from counts of ranks in the place of device meshes."""

from collections.abc import Sequence
from typing import NamedTuple

from tracefit.compat.simulated_mesh import SimulatedGroup, SimulatedMesh
from tracefit.errors import TracefitError
from tracefit.executors.rules.device import Device
from tracefit.mesh.layout import TENSOR_AXIS, Layout
from tracefit.mesh.ranks import Ranks
from tracefit.transforms.requests import FSDP, ContextParallel, ExpertParallel, Request, TensorParallel, first_of


class RankCounts(NamedTuple):
    """The number of all ranks, and of those for tensor, context and expert parallelism. None takes the default."""

    all: int
    tensor: int | None
    context: int | None
    expert: int | None = None


def simulated_layout(transforms: Sequence[Request], counts: RankCounts, device: Device) -> Layout:
    """The layout on a simulated mesh. FSDP shards over all ranks but the tensor-parallel ones."""
    kinds = FSDP, TensorParallel, ContextParallel
    is_sharded, is_split, has_context = (first_of(transforms, kind) is not None for kind in kinds)
    has_experts = first_of(transforms, ExpertParallel) is not None
    is_sharded |= has_experts
    for name, count in zip(("ranks", "tensor_ranks", "context_ranks", "expert_ranks"), counts, strict=True):
        if (count is not None or name == "ranks") and (type(count) is not int or count < 1):
            raise TracefitError(f"`{name}` must be a positive integer, not {count!r}.")
    if is_split and counts.tensor is None and (is_sharded or (has_context and counts.context is None)):
        raise TracefitError(
            f"With both {'FSDP' if is_sharded else 'ContextParallel'} and TensorParallel, `tensor_ranks` must say how "
            "many ranks the latter gets."
        )
    tensor = counts.tensor or (max(1, counts.all // (counts.context or 1)) if is_split else 1)
    context = counts.context or (max(1, counts.all // tensor) if has_context else 1)
    is_unused = (tensor > 1 and not is_split) or (context > 1 and not has_context)
    if counts.all % (tensor * context) or is_unused or (counts.all > tensor * context and not is_sharded):
        raise TracefitError(
            f"These transforms cannot use {counts.all} ranks, {tensor} of them for tensor parallelism and {context} "
            "for context parallelism. TensorParallel() takes `tensor_ranks` and ContextParallel() `context_ranks`, "
            "whose product must divide `ranks`. FSDP() takes the rest."
        )
    data = counts.all // tensor
    if counts.expert is not None and (not has_experts or data % counts.expert):
        raise TracefitError(f"`expert_ranks` needs ExpertParallel(), and must divide the {data} data-parallel ranks.")
    if counts.all == 1:
        return Layout(Ranks())
    sizes = {TENSOR_AXIS: tensor} if is_split else {}
    sizes |= {"replicate": data // counts.expert} if counts.expert and counts.expert < data else {}
    sizes |= {"shard": counts.expert or data} if is_sharded or has_context else {}
    group = SimulatedGroup(context) if has_context else None
    return Layout(Ranks(), SimulatedMesh(device.type, sizes), context_group=group, replicates=not is_sharded)
