"""The disk tier's files: one for each saved tensor, and a few mapped ones for what stays between steps."""

import contextlib
import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import numpy
import torch

from tracefit.executors.offload.folder import PrivateFolder, naming

Bytes = numpy.ndarray


def _write(descriptor: int, data: Bytes, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:].data, offset + done)


def _read(descriptor: int, data: Bytes, offset: int) -> None:
    done = 0
    while done < len(data):
        if not (count := os.preadv(descriptor, [data[done:].data], offset + done)):
            raise OSError(f"it ends {len(data) - done:,} bytes too early")
        done += count


def _checksum(data: Bytes) -> tuple[int, bytes]:
    """A checksum of the data. It is a sum of words, which runs at the speed of memory, unlike a CRC."""
    words = len(data) // 8 * 8
    return int(data[:words].view(numpy.uint64).sum()), data[words:].tobytes()


def _unlink(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):  # Its folder goes in the end, with all that is left.
            path.unlink()


class SavedFile:
    """The file of one tensor that is saved for backward. It is deleted when this object is collected."""

    def __init__(self, folder: PrivateFolder, name: str) -> None:
        self._folder, self._path = folder, folder.path / name
        weakref.finalize(self, _unlink, self._path, os.getpid())

    def write(self, data: Bytes) -> None:
        """Create the file with this data, and remember the data's checksum."""
        self._checksum = _checksum(data)
        with naming("write", self._path), open(self._path, "xb", buffering=0) as file:
            _write(file.fileno(), data, 0)

    def read(self, data: Bytes) -> None:
        """Fill `data` from the file. It raises if the file has changed since it was written."""
        with naming("read", self._path), open(self._path, "rb", buffering=0) as file:
            _read(file.fileno(), data, 0)
            if _checksum(data) != self._checksum:
                raise OSError("it has changed since it was written")


class MappedFile:
    """A sparse, memory-mapped file that holds tensors from step to step.

    Optimizers reach its tensors through the map. Traces read the file, so that no page counts as the process's. No
    checksum can follow an optimizer, so the file is unlinked at once. Then nothing else can change it.
    """

    def __init__(self, folder: PrivateFolder, name: str, size: int) -> None:
        self._path = folder.path / name
        with naming("write", self._path):
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            weakref.finalize(self, os.close, self._descriptor)
            self._path.unlink()
            os.ftruncate(self._descriptor, size)
            self._map: Any = mmap.mmap(self._descriptor, size)
        self.bytes = torch.frombuffer(self._map, dtype=torch.uint8)

    def offset_of(self, tensor: torch.Tensor) -> int | None:
        """The offset in bytes at which the tensor starts in this file, or None if its memory is elsewhere."""
        offset = tensor.data_ptr() - self.bytes.data_ptr()
        return offset if 0 <= offset < len(self.bytes) else None

    def write(self, data: Bytes, offset: int) -> None:
        """Write `data` at `offset`, with a system call.

        Each part is first filled by this method, since through the map a full disk would be a bus error.
        """
        with naming("write", self._path):
            _write(self._descriptor, data, offset)

    def read(self, data: Bytes, offset: int) -> None:
        """Fill `data` from `offset`, with a system call, and release the mapped pages of that range."""
        with naming("read", self._path):
            _read(self._descriptor, data, offset)
        self.release(offset, len(data))

    def release(self, offset: int, size: int) -> None:
        """Drop this range's mapped pages, so that those an optimizer has touched no longer count as the process's."""
        self._map.madvise(mmap.MADV_DONTNEED, offset - offset % mmap.PAGESIZE, size)

    def written(self) -> int:
        """The number of bytes that the sparse file takes on the disk."""
        return 512 * os.fstat(self._descriptor).st_blocks
