"""Counting the bytes of live CPU tensors. `Peak` does not see what a kernel frees before it returns."""

import gc
import itertools
import weakref

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_frozen = weakref.WeakValueDictionary()


def freeze():
    """Spare later counts the walk through all that exists now. Its tensors still count."""
    _frozen.update(_live_storages())
    gc.freeze()


def _is_real(value):
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu and value.layout is torch.strided


def _live_storages():
    while gc.collect():  # A finalizer may drop the last reference to another cycle.
        pass
    tensors = [value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
    tensors += [each.grad for each in tensors if type(each) in (torch.nn.Parameter, DTensor) and each.is_leaf]
    tensors += [each._local_tensor for each in tensors if type(each) is DTensor]
    storages = (*_frozen.values(), *(each.untyped_storage() for each in tensors if _is_real(each)))
    return {id(storage): storage for storage in storages}


def live_bytes():
    """Of the tensors that Python can reach."""
    return sum(storage.nbytes() for storage in _live_storages().values())


def allocated_bytes():
    """The same, without those whose memory is not torch's, such as a mapped file's."""
    return sum(storage.nbytes() for storage in _live_storages().values() if storage.resizable())


class Peak(TorchDispatchMode):
    """`bytes` is the most that were live at once in the block, `start` and `now` those at its start and at present."""

    def __enter__(self):
        self._storages = {}
        self.now = 0
        for storage in _live_storages().values():
            self._count(storage)
        self.bytes = self.start = self.now
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = func(*args, **kwargs or {})
        for tensor in filter(_is_real, tree_leaves(result)):
            self._count(tensor.untyped_storage())
        self.bytes = max(self.bytes, self.now)
        return result

    def _count(self, storage):
        key, size = id(storage), storage.nbytes()

        def release(_):
            self.now -= size
            del self._storages[key]

        if key not in self._storages:
            self._storages[key] = weakref.ref(storage, release)
            self.now += size


def allocator_peak(step):
    """The most bytes that `step()` has allocated at once. This sees kernels and compiled code, but only one thread."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step()
    events = (each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]")
    return max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))
