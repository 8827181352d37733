"""What TRL's trainers need beyond transformers' `Trainer`."""

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tracefit.compat import versions
from tracefit.patching import around

DISTILLATION = "trl.trainer.distillation_trainer", "DistillationTrainer"
GKD = "trl.experimental.gkd.gkd_trainer", "GKDTrainer"
_patched: set[Any] = set()


def check_version(trainer: Any) -> None:
    """Check TRL's version if `trainer` is TRL's, since its trainers change a model's forward differently by version."""
    if any(each.__module__.startswith("trl.") for each in type(trainer).__mro__):
        versions.require("trl")


def has_teacher(trainer: Any) -> bool:
    """Whether this is one of the trainers that distil a teacher, or a subclass of one."""
    return any((each.__module__, each.__name__) in (DISTILLATION, GKD) for each in type(trainer).__mro__)


def hash_shards(whole: Callable[[DTensor], torch.Tensor]) -> None:
    """Patch TRL's `hash_module` to hash full tensors, which `whole` gathers, so that all ranks get the same hash.

    With `precompute_ref_log_probs`, each rank hashes the model's weights to name a file that all ranks share.
    """

    def hash_module(usual: Any, module: Any) -> str:
        state = {
            name: SimpleNamespace(cpu=functools.partial(whole, each)) if isinstance(each, DTensor) else each
            for name, each in module.state_dict().items()
        }
        return usual(SimpleNamespace(state_dict=lambda: state))

    for name, module in [*sys.modules.items()]:
        if name.startswith("trl.") and (function := vars(module).get("hash_module")) and function not in _patched:
            around(module, "hash_module", hash_module)
            _patched.add(module.hash_module)
