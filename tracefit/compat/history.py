"""What was done to a model before `thunder.jit`, and leaves no mark on it: loads, a resized vocabulary, a revision.

On the meta device `load_state_dict` even drops its values. The records are kept by module, since a weak reference to a
tensor keeps torch from swapping it.
"""

import functools
import os
import sys
import traceback
import weakref
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import torch
from torch import nn

from tracefit.compat.functional import without_callers_hooks
from tracefit.compat.imports import after_import, around
from tracefit.compat.shards import is_ours
from tracefit.errors import TracefitError


class Loaded(NamedTuple):
    """`value` is kept for a tensor on the meta device. Without an `identity`, that may be any in its place."""

    identity: int | None
    version: int
    value: torch.Tensor | None
    is_from_meta: bool


_loads: "weakref.WeakKeyDictionary[nn.Module, dict[str, Loaded]]" = weakref.WeakKeyDictionary()
_resizes: "weakref.WeakKeyDictionary[nn.Module, list[tuple[torch.Tensor, torch.Tensor]]]" = weakref.WeakKeyDictionary()


def _own(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: each for name, each in (module._parameters | module._buffers).items() if each is not None}


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _load(usual: Any, module: nn.Module, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
    usual(module, state_dict, prefix, *args, **kwargs)
    for name, tensor in _own(module).items():
        value = state_dict.get(prefix + name)
        if type(value) not in (torch.Tensor, nn.Parameter) or nn.parameter.is_lazy(tensor):
            continue
        # peft moves an adapter that it has assigned to its base layer's device, and so may drop its values.
        may_move = (
            type(tensor) is nn.Parameter
            and tensor.device == value.device
            and not value.is_meta
            and _is_called_by("set_peft_model_state_dict")
        )
        with without_callers_hooks():
            is_kept = tensor.is_meta and value.shape == tensor.shape and not value.is_meta
            kept = (
                value.detach().clone() if is_kept else value.detach() if may_move and tensor.is_set_to(value) else None
            )
        identity = id(tensor) if is_kept or kept is None else None
        _loads.setdefault(module, {})[name] = Loaded(identity, _version(tensor), kept, value.is_meta)


def _is_called_by(name: str) -> bool:
    return "peft" in sys.modules and any(frame.f_code.co_name == name for frame, _ in traceback.walk_stack(None))


def loaded_into(model: nn.Module) -> Iterator[tuple[torch.Tensor, Loaded]]:
    """Each tensor that `load_state_dict` has set. If it has changed since, its `value` is gone."""
    for module in model.modules():
        for name, each in _loads.get(module, {}).items():
            if (tensor := _own(module).get(name)) is not None and each.identity in (None, id(tensor)):
                has_changed = each.identity is not None and _version(tensor) != each.version
                yield tensor, each._replace(value=None) if has_changed else each


def vocabulary_of(model: Any) -> list[torch.Tensor]:
    """The tensors of a transformers model that have a row for each token."""
    try:
        layers = model.get_input_embeddings(), model.get_output_embeddings()
    except NotImplementedError:
        return []
    return [x for each in layers for name in ("weight", "bias") if torch.is_tensor(x := getattr(each, name, None))]


def _resize(usual: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    before = vocabulary_of(model)
    if any(map(is_ours, before)):
        count, multiple = (*args, None, None)[:2]
        count, multiple = kwargs.get("new_num_tokens", count), kwargs.get("pad_to_multiple_of", multiple)
        if count in (None, len(before[0])) and not len(before[0]) % (multiple or 1):
            return model.get_input_embeddings()
        raise TracefitError("The embeddings are sharded. Call resize_token_embeddings first, and then thunder.jit.")
    first = {id(new): old for new, old in _resizes.get(model, ())}
    olds = [first.get(id(each), each.detach()) for each in before if each.is_meta]
    result = usual(model, *args, **kwargs)
    if len(olds) == len(after := vocabulary_of(model)):
        _resizes[model] = [*zip(after, olds, strict=True)]
    return result


def resized_in(model: nn.Module) -> dict[int, torch.Tensor]:
    """By the id of a meta tensor, the one that it was before `resize_token_embeddings`."""
    return {id(new): old for each in model.modules() for new, old in _resizes.get(each, ()) if new.shape != old.shape}


def _with_commit(cls: Any) -> None:
    """transformers no longer notes on a config which commit it has come from."""
    usual = vars(cls)["from_pretrained"].__func__

    def from_pretrained(owner: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        from huggingface_hub import try_to_load_from_cache

        name, file = pretrained_model_name_or_path, PurePosixPath(kwargs.get("subfolder") or "", "config.json")
        options = {key: kwargs.get(key) for key in ("revision", "cache_dir")}
        result = usual(owner, name, *args, **kwargs)
        config: Any = result[0] if isinstance(result, tuple) else result
        if not (os.path.exists(name) or getattr(config, "_commit_hash", None)):
            path = try_to_load_from_cache(str(name), str(file), **options)
            commit = PurePosixPath(path).parents[len(file.parts) - 1].name if isinstance(path, str) else None
            config._commit_hash = commit or options["revision"]
            config.name_or_path = config.name_or_path or name
        return result

    cls.from_pretrained = classmethod(functools.wraps(usual)(from_pretrained))


def revision_of(config: Any, name: str) -> str | None:
    """That of a config which has come from the Hub model of this name."""
    return getattr(config, "_commit_hash", None) if config.name_or_path == name else None


def keep_history() -> None:
    around(nn.Module, "_load_from_state_dict", _load)
    after_import("transformers.modeling_utils", lambda x: around(x.PreTrainedModel, "resize_token_embeddings", _resize))
    after_import("transformers.configuration_utils", lambda x: _with_commit(x.PreTrainedConfig))
    after_import("transformers.models.auto.configuration_auto", lambda x: _with_commit(x.AutoConfig))
