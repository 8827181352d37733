"""Patching the trainers, which happens when a model is first jitted, and not at `import tracefit`."""

import functools

from tracefit.integrations.accelerate import loop
from tracefit.integrations.accelerate.state import hook_into_accelerate
from tracefit.integrations.lightning import hook_into_lightning
from tracefit.integrations.peft.adapters import hook_into_peft
from tracefit.integrations.transformers.trainer import hook_into_trainer
from tracefit.integrations.trl.distillation import hook_into_distillation
from tracefit.materialize.gathered import has_own_format
from tracefit.runtime.runner import Runner


def hook_into_trainers(runner: Runner) -> None:
    """Patch the trainers and accelerate, once, after a model has been jitted.

    For a sharded or quantized model, also patch what saves state or adds adapters. For other models, nothing changes.
    """
    _hook_into_trainers()
    loop.expect(runner)
    if has_own_format(runner.routes.model):
        _hook_into_users_of_shards()


@functools.cache
def _hook_into_trainers() -> None:
    hook_into_trainer()
    hook_into_lightning()
    loop.hook_into_loops()
    hook_into_distillation()


@functools.cache
def _hook_into_users_of_shards() -> None:
    hook_into_accelerate()
    hook_into_peft()
