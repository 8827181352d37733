"""One attached optimizer: its state, and the update of a few of its parameters."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tracefit.compat import dtensor, optimizers, quantized
from tracefit.errors import TracefitError
from tracefit.executors.costs import rate_of
from tracefit.executors.offload.tier import TierName
from tracefit.executors.rules.device import Device
from tracefit.executors.updates import OptimizerCost
from tracefit.planner.optimizer import MakeOptimizer, optimizer_cost
from tracefit.runtime.updates.trial import maker_of
from tracefit.transforms.parameters import Stepping

_RESUME = "Load a checkpoint into the model and the optimizer, or attach a new optimizer, before you go on."


def is_bulk(parameter: torch.Tensor, key: str, value: object) -> bool:
    """Whether this entry of its state can live on a tier. Counters stay where the optimizer has put them."""
    return type(value) in (torch.Tensor, DTensor) and key != "step" and (value.ndim > 0 or parameter.ndim == 0)  # type: ignore[attr-defined]


class Attached:
    """It does not keep the optimizer alive. `fault` says why the weights are no longer whole, if they are not."""

    def __init__(self, optimizer: torch.optim.Optimizer, number: int, in_backward: bool) -> None:
        self.held, self.number, self.in_backward = weakref.ref(optimizer), number, in_backward
        self.fault: str | None = None
        self._makers: dict[str, MakeOptimizer] = {}
        self._updated, self._has_begun = 0, False

    @property
    def optimizer(self) -> Any:
        return self.held()

    def groups(self) -> dict[int, dict[str, Any]]:
        """By the id of a parameter."""
        return {id(each): group for group in getattr(self.optimizer, "param_groups", ()) for each in group["params"]}

    def stepping(
        self, parameter: torch.Tensor, group: dict[str, Any], tier: TierName | None, profile: Device, cores: float
    ) -> Stepping:
        """This rank has such a share of the `cores` that the profile's host has."""
        shard, make, is_plain = dtensor.local(parameter), maker_of(self.optimizer, group), self.has_plain_state
        make = self._makers.setdefault(repr(make.keywords), make)  # type: ignore[assignment]
        shards = ((shard.numel(), shard.dim(), shard.dtype),) * parameter.requires_grad
        cost, seconds = optimizer_cost(make, shards, profile.type), None
        needs_device = group.get("capturable") or isinstance(group.get("lr"), torch.Tensor) or self.in_backward
        if tier is not None and profile.type != "cpu" and not needs_device:
            own: OptimizerCost = optimizer_cost(make, shards, "cpu")
            streaming = (3 * shard.nbytes + 2 * cost.state) / rate_of(tier, profile)
            seconds = max(own.moved / (cores * profile.host_memory_bandwidth), streaming * tier.is_disk)
            seconds = seconds if seconds <= streaming or not is_plain else None
        return Stepping(self.number, cost, self.in_backward, is_plain, seconds)

    @property
    def has_plain_state(self) -> bool:
        return not quantized.is_low_bit(self.optimizer)

    def bulk_of(self, parameter: torch.Tensor) -> list[torch.Tensor]:
        state = self.optimizer.state.get(parameter, {}) if self.has_plain_state else {}
        return [value for key, value in state.items() if is_bulk(parameter, key, value)]

    def update(
        self, parameters: Sequence[torch.Tensor], gradients: Mapping[int, Any], *args: Any, **kwargs: Any
    ) -> None:
        """While all the optimizer's gradients are hidden."""
        self._has_begun = True
        try:
            for each in parameters:
                each.grad = gradients[id(each)]
            with torch.no_grad():
                optimizers.step_without_hooks(self.optimizer, *args, **kwargs)
        finally:
            for each in parameters:
                each.grad = None
        torch.autograd.graph.increment_version(parameters)
        self._updated += len(parameters)

    def move_counters(self, parameter: torch.Tensor, group: Mapping[str, Any], device: torch.device) -> None:
        """For a weight on the host. A fused optimizer needs them where it runs, and none can use a GPU's there."""
        state = self.optimizer.state.get(parameter, {})
        if device.type == "cpu" or group.get("fused") or group.get("capturable"):
            state.update({key: x.to(device) for key, x in state.items() if torch.is_tensor(x) and not x.dim()})

    def check_whole(self) -> None:
        if self.fault is not None:
            raise TracefitError(self.fault)

    @contextlib.contextmanager
    def all_or_told(self, count: int, if_untouched: str) -> Iterator[None]:
        """Around the updates of so many parameters. An error says whether the weights are still whole."""
        self._updated, self._has_begun = 0, False
        try:
            yield
        except BaseException as error:
            verdict = f"No weight has been changed, so the weights are still whole. {if_untouched}"
            if self._has_begun:
                verdict = self.fault = (
                    f"The optimizer's step broke off with {self._updated} of {count} weights updated, so the weights "
                    f"and their state are no longer whole. {_RESUME}"
                )
            if isinstance(error, Exception) and not isinstance(error, torch.OutOfMemoryError):
                cause = str(error) if isinstance(error, TracefitError) else f"{type(error).__name__}: {error}"
                raise TracefitError(f"{cause}\n{verdict}") from error
            error.add_note(verdict)  # Handlers of these go by their type.
            raise
