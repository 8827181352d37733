"""Finding a checkpoint's files: one file, a folder, or a model on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracefit.errors import TracefitError, listing
from tracefit.materialize.formats import distributed, hub, pickled, safetensor
from tracefit.materialize.formats.stored import Stored, check_header_size, damaged, inside, opened

# In the order that from_pretrained prefers.
_USUAL = (safetensor.SINGLE, safetensor.INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_OTHERS = (("*.safetensors.index.json",), ("*.safetensors",), ("*.index.json",), ("*.bin", "*.pt", "*.pth", "*.ckpt"))
_NOT_WEIGHTS = re.compile(r"\..*|(training_args|optimizer|scheduler|scaler|rng_state\w*)\.\w+")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt")
_KINDS = "Name a file of weights, a folder or a Hub model."

Place = Path | str  # A folder, or a Hub name.


@dataclass(frozen=True)
class Checkpoint:
    """`is_native` says that the names and layouts are those of a model's `state_dict()`, not a published format's."""

    name: str
    tensors: dict[str, Stored]
    place: Place
    is_native: bool = False

    def beside(self, name: str) -> Path | None:
        """Another file of the checkpoint's folder."""
        path = self.place / name if isinstance(self.place, Path) else hub.fetch(self.place, name)
        return path if path and path.is_file() else None


def open_checkpoint(checkpoint: str | os.PathLike[str]) -> Checkpoint:
    name, path = os.fspath(checkpoint), Path(os.path.expanduser(checkpoint))
    if not name:
        raise TracefitError(f"The checkpoint's name is empty. {_KINDS}")
    if os.path.exists(path):
        folder, files = (path, _pick(path)) if path.is_dir() else (path.parent, [path])
        if files[0].name == distributed.METADATA:
            return Checkpoint(name, distributed.Folder(folder).tensors, folder.absolute(), is_native=True)
        return Checkpoint(name, _merged(files, folder.joinpath), folder.absolute())
    if isinstance(checkpoint, str) and _HUB_NAME.fullmatch(name) and not name.endswith(_FILE_SUFFIXES):
        first = hub.fetch_first(name, _USUAL)
        return Checkpoint(name, _merged([first], lambda file: hub.fetch(name, file) or first.parent / file), name)
    raise TracefitError(f"The checkpoint {path} does not exist. {_KINDS}")


def read_json(path: Path) -> dict[str, Any]:
    with opened(path) as file:
        check_header_size(path, path.stat().st_size)
        try:
            value = json.loads(file.read())  # From bytes, it sees through a BOM and UTF-16.
        except (ValueError, RecursionError) as error:
            raise TracefitError(f"{path} is not JSON in UTF-8: {error}. Correct it, or fetch it again.") from None
    if not isinstance(value, dict):
        raise TracefitError(f"{path} is not a JSON object. Correct it, or fetch it again.")
    return value


def _pick(folder: Path) -> list[Path]:
    usual = [folder / name for name in (*_USUAL, distributed.METADATA) if os.path.lexists(folder / name)]
    if len(usual) > 1 and usual[-1].name == distributed.METADATA:
        raise TracefitError(
            f"The checkpoint is ambiguous: there are {usual[0]} and {usual[-1]}. Name the file to load."
        )
    if usual:
        return usual[:1]
    for patterns in _OTHERS:
        found = [path for pattern in patterns for path in folder.glob(pattern)]
        if found := sorted(path for path in found if not _NOT_WEIGHTS.fullmatch(path.name)):
            return found
    raise TracefitError(f"{folder} has no .safetensors, .bin, .pt or {distributed.METADATA} file. {_KINDS}")


def _merged(files: Sequence[Path], fetch: Callable[[str], Path]) -> dict[str, Stored]:
    merged: dict[str, Stored] = {}
    for path in files:
        tensors = _indexed(path, fetch) if path.suffix == ".json" else _tensors_in(path)
        if both := [key for key in tensors if key in merged]:
            raise TracefitError(
                f"The checkpoint is ambiguous: {merged[both[0]].path} and {path} both hold {listing(both, 3)}, "
                "and no index decides. Name the file to load."
            )
        merged |= tensors
    return merged


def _indexed(index: Path, fetch: Callable[[str], Path]) -> dict[str, Stored]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise TracefitError(f'{index} is not an index: it has no "weight_map". {_KINDS}')
    keys_by_file: dict[str, list[str]] = {}
    for key, name in weight_map.items():
        keys_by_file.setdefault(inside(index, name, key), []).append(key)

    stored: dict[str, Stored] = {}
    for name, keys in keys_by_file.items():
        path = fetch(name)
        try:
            tensors = _tensors_in(path)
        except TracefitError as error:
            raise TracefitError(f"{error} The index puts {listing(keys, 4)} there.") from None
        if absent := [key for key in keys if key not in tensors]:
            raise TracefitError(f"{path} lacks {listing(absent)}, which the index puts there. Fetch both again.")
        stored |= {key: tensors[key] for key in keys}
    return stored


def _tensors_in(path: Path) -> dict[str, Stored]:
    """The first bytes decide the format, whatever the file is called."""
    with opened(path) as file:
        start = file.read(9)
        file.seek(0)
        if start.startswith(b"version "):
            raise TracefitError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        if start[8:] == b"{" or (path.suffix == ".safetensors" and not start.startswith((b"PK", b"\x80\x02\x8a"))):
            return safetensor.tensors_in(path, file)
        if not start:
            raise damaged(path, "it is empty")
        return pickled.tensors_in(path, file)
