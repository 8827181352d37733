"""Finding a checkpoint's files: one file, a folder, or a model on the Hugging Face Hub."""

import json
import operator
import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracefit.errors import TracefitError, listing
from tracefit.integrations.diffusers import STEM
from tracefit.materialize.formats import distributed, hub, pickled, safetensor
from tracefit.materialize.formats.quantized import from_packed
from tracefit.materialize.formats.stored import Stored, check_header_size, damaged, inside, opened

# In the order that from_pretrained prefers.
_SINGLE = ("model.safetensors", "pytorch_model.bin", f"{STEM}.safetensors", f"{STEM}.bin")
_USUAL = tuple(name + end for name in _SINGLE for end in ("", ".index.json"))
_OTHERS = (("*.safetensors.index.json",), ("*.safetensors",), ("*.index.json",), ("*.bin", "*.pt", "*.pth", "*.ckpt"))
_NOT_WEIGHTS = re.compile(r"\..*|(training_args|optimizer|scheduler|scaler|rng_state\w*)\.\w+")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt")
_KINDS = "Name a file of weights, a folder or a Hub model."

Place = Path | hub.Repository
Resolve = Callable[[Callable[[], Any]], Any]  # Runs a function once, and gives all ranks its result.


@dataclass(frozen=True)
class Checkpoint:
    """An open checkpoint: its tensors by key, still unread, and the folder or Hub repository that it is in.

    `is_native` says that the names and layouts are those of a model's `state_dict()`, not a published format's.
    """

    name: str
    tensors: dict[str, Stored]
    place: Place
    is_native: bool = False
    is_whole_folder: bool = False
    identity: bytes = b""  # What tells it from others, beside its tensors.

    def beside(self, name: str, is_needed: bool = True) -> Path | None:
        """The path of another file in the checkpoint's folder or repository, or None if it is not available.

        There is a warning if the Hub does not answer, unless the client is offline and the file is not `is_needed`.
        """
        try:
            path = self.place / name if isinstance(self.place, Path) else self.place.fetch(name)
        except hub.Unreachable as error:
            if is_needed or not hub.is_offline():
                warnings.warn(f"{self.name} is loaded without {name}, if it has one. {error}", stacklevel=2)
            return None
        return path if path and path.is_file() else None


def open_checkpoint(
    checkpoint: str | os.PathLike[str],
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    resolve: Resolve = operator.call,
) -> Checkpoint:
    """Find a checkpoint's files, downloading them for a Hub name, and read their headers but no tensor data.

    `revision`, `subfolder` and `variant` are those of `from_pretrained`. `resolve` runs the lookup of the Hub commit,
    so that one rank can make it for all.
    """
    name, path = os.fspath(checkpoint), Path(os.path.expanduser(checkpoint))
    if not name:
        raise TracefitError(f"The checkpoint's name is empty. {_KINDS}")
    usual = _USUAL if variant is None else tuple(f".{variant}.".join(each.rsplit(".", 1)) for each in _USUAL)
    if os.path.exists(path):
        return _local(name, path / (subfolder or ""), usual)
    if not is_on_hub(checkpoint):
        raise TracefitError(f"The checkpoint {path} does not exist. {_KINDS}")
    repository, first = resolve(lambda: hub.Repository(name, revision, subfolder or "").first_of(usual))

    def fetch(file: str) -> Path:
        if (found := repository.fetch(file)) is None:
            raise TracefitError(f"{repository} lacks {file}, which its index names.")
        return found

    return Checkpoint(name, _merged([fetch(first)], fetch), repository, is_whole_folder=True)


def is_on_hub(checkpoint: str | os.PathLike[str]) -> bool:
    """Whether this is taken for a Hub model: a string of that form that is neither a local path nor a file's name."""
    if not isinstance(checkpoint, str) or os.path.exists(os.path.expanduser(checkpoint)):
        return False
    return bool(_HUB_NAME.fullmatch(checkpoint)) and not checkpoint.endswith(_FILE_SUFFIXES)


def _local(name: str, path: Path, usual: Sequence[str]) -> Checkpoint:
    if not os.path.exists(path):
        raise TracefitError(f"The checkpoint {path} does not exist. {_KINDS}")
    folder, files = (path, _pick(path, usual)) if path.is_dir() else (path.parent, [path])
    if files[0].name == distributed.METADATA:
        saved = distributed.Folder(folder)
        packed = {f"model.{key}": each for key, each in saved.packings().items()}
        tensors = saved.tensors | {key: from_packed(saved.tensors[key], each) for key, each in packed.items()}
        return Checkpoint(name, tensors, folder.absolute(), is_native=True, identity=saved.digest)
    return Checkpoint(name, _merged(files, folder.joinpath), folder.absolute(), is_whole_folder=path.is_dir())


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file. It raises a `TracefitError` if the file is too large or holds anything else."""
    with opened(path) as file:
        check_header_size(path, path.stat().st_size)
        try:
            value = json.loads(file.read())  # From bytes, it sees through a BOM and UTF-16.
        except (ValueError, RecursionError) as error:
            raise TracefitError(f"{path} is not JSON in UTF-8: {error}. Correct it, or fetch it again.") from None
    if not isinstance(value, dict):
        raise TracefitError(f"{path} is not a JSON object. Correct it, or fetch it again.")
    return value


def _pick(folder: Path, names: Sequence[str]) -> list[Path]:
    """The weight or index files to load from a folder, preferring the usual `names`.

    A dangling link, which a killed export can leave, is chosen and so named in an error only if no other usual file
    exists.
    """
    usual = [folder / name for name in (*names, distributed.METADATA) if os.path.lexists(folder / name)]
    usual = [each for each in usual if each.exists()] or usual
    if names != _USUAL and (not usual or usual[0].name == distributed.METADATA):
        raise TracefitError(f"{folder} has no weights of that variant: none of {listing(names)}.")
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
    distributed.check_no_lost_metadata(folder)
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
    """The tensors in one file by key. Its first bytes decide the format, whatever the file is called."""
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
