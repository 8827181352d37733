"""A script's own loop with accelerate: its `Accelerator` is adapted when it prepares a jitted model."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn
from wrapt import when_imported

from tracefit.errors import TracefitError
from tracefit.integrations.accelerate.accelerator import adapt, check_plugins
from tracefit.integrations.accelerate.optimizer import unwrapped
from tracefit.integrations.training.training import Training
from tracefit.patching import around
from tracefit.runtime.runner import Runner

_OWN_LOOP = "_tracefit_models"  # The jitted models that an accelerator has prepared, or None if a trainer owns it.
_unprepared: "weakref.WeakSet[Runner]" = weakref.WeakSet()


def expect(runner: Runner) -> None:
    """Note a jitted model that an accelerator may be about to prepare."""
    if len(runner.layout.ranks.batch_group) > 1:
        _unprepared.add(runner)


def leave_to_trainer(accelerator: Any) -> None:
    """Say that a trainer adapts this accelerator itself."""
    vars(accelerator)[_OWN_LOOP] = None
    _unprepared.clear()


def hook_into_loops() -> None:
    """Patch `Accelerator`, now or when the program imports it."""
    when_imported("accelerate.accelerator")(lambda module: _patch(module.Accelerator))


def _patch(cls: Any) -> None:
    def prepare(usual: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        _join(accelerator, args)
        return usual(accelerator, *args, **kwargs)

    def prepare_model(usual: Any, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if _join(accelerator, [model]):  # It has another class now.
            return accelerator.prepare_model(model, *args, **kwargs)
        return usual(accelerator, model, *args, **kwargs)

    def prepare_data_loader(usual: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        _join(accelerator, ())
        return usual(accelerator, *args, **kwargs)

    def free_memory(usual: Any, accelerator: Any, *objects: Any) -> Any:
        if known := vars(accelerator).get(_OWN_LOOP):
            known.clear()
            accelerator.training.release()
        return usual(accelerator, *objects)

    def num_processes(accelerator: Any) -> int:
        """Scripts size their schedules by this before `prepare`, so ranks that will share a batch count as one."""
        waiting = (x for x in _unprepared if x.last is None and _OWN_LOOP not in vars(accelerator))
        return count(accelerator) // max((len(x.layout.ranks.batch_group) for x in waiting), default=1)

    for each in prepare, prepare_model, prepare_data_loader, free_memory:
        around(cls, each.__name__, each)
    count, cls.num_processes = cls.num_processes.fget, property(num_processes)


def _join(accelerator: Any, given: Sequence[Any]) -> bool:
    """Adapt the accelerator to the new jitted models among `given`, and return whether there were any."""
    if (known := vars(accelerator).setdefault(_OWN_LOOP, [])) is None:
        return False
    known[:] = (each for each in known if each() is not None)
    new = [(x, own) for x in given if not any(x is each() for each in known) and (own := Training.of(x))]
    if not new:
        return False
    check_plugins(accelerator)
    for model, own in new:
        own.start(accelerator.device, accelerator.state.num_processes, "On a CPU, pass cpu=True to the Accelerator.")
        own.check_loop(
            {
                "gradient_accumulation_steps": accelerator.gradient_accumulation_steps > 1,
                "a GradScaler (fp16)": accelerator.scaler is not None,
            }
        )
        known.append(weakref.ref(model))
    training = Training.of(nn.ModuleList(each() for each in known))
    assert training is not None
    if training.batch_ranks > 1:
        _check_shared_batches(accelerator)
    adapt(accelerator, training, lambda model: model)
    training.take_optimizers([*map(unwrapped, accelerator._optimizers)])
    _unprepared.clear()
    return True


def _check_shared_batches(accelerator: Any) -> None:
    advice = "Tensor-parallel and context-parallel ranks must take the same batch."
    if accelerator._dataloaders and getattr(getattr(accelerator, "training", None), "batch_ranks", 1) == 1:
        raise TracefitError(f"{advice} Prepare the data loader together with the jitted model, or after it.")
    if accelerator.dataloader_config.dispatch_batches:
        raise TracefitError(f"{advice} Leave dispatch_batches out.")
    accelerator.dataloader_config.dispatch_batches = False  # For an iterable dataset it would be on.
