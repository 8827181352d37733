"""Finding a checkpoint's files: one file, a folder, or a model on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from tracefit.errors import TracefitError, listing

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt")

# Each file, with the tensors that an index takes from it, or None for all that it has.
Files = dict[Path, list[str] | None]


def find_files(checkpoint: str | os.PathLike[str]) -> Files:
    path = Path(checkpoint).expanduser()
    if checkpoint == "":
        raise TracefitError("The checkpoint's name is empty. Name a safetensors file, a folder or a Hub model.")
    if path.is_dir():
        path = _pick(path)
    if path.is_file():
        return _indexed(path, path.parent.joinpath) if path.suffix == ".json" else {path: None}
    if isinstance(checkpoint, str) and _HUB_NAME.fullmatch(checkpoint) and not checkpoint.endswith(_FILE_SUFFIXES):
        return _from_hub(checkpoint)
    raise TracefitError(f"The checkpoint {path} does not exist. Name a safetensors file, a folder or a Hub model.")


def _pick(folder: Path) -> Path:
    for usual in (SINGLE, INDEX):  # In the order that from_pretrained prefers.
        if (folder / usual).is_file():
            return folder / usual
    found = sorted(folder.glob("*.safetensors.index.json")) or sorted(folder.glob("*.safetensors"))
    if len(found) > 1:
        raise TracefitError(
            f"{folder} has {listing(each.name for each in found)}, but no {INDEX}. Name the file to load."
        )
    if not found:
        raise TracefitError(f"{folder} has no safetensors file. Other formats are not supported yet: convert it first.")
    return found[0]


def _indexed(index: Path, fetch: Callable[[str], Path]) -> Files:
    try:
        weight_map = dict(json.loads(index.read_bytes())["weight_map"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TracefitError(
            f'{index} is not an index with a "weight_map" ({error!r}). Fetch or save it again.'
        ) from None
    keys_by_file: dict[str, list[str]] = {}
    for key, name in weight_map.items():
        if not isinstance(name, str) or os.path.isabs(name) or ".." in PurePosixPath(name.replace("\\", "/")).parts:
            raise TracefitError(
                f"{index} puts {key} in {name!r}, which is not a file in its folder. Correct the index."
            )
        keys_by_file.setdefault(name, []).append(key)
    return {fetch(name): keys for name, keys in keys_by_file.items()}


def _from_hub(name: str) -> Files:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise TracefitError(
            f"{name} is not a file or folder. To load it from the Hugging Face Hub, install tracefit's `hf` extra."
        ) from None

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(name, file))

    try:
        try:
            return {fetch(SINGLE): None}
        except EntryNotFoundError:
            return _indexed(fetch(INDEX), fetch)
    except TracefitError:
        raise
    except Exception as error:  # The client's errors share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise TracefitError(
            f"{name} is not a file or folder, and the Hugging Face Hub gave no safetensors weights for it. "
            f"Check the name, and log in if the model is gated. ({type(error).__name__}: {cause})"
        ) from error
