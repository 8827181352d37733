"""Counting the bytes that are on the device before a call."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from tracefit.capture.function import Function
from tracefit.capture.joint import Capture
from tracefit.compat import dtensor
from tracefit.executors.gradients import can_add_in_place
from tracefit.executors.rules.device import Device, profile_of
from tracefit.executors.unsynced import Sync, Unsynced
from tracefit.planner.call import CallSizes, ResidentBytes
from tracefit.planner.optimizer import MakeOptimizer, OptimizerCost, optimizer_cost
from tracefit.runtime.tiers import Tiers
from tracefit.state.signature import gaps


def optimizer_for(make: MakeOptimizer, parameters: Sequence[torch.Tensor], device: torch.device) -> OptimizerCost:
    shards = [dtensor.local(each) for each in parameters if each.requires_grad]
    shards = [each for each in shards if each.is_meta or each.device.type == device.type]
    return optimizer_cost(make, tuple((each.numel(), each.dim(), each.dtype) for each in shards), device.type)


class ResidentCounter:
    """Counts what is there before a call. Calls that share a trace have the same weights at the same positions.

    With a `unit`, it also counts all other tensors on the GPU, in such steps that calls can share a plan.
    """

    def __init__(
        self,
        model: nn.Module,
        captured: Capture,
        optimizer: MakeOptimizer | None,
        tiers: Tiers,
        unsynced: Unsynced,
        profile: Device | None,
        unit: int | None,
    ) -> None:
        tensors, self._tiers, self._unsynced, self._unit = captured.state.tensors, tiers, unsynced, unit
        position = {id(tensor): at for at, tensor in enumerate(tensors)}
        self._inputs = [each.position for each in captured.inputs]
        self._parameters = [position[id(each)] for each in model.parameters() if id(each) in position]
        self._buffers = [position[id(each)] for each in model.buffers() if id(each) in position]
        own = {*self._parameters, *self._buffers}
        self._given = [at for at in self._inputs if at not in own]
        # A function's weights are among its arguments.
        leaves = [at for at in self._given if tensors[at].requires_grad and tensors[at].is_leaf]
        self._trained = [*self._parameters, *leaves]

        devices = (tiers.device_of(tensors[at]) for at in (*self._parameters, *self._buffers, *self._inputs))
        self.device = tiers.device if tiers.of_parameter else next(devices, torch.device("cpu"))
        self.profile = profile or profile_of(self.device)
        self._weights = sum(self._size(tensors[at]) for at in self._parameters)
        stepped = [tensors[at] for at in (self._trained if isinstance(model, Function) else self._parameters)]
        stepped = [each for each in stepped if tiers.device_of(each).type == self.device.type]
        self._step = None if optimizer is None else optimizer_for(optimizer, stepped, self.device)

    def count(
        self, tensors: Sequence[torch.Tensor], symbols: Mapping[str, int], sync: Sync, shared: int = 0
    ) -> CallSizes:
        """`tensors` are all that the call can reach. `shared` are the bytes of others that share its budget."""
        size, inputs = self._size, [tensors[at] for at in self._inputs]
        gradients = [each for at in self._trained if (each := tensors[at].grad) is not None]
        weights = sum(size(tensors[at]) for at in self._parameters) if self._tiers.of_parameter else self._weights
        resident = ResidentBytes(
            weights=weights + sum(size(tensors[at]) for at in self._buffers),
            inputs=sum(size(tensors[at]) * (2 if gaps(tensors[at]) else 1) for at in self._given),
            gradients=sum(map(size, gradients)),
            accumulating=frozenset(at for at, each in enumerate(inputs if gradients else ()) if can_add_in_place(each)),
            optimizer_state=self._step.state if self._step else 0,
            optimizer_step=None if sync is Sync.KEEP else self._step,
            shared=shared,
        )
        if self._unsynced.has_any(tensors):
            kept_for = self._unsynced.of
            resident = dataclasses.replace(
                resident,
                gradients=resident.gradients + sum(size(kept_for(tensors[at])) for at in self._parameters),
                unsynced=tuple((at, size(kept_for(x))) for at, x in enumerate(inputs) if kept_for(x) is not None),
            )
        if self._unit is not None:
            rest = torch.cuda.memory_allocated(self.device) - resident.weights - resident.gradients - resident.inputs
            rest -= shared
            rest -= resident.optimizer_state * (rest >= 0.99 * resident.optimizer_state)  # If it has been made yet.
            resident = dataclasses.replace(resident, others=max(1, -(-rest // self._unit)) * self._unit)
        return CallSizes(tuple(symbols.items()), self.device, resident, sync, self.profile)

    def with_gradients(self, call: CallSizes, parameters: Sequence[torch.Tensor | None]) -> CallSizes:
        """As they are now. `parameters` has an entry for each of the trace's inputs."""
        known = [(at, each) for at, each in enumerate(parameters) if each is not None]
        gradients = max(call.resident.gradients, sum(self._size(each.grad) for _, each in known))
        accumulating = frozenset(at for at, each in known if can_add_in_place(each))
        resident = dataclasses.replace(call.resident, gradients=gradients, accumulating=accumulating)
        return dataclasses.replace(call, resident=resident)

    def _size(self, tensor: torch.Tensor | None) -> int:
        if tensor is None or self._tiers.device_of(tensor).type != self.device.type:
            return 0
        if tensor.is_sparse:
            return tensor._values().nbytes + tensor._indices().nbytes
        return 0 if self._tiers.maps(local := dtensor.local(tensor)) else self.profile.rounded(local.nbytes)
