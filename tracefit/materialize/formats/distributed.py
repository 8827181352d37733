"""Reading `torch.distributed.checkpoint` folders: a pickled `.metadata`, and a `torch.save` archive for each chunk.

torch's own reader is not used, since it unpickles the metadata without restriction, and reads whole chunks.
"""

import functools
import hashlib
import io
import math
import pickle
from pathlib import Path
from typing import Any, BinaryIO

import torch

from tracefit.errors import TracefitError
from tracefit.executors.quantized.formats import Packing
from tracefit.materialize.formats.pickled import contents_of, runs_code
from tracefit.materialize.formats.stored import FileRegion, Piece, Stored, check_header_size, damaged, inside, opened

METADATA = ".metadata"
MOST_METADATA_BYTES = 10**9  # It has an entry for each tensor on each rank.


_SEAL = b"\ntracefit sha256 "


def sealed(metadata: bytes) -> bytes:
    """The pickled metadata with a checksum appended after the pickle's end, where other readers do not look."""
    return metadata + _SEAL + hashlib.sha256(metadata).hexdigest().encode()


class _Record:
    """A placeholder for the classes in the pickled metadata, which keeps their state and runs none of their code."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})


class _InertUnpickler(pickle.Unpickler):
    """An unpickler that builds `_Record`s in place of torch's metadata classes, and refuses unknown globals."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        super().__init__(file)
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return getattr(torch, name)
        if module.startswith(("torch.distributed.", "pathlib")) or (module, name) == (
            "torch.serialization",
            "_get_layout",
        ):
            return _Record
        raise runs_code(self._path, f"{module}.{name}")


class _Window(io.RawIOBase):
    """A file object for the `length` bytes of another file that begin at `start`."""

    def __init__(self, file: Any, start: int, length: int) -> None:
        self._file, self._start, self._length = file, start, length
        self.seek(0)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self.tell(), io.SEEK_END: self._length}[whence]
        return self._file.seek(self._start + max(0, origin + offset)) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer).cast("B")[: max(0, self._length - self.tell())])

    def seekable(self) -> bool:
        return True


class Folder:
    """The index of a `torch.distributed.checkpoint` folder, read from its `.metadata`.

    `tensors` and `objects` have dotted keys, and `nesting` gives each key's path in the dict that was saved. With
    `checksums`, each chunk is verified when it is located.
    """

    def __init__(self, folder: Path, *, checksums: bool = False) -> None:
        self._path = folder / METADATA
        self._checksums = checksums
        with opened(self._path) as file:
            check_header_size(self._path, self._path.stat().st_size, MOST_METADATA_BYTES)
            data = file.read()
            self.digest = hashlib.sha256(data).digest()
            pickled, self.is_sealed, _ = data.rpartition(_SEAL)
            if self.is_sealed and sealed(pickled) != data:
                raise damaged(self._path, "its checksum is wrong")
            try:
                metadata = _InertUnpickler(io.BytesIO(data), self._path).load()
                self._places = {
                    (index.fqn, getattr(index, "offset", None)): place for index, place in metadata.storage_data.items()
                }
                self.files = {inside(self._path, place.relative_path, key) for (key, _), place in self._places.items()}
                entries = metadata.state_dict_metadata
                self.tensors = {
                    key: self._stored(key, each) for key, each in entries.items() if hasattr(each, "chunks")
                }
                self.objects = [key for key in entries if key not in self.tensors]
                self.nesting: dict[str, tuple[str | int, ...]] = metadata.planner_data or {}
            except TracefitError:
                raise
            except Exception as error:  # A damaged pickle can raise anything.
                raise damaged(self._path, f"{type(error).__name__}: {error}") from None

    def read_object(self, key: str) -> Any:
        """Load the entry `key` of `objects`, which is a value other than a tensor, with `weights_only`."""
        place = self._places[key, None]
        path = self._path.parent / place.relative_path
        with opened(path) as file:
            file.seek(place.offset)
            data = io.BytesIO(file.read(place.length))
        contents_of(path, data, checksums=True)  # It raises if the data is damaged or would run code.
        data.seek(0)
        return torch.load(data, weights_only=True, map_location="cpu")

    def packings(self) -> dict[str, Packing]:
        """The formats of the quantized weights that `tracefit.save` has written, by their keys in the state dict."""
        found = self.read_object("tracefit.packings")[0] if "tracefit.packings" in self.objects else {}
        return {key: Packing(*each) for key, each in found.items()}

    def _stored(self, key: str, entry: Any) -> Stored:
        dtype, shape = entry.properties.state[0], tuple(entry.size)
        chunks = {tuple(chunk.offsets): tuple(chunk.sizes) for chunk in entry.chunks if all(chunk.sizes)}
        ends = (zip(offsets, sizes, shape, strict=True) for offsets, sizes in chunks.items())
        fits = all(0 <= offset <= whole - size for dims in ends for offset, size, whole in dims)
        if not fits or sum(map(math.prod, chunks.values())) != math.prod(shape):
            return Stored(self._path, key, fault="has chunks that do not add up to it")
        pieces = [
            Piece(offsets, sizes, functools.cache(functools.partial(self._locate, key, offsets, sizes, dtype)))
            for offsets, sizes in chunks.items()
        ]
        return Stored(self._path.parent, key, dtype, shape, pieces)

    def _locate(self, key: str, offsets: tuple[int, ...], shape: tuple[int, ...], dtype: torch.dtype) -> FileRegion:
        if (place := self._places.get((key, offsets))) is None:
            raise damaged(self._path, "it names no file for one of the chunks")
        path = self._path.parent / place.relative_path
        if getattr(place, "transform_descriptors", None):
            raise TracefitError(f"{path} was saved through {place.transform_descriptors}. Save it without extensions.")
        with opened(path) as file:
            window: Any = _Window(file, place.offset, place.length)
            contents = contents_of(path, window, checksums=self._checksums)
        is_tensor = isinstance(contents.value, torch.Tensor)
        region = contents.region(contents.value, path, place.offset) if is_tensor else None
        if region is None or (region.shape, region.dtype) != (shape, dtype):
            raise damaged(path, f"it does not hold what {METADATA} says")
        return region


def check_no_lost_metadata(folder: Path) -> None:
    """Raise if a folder that is known to lack `.metadata` has a checkpoint's data files."""
    if any(folder.glob("*.distcp")) or any(folder.glob("tracefit-*/*.distcp")):
        raise TracefitError(
            f"{folder} has a checkpoint's data, but not its hidden file {METADATA}, which says where each tensor is. "
            "Either the first save to it was cut short, or it was copied without hidden files, as `cp folder/*` does. "
            "Copy the folder itself."
        )
