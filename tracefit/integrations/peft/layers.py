"""Inspecting how peft wraps a model's layers, for which it has no public interface.

Nothing here imports peft before the user has.
"""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from tracefit.errors import TracefitError, listing
from tracefit.integrations import quantized
from tracefit.trees import leaves_in


def _is(module: nn.Module, owner: str, name: str) -> bool:
    return owner in sys.modules and isinstance(module, getattr(sys.modules[owner], name))


def is_peft_model(module: nn.Module) -> bool:
    """Whether `module` is a `PeftModel`, the wrapper that `get_peft_model` returns."""
    return _is(module, "peft.peft_model", "PeftModel")


def _is_tuned(module: nn.Module) -> bool:
    return _is(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def is_adapted(module: nn.Module) -> bool:
    """Whether `module` is a layer that peft has put in the place of one of the model's own."""
    return _is_tuned(module) or _is(module, "peft.utils.other", "AuxiliaryTrainingWrapper")


def unwrapped(module: Any) -> nn.Module:
    """Return the model inside peft's whole-model wrappers, or `module` itself if it is not wrapped."""
    if is_peft_model(module):
        return unwrapped(module.base_model)
    return unwrapped(module.model) if _is(module, "peft.tuners.tuners_utils", "BaseTuner") else module


def _replaced_by(layer: Any) -> list[nn.Module]:
    """Return the model's own layer inside an adapted `layer`, and then the copies of it that peft trains in full."""
    if _is_tuned(layer):
        return [layer.get_base_layer()]
    return [layer.original_module, *getattr(layer, "modules_to_save", {}).values()]


def base_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each module with the name prefix that its tensors have without peft. Adapted layers are not entered."""
    module = unwrapped(module)
    yield path, module
    for name, child in () if is_adapted(module) else module._modules.items():
        if child is not None:
            yield from base_modules(child, f"{path}{name}.")


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and persistent buffers of `module` by name, without those of its submodules."""
    buffers = {name: each for name, each in module._buffers.items() if name not in module._non_persistent_buffers_set}
    return {name: each for name, each in (module._parameters | buffers).items() if each is not None}


def has_adapters(model: nn.Module) -> bool:
    """Whether any module in `model` is a `PeftModel` or an adapted layer."""
    return "peft" in sys.modules and any(is_peft_model(each) or is_adapted(each) for each in model.modules())


def base_names(model: nn.Module) -> dict[int, list[str]]:
    """Map the id of each tensor to the names that it has without peft.

    Adapters' tensors are left out, and the result is empty for a model without adapters.
    """
    names = defaultdict(list)
    pending = [("", model)] if has_adapters(model) else []
    for start, root in pending:
        for path, module in base_modules(root, start):
            if is_adapted(module):
                pending += ((path, inner) for inner in _replaced_by(module))
            else:
                for name, tensor in own_tensors(module).items():
                    names[id(tensor)].append(path + name)
    for layer in filter(is_adapted, model.modules() if names else ()):
        own, *copies = _replaced_by(layer)
        for clone in copies:  # A checkpoint may have the original under the name of a tensor that it is tied to.
            for name, tensor in clone.named_parameters():
                names[id(tensor)] += names.get(id(dict(own.named_parameters()).get(name)), [])
    return {key: found for key, found in names.items() if found}


def earlier_names(model: nn.Module, known: Container[str]) -> dict[int, str]:
    """Map the id of each parameter to its name among the `known` ones. An adapter may have renamed it since."""
    return {
        id(each): own
        for name, each in model.named_parameters()
        for own in (name.replace(".base_layer.", "."), name)
        if own in known
    }


def _lora_layers(model: nn.Module) -> Iterator[tuple[Any, str, Any]]:
    """Yield `(layer, adapter name, config)` for each adapter of each LoRA layer."""
    configs: dict[str, Any] = {}
    for module in model.modules():
        configs = vars(module).get("peft_config", configs)
        if _is(module, "peft.tuners.lora.layer", "LoraLayer"):
            layer: Any = module
            yield from ((layer, name, configs[name]) for name in layer.r if name in configs)


def has_plain_initialisation(config: Any) -> bool:
    """Whether this config initializes LoRA's weights without reading the base weights."""
    return config.init_lora_weights in (True, False, "gaussian")


def check_initialisation(model: nn.Module, initialised: Collection[int]) -> None:
    """Raise if an adapter tensor whose id is in `initialised` needs real base weights for its initial values.

    Such initializations either rewrite the base weights, or are silently skipped on the meta device.
    """
    for name, parameter in model.named_parameters():
        if ".trainable_tokens_delta." in name and id(parameter) in initialised:
            raise TracefitError("peft's trainable tokens need real weights. Use modules_to_save, or a loaded model.")
    for layer, _, config in _lora_layers(model):
        if not has_plain_initialisation(config) and any(id(each) in initialised for each in layer.lora_A.parameters()):
            raise TracefitError(
                f"peft's init_lora_weights={config.init_lora_weights!r} needs real weights. "
                'Use True or "gaussian", or add the adapters to a loaded model.'
            )


def initialise_adapters(model: nn.Module) -> None:
    """Reset the weights of every LoRA adapter as peft does when it creates them."""
    for layer, name, config in _lora_layers(model):
        for part in (layer.lora_A, layer.lora_B):
            if name in part:  # The model's own scheme has taken them for its layers.
                part[name].reset_parameters()
        layer.reset_lora_parameters(name, config.init_lora_weights)


def writes_by_construction(model: nn.Module) -> dict[int, tuple[int, ...]]:
    """Map the id of each LoRA tensor to the version counters that it may have if nothing was loaded into it.

    peft initializes such a tensor twice, either on the meta device or before it moves there.
    """
    parts = (x for layer, *_ in _lora_layers(model) for x in (layer.lora_A, layer.lora_B))
    embeddings = (x for layer, *_ in _lora_layers(model) for x in (layer.lora_embedding_A, layer.lora_embedding_B))
    counts = (parts, (0, 2)), (embeddings, (0, 1))
    return {id(each): versions for modules, versions in counts for part in modules for each in part.parameters()}


def _is_from_file(config: Any) -> bool:
    return config.inference_mode or config.auto_mapping is not None or "_peft_version_missing" in vars(config)


def has_adapter_from_file(model: nn.Module) -> bool:
    """Whether the config of any LoRA adapter looks as if it was loaded from a saved adapter."""
    return any(_is_from_file(config) for *_, config in _lora_layers(model))


def trained_copies(model: nn.Module) -> set[int]:
    """Return the ids of the real tensors in `modules_to_save` that differ from those of the layer that they copy."""
    found = set()
    for own, *copies in map(_replaced_by, filter(is_adapted, model.modules())):
        pairs = (pair for clone in copies for pair in zip(clone.parameters(), own.parameters(), strict=False))
        found |= {id(new) for new, old in pairs if not (new.is_meta or old.is_meta or torch.equal(new, old))}
    return found


def unknown_without_recording(model: nn.Module) -> set[int]:
    """Return the ids of the adapter tensors whose values `initialise_adapters` cannot restore."""
    in_base = base_names(model)
    plain = (
        each
        for layer, _, config in _lora_layers(model)
        if not _is_from_file(config)  # The meta device has dropped the weights that came with it.
        for part in (layer.lora_A, layer.lora_B, layer.lora_embedding_A, layer.lora_embedding_B)
        for each in part.parameters()
    )
    return set(map(id, model.parameters())) - in_base.keys() - set(map(id, plain)) if in_base else set()


def merged(layer: nn.Module, whole: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the state dict of a plain layer that equals the adapted `layer`. `whole` gathers a sharded tensor."""
    memo: dict[int, Any] = {id(each): nn.Parameter(whole(each), requires_grad=False) for each in layer.parameters()}
    memo |= {id(each): whole(each) for each in layer.buffers()}
    held = leaves_in(torch.Tensor, [vars(each) for each in layer.modules()])  # A tied adapter keeps views of the other.
    memo |= {id(each): each for each in held if not each.is_leaf}
    if any(map(quantized.is_packed, layer.parameters())):
        raise TracefitError(
            "An adapter cannot be merged into quantized weights. Export it without merge=True, and merge it into the "
            "model that is not quantized."
        )
    clone: Any = copy.deepcopy(layer, memo)
    try:
        if hasattr(type(clone), "unload_and_optionally_merge_module"):
            return clone.unload_and_optionally_merge_module(
                merge=True, safe_merge=False, adapter_names=None
            ).state_dict()
        clone.merge()
    except (RuntimeError, ValueError) as error:
        raise TracefitError(f"peft cannot merge this adapter: {error} Export it without merge=True.") from error
    return clone.get_base_layer().state_dict()


def merged_layers(model: nn.Module) -> list[nn.Module]:
    """Return the base layers that have adapters merged into them, where those adapters are still on the model."""
    adapted: list[Any] = [each for each in model.modules() if _is_tuned(each)]
    return [each.get_base_layer() for each in adapted if vars(each).get("merged_adapters")]


def merge_in(frame: FrameType) -> tuple[nn.Module, bool] | None:
    """If `frame` runs peft's `merge` or `unmerge`, return the base layer and whether it is a merge, or else None."""
    name = frame.f_code.co_name
    if name in ("merge", "unmerge") and _is_tuned(layer := frame.f_locals.get("self", nn.Module())):
        return layer.get_base_layer(), name == "merge"
    return None


def load_added_adapter(model: Any, folder: str) -> bool:
    """Load the adapter that transformers' `add_adapter` has put into `model`. False if either has no such adapter."""
    path = Path(folder, "adapter_model.safetensors")
    if not (getattr(model, "_hf_peft_config_loaded", False) and path.is_file()):
        return False
    from peft import set_peft_model_state_dict

    state = {key.removeprefix("base_model.model."): each for key, each in load_file(path).items()}
    if unknown := set_peft_model_state_dict(model, state, model.active_adapters()[0]).unexpected_keys:
        raise TracefitError(f"{path} has {listing(unknown, 3)}, which the model's adapter lacks.")
    return True


def adapter_keys(model: Any, state: dict[str, torch.Tensor]) -> list[str]:
    """Return the keys of `state` that the peft model's `save_pretrained` reads."""
    from peft import get_peft_model_state_dict

    metas = {key: torch.empty(each.shape, dtype=each.dtype, device="meta") for key, each in state.items()}
    saved = (get_peft_model_state_dict(model, dict(metas), name).values() for name in model.peft_config)
    chosen, in_base = {id(each) for values in saved for each in values}, base_names(model)
    return [key for key, each in state.items() if id(metas[key]) in chosen or id(each) not in in_base]
