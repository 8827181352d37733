"""Patching the trainers, which happens when a model is first jitted, and not at `import tracefit`."""

import functools

from tracefit.integrations.accelerate.state import hook_into_accelerate
from tracefit.integrations.lightning import hook_into_lightning
from tracefit.integrations.peft.adapters import hook_into_peft
from tracefit.integrations.transformers.trainer import hook_into_trainer


def hook_into_trainers(is_sharded: bool) -> None:
    """Patch the trainers, once, after a model has been jitted.

    For a sharded or quantized model, also patch accelerate and peft. For other models, nothing changes.
    """
    _hook_into_trainers()
    if is_sharded:
        _hook_into_users_of_shards()


@functools.cache
def _hook_into_trainers() -> None:
    hook_into_trainer()
    hook_into_lightning()


@functools.cache
def _hook_into_users_of_shards() -> None:
    hook_into_accelerate()
    hook_into_peft()
