"""What the memory of a call depends on, beside its trace."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from tracefit.capture.signature import gaps
from tracefit.compat import dtensor
from tracefit.executors.gradients import can_add_in_place
from tracefit.executors.unsynced import Sync, kept_for
from tracefit.transforms.memory.costs import Sizes
from tracefit.transforms.memory.optimizer import MakeOptimizer, optimizer_bytes
from tracefit.transforms.memory.simulate import Resident
from tracefit.transforms.tiers import Tiers


@dataclass(frozen=True)
class Situation:
    symbols: tuple[tuple[str, int], ...]
    device: torch.device
    resident: Resident
    sync: Sync

    def sizes(self) -> Sizes:
        return Sizes(dict(self.symbols), self.device)


def optimizer_for(make: MakeOptimizer, parameters: Sequence[torch.Tensor], device: torch.device) -> tuple[int, int]:
    shards = [dtensor.local(each) for each in parameters if each.requires_grad]
    shards = [each for each in shards if each.is_meta or each.device.type == device.type]
    return optimizer_bytes(make, tuple((each.numel(), each.dim(), each.dtype) for each in shards), device.type)


def situation_of(
    model: nn.Module,
    inputs: Sequence[torch.Tensor],
    symbols: Mapping[str, int],
    optimizer: MakeOptimizer | None,
    sync: Sync,
    tiers: Tiers,
) -> Situation:
    parameters = list(model.parameters())
    own = {id(each): each for each in (*parameters, *model.buffers())}
    device = next((each.device for each in (*own.values(), *inputs)), torch.device("cpu"))
    device = tiers.device if tiers.of_parameter else device

    def size(tensor: torch.Tensor | None) -> int:
        is_here = tensor is not None and tensor.device.type == device.type and not tiers.maps(dtensor.local(tensor))
        return dtensor.local(tensor).nbytes if tensor is not None and is_here else 0

    state, step = (0, None) if optimizer is None else optimizer_for(optimizer, parameters, device)
    resident = Resident(
        weights=sum(map(size, own.values())),
        inputs=sum(size(each) * (2 if gaps(each) else 1) for each in inputs if id(each) not in own),
        gradients=sum(size(each.grad) + size(kept_for(each)) for each in parameters),
        accumulating=frozenset(index for index, each in enumerate(inputs) if can_add_in_place(each)),
        optimizer_state=state,
        optimizer_step=None if sync is Sync.KEEP else step,
        unsynced=tuple(
            (index, size(kept_for(each))) for index, each in enumerate(inputs) if kept_for(each) is not None
        ),
    )
    return Situation(tuple(symbols.items()), device, resident, sync)
