"""What transformers' `from_pretrained` and `save_pretrained` know about a model's weights, but do not expose.

Nothing here imports transformers before the user has.
"""

import contextlib
import copy
import functools
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import nn

from tracefit.integrations.peft import layers as peft
from tracefit.patching import all_replaced, replaced

Tensors = dict[str, torch.Tensor]
Convert = Callable[[Sequence[torch.Tensor]], Tensors]


def find(model: nn.Module) -> tuple[str, Any]:
    """Return the name prefix and the module of the only outermost transformers model in `model`, or `("", None)`."""
    library = sys.modules.get("transformers.modeling_utils")
    found: list[tuple[str, nn.Module]] = []
    for path, module in peft.base_modules(model) if library else ():
        if library and isinstance(module, library.PreTrainedModel) and not (found and path.startswith(found[-1][0])):
            found.append((path, module))
            if not path:
                break
    return found[0] if len(found) == 1 else ("", None)


def may_be_missing(model: nn.Module, names: Sequence[str]) -> bool:
    """Whether a checkpoint may lack the tensor that has these `names`.

    The model may declare that, and torch allows it for checkpoints older than batch norm's counter.
    """
    patterns = [r"\.num_batches_tracked$", *(getattr(model, "_keys_to_ignore_on_load_missing", None) or ())]
    return any(re.search(pattern, name) for pattern in patterns for name in names)


def may_be_unexpected(model: nn.Module, key: str) -> bool:
    """Whether a checkpoint may have this `key` although the model has no such tensor.

    The model may declare that, and transformers allows it for buffers that it no longer saves.
    """
    declared = getattr(find(model)[1], "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(each, key) for each in (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", *declared))


def _by_kind(transforms: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Split transformers' weight transforms into the renamings and the converters."""
    from transformers.core_model_loading import WeightConverter

    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    return [each for each in transforms if not isinstance(each, WeightConverter)], converters


def conversions_on_load(
    model: Any, names: Collection[str], keys: Iterable[str]
) -> Iterator[tuple[str, list[str], Convert | None]]:
    """Yield how `from_pretrained` maps a checkpoint's `keys` to the model's `names`.

    Each item has a name, the keys that it comes from, and the function that converts their tensors, or None for a plain
    renaming. A conversion may return further names too.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    renamings, converters = _by_kind(get_model_conversion_mapping(model))
    known = dict.fromkeys(names, True)
    groups: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in known:
            yield key, [key], None
        elif pattern is None:
            yield name, [key], None
        else:
            groups.setdefault(name, []).append((key, pattern))
    for name, group in groups.items():
        converter = next(each for each in converters if group[0][1] in each.source_patterns)
        yield name, [key for key, _ in group], functools.partial(_convert, model, converter, name, group)


def _convert(
    model: Any, converter: Any, name: str, group: Sequence[tuple[str, str]], tensors: Sequence[torch.Tensor]
) -> Tensors:
    converter = copy.deepcopy(converter)
    for (key, pattern), tensor in zip(group, tensors, strict=True):
        converter.add_tensor(name, key, pattern, tensor)
    results = converter.convert(name, model=model, config=model.config)
    return {target: result[0] if isinstance(result, list) else result for target, result in results.items()}


class Publisher:
    """Converts a stream of tensors to the names and layouts that `save_pretrained` would write.

    It holds each tensor only until all those that are converted together with it have arrived.
    """

    def __init__(self, model: Any, names: Iterable[str]) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange

        self._model = model
        self._transforms = getattr(model, "_weight_conversions", None)
        if self._transforms is None:
            transforms = get_model_conversion_mapping(model, add_legacy=False)
            self._transforms = [each for each in transforms if not isinstance(each, PrefixChange)]
        _, self._converters = _by_kind([each.reverse_transform() for each in reversed(self._transforms)])
        self._sizes = Counter(map(self._group_of, names))
        self._waiting: dict[str, Tensors] = {}

    def add(self, tensors: Tensors) -> Tensors:
        """Take more tensors, and return the converted tensors that are now ready to be written."""
        ready: Tensors = {}
        for name, tensor in tensors.items():
            group = self._group_of(name)
            self._waiting.setdefault(group, {})[name] = tensor
            if len(self._waiting[group]) >= self._sizes[group]:
                ready |= self._waiting.pop(group)
        return self._reverted(ready)

    def rest(self) -> Tensors:
        """Convert and return the tensors whose groups are still incomplete, after the last `add`."""
        return self._reverted({name: each for group in self._waiting.values() for name, each in group.items()})

    def _group_of(self, name: str) -> str:
        renamed = (converter.rename_source_key(name) for converter in self._converters)
        return next((group for group, pattern in renamed if pattern is not None), name)

    def _reverted(self, tensors: Tensors) -> Tensors:
        from transformers.core_model_loading import revert_weight_conversion

        with replaced(self._model, "_weight_conversions", self._transforms):
            return revert_weight_conversion(self._model, tensors)


def vocabulary_of(model: Any) -> list[torch.Tensor]:
    """Return the tensors of a transformers model that have one row for each token of the vocabulary."""
    try:
        layers = model.get_input_embeddings(), model.get_output_embeddings()
    except NotImplementedError:
        return []
    return [x for each in layers for name in ("weight", "bias") if torch.is_tensor(x := getattr(each, name, None))]


def noting_commits() -> contextlib.AbstractContextManager[None]:
    """In this block, a loaded config records the Hub commit that it came from, as transformers no longer does."""
    library = sys.modules.get("transformers")
    classes = (library.PreTrainedConfig, library.AutoConfig) if library else ()
    return all_replaced(*((each, "from_pretrained", _with_commit(each)) for each in classes))


def _with_commit(cls: Any) -> Any:
    usual = vars(cls)["from_pretrained"].__func__

    @functools.wraps(usual)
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

    return classmethod(from_pretrained)


def was_loaded_from(model: nn.Module, name: str) -> bool:
    """Whether `from_pretrained(name)` loaded the model. Only that method records its weight conversions."""
    library_model = find(model)[1]
    if library_model is None or "_weight_conversions" not in vars(library_model):
        return False
    return os.path.realpath(library_model.config.name_or_path) == os.path.realpath(name)


def is_saved_converted(model: nn.Module) -> bool:
    """Whether `save_pretrained` writes other names than the state dict has, as it does for stacked experts."""
    if (library_model := find(model)[1]) is None:
        return False
    state = {name: torch.empty_like(x, device="meta") for name, x in library_model.state_dict().items()}
    publisher = Publisher(library_model, state)
    return {*publisher.add(state), *publisher.rest()} != state.keys()


def ties(model: Any) -> dict[str, str]:
    """Map each tied weight's name, which `from_pretrained` does not need in a checkpoint, to the name of its source."""
    return model.get_expanded_tied_weights_keys(all_submodels=True)


def generates(model: Any) -> bool:
    """Whether `model`, a transformers model or None, supports `generate`."""
    return model is not None and model.can_generate()


def generation_config(model: Any, settings: dict[str, Any]) -> Any:
    """Build a generation config from a file's `settings`, keeping what the user has already changed on the model."""
    kind = type(model.generation_config)
    usual, present = kind.from_model_config(model.config).to_dict(), model.generation_config.to_dict()
    config = kind.from_dict(settings)
    for name in present:
        if present[name] != usual.get(name) and not name.startswith("_"):
            setattr(config, name, getattr(model.generation_config, name))
    return config


def forget_quantizer(model: Any) -> None:
    """Drop the `quantization_config` of a model whose weights tracefit has read, since it saves them unquantized."""
    for each in () if hasattr(model, "hf_quantizer") else (model.config, model.config.get_text_config()):
        vars(each).pop("quantization_config", None)


def save_configs(model: Any, folder: Path, is_untied: bool) -> None:
    """Write the model's config, and its generation config if any, to `folder`. `is_untied` turns off weight tying."""
    forget_quantizer(model)
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    if is_untied:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    config.save_pretrained(folder)
    if generates(model):  # Its `save_pretrained` refuses settings that published models have.
        model.generation_config.to_json_file(folder / "generation_config.json")
