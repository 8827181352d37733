"""`tracefit.attach`, which makes a stock optimizer a part of a model's memory plan."""

import functools
import weakref
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.hooks import RemovableHandle

from tracefit.compat import optimizers
from tracefit.errors import TracefitError
from tracefit.integrations import quantized
from tracefit.integrations.accelerate.optimizer import unwrapped
from tracefit.mesh.claims import Claim
from tracefit.runtime.jitted import runner_of
from tracefit.runtime.runner import Runner
from tracefit.runtime.updates.backward import WITHOUT, InBackward
from tracefit.runtime.updates.pieces import Stepper
from tracefit.runtime.updates.probe import check_pieces

AnyOptimizer = TypeVar("AnyOptimizer", bound=torch.optim.Optimizer)


class _Attachment(NamedTuple):
    """The runner that an optimizer is attached to, and the hooks to remove if it is attached again."""

    runner: "weakref.ref[Runner]"
    hooks: list[RemovableHandle]


_attachments: "weakref.WeakKeyDictionary[torch.optim.Optimizer, _Attachment]" = weakref.WeakKeyDictionary()


def attach(model: Any, optimizer: AnyOptimizer, *, in_backward: bool = False) -> AnyOptimizer:
    """Make `optimizer` a part of the jitted model's memory plan, and return it.

    Go on calling the optimizer as before. Its step then runs a few parameters at a time. With `Fit(offload_to=...)`, as
    much of its state, of the gradients and of the weights moves there as the budget needs. Every rank must call
    `attach`, with the same arguments.

    Args:
        model: What `thunder.jit` returned, with tracefit's transforms.
        optimizer: An optimizer of that model's parameters, made after `thunder.jit`.
        in_backward: Update each weight inside `backward()`, as soon as its gradient is complete, and free the gradient.
            What would need the gradients afterwards, such as clipping, is refused.

    Raises:
        TracefitError: If the optimizer's step cannot be shown to give the same numbers when it runs in pieces.

    Example:
        model = thunder.jit(model, transforms=[Fit("20GiB", offload_to="cpu")])
        optimizer = tracefit.attach(model, torch.optim.AdamW(model.parameters()))
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    """
    runner = runner_of(model)
    if not isinstance(runner, Runner):
        raise TracefitError(
            "attach takes the model that thunder.jit returned, with tracefit's transforms, and then its optimizer."
        )
    with runner.layout.ranks.together("Every rank must call attach, with the same arguments.") as vote:
        own = _checked(runner, optimizer, in_backward)
        # On shards, an optimizer that needs a whole weight would issue collectives at places that differ among ranks.
        has_plain_state = check_pieces(own, by_rows=in_backward and runner.layout.mesh is not None)
        vote.claim = Claim([f"a call of attach for {type(own).__name__} with in_backward={in_backward}"])
    runner.updates.forget_all()
    attached = runner.residence.add(own, in_backward, has_plain_state)
    stepper = runner.updates.steppers[attached.number] = Stepper(runner.residence, attached, runner.layout.ranks)
    optimizers.replace_step(own, functools.partial(_step, runner.updates, stepper))
    optimizers.scaler_watchers().add(runner.updates)
    for each in _attachments[own].hooks if own in _attachments else ():
        each.remove()
    hooks = [
        own.register_state_dict_pre_hook(lambda _: attached.check_not_interrupted()),
        own.register_load_state_dict_pre_hook(stepper.before_load),
        own.register_load_state_dict_post_hook(stepper.after_load, prepend=True),
        own.register_load_state_dict_pre_hook(functools.partial(_before_load, runner.updates), prepend=True),
    ]
    _attachments[own] = _Attachment(weakref.ref(runner), hooks)
    return optimizer


def _checked(runner: Runner, optimizer: object, in_backward: object) -> torch.optim.Optimizer:
    if not isinstance(optimizer, torch.optim.Optimizer):
        what = f"the class {optimizer.__name__}" if isinstance(optimizer, type) else f"a {type(optimizer).__name__}"
        raise TracefitError(f"attach takes an optimizer that is made already, not {what}.")
    if not isinstance(in_backward, bool):
        raise TracefitError(f"in_backward must be True or False, not {in_backward!r}.")
    optimizer, tiers = unwrapped(optimizer), runner.compiler.policy.tiers
    own = {id(each) for group in optimizer.param_groups for each in group["params"]}
    if not (names := {name for name, each in runner.routes.model.named_parameters() if id(each) in own}):
        raise TracefitError("The optimizer has none of this model's parameters. Make it after thunder.jit, from those.")
    if optimizer in _attachments and _attachments[optimizer].runner() is not runner:
        raise TracefitError("This optimizer is attached to another model. Give each model an optimizer of its own.")
    if in_backward and quantized.is_low_bit(optimizer) and tiers.device.type != "cpu" and names & {*tiers.of_parameter}:
        raise TracefitError(f"A quantized optimizer cannot update offloaded weights in backward. {WITHOUT}")
    optimizers.check_step(optimizer)
    return optimizer


def _before_load(updates: InBackward, *_: Any) -> None:
    updates.forget_all()


def _step(updates: InBackward, stepper: Stepper, optimizer: Any, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
    stepper.check()
    with torch.enable_grad():
        loss = None if closure is None else closure()
    updates.make_up_for_skip(stepper)
    stepper.step(updates.left_for_step(stepper), *(None, *args) if args else (), **kwargs)
    return loss
