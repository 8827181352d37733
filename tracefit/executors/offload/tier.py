"""Tiers, which are the places that hold offloaded tensors: their interface, and the tier in the host's memory."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tracefit.executors.channels import Channel
from tracefit.executors.offload.copier import Copier, Event
from tracefit.executors.offload.pool import Pool
from tracefit.executors.symbols import Named

HOST = "host"  # The name of the tier in the host's memory.


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if its memory holds just its values, in whatever order, or else a copy that does."""
    tensor = tensor.resolve_conj().resolve_neg()
    is_dense = tensor.is_contiguous() or tensor.stride() == torch.empty_like(tensor, device="meta").stride()
    return tensor if is_dense else tensor.clone()


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """A flat uint8 view of a dense tensor's memory."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


class TierName(Named):
    """A trace's placeholder for a tier. The `Tier` of the same name replaces it when the trace runs."""

    def __init__(self, name: str, folder: Path | None) -> None:
        super().__init__(name)
        self.is_disk, self.description = folder is not None, str(folder or "host memory")


class Tier(Channel, ABC):
    """A place off the device that holds tensors: saved ones within a step, and relocated ones from step to step.

    Each `start_` method takes flat bytes, and returns the function that waits. The caller holds the bytes until then.
    """

    def __init__(self, name: str, copier: Copier, pool: Pool, folder: Path | None = None) -> None:
        super().__init__(name)
        self.copier, self.pool, self.in_trace = copier, pool, TierName(name, folder)
        self._resident_pool = pool  # For what stays from step to step.
        self._last_store: Event | None = None

    @abstractmethod
    def start_out(self, source: torch.Tensor) -> Callable[[], Any]:
        """Start to copy `source` to the tier. Waiting gives a handle, and the copy lives as long as that does."""

    @abstractmethod
    def start_in(self, target: torch.Tensor, stored: Any) -> Callable[[], None]:
        """Start to copy back into `target` the bytes that `start_out` has `stored`."""

    @abstractmethod
    def start_store(self, relocated: torch.Tensor, source: torch.Tensor) -> Callable[[], None]:
        """Start to overwrite `relocated`, in the tier's memory, with `source`.

        The host may read `relocated` only after `synchronize`.
        """

    @abstractmethod
    def start_add(self, relocated: torch.Tensor, term: torch.Tensor) -> Callable[[], None]:
        """Start to add `term` to `relocated`, as `start_store` writes. Both have one shape, dtype and layout."""

    def blank_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """An uninitialised CPU tensor in the tier's memory, with the sizes and strides of a dense `tensor`."""
        return self._resident_pool.take(tensor.nbytes).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    def relocate(self, shard: torch.Tensor) -> torch.Tensor:
        """A copy of the shard, as an ordinary CPU tensor in the tier's memory."""
        relocated = self.blank_like(shard := dense(shard.detach()))
        self._fill(memory_of(relocated), memory_of(shard))
        return relocated

    def reserve(self, size: int) -> torch.Tensor | None:
        """Reserve space for a tensor of `size` bytes, which is to be stored as soon as the result is dropped.

        A tier that needs no reservation returns None.
        """
        return None

    def _fill(self, relocated: torch.Tensor, data: torch.Tensor) -> None:
        self.copier.now().synchronize()  # A copy from the block's previous user may still be queued.
        relocated.copy_(data)

    def start_fetch(self, target: torch.Tensor, relocated: torch.Tensor) -> Callable[[], None]:
        """Start to copy a `relocated` tensor into `target`, on the device."""
        # The host waits too, because an optimizer on the CPU may write to the weight next.
        return self.copier.start(target, relocated, self.copier.now()).synchronize

    def maps(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is stored in the tier's memory."""
        return self._resident_pool.owns(tensor)

    def release(self, relocated: torch.Tensor) -> None:
        """Tell the tier that the host has worked on this tensor and will not for a while, so its pages may go."""

    def synchronize(self) -> None:
        """Block until the host may read all that `start_store` and `start_add` have written."""
        if self._last_store is not None:
            self._last_store.synchronize()
            self._last_store = None


class HostTier(Tier):
    """The tier in the host's memory, which it takes from a `Pool`.

    All copies run in order on one stream, so a block of the pool can be reused as soon as it is released.
    """

    def start_out(self, source: torch.Tensor) -> Callable[[], Any]:
        host = self.pool.take(len(source))
        copy = self.copier.start(host, source, self.copier.now())

        def finish() -> torch.Tensor:
            copy.wait()
            return host

        return finish

    def start_in(self, target: torch.Tensor, stored: Any) -> Callable[[], None]:
        return self.copier.start(target, stored, self.copier.now()).wait

    def start_store(self, relocated: torch.Tensor, source: torch.Tensor) -> Callable[[], None]:
        return self._stored(self.copier.start(relocated, source, self.copier.now()), source)

    def start_add(self, relocated: torch.Tensor, term: torch.Tensor) -> Callable[[], None]:
        spare = term if term.is_cpu else torch.empty_like(term)
        return self._stored(self.copier.start_add(relocated, term, spare, self.copier.now()), term, spare)

    def _stored(self, copy: Event, *held: torch.Tensor) -> Callable[[], None]:
        self._last_store = copy
        return functools.partial(lambda *_: copy.wait(), *held)
