"""Where one model's parameters, their gradients and their optimizers' state live, and putting them there."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from tracefit.capture.joint import Capture
from tracefit.compat import dtensor, engine, optimizers
from tracefit.compat.fake import storage_id
from tracefit.errors import TracefitError
from tracefit.executors.offload.tier import Tier
from tracefit.executors.rules.device import Device
from tracefit.runtime.tiers import Tiers
from tracefit.runtime.updates.attached import Attached, is_bulk
from tracefit.state.signature import overlap
from tracefit.transforms.absent import uncertain_gradients
from tracefit.transforms.parameters import Parameter, Update
from tracefit.transforms.plan import OffDevice


class Residence:
    """Tracks which of a model's weights, gradients and optimizer states are offloaded, and moves them.

    `off_device` starts with what `Offload` asks for, and only grows: what has gone to a tier stays there.
    """

    def __init__(self, model: nn.Module, tiers: Tiers, profile: Device, cores: float) -> None:
        self.model, self.tiers, self.profile, self._cores = model, tiers, profile, cores
        offloaded = frozenset(tiers.of_parameter)
        self.off_device = OffDevice(offloaded, *[offloaded if profile.type != "cpu" else frozenset()] * 2)
        self.attached: list[Attached] = []
        self._have_moved: set[str] = set()  # What the user assigns to the `.data` of these is copied, as for an EMA.
        self._reserved: dict[str, list[Any]] = {}  # The space for states that do not exist yet.
        self.is_settled, self._is_planned, self._numbers = True, False, itertools.count()
        self._rows: dict[int, tuple[torch.Tensor, Parameter]] | None = None

    def add(self, optimizer: torch.optim.Optimizer, in_backward: bool, has_plain_state: bool) -> Attached:
        """Attach an optimizer, in the place of any attached ones that have some of its parameters."""
        own = (new := Attached(optimizer, next(self._numbers), in_backward, has_plain_state)).groups().keys()
        self.attached = [*(each for each in self.attached if each.groups() and own.isdisjoint(each.groups())), new]
        self._rows, self.is_settled, self._is_planned = None, False, False
        return new

    def has(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether this optimizer is attached to the model."""
        return any(each.optimizer is optimizer for each in self.attached)

    def check_not_interrupted(self) -> None:
        """Raise if the step of any attached optimizer was interrupted."""
        for each in self.attached:
            each.check_not_interrupted()

    def signature(self) -> tuple[object, ...]:
        """A value that changes when plans no longer hold: an optimizer has been attached, has grown, or has gone."""
        for each in self.attached:
            each.note_trained()
        sizes = ([len(x["params"]) for x in getattr(each.optimizer, "param_groups", ())] for each in self.attached)
        return *((each.number, len(each.trained)) for each in self.attached), *itertools.chain(*sizes)

    def rows(self) -> Mapping[int, tuple[torch.Tensor, Parameter]]:
        """Each parameter with its description for the planner, by the parameter's id.

        It is empty unless an optimizer is attached or weights are offloaded. The descriptions serve all captures, so a
        parameter that is frozen for a while still `is_trained`.
        """
        if self._rows is None:
            self._rows = {id(tensor): (tensor, row) for tensor, row in self._describe()}
        return self._rows

    def _describe(self) -> Iterator[tuple[torch.Tensor, Parameter]]:
        tiers, profile, groups = self.tiers, self.profile, [(each, each.groups()) for each in self.attached]
        for name, each in self.model.named_parameters() if groups or self.off_device.weights else ():
            own = tiers.of_parameter[name].in_trace if name in tiers.of_parameter else None
            tier = own if own and profile.type != "cpu" else tiers.spare
            found = (x.stepping(each, at[id(each)], tier, profile, self._cores) for x, at in groups if id(each) in at)
            size, is_mapped = (
                profile.rounded(dtensor.local(each).nbytes),
                tier and tier.is_disk and profile.type == "cpu",
            )
            is_trained = each.requires_grad or any(id(each) in x.trained for x in self.attached)
            yield each, Parameter(name, size, is_trained, tier, own, next(found, None), bool(is_mapped))

    def parameters_of(self, captured: Capture) -> dict[str, Parameter]:
        """Each parameter's description for one capture, by name, with its position and whether it can move.

        They are described anew, since a change to them may be the cause of the capture.
        """
        self._rows, self.is_settled = None, False
        inputs = {id(each.real): (at, each) for at, each in enumerate(captured.inputs)}
        tensors = {id(each): dtensor.local(each) for each in (*self.model.parameters(), *captured.state.tensors)}
        tensors = {key: each for key, each in tensors.items() if self.attached and each.layout is torch.strided}
        sharing, found = Counter(map(storage_id, tensors.values())), {}
        may_move = bool(self.attached) and not optimizers.is_under_ddp()
        uncertain = uncertain_gradients(captured.trace)
        for key, (tensor, row) in self.rows().items():
            row = row._replace(is_trained=tensor.requires_grad)
            position, used = inputs.get(key, (None, None))
            if row.stepping and position in uncertain:  # Eager does not step a weight that has got no gradient.
                row = row._replace(stepping=row.stepping._replace(in_backward=False))
            is_alone = key in tensors and sharing[storage_id(tensors[key])] == 1
            is_plain = is_alone and not (used and used.is_written())
            if row.stepping and not row.has_gradient and row.is_trained and not is_plain:
                others = (each for other, each in tensors.items() if other in inputs and other != key)
                if (used and used.is_written()) or any(overlap(tensors[key], each) for each in others):
                    raise TracefitError(
                        f"The model writes to {row.name}, or reads its memory through another tensor, so it cannot be "
                        "updated in the backward pass. Attach the optimizer without in_backward."
                    )
            is_hooked = self.profile.type != "cpu" and engine.has_hooks(tensor)
            found[row.name] = row._replace(position=position, can_move=may_move and is_plain and not is_hooked)
        return found

    def move_to(self, off_device: OffDevice) -> None:
        """Add to what is to be off the device. Nothing is copied until `settle`."""
        self.off_device, self.is_settled = self.off_device.union(off_device), False

    def settle(self) -> None:
        """Move every tensor to where `off_device` says that it lives. Call it once a plan holds for `off_device`."""
        if not self.is_settled:
            with torch.inference_mode(False), torch.no_grad():
                self.relocate_all([*self.rows().values()])
                for tensor, row in self.rows().values():
                    self._bring_back(tensor, row)
            self.is_settled = self._is_planned = True

    def tier_of(self, row: Parameter) -> Tier:
        """The tier that stores this parameter's tensors when they are off the device."""
        assert row.tier is not None
        return self.tiers.named(row.tier.name)

    def bulk_of(self, tensor: torch.Tensor, row: Parameter) -> list[torch.Tensor]:
        """The tensors of a parameter's state, in its attached optimizer, that can live on a tier."""
        own = (x for x in self.attached if row.stepping and x.number == row.stepping.optimizer and x.optimizer)
        return [each for attached in own for each in attached.bulk_of(tensor)]

    def _misplaced(self, tensor: torch.Tensor, row: Parameter) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors of a parameter that should be on its tier and are not, each with its kind."""
        name, off_device = row.name, self.off_device
        is_moved = name in off_device.weights and (not row.offloaded_to or row.update(off_device) is Update.STREAMED)
        wanted: dict[str, list[Any]] = {
            "weight": [tensor] * is_moved,
            "gradient": [tensor.grad] if name in off_device.gradients and row.has_gradient else [],
            "state": self.bulk_of(tensor, row) if name in off_device.states else [],
        }
        for kind, tensors in wanted.items() if row.tier else ():
            yield from ((kind, x) for x in tensors if x is not None and not self.tier_of(row).maps(dtensor.local(x)))

    def relocate_all(self, parameters: Sequence[tuple[torch.Tensor, Parameter]]) -> None:
        """`relocate` each of the parameters. It raises if another tensor shares the memory of one that must move."""
        for tensor, row in parameters if any(self.off_device) else ():
            for kind, each in self._misplaced(tensor, row):
                if kind == "gradient" or (kind == "weight" and row.name not in self._have_moved):
                    optimizers.check_unshared(each, f"the {kind} {'of ' * (kind == 'gradient')}{row.name}")
            self.relocate(tensor, row)
            if row.name in self.off_device.weights:
                self._have_moved.add(row.name)

    def reserve_states(self, parameters: Iterable[torch.Tensor]) -> None:
        """Reserve space for optimizer state before its first update, so that a full tier cannot stop a step midway."""
        for tensor, row in filter(None, map(self.rows().get, map(id, parameters))) if self.off_device.states else ():
            is_first = (
                row.name in self.off_device.states and row.name not in self._reserved and not self.bulk_of(tensor, row)
            )
            if is_first and row.stepping and (size := dtensor.local(tensor).nbytes):
                count = round(row.stepping.cost.state / self.profile.rounded(size))
                self._reserved[row.name] = [self.tier_of(row).reserve(size) for _ in range(count)]

    def relocate(self, tensor: torch.Tensor, row: Parameter) -> None:
        """Move a parameter's weight, gradient and state to its tier, where they belong there and are not there yet.

        State that only the host works on needs no pinned memory, and goes to ordinary host memory.
        """
        is_hosts_own = row.update(self.off_device) is Update.IN_PLACE and row.tier is not None and not row.tier.is_disk
        for kind, each in self._misplaced(tensor, row):
            local = dtensor.local(each)
            if kind == "state":
                self._reserved.pop(row.name, None)
            optimizers.repoint(
                each, local.cpu() if is_hosts_own and kind == "state" else self.tier_of(row).relocate(local)
            )

    def _bring_back(self, tensor: torch.Tensor, row: Parameter) -> None:
        for each in self.bulk_of(tensor, row) if row.tier and row.name not in self.off_device.states else ():
            if self.tier_of(row).maps(local := dtensor.local(each)):
                optimizers.repoint(each, local.to(self.tiers.device, copy=True))

    def loaded(self, parameter: torch.Tensor, key: str, value: Any) -> Any:
        """Place an entry of optimizer state that is being loaded, and return it.

        It goes to its tier if it belongs there, or might once there is a plan.
        """
        row = self.rows()[id(parameter)][1] if id(parameter) in self.rows() else None
        if not (row and row.tier and row.stepping and row.stepping.moves_state and is_bulk(parameter, key, value)):
            return value
        if (self._is_planned and row.name not in self.off_device.states) or not dtensor.local(value).numel():
            return value
        self._reserved.pop(row.name, None)
        self.is_settled, tier, local = False, self.tier_of(row), dtensor.local(value)
        dtype = parameter.dtype if parameter.is_floating_point() else local.dtype  # As torch casts it.
        return (
            value if tier.maps(local) and local.dtype == dtype else dtensor.like(value, tier.relocate(local.to(dtype)))
        )

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether this rank's part of the tensor is stored on a tier."""
        return self.tiers.maps(dtensor.local(tensor))
