"""Pinned host memory, reused, and within a limit.

torch rounds each pinned allocation up to a power of two, and never gives it back. So the pool takes slabs of exactly
such sizes, and cuts them up itself.
"""

import bisect
import contextlib
import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

_ALIGNMENT = 512
_SMALLEST_SLAB, _LARGEST_SHARED_SLAB = 2**24, 2**30


def _pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class PinnedPool:
    """`reserved` is all that it has pinned, and `pageable` the most bytes at once that did not fit into that."""

    def __init__(self, limit: int, allocate: Callable[[int], torch.Tensor] = _pinned) -> None:
        self.limit, self._allocate = limit, allocate
        self.reserved = self.pageable = self._pageable_now = 0
        self._slabs: list[torch.Tensor] = []
        self._gaps: list[tuple[int, int, int]] = []  # A slab, a start and an end, in order.
        self._returned: deque[tuple[int | None, int, int]] = deque()  # Any thread may add to it, at any time.
        self._lock = threading.Lock()

    def take(self, size: int) -> torch.Tensor:
        """Bytes with a storage of their own, which go back to the pool when that is freed."""
        length = -(-size // _ALIGNMENT) * _ALIGNMENT
        with self._lock:
            self._collect()
            gap = next((each for each in self._gaps if each[2] - each[1] >= length), None) or self._grow(length)
            if gap is None or not size:
                self._pageable_now += size
                self.pageable = max(self.pageable, self._pageable_now)
                block = torch.empty(size, dtype=torch.uint8, device="cpu")
                weakref.finalize(block.untyped_storage(), self._returned.append, (None, 0, size))
                return block
            slab, start, end = gap
            index = self._gaps.index(gap)
            self._gaps[index : index + 1] = [(slab, start + length, end)] if start + length < end else []
        memory = self._slabs[slab].numpy()[start : start + size]
        weakref.finalize(memory, self._returned.append, (slab, start, start + length))
        return torch.from_numpy(memory)

    def _collect(self) -> None:
        while self._returned:
            slab, start, end = self._returned.popleft()
            if slab is None:
                self._pageable_now -= end
                continue
            index = bisect.bisect(self._gaps, (slab, start, end))
            if index < len(self._gaps) and self._gaps[index][:2] == (slab, end):
                end = self._gaps.pop(index)[2]
            if index and self._gaps[index - 1][::2] == (slab, start):
                index -= 1
                start = self._gaps.pop(index)[1]
            self._gaps.insert(index, (slab, start, end))

    def _grow(self, length: int) -> tuple[int, int, int] | None:
        room = self.limit - self.reserved
        wanted = max(length, min(max(4 * length, _SMALLEST_SLAB), _LARGEST_SHARED_SLAB))
        size = min(1 << (wanted - 1).bit_length(), 1 << room.bit_length() >> 1)
        if size < length or not length:
            return None
        self._slabs.append(self._allocate(size))
        self.reserved += size
        self._gaps.append((len(self._slabs) - 1, 0, size))
        return self._gaps[-1]


_RANKS_ON_HOST = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_TASKS_PER_NODE")


def default_limit(root: Path = Path("/")) -> int:
    """A quarter of what the host or the container has, shared among its ranks. Pinned pages cannot be reclaimed."""
    memory = min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_container_limits(root)])
    counts = (re.match(r"[1-9]\d*", os.environ.get(name, "")) for name in _RANKS_ON_HOST)
    ranks = next((each[0] for each in counts if each), max(1, torch.cuda.device_count()))
    return memory // 4 // int(ranks)


def _container_limits(root: Path) -> Iterator[int]:
    """Of this process's control group and of those around it, in either version of the interface."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            base, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            for group in (own := Path(path.lstrip("/")), *own.parents):
                with contextlib.suppress(OSError, ValueError):  # It is not mounted here, or says "max".
                    yield int((root / "sys/fs/cgroup" / base / group / name).read_text())
