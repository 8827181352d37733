"""Writing a Hugging Face folder, one tensor at a time."""

import contextlib
import filecmp
import functools
import os
import re
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import MethodType
from typing import Any

import safetensors
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tracefit.errors import TracefitError, listing
from tracefit.integrations import diffusers
from tracefit.integrations.peft import layers as peft
from tracefit.integrations.transformers import pretrained
from tracefit.materialize.companions import tokenizer_files, tokenizer_files_in
from tracefit.materialize.formats.safetensor import Writer, check_dtype
from tracefit.materialize.gathered import alone, by_first_rank, has_own_format
from tracefit.materialize.publish import draft_in, publish
from tracefit.materialize.save import as_folder, writing_to
from tracefit.materialize.state_dict import check_not_interrupted, original, packings_in, steps_taken, whole
from tracefit.mesh.claims import Claim
from tracefit.mesh.layout import Layout
from tracefit.progress import progress

_MODEL_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_PICKLED = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin")
_CARD = "README.md"
_WEIGHTS = re.compile(rf"(adapter_|diffusion_pytorch_)?{_MODEL_FILES.pattern}")
_STREAMED = {"state_dict": None, "safe_serialization": True, "push_to_hub": False, "variant": None}


def export(folder: str | os.PathLike[str], model: nn.Module, *, merge: bool = False) -> None:
    """Write a model as a Hugging Face folder that `from_pretrained` can load. Every rank must call it.

    The folder gets safetensors weights, the config, and the source's tokenizer and generation files. The first rank
    writes it, and the shards are gathered one tensor at a time.

    Args:
        folder: The folder to write to. It is created if necessary, and earlier safetensors weights are replaced.
        model: The jitted model, or the module that was jitted.
        merge: For a peft model, write the base model with the adapter merged into it, instead of the adapter alone.

    Example:
        tracefit.export("finetuned", model)
        reloaded = AutoModelForCausalLM.from_pretrained("finetuned")
    """
    _export(folder, model, merge, has_tokenizer=True)


def save_pretrained(model: Any, /, save_directory: Any, *args: Any, **options: Any) -> None:
    """The `save_pretrained` method of transformers, peft or diffusers, for a sharded or quantized model.

    Every rank must call it, unless it is given a `state_dict` of whole tensors. With the default options it streams the
    tensors. Otherwise the first rank gathers them, and runs the library's own method.
    """
    given = options.get("state_dict") or {}
    is_packed = any(name in given and not given[name].is_floating_point() for name in packings_in(model))
    is_whole = given and not (is_packed or any(isinstance(each, DTensor) for each in given.values()))
    if is_whole or not has_own_format(model):
        return type(model).save_pretrained(model, save_directory, *args, **options)
    if given and given.keys() != model.state_dict().keys():
        raise TracefitError(
            "On shards or quantized weights, save_pretrained takes no state_dict of only some tensors. Choose them "
            "from tracefit.full_state_dict(model), which every rank must compute."
        )
    options = {name: x for name, x in options.items() if name not in ("is_main_process", "state_dict")}
    has_options = args or any(x != _STREAMED.get(name, ...) for name, x in options.items())
    if has_options or (diffusers.is_model(model) and peft.has_adapters(model)):  # diffusers saves all of that.
        return by_library("save_pretrained", model, save_directory, *args, **options)
    return _export(save_directory, model, False, has_tokenizer=False)


def by_library(name: str, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the model's own method of this name, which saves or uploads it, on the first rank with whole weights."""
    only, save = None, functools.partial(getattr(type(model), name), model, *args, **kwargs)
    if not has_own_format(model):
        return save()
    if peft.has_adapters(model) and (name == "save_lora_adapter" or not diffusers.is_model(model)):
        base, embeddings = peft.base_names(model), pretrained.find(model)[1]
        only = {id(x) for x in model.parameters() if id(x) not in base}
        only |= {*map(id, pretrained.vocabulary_of(embeddings) if embeddings else ())}
        only |= {id(x) for x in model.parameters() if x.dim() < 2 or x.requires_grad}
    return by_first_rank(model, name, save, only)


def save_shards_of(model: nn.Module) -> None:
    """Give a model the `save_pretrained` and `push_to_hub` that gather shards, if it has methods of those names.

    This is for a model that holds shards but is not jitted itself, such as one that peft has wrapped or unwrapped.
    """
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = MethodType(save_pretrained, model)
    if hasattr(type(model), "push_to_hub"):
        vars(model)["push_to_hub"] = MethodType(_push_to_hub, model)


def _push_to_hub(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return by_library("push_to_hub", model, *args, **kwargs)


def _export(folder: object, model: nn.Module, merge: bool, has_tokenizer: bool) -> None:
    layout = Layout.of(module := original(model))
    with layout.ranks.signals_held(), contextlib.ExitStack() as stack:
        with layout.ranks.together("Every rank must call export, with the same arguments.") as vote:
            check_not_interrupted(model)
            path, is_adapter = as_folder(folder), peft.has_adapters(module) and not merge
            with writing_to(path):
                _check_not_mixed(path, is_adapter)
            contents = _Adapter(module) if is_adapter else _Model(module, merge)
            vote.claim = Claim([f"a call of export with merge={merge}", steps_taken(layout)])
        with layout.ranks.together():
            parts = contents.parts(layout)
        with layout.ranks.together(), writing_to(path):
            if layout.is_first:
                stack.enter_context(writing_to(path))
                contents.start(draft := stack.enter_context(draft_in(path)))
        total = sum(tensor.nbytes for part in parts for tensor in part.needs)
        with progress("Exporting", total, layout.is_first) as bar, torch.no_grad():
            for part in parts:
                _write(part, contents, layout, path)
                bar.update(sum(tensor.nbytes for tensor in part.needs))
        with layout.ranks.together(), writing_to(path):
            if layout.is_first:
                contents.finish()
                if has_tokenizer or (path / _CARD).exists():  # peft's model card is an empty template.
                    (draft / _CARD).unlink(missing_ok=True)
                _add_companions(draft, path, tokenizer_files(module) if has_tokenizer else {})
                publish(draft, _WEIGHTS)
                stack.close()


def _write(part: "_Part", contents: "_Adapter | _Model", layout: Layout, path: Path) -> None:
    with layout.ranks.or_closing():
        wholes = {id(tensor): whole(tensor, layout) for tensor in part.needs}
    with layout.ranks.together(), writing_to(path):
        if layout.is_first:
            contents.write(part.make(lambda tensor: wholes[id(tensor)]))


@dataclass(frozen=True)
class _Part:
    """One unit of an export: the tensors that must be gathered together, and how they become the tensors to write.

    `make` takes a function that gives the whole value of each tensor in `needs`, and returns named tensors.
    """

    needs: list[torch.Tensor]
    make: Callable[[Callable[[torch.Tensor], torch.Tensor]], pretrained.Tensors]


def _unchanged_part(tensors: pretrained.Tensors) -> _Part:
    return _Part(list(tensors.values()), lambda whole: {name: whole(each) for name, each in tensors.items()})


def _tensors_of(module: nn.Module) -> pretrained.Tensors:
    state = module.state_dict(keep_vars=True)
    if others := [key for key, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise TracefitError(f"{listing(others)} is not a tensor, so safetensors cannot hold it. Use tracefit.save.")
    return state


class _Adapter:
    """The contents of an export of a peft adapter alone, which peft, transformers or diffusers writes."""

    def __init__(self, module: nn.Module) -> None:
        if not (peft.is_peft_model(module) or getattr(module, "_hf_peft_config_loaded", False)):
            raise TracefitError(
                "An adapter can be exported alone only if get_peft_model or add_adapter has added it. Pass merge=True."
            )
        self._module: Any = module
        self._state = _tensors_of(module)

    def start(self, folder: Path) -> None:
        """Begin the export in `folder`. Only the first rank calls this."""
        self._folder = folder

    def parts(self, layout: Layout) -> list[_Part]:
        """A single part with all of the adapter's tensors. Every rank must call this."""
        with layout.ranks.together():  # The choice can depend on the Hub's response, so one rank makes it.
            keys = peft.adapter_keys(self._module, self._state) if layout.is_first else []
        return [_unchanged_part({key: self._state[key] for key in layout.ranks.from_first(keys)})]

    def write(self, tensors: pretrained.Tensors) -> None:
        """Let the library save the adapter's whole `tensors`, with meta tensors in place of the other weights."""
        blanks = {key: torch.empty(each.shape, device="meta") for key, each in self._state.items()}
        try:
            with alone():
                if diffusers.is_model(self._module):
                    diffusers.save_adapter(self._module, self._folder, blanks | tensors)
                else:
                    type(self._module).save_pretrained(self._module, str(self._folder), state_dict=blanks | tensors)
        except safetensors.SafetensorError as error:
            raise OSError(error) from error

    def finish(self) -> None:
        """Do nothing, since the library has written every file in `write`."""


class _Model:
    """The contents of an export of a whole model. With `merge`, its adapters are merged into their base layers."""

    def __init__(self, module: nn.Module, merge: bool) -> None:
        if merge and not any(map(peft.is_adapted, module.modules())):
            raise TracefitError("merge=True needs a peft model whose adapters are in its layers, as LoRA's are.")
        self._layers = {path: each for path, each in peft.base_modules(module) if peft.is_adapted(each)}
        self._state = _tensors_of(module)
        if merge:
            plain = ((path, each) for path, each in peft.base_modules(module) if path not in self._layers)
            self._state = {
                path + name: tensor for path, each in plain for name, tensor in peft.own_tensors(each).items()
            }

        self._diffusion: Any = base if diffusers.is_model(base := peft.unwrapped(module)) else None
        prefix, library_model = pretrained.find(module)
        self._library_model = None if prefix else library_model
        self._publisher, self._is_untied = None, False
        if self._library_model is not None:
            names = {*self._state, *(name for names in peft.base_names(module).values() for name in names)}
            ties = [tie for tie in pretrained.ties(library_model).items() if names.issuperset(tie)]
            self._is_untied = any(self._state.get(one, one) is not self._state.get(other, other) for one, other in ties)
            for name, _ in () if self._is_untied else ties:
                del self._state[name]
            self._publisher = pretrained.Publisher(library_model, names)
        for name, tensor in self._state.items():
            check_dtype(name, tensor)

    def start(self, folder: Path) -> None:
        """Begin the export in `folder`. Only the first rank calls this."""
        self._folder, self._writer = folder, Writer(folder, "model" if self._diffusion is None else diffusers.STEM)

    def parts(self, layout: Layout) -> list[_Part]:
        """One part for each tensor, and one for each layer whose adapter is merged."""
        return [
            *(_unchanged_part({name: each}) for name, each in self._state.items()),
            *map(self._merged, self._layers),
        ]

    def _merged(self, path: str) -> _Part:
        layer = self._layers[path]
        needs = [*layer.parameters(), *layer.buffers()]
        return _Part(needs, lambda whole: {path + name: each for name, each in peft.merged(layer, whole).items()})

    def write(self, tensors: pretrained.Tensors) -> None:
        """Write whole tensors, which for a transformers model are first converted to the published names and layout."""
        for name, tensor in (self._publisher.add(tensors) if self._publisher else tensors).items():
            self._writer.add(name, tensor)

    def finish(self) -> None:
        """Write the tensors that a conversion has held back, the files' headers, and the model's configs."""
        for name, tensor in (self._publisher.rest() if self._publisher else {}).items():
            self._writer.add(name, tensor)
        self._writer.close()
        if self._library_model is not None:
            pretrained.save_configs(self._library_model, self._folder, self._is_untied)
        if self._diffusion is not None:
            self._diffusion.save_config(self._folder)


def _check_not_mixed(folder: Path, is_adapter: bool) -> None:
    """Raise if the export would put a model and an adapter into the same folder.

    `from_pretrained` would apply the adapter to the model, even if the adapter is already merged into it.
    """
    names = [each.name for each in folder.iterdir() if each.exists()] if folder.is_dir() else []
    has_model = any(_MODEL_FILES.fullmatch(name) or _PICKLED.fullmatch(name) for name in names)
    if has_model if is_adapter else "adapter_config.json" in names:
        raise TracefitError(
            f"{folder} already holds {'a model' if is_adapter else 'an adapter'}. Export to another folder."
        )


def _add_companions(draft: Path, folder: Path, companions: dict[str, Path]) -> None:
    present = tokenizer_files_in(folder)
    if companions and any(
        not filecmp.cmp(path, companions.get(name, os.devnull), False) for name, path in present.items()
    ):
        warnings.warn(f"{folder} keeps its own tokenizer files, which differ from the source's.", stacklevel=3)
        companions = {}
    for companion, source in companions.items():
        (draft / companion).parent.mkdir(exist_ok=True)
        shutil.copyfile(source, draft / companion)
