"""A tensor in a checkpoint, and reading a box of it, which is a range of indices in each dimension.

Files are read with `readinto`. A memory map would count each page that is touched as the process's memory.
"""

import contextlib
import itertools
import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, Protocol

import torch

from tracefit.errors import TracefitError
from tracefit.executors.quantized.formats import Packing
from tracefit.ir import contiguous_strides
from tracefit.mesh.shards import Box

MOST_HEADER_BYTES = 100_000_000  # For an index or a header. It is also the limit of the safetensors library.
_CHUNK_BYTES = 2**18  # Small enough to stay in the processor's cache until it is cast.
_RUN_BYTES = 128  # A part of a row is worth a read of its own from this size.


def damaged(path: Path, fault: object) -> TracefitError:
    """The error for a file that is corrupt, or is not a checkpoint."""
    return TracefitError(f"{path} is damaged or is not a checkpoint: {fault}. Fetch or save it again.")


def check_header_size(path: Path, size: int, limit: int = MOST_HEADER_BYTES) -> None:
    """Raise if an index or header has more than `limit` bytes, before it is read into memory."""
    if size > limit:
        raise damaged(path, f"its index or header takes {size:,} bytes, and the limit is {limit:,}")


def inside(index: Path, name: object, key: str) -> str:
    """Return `name`, the file in which an index puts `key`, after checking that it stays in the index's folder."""
    parts = PureWindowsPath(name) if isinstance(name, str) else None  # It knows both kinds of slash.
    if parts is None or parts.anchor or ".." in parts.parts or "\0" in str(name):
        raise TracefitError(f"{index} puts {key} in {name!r}, which is not a file in its folder. Correct the index.")
    return str(name)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Open a file to read bytes, and turn an `OSError` in the block into a `TracefitError`."""
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise TracefitError(f"Cannot read {path}: {error.strerror or error}. Fetch or save it again.") from None


def span(shape: Sequence[int], stride: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True)) if all(shape) else 0


def slice_box(tensor: torch.Tensor, box: Box | None) -> torch.Tensor:
    """The view of `tensor` that `box` selects, or the tensor itself if there is no box."""
    return tensor[tuple(slice(each.start, each.stop) for each in box)] if box else tensor


class Readable(Protocol):
    """Tensor data of which any box can be read."""

    def read_into(self, target: torch.Tensor, corner: Sequence[int]) -> None:
        """Fill `target`, of any dtype and device, from the box that starts at `corner`."""


@dataclass(frozen=True)
class FileRegion:
    """A strided tensor whose first element lies `start` bytes into a file."""

    path: Path
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def read_into(self, target: torch.Tensor, corner: Sequence[int]) -> None:
        """Fill `target` from the box that starts at `corner`, through a buffer if it needs a cast or other strides."""
        stride, itemsize = self.stride or (1,), self.dtype.itemsize
        with opened(self.path) as file:
            start = self.start + sum(index * step for index, step in zip(corner, stride, strict=False)) * itemsize
            if target.is_contiguous() and stride == contiguous_strides(target.shape or (1,)):
                target, stride = target.view(-1), (1,)
                if target.is_cpu and target.dtype == self.dtype:
                    return _fill(target, file, start)
            target = torch.atleast_1d(target)
            has_gaps = target.dim() > 1 and span(target.shape, stride) > target.numel()
            if has_gaps and stride[-1] == 1 and target.size(-1) * itemsize >= _RUN_BYTES:
                return self._read_runs(target, file, start)
            rows_interleave = stride[0] < span(target.shape[1:], stride[1:])
            step = len(target) if rows_interleave else max(1, _CHUNK_BYTES // (stride[0] * itemsize))
            buffer = self._buffer(span(target[:step].shape, stride))
            for row in range(0, len(target), step):
                part = target[row : row + step]
                _fill(buffer[: span(part.shape, stride)], file, start + row * stride[0] * itemsize)
                part.copy_(buffer.as_strided(part.shape, stride))

    def _read_runs(self, target: torch.Tensor, file: BinaryIO, start: int) -> None:
        """Read some columns of each row, and skip the bytes between them."""
        rows, width = target.shape[-2:]
        size, steps = width * self.dtype.itemsize, [each * self.dtype.itemsize for each in self.stride]
        buffer = self._buffer(width * min(rows, max(1, _CHUNK_BYTES // size))).view(-1, width)
        memory, raw = buffer.view(-1).view(torch.uint8).numpy().data, file.raw  # type: ignore[attr-defined]
        for outer in itertools.product(*map(range, target.shape[:-2])):
            first = start + sum(index * step for index, step in zip(outer, steps, strict=False))
            for row in range(0, rows, len(buffer)):
                part = target[outer][row : row + len(buffer)]
                for index in range(len(part)):
                    _read(memory[index * size : (index + 1) * size], raw, first + (row + index) * steps[-2])
                part.copy_(buffer[: len(part)])

    def _buffer(self, count: int) -> torch.Tensor:
        """A scratch buffer of `count` elements.

        It is mapped anonymously, since a buffer from malloc would leave a hole between two shards.
        """
        return torch.frombuffer(mmap.mmap(-1, count * self.dtype.itemsize, access=mmap.ACCESS_COPY), dtype=self.dtype)


def _fill(flat: torch.Tensor, file: BinaryIO, start: int) -> None:
    _read(flat.view(torch.uint8).numpy().data, file, start)


def _read(memory: memoryview, file: BinaryIO, start: int) -> None:
    file.seek(start)
    if file.readinto(memory) != memory.nbytes:  # type: ignore[attr-defined]
        raise OSError("the file ends too early")


@dataclass(frozen=True)
class Piece:
    """A box of a stored tensor whose data lies in one place.

    `locate` finds that data. It may be slow, and raises if the piece is damaged. A quantized one has a `packing`.
    """

    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    locate: Callable[[], Readable]
    packing: Packing | None = None


@dataclass(frozen=True)
class Stored:
    """A tensor in a checkpoint, described by its dtype, its shape and the pieces that hold its data.

    `fault` says why it cannot be loaded, which matters only if the model needs it.
    """

    path: Path
    key: str
    dtype: torch.dtype = torch.uint8
    shape: tuple[int, ...] = ()
    pieces: Sequence[Piece] = ()
    fault: str | None = None
    sources: Sequence[str] = ()  # The keys that it is converted from.

    @classmethod
    def of(cls, key: str, region: FileRegion) -> "Stored":
        """The stored tensor that consists of a single region of a file."""
        piece = Piece((0,) * len(region.shape), region.shape, lambda: region)
        return cls(region.path, key, region.dtype, region.shape, [piece])

    def __str__(self) -> str:
        return f"{self.key} in {self.path}"

    def check(self, box: Box | None) -> None:
        """Locate the pieces that `box` overlaps, so that a damaged one raises before anything is loaded."""
        with self._named():
            for piece, _ in self._overlaps(box):
                piece.locate()

    def read(self, box: Box | None, dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
        """A new tensor with the elements in `box`, or with all elements if `box` is None."""
        result = torch.empty(self.shape if box is None else [*map(len, box)], dtype=dtype, device=device)
        self.read_into(result, box)
        return result

    def read_into(self, target: torch.Tensor, box: Box | None) -> None:
        """Fill `target`, of any dtype and device, with the elements in `box`, or with all if `box` is None."""
        firsts = [each.start for each in box] if box else [0] * len(self.shape)
        for piece, shared in self._overlaps(box):
            place = tuple(range(x.start - first, x.stop - first) for x, first in zip(shared, firsts, strict=True))
            corner = [each.start - offset for each, offset in zip(shared, piece.offsets, strict=True)]
            with self._named():
                piece.locate().read_into(slice_box(target, place), corner)

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except TracefitError as error:
            raise TracefitError(f"{self.key} cannot be loaded. {error}") from None

    def _overlaps(self, box: Box | None) -> Iterator[tuple[Piece, Box]]:
        for piece in self.pieces:
            dims = zip(piece.offsets, piece.shape, box or map(range, self.shape), strict=True)
            shared = tuple(range(max(offset, x.start), min(offset + size, x.stop)) for offset, size, x in dims)
            if all(shared):
                yield piece, shared
