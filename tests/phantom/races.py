"""Finding accesses to the same bytes that nothing puts in order.

The driver keeps the clocks (`driver/races.cpp`), and sees copies and collectives by itself. This file tells it what
kernels read and write, and what the host does with pinned memory.
"""

import contextlib
import ctypes
import os
from pathlib import Path
from unittest import mock

import numpy
import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests import phantom
from tests.phantom.memory import driver, named_arguments, tensors, written_by


def _extent(tensor):
    """The bytes from its first element to its last."""
    steps = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t((1 + steps) * tensor.element_size())


def note_kernel(name, read, written):
    """It runs on the current stream."""
    for is_write, own in enumerate((read, written)):
        for each in own:
            if each.is_cuda and each.numel():
                stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(each.device.index))
                driver.phantom_kernel_access(stream, *_extent(each), is_write, name.encode())


class _HostOps(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        named = named_arguments(op, args, kwargs or {})
        given = tensors([*named.values()])
        is_blind = op.is_view or any(word in op.__name__ for word in ("empty", "set_", "_like", "is_pinned"))
        if not is_blind and all(each.is_cpu for each in given):
            for is_write, own in enumerate((given, written_by(op, named))):
                for each in own:
                    if type(each) in (torch.Tensor, torch.nn.Parameter) and each.numel():
                        driver.phantom_host_access(*_extent(each), is_write, str(op).encode())
        return op(*args, **kwargs or {})


def _watched(name, is_write):
    usual = getattr(os, name)

    def call(file, data, *args):
        for each in data if isinstance(data, list) else [data]:
            array = numpy.frombuffer(each, numpy.uint8)
            place = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
            driver.phantom_host_access(*place, is_write, f"os.{name}".encode())
        return usual(file, data, *args)

    return mock.patch.object(os, name, call)


@contextlib.contextmanager
def watching_the_host():
    """In the block, CPU ops and files' reads and writes count too. Without the phantom's values it does nothing."""
    with contextlib.ExitStack() as stack:
        if phantom.HAS_VALUES:
            for each in (_HostOps(), _watched("preadv", True), _watched("pwrite", False)):
                stack.enter_context(each)
        yield


def take_races():
    """Those of this process since the last call. The launcher fails for any that are left."""
    if not phantom.HAS_VALUES or not (path := Path(os.environ["PHANTOM_SCRATCH"], f"races-{os.getpid()}")).exists():
        return []
    found = path.read_text().splitlines()
    path.unlink()
    return found


def assert_no_races():
    found = take_races()
    assert not found, "\n".join(["These accesses are not ordered:", *[*dict.fromkeys(found)][:10]])
