"""Watching the optimizers that step a model's parameters, including those that nobody has attached."""

import functools
import warnings
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tracefit.compat import dtensor
from tracefit.errors import TracefitError
from tracefit.executors.unsynced import Unsynced
from tracefit.mesh.layout import Layout
from tracefit.runtime.resident import optimizer_for
from tracefit.runtime.sharing import Sharing
from tracefit.runtime.updates import shard_state
from tracefit.runtime.updates.probe import maker_of
from tracefit.runtime.updates.residence import Residence
from tracefit.transforms.budget import format_bytes
from tracefit.trees import leaves_in

_observers: "weakref.WeakSet[Observer]" = weakref.WeakSet()


class Observer:
    """Checks an optimizer's state on shards after each load, and has it counted in the `budget`, if there is one."""

    def __init__(
        self, residence: Residence, layout: Layout, unsynced: Unsynced, sharing: Sharing, budget: int | None
    ) -> None:
        self._residence, self._layout, self._unsynced, self.budget = residence, layout, unsynced, budget
        self._checked = weakref.WeakKeyDictionary[Any, Any]()  # `load_state_dict` gives an optimizer a new `state`.
        self._counted = weakref.WeakKeyDictionary[Any, tuple[int, int]]()  # Its count of entries, and their bytes.
        sharing.residents["the optimizer's state"] = functools.partial(_state_bytes, self._counted, residence)
        if budget is not None or layout.mesh is not None:
            _register_hooks()
            _observers.add(self)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """For a sharded model, check for unreduced gradients, and shard any state that was loaded from a file."""
        if self._layout.mesh is None:
            return
        self._unsynced.before_step(each for group in optimizer.param_groups for each in group["params"])
        if self._checked.get(optimizer) is not optimizer.state:
            if self._parameters_in(optimizer) and shard_state.is_from_file(optimizer):
                with self._layout.ranks.together("Every rank must load the optimizer's state."):
                    shard_state.adopt_state(optimizer)
            self._checked[optimizer] = optimizer.state

    def before_call(self) -> None:
        """Shard the newly loaded state of attached optimizers, which may be needed before their `step`.

        It runs inside the ranks' handshake.
        """
        for optimizer in filter(None, (each.optimizer for each in self._residence.attached)):
            if self._layout.mesh is not None and self._checked.get(optimizer) is not optimizer.state:
                shard_state.adopt_state(optimizer)
                self._checked[optimizer], self._residence.is_settled = optimizer.state, False

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Count the state of an optimizer that is not attached, and warn if its first step exceeds the budget."""
        if self.budget is None or self._residence.has(optimizer):
            return
        is_new = optimizer not in self._counted
        if is_new or self._counted[optimizer][0] != len(optimizer.state):
            parameters = self._parameters_in(optimizer)
            state = self._bytes([optimizer.state.get(each) for each in parameters])
            self._counted[optimizer] = len(optimizer.state), state
            if is_new and parameters:
                self._check_step(optimizer, parameters, self.budget)

    def _check_step(self, optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor], budget: int) -> None:
        """Warn if the optimizer's step itself exceeds the budget, since no plan can shrink it.

        Only torch's own optimizers are probed for their temporaries without being asked.
        """
        model, device, scratch = self._residence.model, self._residence.tiers.device, 0
        if type(optimizer).__module__.startswith("torch.optim."):
            try:
                scratch = optimizer_for(maker_of(optimizer), parameters, device).scratch
            except TracefitError:  # Its step needs a closure, or real shapes.
                scratch = 0
        held = [*model.buffers(), *((each, each.grad) for each in model.parameters())]
        if (need := self._bytes(held) + _state_bytes(self._counted, self._residence) + scratch) > budget:
            warnings.warn(
                f"The step of {type(optimizer).__name__} exceeds Fit's budget of {format_bytes(budget)}: it needs "
                f"{format_bytes(need, round_up=True)}. Hand the optimizer to tracefit.attach, or raise the budget.",
                stacklevel=2,
            )

    def _parameters_in(self, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
        own = set(map(id, self._residence.model.parameters()))
        return [each for group in optimizer.param_groups for each in group["params"] if id(each) in own]

    def _bytes(self, tree: Any) -> int:
        """The number of bytes that the tensors in `tree` take on the device."""
        tiers, profile = self._residence.tiers, self._residence.profile
        tensors = (x for each in leaves_in(torch.Tensor, tree) for x in dtensor.plain_parts(each))
        here = (each for each in tensors if each.device.type == tiers.device.type and not tiers.maps(each))
        return sum(profile.rounded(each.nbytes) for each in here)


def _state_bytes(counted: "weakref.WeakKeyDictionary[Any, tuple[int, int]]", residence: Residence) -> int:
    return sum(size for optimizer, (_, size) in counted.items() if size and not residence.has(optimizer))


@functools.cache
def _register_hooks() -> None:
    """Register torch's global step hooks, once. They run for every optimizer, and ignore those of other models."""

    def before(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for each in [*_observers]:
            each.before_step(optimizer)

    def after(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for each in [*_observers]:
            each.after_step(optimizer)

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)
