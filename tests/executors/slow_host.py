"""The host tier without a GPU: an allocator that rounds as torch's does, and a slow copier that poisons."""

import functools
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch

from tracefit.executors.offload.copier import Copier
from tracefit.executors.offload.pool import Pool
from tracefit.executors.offload.tier import HostTier


class RoundingAllocator:
    reserved = 0

    def __call__(self, size):
        self.reserved += 1 << (size - 1).bit_length()
        return torch.empty(size, dtype=torch.uint8)


class SlowCopier(Copier):
    """Like a stream, it runs its copies later and in order, and keeps no tensor alive.

    Memory that was freed before its copy ran reads as NaN. So does a target until its copy has run.
    """

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self._stream = ThreadPoolExecutor(1)
        self._pageable, self.pool = weakref.WeakSet(), None

    def now(self):
        return self._queue(time.sleep, 0)

    def start(self, target, source, after):
        places = [self._place(each) for each in (target, source)]
        if source.untyped_storage() in self._pageable:  # CUDA has read pageable memory by the time the call returns.
            places[1] = source.clone().detach
        if not self._is_pinned(target):
            self._pageable.add(target.untyped_storage())
            target.fill_(255)
        return self._queue(self._copy, *places)

    def start_add(self, total, term, spare, after):
        storage = weakref.ref(term.untyped_storage())
        own, place = total.detach(), (term.storage_offset(), term.shape, term.stride())

        def add():
            time.sleep(0.002)
            own.add_(torch.nan if storage() is None else own.new_empty(0).set_(storage(), *place))

        return self._queue(add)

    def _queue(self, *job):
        future = self._stream.submit(*job)
        future.wait = future.synchronize = future.result
        return future

    def _is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - slab.data_ptr() < len(slab) for slab in self.pool._slabs)

    def _place(self, tensor):
        for slab in self.pool._slabs:  # Pinned memory stays, whoever has it by then.
            if 0 <= (start := tensor.data_ptr() - slab.data_ptr()) < len(slab):
                return functools.partial(slab.narrow, 0, start, len(tensor))
        storage = weakref.ref(tensor.untyped_storage())
        return lambda: None if storage() is None else torch.empty(0, dtype=torch.uint8).set_(storage())

    def _copy(self, target, source):
        time.sleep(0.002)
        target, source = target(), source()
        target.fill_(255) if source is None else target.copy_(source)


def slow_host_tier(name, folder, device, pool):
    copier = SlowCopier()
    copier.pool = Pool(pool.limit, RoundingAllocator())
    return HostTier(name, copier, copier.pool)
