"""A pool of host memory that is reused: pinned memory, within a limit, or else the pages of files.

torch rounds each pinned allocation up to a power of two, and never gives it back. So the pool takes slabs of exactly
such sizes, and divides them itself.
"""

import bisect
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection

import torch

from tracefit.executors.offload.host import default_limit

_ALIGNMENT = 512
_SMALLEST_SLAB, _LARGEST_SHARED_SLAB = 2**24, 2**30


def _pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class Pool:
    """A first-fit allocator over slabs from `allocate`, which falls back to pageable memory at its `limit`.

    `reserved` is the bytes of all its slabs, and `pageable` the most bytes at once that did not fit into them. The
    `limit` is for all the pools in its `family` together.
    """

    def __init__(self, limit: int, allocate: Callable[[int], torch.Tensor] = _pinned) -> None:
        self.limit, self._allocate = limit, allocate
        self.family: Collection[Pool] = ()
        self.reserved = self.pageable = self._pageable_now = 0
        self._slabs: list[torch.Tensor] = []
        self._gaps: list[tuple[int, int, int]] = []  # A slab, a start and an end, in order.
        self._returned: deque[tuple[int | None, int, int]] = deque()  # Any thread may add to it, at any time.
        self._lock = threading.Lock()
        self._blocks: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @property
    def taken(self) -> int:
        """The bytes of host memory that the pool holds: its slabs, and its pageable blocks."""
        return self.reserved + self._pageable_now

    def owns(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor's storage is a block from this pool."""
        return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.untyped_storage() in self._blocks

    def take(self, size: int) -> torch.Tensor:
        """A uint8 tensor of `size` bytes with a storage of its own, which goes back to the pool when it is freed."""
        self._blocks.add((block := self._take(size)).untyped_storage())
        return block

    def _take(self, size: int) -> torch.Tensor:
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
        available = max(0, self.limit - sum(each.reserved for each in self.family or [self]))
        wanted = max(length, min(max(4 * length, _SMALLEST_SLAB), _LARGEST_SHARED_SLAB))
        size = min(1 << (wanted - 1).bit_length(), 1 << available.bit_length() >> 1)
        if size < length or not length:
            return None
        self._slabs.append(self._allocate(size))
        self.reserved += size
        self._gaps.append((len(self._slabs) - 1, 0, size))
        return self._gaps[-1]


_limits: "weakref.WeakKeyDictionary[object, int]" = weakref.WeakKeyDictionary()
_pinned_pools: dict[torch.device, Pool] = {}


def pinned_pool(user: object, limit: int | None, device: torch.device) -> Pool:
    """The device's pool of pinned memory, after recording the `limit` in bytes that `user` asks for.

    The process has one limit: the least that its living users have named. Each device has blocks of its own, since only
    its one stream of copies makes them safe to reuse at once.
    """
    if limit is not None:
        _limits[user] = limit
    _pinned_pools.setdefault(device, Pool(0))
    for each in _pinned_pools.values():
        each.limit, each.family = min(_limits.values(), default=default_limit()), _pinned_pools.values()
    return _pinned_pools[device]
