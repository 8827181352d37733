"""A tensor in a checkpoint, and reading some of its rows.

Rows are read with `readinto`. A memory map would count each page that is touched against the process.
"""

import contextlib
import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, Protocol

import torch

from tracefit.errors import TracefitError
from tracefit.ir import contiguous_strides

MOST_HEADER_BYTES = 100_000_000  # For an index or a header. It is also the limit of the safetensors library.
_CHUNK_BYTES = 2**18  # Small enough to stay in the processor's cache until it is cast.


def damaged(path: Path, fault: object) -> TracefitError:
    return TracefitError(f"{path} is damaged or is not a checkpoint: {fault}. Fetch or save it again.")


def check_header_size(path: Path, size: int, limit: int = MOST_HEADER_BYTES) -> None:
    if size > limit:
        raise damaged(path, f"its index or header takes {size:,} bytes, and the limit is {limit:,}")


def inside(index: Path, name: object, key: str) -> str:
    """The name of the file in which an index puts `key`."""
    parts = PureWindowsPath(name) if isinstance(name, str) else None  # It knows both kinds of slash.
    if parts is None or parts.anchor or ".." in parts.parts or "\0" in str(name):
        raise TracefitError(f"{index} puts {key} in {name!r}, which is not a file in its folder. Correct the index.")
    return str(name)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise TracefitError(f"Cannot read {path}: {error.strerror or error}. Fetch or save it again.") from None


def span(shape: Sequence[int], stride: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True)) if all(shape) else 0


class Rows(Protocol):
    def read_into(self, target: torch.Tensor, first_row: int) -> None:
        """Fill `target`, of any dtype and device, from the rows that start at `first_row`."""


@dataclass(frozen=True)
class Region:
    """A strided tensor whose first element lies `start` bytes into a file."""

    path: Path
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def read_into(self, target: torch.Tensor, first_row: int) -> None:
        stride = self.stride or (1,)
        with opened(self.path) as file:
            start = self.start + first_row * stride[0] * self.dtype.itemsize
            if target.is_contiguous() and stride == contiguous_strides(self.shape or (1,)):
                target, stride = target.view(-1), (1,)
                if target.is_cpu and target.dtype == self.dtype:
                    return _fill(target, file, start)
            target = torch.atleast_1d(target)
            rows_interleave = stride[0] < span(target.shape[1:], stride[1:])
            step = len(target) if rows_interleave else max(1, _CHUNK_BYTES // (stride[0] * self.dtype.itemsize))
            # Not from malloc, where each such buffer would leave a hole between two shards.
            memory = mmap.mmap(-1, span(target[:step].shape, stride) * self.dtype.itemsize, access=mmap.ACCESS_COPY)
            buffer = torch.frombuffer(memory, dtype=self.dtype)
            for row in range(0, len(target), step):
                part = target[row : row + step]
                _fill(buffer[: span(part.shape, stride)], file, start + row * stride[0] * self.dtype.itemsize)
                part.copy_(buffer.as_strided(part.shape, stride))


def _fill(flat: torch.Tensor, file: BinaryIO, start: int) -> None:
    file.seek(start)
    if file.readinto(flat.view(torch.uint8).numpy().data) != flat.nbytes:  # type: ignore[attr-defined]
        raise OSError("the file ends too early")


@dataclass(frozen=True)
class Piece:
    """A box inside a tensor. `locate` may be slow, and raises if the piece is damaged."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    locate: Callable[[], Rows]


@dataclass(frozen=True)
class Stored:
    """`fault` says why it cannot be loaded, which matters only if the model needs it."""

    path: Path
    key: str
    dtype: torch.dtype = torch.uint8
    shape: tuple[int, ...] = ()
    pieces: Sequence[Piece] = ()
    fault: str | None = None

    @classmethod
    def of(cls, key: str, region: Region) -> "Stored":
        piece = Piece((0,) * len(region.shape), region.shape, lambda: region)
        return cls(region.path, key, region.dtype, region.shape, [piece])

    def __str__(self) -> str:
        return f"{self.key} in {self.path}"

    def check(self, rows: range | None) -> None:
        with self._named():
            for piece, _ in self._overlaps(rows):
                piece.locate()

    def read(self, rows: range | None, dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
        """`rows`, or all of it."""
        result = torch.empty(self.shape if rows is None else (len(rows), *self.shape[1:]), dtype=dtype, device=device)
        self.read_into(result, rows)
        return result

    def read_into(self, target: torch.Tensor, rows: range | None) -> None:
        for piece, shared in self._overlaps(rows):
            box = [slice(offset, offset + size) for offset, size in zip(piece.offsets, piece.shape, strict=True)]
            first = 0 if rows is None else rows.start
            box[:1] = [slice(shared.start - first, shared.stop - first)] if box else []
            with self._named():
                piece.locate().read_into(target[tuple(box)], shared.start - sum(piece.offsets[:1]))

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except TracefitError as error:
            raise TracefitError(f"{self.key} cannot be loaded. {error}") from None

    def _overlaps(self, rows: range | None) -> Iterator[tuple[Piece, range]]:
        for piece in self.pieces:
            shared = range(piece.offsets[0], piece.offsets[0] + piece.shape[0]) if self.shape else range(1)
            if rows is not None:
                shared = range(max(shared.start, rows.start), min(shared.stop, rows.stop))
            if shared and all(piece.shape):
                yield piece, shared
