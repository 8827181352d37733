"""Reading `torch.save` files, zip and legacy. The pickle is read as by `weights_only`, but onto the meta device."""

import io
import pickle
import struct
import sys
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from tracefit.compat.fake import storage_id
from tracefit.compat.pickles import MetaUnpickler
from tracefit.errors import TracefitError
from tracefit.materialize.formats.stored import FileRegion, Stored, check_header_size, damaged, span

_ZIP_MAGIC = b"PK\x03\x04"


@dataclass(frozen=True)
class Contents:
    """What a `torch.save` file holds, without the tensors' data.

    `value` is the saved object with meta tensors. `extents` gives their storages' first byte and length, by
    `storage_id`.
    """

    value: Any
    extents: Mapping[int, tuple[int, int]]

    def region(self, tensor: torch.Tensor, path: Path, base: int = 0) -> FileRegion | None:
        """Where the data of a meta tensor in `value` lies in the file, or None if it is not a plain dense tensor.

        `base` is the byte offset at which the archive starts in `path`.
        """
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
        if not is_plain or tensor.is_conj() or tensor.is_neg() or storage_id(tensor) not in self.extents:
            return None
        start, length = self.extents[storage_id(tensor)]
        offset = int(tensor.storage_offset())
        if tensor.numel() and (offset + span(tensor.shape, tensor.stride())) * tensor.itemsize > length:
            raise damaged(path, "a tensor is larger than its data")
        return FileRegion(
            path, base + start + offset * tensor.itemsize, tensor.dtype, tuple(tensor.shape), tensor.stride()
        )


def tensors_in(path: Path, file: BinaryIO) -> dict[str, Stored]:
    """The tensors of a `torch.save` file by key, located without reading their data.

    Nested dicts, as in `{"state_dict": ..., "epoch": 3}`, give dotted keys.
    """
    contents = contents_of(path, file)
    if not isinstance(contents.value, Mapping):
        raise TracefitError(f"{path} holds a {type(contents.value).__name__}. Save `model.state_dict()` instead.")
    return {
        key: Stored.of(key, region)
        if (region := contents.region(tensor, path))
        else Stored(path, key, fault="is not a plain dense tensor with data")
        for key, tensor in _flattened(contents.value, "", set())
    }


def _flattened(value: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    seen.add(id(value))
    for key, item in value.items():
        if isinstance(item, torch.Tensor):
            yield f"{prefix}{key}", item
        elif isinstance(item, Mapping) and id(item) not in seen:
            yield from _flattened(item, f"{prefix}{key}.", seen)


def contents_of(path: Path, file: BinaryIO, *, checksums: bool = False) -> Contents:
    """Unpickle a `torch.save` archive onto the meta device. With `checksums`, verify a zip archive's CRCs too."""
    is_zip = file.read(4) == _ZIP_MAGIC
    file.seek(0)
    try:
        return _zipped(path, file, checksums) if is_zip else _legacy(path, file)
    except TracefitError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise runs_code(path, str(error).partition(" was not an allowed")[0].split("GLOBAL")[-1].strip()) from None
        raise damaged(path, f"{type(error).__name__}: {error}") from None


def runs_code(path: Path, name: str) -> TracefitError:
    """The error for a pickle that refers to `name`, a global that is not safe to load."""
    return TracefitError(
        f"{path} is a pickle that would run code ({name}), and only weights are loaded. "
        "If you trust it, load it yourself and save its tensors alone."
    )


def _zipped(path: Path, file: BinaryIO, checksums: bool) -> Contents:
    archive = zipfile.ZipFile(file)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

    def extent(name: str) -> tuple[int, int]:
        member = members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            raise TracefitError(f"{path} has been compressed. Convert it with torch.load and torch.save.")
        file.seek(member.header_offset + 26)  # The lengths of the two fields that end a member's header.
        return member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))), member.file_size

    def read(name: str) -> bytes:
        """Read one member directly, since `zipfile` refuses a file that torch wrote without checksums."""
        start, length = extent(name)
        check_header_size(path, length)
        file.seek(start)
        return file.read(length)

    if "byteorder" in members and read("byteorder").decode() != sys.byteorder:
        raise TracefitError(f"{path} has another byte order. Convert it with torch.load and torch.save.")
    if checksums and all(member.CRC for member in members.values() if member.file_size) and (bad := archive.testzip()):
        raise damaged(path, f"the checksum of {bad} is wrong")
    unpickler = MetaUnpickler(io.BytesIO(read("data.pkl")))
    value = unpickler.load()
    return Contents(value, {storage.id: extent(f"data/{key}") for key, storage in unpickler.storages.items()})


def _legacy(path: Path, file: BinaryIO) -> Contents:
    """Read torch's format from before zip: five pickles, then each storage as its number of elements and its bytes."""
    unpickler = MetaUnpickler(file)
    if unpickler.load() != torch.serialization.MAGIC_NUMBER:
        raise damaged(path, "it was not written by torch.save")
    _protocol, _system, value, keys = (unpickler.load() for _ in range(4))
    position, extents = file.tell(), {}
    for storage in (unpickler.storages[key] for key in keys):
        extents[storage.id] = position + 8, storage.nbytes
        position += 8 + storage.nbytes
    if position > file.seek(0, io.SEEK_END):
        raise damaged(path, "it ends too early")
    return Contents(value, extents)
