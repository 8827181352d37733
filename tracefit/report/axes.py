"""A dry run's layout, from counts of ranks in the place of meshes."""

from collections.abc import Sequence
from typing import NamedTuple

from tracefit.compat.simulated_mesh import SimulatedGroup, SimulatedMesh
from tracefit.errors import TracefitError
from tracefit.executors.rules.device import Device
from tracefit.mesh.layout import TENSOR_AXIS, Layout
from tracefit.mesh.ranks import Ranks
from tracefit.transforms.requests import FSDP, ContextParallel, Request, TensorParallel, first_of


class RankCounts(NamedTuple):
    all: int
    tensor: int | None
    context: int | None


def simulated_layout(transforms: Sequence[Request], counts: RankCounts, device: Device) -> Layout:
    """FSDP shards over all ranks that are not tensor-parallel, the context-parallel ones too."""
    kinds = FSDP, TensorParallel, ContextParallel
    is_sharded, is_split, is_dealt = (first_of(transforms, kind) is not None for kind in kinds)
    for name, count in zip(("ranks", "tensor_ranks", "context_ranks"), counts, strict=True):
        if (count is not None or name == "ranks") and (type(count) is not int or count < 1):
            raise TracefitError(f"`{name}` must be a positive integer, not {count!r}.")
    if is_split and counts.tensor is None and (is_sharded or (is_dealt and counts.context is None)):
        raise TracefitError(
            f"With both {'FSDP' if is_sharded else 'ContextParallel'} and TensorParallel, `tensor_ranks` must say how "
            "many ranks the latter gets."
        )
    tensor = counts.tensor or (max(1, counts.all // (counts.context or 1)) if is_split else 1)
    context = counts.context or (max(1, counts.all // tensor) if is_dealt else 1)
    is_unused = (tensor > 1 and not is_split) or (context > 1 and not is_dealt)
    if counts.all % (tensor * context) or is_unused or (counts.all > tensor * context and not is_sharded):
        raise TracefitError(
            f"These transforms cannot use {counts.all} ranks, {tensor} of them for tensor parallelism and {context} "
            "for context parallelism. TensorParallel() takes `tensor_ranks` and ContextParallel() `context_ranks`, "
            "whose product must divide `ranks`. FSDP() takes the rest."
        )
    if counts.all == 1:
        return Layout(Ranks())
    sizes = {TENSOR_AXIS: tensor} if is_split else {}
    sizes |= {"shard": counts.all // tensor} if is_sharded or is_dealt else {}
    group = SimulatedGroup(context) if is_dealt else None
    return Layout(Ranks(), SimulatedMesh(device.type, sizes), context_group=group, replicates=not is_sharded)
