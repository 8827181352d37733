"""Updates inside the backward pass, and refusing what they cannot do as eager would.

Each updated weight is left a `Spent` gradient until `zero_grad()`. With None, clipping would silently do nothing.
Until `step()` the weight is also locked, since an edit to it or to its gradient comes too late for the update.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tracefit.compat import dtensor, engine, optimizers, private
from tracefit.errors import TracefitError
from tracefit.executors.gradients import with_strides_of
from tracefit.executors.offload.tier import Tier
from tracefit.executors.unsynced import Sync
from tracefit.runtime.updates.attached import all_or_told
from tracefit.runtime.updates.lock import lock, unlock
from tracefit.runtime.updates.pieces import Stepper
from tracefit.runtime.updates.residence import Residence
from tracefit.runtime.updates.staging import Staging
from tracefit.trees import leaves_in

aten = torch.ops.aten
WITHOUT = "Attach the optimizer without in_backward for that."
_SPENT = (
    "With in_backward=True, backward() has already updated this weight and freed its gradient, so the gradient cannot "
    "be clipped, unscaled, read, or added to by a use of the weight outside the model. This step was made without "
    f"that. {WITHOUT} To move or copy the model, call zero_grad() first."
)
_TOO_LATE = (
    "With in_backward=True, backward() has already updated the weights. That update was made and stays, so an edit to "
    "a weight or a gradient before step(), or zero_grad() without step(), cannot act as it would in eager. Call step() "
    f"first. {WITHOUT}"
)
_NOT_FINITE = (
    "The loss or its gradient is not finite on some rank, so backward() has left the weights as they were, and with "
    "in_backward=True it keeps no gradients. Leave out this step: `if loss.isfinite(): optimizer.step()`, and call "
    "zero_grad()."
)


class Spent(torch.Tensor):
    """A placeholder for the `.grad` of a weight that the backward pass has updated, which raises if it is used.

    It allows only what `zero_grad(set_to_none=False)` does, and that only once the step has ended.
    """

    is_zeroed = is_locked = is_skipped = False
    __torch_function__ = private.NO_TORCH_FUNCTION  # type: ignore[assignment]

    def __new__(cls, like: torch.Tensor) -> "Spent":
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    def __init__(self, like: torch.Tensor) -> None:
        super().__init__()

    @property
    def data(self) -> torch.Tensor:
        """The placeholder itself, so that a use of `.grad.data` raises too."""
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        raise TracefitError(_TOO_LATE if self.is_locked else _SPENT)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<freed: backward() has updated this weight>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func not in (aten.zero_.default, aten._foreach_zero_.default):
            raise TracefitError(_NOT_FINITE if any(each.is_skipped for each in leaves_in(cls, args)) else _SPENT)
        if any(each.is_locked for each in leaves_in(cls, args)):
            raise TracefitError(_TOO_LATE)
        for each in leaves_in(torch.Tensor, args):
            vars(each).update(is_zeroed=True, is_skipped=False) if isinstance(each, cls) else each.zero_()
        return args[0] if func is aten.zero_.default else None


class _Unstepped(NamedTuple):
    """The weights that backward passes have updated since the last `step()`, and the settings that they had."""

    weights: dict[int, tuple[torch.Tensor, int]]  # By their ids, each with its version.
    settings: object


def is_finite(gradients: Sequence[torch.Tensor | None]) -> bool:
    """Whether this backward pass's loss and the `gradients` of the outputs are finite. It waits for the device."""
    losses = (each.detach() for each in engine.roots() if each.numel() == 1)
    parts = (dtensor.local(each) for each in (*losses, *gradients) if each is not None)
    return not any(map(bool, [~torch.linalg.vector_norm(x, math.inf).isfinite() for x in parts if x.numel()]))


class InBackward:
    """Runs one model's updates inside the backward pass, and tracks them until `step()`.

    The update ops of the model's traces call `fetch_state` and `update`.
    """

    def __init__(self, residence: Residence) -> None:
        self.residence, self.steppers = residence, dict[int, Stepper]()
        self._calls: weakref.WeakKeyDictionary[Any, Collection[str]] = weakref.WeakKeyDictionary()  # By their nodes.
        self._unstepped: dict[int, _Unstepped] = {}  # By optimizer.
        self._skips = False
        self._nonzero: list[torch.Tensor] = []  # For each gradient that the last pass skipped, whether it was nonzero.

    @contextlib.contextmanager
    def unlocked(self) -> Iterator[None]:
        """A context manager for a pass of the model, which unlocks the weights that await `step()` until its end."""
        self._set_locks(self._unstepped.values(), False)
        try:
            yield
        finally:
            live = {each.number for each in self.residence.attached if each.optimizer}
            self._set_locks((each for number, each in self._unstepped.items() if number in live), True)

    @staticmethod
    def _set_locks(unstepped: Iterable[_Unstepped], is_locked: bool) -> None:
        for weight, _ in (pair for each in unstepped for pair in each.weights.values()):
            lock(weight, _TOO_LATE) if is_locked else unlock(weight)
            if isinstance(gradient := weight.grad, Spent):
                gradient.is_locked = is_locked

    def check_call(self) -> None:
        """Raise before a forward pass if a step was interrupted, or if `in_backward` is used under DDP."""
        for each in self.residence.attached:
            each.check_not_interrupted()
            if each.in_backward and optimizers.is_under_ddp():
                raise TracefitError(
                    "With in_backward=True, weights would be updated before DistributedDataParallel has averaged their "
                    f"gradients. Use FSDP() in its place. {WITHOUT}"
                )

    def expect(self, names: Collection[str], node: Any) -> None:
        """Record that the backward pass of this autograd `node` would update the weights with these `names`."""
        if names:
            self._calls[node] = names

    def before_scaling(self) -> None:
        """Raise if a `GradScaler` is about to scale a loss while a backward pass that updates weights is pending."""
        if self._calls and any(each.in_backward and each.optimizer for each in self.residence.attached):
            raise TracefitError(
                "With in_backward=True, weights would be updated before a GradScaler has unscaled and checked their "
                f"gradients. Train in bfloat16 without one. {WITHOUT}"
            )

    def check(self, parameters: Sequence[torch.Tensor], names: Collection[str], sync: Sync) -> None:
        """Raise if a backward pass cannot update these parameters as eager would.

        Otherwise, reserve space on the tier for their optimizer state.
        """
        if not names:
            return
        steppers = self._steppers_of(parameters)
        running = [used for node, used in self._calls.items() if engine.will_run(node)]
        leaves = (
            x for node in filter(engine.will_run, self._calls) for x, _ in node.next_functions if hasattr(x, "variable")
        )
        own = set(map(id, parameters))
        waiting = {key for number in steppers.keys() & self._unstepped for key in self._unstepped[number].weights}
        obstacles = {
            "torch.autograd.grad and backward(inputs=...) cannot be used": not engine.accumulates_everywhere(),
            "gradients cannot accumulate under no_sync()": sync is not Sync.REDUCE,
            "one backward pass cannot serve two calls that use the same weights": sum(
                not set(used).isdisjoint(names) for used in running
            )
            > 1,
            "a second backward pass cannot come before step()": not waiting.isdisjoint(own),
            "earlier gradients cannot be added to; call zero_grad() after each step": any(
                each.grad is not None and not getattr(each.grad, "is_zeroed", False) for each in parameters
            ),
            "hooks on the weights cannot have their gradients": any(map(engine.has_hooks, parameters))
            or any(engine.has_node_hooks(x) for x in leaves if id(x.variable) in own),
            "the optimizer's hooks cannot run before the update": any(
                optimizers.has_hooks_before_step(each.attached.optimizer) for each in steppers.values()
            ),
        }
        if reason := next((reason for reason, holds in obstacles.items() if holds), None):
            raise TracefitError(
                f"With in_backward=True, backward() updates the weights, so {reason}. This backward pass has changed "
                f"nothing. {WITHOUT}"
            )
        with all_or_told([each.attached for each in steppers.values()], len(parameters), "Call the model again."):
            self.residence.reserve_states(parameters)

    def _steppers_of(self, parameters: Sequence[torch.Tensor]) -> dict[int, Stepper]:
        rows = self.residence.rows() if parameters else {}
        steppings = [rows[id(each)][1].stepping if id(each) in rows else None for each in parameters]
        found = {x.optimizer: self.steppers[x.optimizer] for x in steppings if x and x.in_backward}
        if not all(x and x.in_backward and found[x.optimizer].attached.optimizer for x in steppings):
            raise TracefitError("The attached optimizer has changed since this forward pass. Call the model again.")
        return found

    @contextlib.contextmanager
    def updating(self, parameters: Sequence[torch.Tensor], skips: bool) -> Iterator[None]:
        """A context manager for every backward trace, which leaves the updated `parameters` with `Spent` gradients.

        A trace that `skips` its updates frees the gradients all the same.
        """
        steppers, self._skips = self._steppers_of(parameters), skips
        self._nonzero = [] if parameters else self._nonzero
        with contextlib.ExitStack() as stack:
            stack.callback(self.residence.tiers.synchronize)
            for each in steppers.values():
                each.attached.check_not_interrupted()
            attached = [each.attached for each in steppers.values()]
            stack.enter_context(all_or_told(attached, len(parameters), "Call the model again."))
            for one in attached:
                stack.enter_context(optimizers.hidden_gradients(one.optimizer))
            yield
        for one in () if skips else attached:
            groups = one.groups()
            own = {id(each): (each, each._version) for each in parameters if id(each) in groups}
            earlier = self._unstepped[one.number].weights if one.number in self._unstepped else {}
            self._unstepped[one.number] = _Unstepped(earlier | own, _settings(one.optimizer))
        for node in [*filter(engine.will_run, self._calls)] if parameters else ():
            del self._calls[node]
        for parameter in parameters:
            parameter.grad = spent = Spent(parameter)
            spent.is_skipped = skips

    def fetch_state(self, parameter: torch.Tensor, tier: Tier) -> Callable[[], Staging]:
        """Start to copy what a parameter's update needs from its tier. The returned function waits for the copies."""
        stepper, piece = self._piece_of(parameter)
        staging = stepper.staging(piece, {})
        assert staging is not None
        return staging.arrived

    def update(self, parameter: torch.Tensor, gradient: torch.Tensor, staging: Staging | None, is_shared: bool) -> None:
        """Update one parameter with its finished gradient, which is copied first if it `is_shared`.

        If this pass skips its updates, only record whether the gradient is nonzero.
        """
        if self._skips:
            return self._nonzero.append(gradient.any())
        stepper, piece = self._piece_of(parameter)
        own = with_strides_of(parameter, gradient)
        own = own.clone() if is_shared and own is gradient else own  # Some optimizers write to it.
        stepper.update(piece, staging, {id(parameter): dtensor.like(parameter, own)})

    def _piece_of(self, parameter: torch.Tensor) -> tuple[Stepper, Any]:
        tensor, row = self.residence.rows()[id(parameter)]
        assert row.stepping is not None
        return self.steppers[row.stepping.optimizer], [(tensor, row)]

    def make_up_for_skip(self, stepper: Stepper) -> None:
        """Run the updates that `backward()` skipped for a non-finite loss, if the user calls `step()` all the same.

        That is possible only if all gradients were zero, as for a batch without labels. Otherwise it raises.
        """
        weights = (each for group in stepper.attached.optimizer.param_groups for each in group["params"])
        if skipped := [each for each in weights if getattr(each.grad, "is_skipped", False)]:
            with stepper.ranks.together("Every rank must call step(), or none."):
                if any(map(bool, self._nonzero)):
                    raise TracefitError(_NOT_FINITE)
        for each in skipped:
            each.grad = torch.zeros_like(each)
            stepper.step([each])
            each.grad = Spent(each)

    def left_for_step(self, stepper: Stepper) -> list[torch.Tensor]:
        """The parameters that the user's `step()` must still update.

        It unlocks those that the backward pass has updated, and raises if they or the optimizer's settings have changed
        since.
        """
        optimizer = stepper.attached.optimizer
        unstepped = self.forget(stepper.attached.number)
        if unstepped is not None and any(each._version != version for each, version in unstepped.weights.values()):
            raise TracefitError(_TOO_LATE)
        if unstepped is not None and unstepped.settings != _settings(optimizer):
            raise TracefitError(
                "The optimizer's settings have changed between backward() and step(). With in_backward=True, the "
                "weights have been updated with the old ones. Set the learning rate before backward(), or after step()."
            )
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        for each in parameters:
            # No backward pass has reached it since, and eager would step it.
            if getattr(each.grad, "is_zeroed", False):
                each.grad = torch.zeros_like(each)
        return [each for each in parameters if each.grad is not None and not isinstance(each.grad, Spent)]

    def forget(self, number: int) -> _Unstepped | None:
        """Unlock and return what awaits this optimizer's `step()`, since the step has come or a load replaces it."""
        unstepped = self._unstepped.pop(number, None)
        self._set_locks(filter(None, [unstepped]), False)
        return unstepped

    def forget_all(self) -> None:
        """Unlock the weights that await the `step()` of any optimizer, and stop tracking them."""
        for number in [*self._unstepped]:
            self.forget(number)


def _settings(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """A snapshot of each group's settings. A tensor counts by its version, since its value would wait for the GPU."""
    own = ({name: x for name, x in group.items() if name != "params"} for group in optimizer.param_groups)
    return [{name: (id(x), x._version) if torch.is_tensor(x) else x for name, x in each.items()} for each in own]
