"""The files that belong with a checkpoint's weights: generation settings, and those of its tokenizer."""

import os
import warnings
import weakref
from pathlib import Path

from torch import nn

from tracefit.errors import TracefitError
from tracefit.integrations.transformers import pretrained
from tracefit.materialize.formats import hub
from tracefit.materialize.formats.files import Checkpoint, Place, read_json

_TOKENIZER_FILES = (
    *("tokenizer*", "*vocab*.json", "*vocab*.txt", "merges.txt", "*.model", "*.spm", "*.tiktoken", "bpe.codes"),
    *("special_tokens_map.json", "added_tokens.json", "normalizer.json", "*processor_config.json"),
    *("chat_template*", "additional_chat_templates/*"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py"),
)

_places: "weakref.WeakKeyDictionary[nn.Module, Place]" = weakref.WeakKeyDictionary()


class Companions:
    """The generation config and the location of a checkpoint, which go to the model along with the weights.

    The constructor reads and checks them, and `attach` gives them to the model.
    """

    def __init__(self, model: nn.Module, checkpoint: Checkpoint) -> None:
        self._model, self._place = model, None if checkpoint.is_native else checkpoint.place
        _, self._library_model = pretrained.find(model)
        self._generation = None
        if pretrained.generates(self._library_model) and (path := checkpoint.beside("generation_config.json")):
            settings = read_json(path)
            try:
                self._generation = pretrained.generation_config(self._library_model, settings)
            except (AttributeError, TypeError, ValueError) as error:
                raise TracefitError(f"{path} has invalid settings: {error} Correct it, or remove it.") from None

    def attach(self) -> None:
        """Update the model's configs, and remember where `export` can find the tokenizer's files."""
        if self._place is not None:
            _places[self._model] = self._place
        if self._library_model is not None:
            pretrained.forget_quantizer(self._library_model)
        if self._generation is not None:
            self._library_model.generation_config = self._generation


def tokenizer_files(model: nn.Module) -> dict[str, Path]:
    """The paths of the tokenizer's files by name, from the source of the model's weights or else of its config."""
    _, library_model = pretrained.find(model)
    named = library_model.config.name_or_path if library_model is not None else ""
    if model in _places and (files := _files_in(_places[model])):
        return files
    if not named:
        return {}
    commit = getattr(library_model.config, "_commit_hash", None)
    place = Path(named) if os.path.exists(named) else hub.Repository(named, commit)
    return {} if place == _places.get(model) else _files_in(place)


def _files_in(place: Place) -> dict[str, Path]:
    try:
        folder = place if isinstance(place, Path) else place.fetch_matching(_TOKENIZER_FILES)
    except TracefitError as error:  # Not worth losing trained weights over.
        warnings.warn(f"The export gets no tokenizer files. {error}", stacklevel=2)
        return {}
    return tokenizer_files_in(folder)


def tokenizer_files_in(folder: Path) -> dict[str, Path]:
    """The tokenizer, processor and custom code files in a folder, by their paths relative to it."""
    paths = {path.relative_to(folder).as_posix(): path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern)}
    return {name: path for name, path in paths.items() if path.is_file()}
