"""One attached optimizer: its state, and the update of a few of its parameters."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tracefit.compat import dtensor, optimizers
from tracefit.errors import TracefitError, clear_frames
from tracefit.executors.costs import rate_of
from tracefit.executors.offload.tier import TierName
from tracefit.executors.rules.device import Device
from tracefit.executors.updates import OptimizerCost
from tracefit.integrations import quantized
from tracefit.planner.optimizer import MakeOptimizer, Shard, optimizer_cost
from tracefit.runtime.updates.probe import maker_of
from tracefit.transforms.parameters import Stepping

_RESUME = "Load a checkpoint into the model and the optimizer, or attach a new optimizer, before you go on."


def is_bulk(parameter: torch.Tensor, key: str, value: object) -> bool:
    """Whether this entry of a parameter's optimizer state can live on a tier.

    Counters stay where the optimizer has put them.
    """
    return type(value) in (torch.Tensor, DTensor) and key != "step" and (value.ndim > 0 or parameter.ndim == 0)  # type: ignore[attr-defined]


@dataclass
class Fault:
    """The record of an optimizer step that was interrupted, with only some of the weights updated.

    It is cleared once the optimizer's state has been loaded and each of the affected weights has been written to.
    """

    message: str
    versions: dict[int, int]  # By the id of a weight.
    has_state: bool = False


class Attached:
    """One attached optimizer, with the progress of its current step. It does not keep the optimizer alive."""

    def __init__(self, optimizer: torch.optim.Optimizer, number: int, in_backward: bool, has_plain_state: bool) -> None:
        self.held, self.number, self.in_backward = weakref.ref(optimizer), number, in_backward
        self.has_plain_state = has_plain_state
        self.fault: Fault | None = None
        self.trained: set[int] = set()  # The ids of parameters that have or will have state, even if frozen now.
        self._makers: dict[str, MakeOptimizer] = {}
        self.begun: list[torch.Tensor] = []  # The parameters that this step has updated, or has started to.
        self.updated = 0

    @property
    def optimizer(self) -> Any:
        """The optimizer, or None once it has been freed."""
        return self.held()

    def groups(self) -> dict[int, dict[str, Any]]:
        """The parameter group of each of the optimizer's parameters, by the parameter's id."""
        return {id(each): group for group in getattr(self.optimizer, "param_groups", ()) for each in group["params"]}

    def note_trained(self) -> None:
        """Add the parameters that require a gradient now to `trained`."""
        groups = getattr(self.optimizer, "param_groups", ())
        self.trained.update(id(each) for group in groups for each in group["params"] if each.requires_grad)

    def stepping(
        self, parameter: torch.Tensor, group: dict[str, Any], tier: TierName | None, profile: Device, cores: float
    ) -> Stepping:
        """Estimate the cost of one parameter's update, and whether the host should run it if the weight is offloaded.

        `cores` is this rank's share, from 0 to 1, of the cores that the profile's host has.
        """
        shard, make, is_plain = dtensor.local(parameter), maker_of(self.optimizer, group), self.has_plain_state
        make = self._makers.setdefault(repr(make.keywords), make)  # type: ignore[assignment]
        has_state = (
            parameter.requires_grad or id(parameter) in self.trained or bool(self.optimizer.state.get(parameter))
        )
        shards = (Shard.of(parameter),) * has_state
        cost, seconds = optimizer_cost(make, shards, profile.type), None
        needs_device = group.get("capturable") or isinstance(group.get("lr"), torch.Tensor) or self.in_backward
        if tier is not None and profile.type != "cpu" and not needs_device:
            own: OptimizerCost = optimizer_cost(make, shards, "cpu")
            streaming = (3 * shard.nbytes + 2 * cost.state) / rate_of(tier, profile)
            seconds = max(own.moved / (cores * profile.host_memory_bandwidth), streaming * tier.is_disk)
            seconds = seconds if seconds <= streaming or not is_plain else None
        return Stepping(self.number, cost, self.in_backward, is_plain, seconds)

    def bulk_of(self, parameter: torch.Tensor) -> list[torch.Tensor]:
        """The tensors of a parameter's optimizer state that can live on a tier."""
        state = self.optimizer.state.get(parameter, {}) if self.has_plain_state else {}
        return [value for key, value in state.items() if is_bulk(parameter, key, value)]

    def update(
        self, parameters: Sequence[torch.Tensor], gradients: Mapping[int, Any], *args: Any, **kwargs: Any
    ) -> None:
        """Run the optimizer's own step for these parameters alone, with `gradients` keyed by their ids.

        The caller must have hidden all the optimizer's gradients.
        """
        self.begun += parameters
        try:
            for each in parameters:
                each.grad = gradients[id(each)]
            with torch.no_grad():
                quantized.step_on_shards(self.optimizer)
                optimizers.step_without_hooks(self.optimizer, *args, **kwargs)
        finally:
            for each in parameters:
                each.grad = None
        torch.autograd.graph.increment_version(parameters)
        self.updated += len(parameters)

    def move_counters(self, parameter: torch.Tensor, group: Mapping[str, Any], device: torch.device) -> None:
        """Move the scalar state of a weight that is stored on the host to the `device` of its update, if need be.

        A fused optimizer needs its counters where it runs, and no optimizer can use a GPU's counters on the host.
        """
        state = self.optimizer.state.get(parameter, {})
        if device.type == "cpu" or group.get("fused") or group.get("capturable"):
            state.update({key: x.to(device) for key, x in state.items() if torch.is_tensor(x) and not x.dim()})

    def check_not_interrupted(self) -> None:
        """Raise if a step was interrupted, and the weights and the state have not both been loaded since."""
        if (fault := self.fault) is not None:
            weights = (each for group in getattr(self.optimizer, "param_groups", ()) for each in group["params"])
            if not fault.has_state or any(fault.versions.get(id(each)) == each._version for each in weights):
                raise TracefitError(fault.message)
            self.fault = None


@contextlib.contextmanager
def all_or_told(attached: Sequence[Attached], count: int, if_untouched: str) -> Iterator[None]:
    """A context manager for updating `count` parameters, whose errors say whether any weight has changed.

    If one has, its optimizer gets a `Fault`. Otherwise the message ends with the advice `if_untouched`.
    """
    for each in attached:
        each.begun, each.updated = [], 0
    try:
        yield
    except BaseException as error:
        verdict = f"No weight has been changed, so the weights are still whole. {if_untouched}"
        for each in (each for each in attached if each.begun):
            verdict = (
                f"The optimizer's step broke off with {sum(x.updated for x in attached)} of {count} weights updated, "
                f"so the weights and their state are no longer whole. {_RESUME}"
            )
            each.fault = Fault(verdict, {id(weight): weight._version for weight in each.begun})
        if not attached:
            raise
        clear_frames(error)  # Their views would keep a second try from moving those tensors.
        if isinstance(error, Exception) and not isinstance(error, torch.OutOfMemoryError):
            cause = str(error) if isinstance(error, TracefitError) else f"{type(error).__name__}: {error}"
            raise TracefitError(f"{cause}\n{verdict}") from error
        error.add_note(verdict)  # Handlers of these go by their type.
        raise
