"""Counting what a user's code allocates, for the code that a trace does not spell out."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from tracefit.compat.allocator import cpu_widens_matmuls
from tracefit.compat.private import TorchDispatchMode
from tracefit.trees import leaves_in

_MATMULS = {"aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::baddbmm", "aten::baddbmm_"}


def is_matmul(overload: Any) -> bool:
    """Whether an op that a dispatch mode sees multiplies dense matrices."""
    return overload._schema.name in _MATMULS


class Meter(TorchDispatchMode):
    """A dispatch mode that measures the memory and the work of the ops that run under it.

    `size` gives the bytes that a new tensor counts for. `now` and `peak` are the bytes of the storages that the ops
    have allocated, and `moved` counts all bytes that they read and write. For code that runs `on_cpu`, `peak` also
    counts the hidden buffer of a matmul.
    """

    def __init__(self, size: Callable[[torch.Tensor], int], on_cpu: bool = False) -> None:
        super().__init__()
        self.now = self.peak = self.moved = self.ops = self.operands = 0
        self.overloads: set[Any] = set()
        self._size, self._on_cpu = size, on_cpu
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = leaves_in(torch.Tensor, (args, kwargs))
        self._storages.update(each.untyped_storage() for each in given)
        self.overloads.add(func)
        result = func(*args, **kwargs or {})
        if not func.is_view:
            pairs = zip(args, func._schema.arguments, strict=False)
            written = leaves_in(torch.Tensor, [arg for arg, each in pairs if each.is_write] or result)
            self.moved += sum(map(self._size, (*given, *written)))
            self.ops, self.operands = self.ops + 1, self.operands + len(given)
        for tensor in leaves_in(torch.Tensor, result):
            if tensor.untyped_storage() not in self._storages:
                self._storages.add(tensor.untyped_storage())
                self._change(self._size(tensor))
                weakref.finalize(tensor.untyped_storage(), self._change, -self._size(tensor))
        if self._on_cpu and is_matmul(func) and cpu_widens_matmuls(result.dtype):
            self.peak = max(self.peak, self.now + self._size(result) * 4 // result.itemsize)
        return result

    def _change(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)
