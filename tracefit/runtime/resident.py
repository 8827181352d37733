"""Counting the bytes that are on the device before a call."""

import dataclasses
import functools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from tracefit.capture.function import Function
from tracefit.capture.joint import Capture
from tracefit.compat import dtensor
from tracefit.compat.allocator import unused_bytes_by_address
from tracefit.executors.gradients import can_add_in_place
from tracefit.executors.offload.tier import HOST
from tracefit.executors.rules.device import Device, profile_of
from tracefit.executors.unsynced import Sync, Unsynced
from tracefit.executors.updates import OptimizerCost
from tracefit.planner.call import CallSizes, ResidentBytes
from tracefit.planner.optimizer import MakeOptimizer, Shard, optimizer_cost
from tracefit.planner.pieces import step_cost
from tracefit.runtime.updates.residence import Residence
from tracefit.state.signature import gaps
from tracefit.transforms.parameters import Parameter
from tracefit.transforms.plan import OffDevice

_MOST_RESIDENCES, _KINDS = 16, ("weights", "gradients", "optimizer state")


def optimizer_for(make: MakeOptimizer, parameters: Sequence[torch.Tensor], device: torch.device) -> OptimizerCost:
    """The cost of the optimizer that `make` builds, for this rank's shards of the trained parameters on `device`."""
    own = (each for each in parameters if each.requires_grad and (each.is_meta or each.device.type == device.type))
    return optimizer_cost(make, tuple(map(Shard.of, own)), device.type)


class ResidentCounter:
    """Counts the bytes that are on the device before each call of one trace.

    Calls that share a trace have the same weights at the same positions. With a `unit`, it also counts all other
    tensors on the GPU, rounded up to a multiple of the unit so that calls can share a plan.
    """

    def __init__(
        self,
        residence: Residence,
        parameters: Mapping[str, Parameter],
        captured: Capture,
        optimizer: MakeOptimizer | None,
        unsynced: Unsynced,
        profile: Device | None,
        unit: int | None,
    ) -> None:
        model, tiers, tensors = residence.model, residence.tiers, captured.state.tensors
        self._rows, self._tiers, self._unsynced, self._unit = parameters, tiers, unsynced, unit
        position = {id(tensor): at for at, tensor in enumerate(tensors)}
        self._inputs = [each.position for each in captured.inputs]
        self._names = {position[id(each)]: name for name, each in model.named_parameters() if id(each) in position}
        self._parameters = [*self._names]
        self._buffers = [position[id(each)] for each in model.buffers() if id(each) in position]
        own = {*self._parameters, *self._buffers}
        self._given = [at for at in self._inputs if at not in own]
        # A function's weights are among its arguments.
        leaves = [at for at in self._given if tensors[at].requires_grad and tensors[at].is_leaf]
        self._trained = [*self._parameters, *leaves]
        devices = (tiers.device_of(tensors[at]) for at in (*self._parameters, *self._buffers, *self._inputs))
        self.device = tiers.device if residence.off_device.weights else next(devices, torch.device("cpu"))
        self.profile = profile or profile_of(self.device)
        self._weights = {name: self._size(tensors[at]) for at, name in self._names.items()}
        unused = {} if profile else unused_bytes_by_address(self.device)
        for at, name in self._names.items() if unused else ():
            self._weights[name] += unused.pop(dtensor.local(tensors[at]).data_ptr(), 0)

        attached = {at for at, name in self._names.items() if name in parameters and parameters[name].stepping}
        stepped = [
            tensors[at]
            for at in (self._trained if isinstance(model, Function) else self._parameters)
            if at not in attached
        ]
        here = [each for each in stepped if tiers.device_of(each).type == self.device.type]
        self._step = None if optimizer is None else optimizer_for(optimizer, here, self.device)
        on_host = [each for each in stepped if tiers.device_of(each).type != self.device.type]
        self._host_state = 0 if optimizer is None else optimizer_for(optimizer, on_host, torch.device("cpu")).state
        self._at_rest = functools.lru_cache(_MOST_RESIDENCES)(self._find_at_rest)

    def _find_at_rest(self, off_device: OffDevice) -> tuple[ResidentBytes, list[int]]:
        """The bytes that are the same for every call, and the positions of the tensors with gradients on the device."""
        rows, step, seconds = self._rows, self._step, 0.0
        if any(each.stepping for each in rows.values()):
            own, seconds = step_cost([*rows.values()], off_device, self.profile)
            other = step or OptimizerCost()
            step = OptimizerCost(*map(operator.add, own, other))._replace(scratch=max(own.scratch, other.scratch))
        away = Counter({(HOST, _KINDS[-1]): self._host_state})
        for row in rows.values():
            places = row.offloaded_to or row.tier, row.tier, row.tier
            away.update(
                {(x.name, kind): size for x, kind, size in zip(places, _KINDS, row.away(off_device), strict=True) if x}
            )
        resident = ResidentBytes(
            weights=sum(size for name, size in self._weights.items() if name not in off_device.weights),
            inputs=0,
            optimizer_state=step.state if step else 0,
            optimizer_step=step,
            optimizer_copies=seconds,
            away=tuple((*key, size) for key, size in away.items() if size),
        )
        elsewhere = off_device.gradients | {
            name for name, row in rows.items() if row.is_trained and not row.has_gradient
        }
        return resident, [at for at in self._trained if self._names.get(at) not in elsewhere]

    def count(
        self,
        tensors: Sequence[torch.Tensor],
        symbols: Mapping[str, int],
        sync: Sync,
        off_device: OffDevice,
        shared: int = 0,
    ) -> CallSizes:
        """Describe one call for the planner: its sizes, and the bytes that are resident before it.

        `tensors` are all that the call can reach. `shared` is the number of bytes that others take of its budget.
        """
        size, inputs, (resident, trained) = self._size, [tensors[at] for at in self._inputs], self._at_rest(off_device)
        has_gradients = any(tensors[at].grad is not None for at in self._trained)
        # An offloaded weight that has been cast or copied is no longer on its tier.
        strays = (tensors[at] for at, name in self._names.items() if name in self._tiers.of_parameter)
        resident = dataclasses.replace(
            resident,
            weights=resident.weights + sum(map(size, (*strays, *(tensors[at] for at in self._buffers)))),
            inputs=sum(size(tensors[at]) * (2 if gaps(tensors[at]) else 1) for at in self._given),
            gradients=sum(size(tensors[at].grad) for at in trained) if has_gradients else 0,
            accumulating=frozenset(at for at, x in enumerate(inputs if has_gradients else ()) if can_add_in_place(x)),
            optimizer_step=None if sync is Sync.KEEP else resident.optimizer_step,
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
        return CallSizes(tuple(symbols.items()), self.device, resident, sync, self.profile, off_device)

    def with_gradients(self, call: CallSizes, parameters: Sequence[torch.Tensor | None]) -> CallSizes:
        """A copy of `call` that counts the gradients that exist now.

        `parameters` has an entry for each of the trace's inputs.
        """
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
