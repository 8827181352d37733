"""Makes `Accelerator.save_state` and `load_state` work on shards.

accelerate writes one file for all ranks, from the first rank's tensors. So shards are gathered before saving, and the
full tensors are sharded again on loading.
"""

from typing import Any

import torch
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from wrapt import when_imported

from tracefit.errors import TracefitError
from tracefit.integrations import quantized
from tracefit.integrations.training.optimizers import shard_state_dict
from tracefit.materialize.state_dict import on_first_rank
from tracefit.mesh import protection
from tracefit.patching import around
from tracefit.trees import leaves_in


def hook_into_accelerate() -> None:
    """Patch accelerate's saving and its loading of optimizer state, now or when the program imports it."""
    for name in "accelerate.checkpointing", "accelerate.accelerator":
        when_imported(name)(lambda module: around(module, "save", _save))
    when_imported("accelerate.checkpointing")(lambda module: around(module, "load_model", _load_model))
    when_imported("accelerate.optimizer")(lambda x: around(x.AcceleratedOptimizer, "load_state_dict", _load_state_dict))
    when_imported("accelerate.accelerator")(lambda module: around(module.Accelerator, "save_state", _save_state))


def _is_on_shards(optimizer: torch.optim.Optimizer) -> bool:
    return any(protection.is_ours(each) for group in optimizer.param_groups for each in group["params"])


def _save_state(usual: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if any(quantized.is_low_bit(each.optimizer) and _is_on_shards(each) for each in accelerator._optimizers):
        raise TracefitError("save_state cannot hold the shards of a quantized optimizer. Use tracefit.save.")
    return usual(accelerator, *args, **kwargs)


def _save(usual: Any, state: Any, file: Any, save_on_each_node: bool = False, **options: Any) -> None:
    if save_on_each_node and any(map(protection.is_ours, leaves_in(DTensor, state))):
        raise TracefitError("save_on_each_node does not work on shards. Save to a folder that all nodes share.")
    usual(on_first_rank(state), file, save_on_each_node=save_on_each_node, **options)


def _load_model(usual: Any, model: torch.nn.Module, file: Any, strict: bool = True, **options: Any) -> Any:
    """Load a file that has only one name of each tied weight. safetensors finds no ties among shards."""
    if not any(map(protection.is_ours, model.parameters())):
        return usual(model, file, strict, **options)
    state, named = load_file(file), dict(model.named_parameters(remove_duplicate=False))
    stored = {id(named[name]): each for name, each in state.items() if name in named}
    return model.load_state_dict({name: stored[id(x)] for name, x in named.items() if id(x) in stored} | state, strict)


def _load_state_dict(usual: Any, optimizer: Any, state_dict: dict[str, Any]) -> None:
    is_whole = _is_on_shards(optimizer) and not quantized.is_low_bit(optimizer.optimizer)
    usual(optimizer, shard_state_dict(optimizer.optimizer, state_dict) if is_whole else state_dict)
