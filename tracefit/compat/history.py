"""What was done to a model before `thunder.jit`, and leaves no mark on it: loads, merges, new tokens, a revision.

On the meta device `load_state_dict` even drops its values. The records are kept by module, since a weak reference to a
tensor keeps torch from swapping it.
"""

import copy
import functools
import itertools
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
from tracefit.compat.peft import is_adapted
from tracefit.compat.shards import is_ours
from tracefit.errors import TracefitError


class Loaded(NamedTuple):
    """`value` is kept for a tensor on the meta device. Without an `identity`, that may be any in its place."""

    identity: int | None
    version: int
    value: torch.Tensor | None
    is_from_meta: bool
    is_recorded: bool  # By `meta_init`.
    constructing: "weakref.WeakSet[nn.Module]"  # The modules whose constructors have made the load.


_loads: "weakref.WeakKeyDictionary[nn.Module, dict[str, Loaded]]" = weakref.WeakKeyDictionary()
_resizes: "weakref.WeakKeyDictionary[nn.Module, list[tuple[torch.Tensor, torch.Tensor]]]" = weakref.WeakKeyDictionary()
_merges: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def _own(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: each for name, each in (module._parameters | module._buffers).items() if each is not None}


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _load(usual: Any, module: nn.Module, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
    usual(module, state_dict, prefix, *args, **kwargs)
    callers: list[Any] = []
    for name, tensor in _own(module).items():
        value = state_dict.get(prefix + name)
        is_plain = type(value) in (torch.Tensor, nn.Parameter) and not nn.parameter.is_lazy(tensor)
        if not is_plain or value.shape != tensor.shape:
            continue
        callers = callers or [frame for frame, _ in traceback.walk_stack(None)]
        is_by_peft = any(each.f_code.co_name == "set_peft_model_state_dict" for each in callers)
        owners = (x.f_locals.get("self") for x in callers if x.f_code.co_name == "__init__" and not is_by_peft)
        constructing = weakref.WeakSet(each for each in owners if isinstance(each, nn.Module))
        # peft moves an adapter that it has assigned to its base layer's device, and so may drop its values.
        may_move = is_by_peft and type(tensor) is nn.Parameter and tensor.device == value.device and not value.is_meta
        with without_callers_hooks():
            is_kept = tensor.is_meta and not value.is_meta
            kept = (
                value.detach().clone() if is_kept else value.detach() if may_move and tensor.is_set_to(value) else None
            )
        identity = id(tensor) if is_kept or kept is None else None
        _loads.setdefault(module, {})[name] = Loaded(
            identity, _version(tensor), kept, value.is_meta, _is_recording(), constructing
        )


def _is_recording() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def _loads_of(module: nn.Module) -> Iterator[tuple[str, torch.Tensor, Loaded]]:
    for name, each in _loads.get(module, {}).items():
        if (tensor := _own(module).get(name)) is not None and each.identity in (None, id(tensor)):
            has_changed = each.identity is not None and _version(tensor) != each.version
            yield name, tensor, each._replace(value=None) if has_changed else each


def loaded_into(model: nn.Module) -> Iterator[tuple[torch.Tensor, Loaded]]:
    """Each tensor that `load_state_dict` has set. If it has changed since, its `value` is gone."""
    return ((tensor, each) for module in model.modules() for _, tensor, each in _loads_of(module))


def forget(model: nn.Module) -> None:
    for module in model.modules():
        _loads.pop(module, None)
        _resizes.pop(module, None)
        _merges.discard(module)


def _hand_on(loaded: Loaded, module: nn.Module, name: str) -> None:
    tensor = _own(module)[name]
    _loads.setdefault(module, {})[name] = loaded._replace(identity=id(tensor), version=_version(tensor))


def _set_state(usual: Any, module: nn.Module, state: Any) -> None:
    """A copy has the history of its original, which only the frame of `copy` knows."""
    usual(module, state)
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 6 if _loads or _resizes or _merges else 0)
    frame = next((each for each, _ in frames if each.f_code is vars(copy)["_reconstruct"].__code__), None)
    if frame is None or frame.f_locals.get("y") is not module:
        return
    original, memo = frame.f_locals["x"], frame.f_locals["memo"] or {}
    for name, _, each in _loads_of(original):
        _hand_on(each, module, name) if name in _own(module) else None
    if original in _resizes:
        _resizes[module] = [(memo.get(id(new), new), old) for new, old in _resizes[original]]
    if original in _merges:
        _merges.add(module)


def _merge(usual: Any, tuner: nn.Module, *args: Any, **kwargs: Any) -> Any:
    adapted: list[Any] = [each for each in tuner.modules() if is_adapted(each)]
    result = usual(tuner, *args, **kwargs)
    _merges.update(x.get_base_layer() for x in adapted if _is_merged(x))
    return result


def _is_merged(layer: nn.Module) -> bool:
    return bool(vars(layer).get("merged_adapters"))


def _watch_merges(library: Any) -> None:
    for name in ("_unload_and_optionally_merge", "merge_adapter"):
        around(library.BaseTuner, name, _merge)


def merged_into(model: nn.Module) -> set[int]:
    """The ids of the weights that an adapter has been merged into, and not taken out again."""
    unmerged = {vars(x)["_modules"].get("base_layer") for x in model.modules() if is_adapted(x) and not _is_merged(x)}
    return {id(x) for each in model.modules() if each in _merges and each not in unmerged for x in _own(each).values()}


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
    with without_callers_hooks():
        olds = [first.get(id(x), x.detach() if x.is_meta else torch.empty_like(x, device="meta")) for x in before]
    loads = {id(tensor): each for tensor, each in loaded_into(model)}
    if any(each.is_meta for each in before) and not _is_recording():  # Nothing knows the values.
        args, kwargs = args[:2], kwargs | {"mean_resizing": False}
    result = usual(model, *args, **kwargs)
    if len(olds) == len(after := vocabulary_of(model)):
        _resizes[model] = [*zip(after, olds, strict=True)]
        pairs = zip(before, after, olds, strict=True)
        grown = {id(new): loads[id(x)] for x, new, old in pairs if id(x) in loads and new.shape != old.shape}
        for module, (name, tensor) in ((x, item) for x in model.modules() for item in _own(x).items()):
            if id(tensor) in grown:
                _hand_on(grown[id(tensor)]._replace(value=None), module, name)
    return result


def resized_in(model: nn.Module) -> dict[int, torch.Tensor]:
    """By the id of a tensor, a meta tensor for what it was before `resize_token_embeddings`."""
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
    around(nn.Module, "__setstate__", _set_state)
    after_import("peft.tuners.tuners_utils", _watch_merges)
    after_import("transformers.modeling_utils", lambda x: around(x.PreTrainedModel, "resize_token_embeddings", _resize))
    after_import("transformers.configuration_utils", lambda x: _with_commit(x.PreTrainedConfig))
    after_import("transformers.models.auto.configuration_auto", lambda x: _with_commit(x.AutoConfig))
