"""What a place for offloaded tensors must do, and the one in the host's memory."""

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
    """Itself, if its memory holds just its values, in whatever order."""
    tensor = tensor.resolve_conj().resolve_neg()
    is_dense = tensor.is_contiguous() or tensor.stride() == torch.empty_like(tensor, device="meta").stride()
    return tensor if is_dense else tensor.clone()


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a dense tensor."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


class TierName(Named):
    """A tier, as a trace knows it. The `Tier` of the same name takes its place when the trace runs."""

    def __init__(self, name: str, folder: Path | None) -> None:
        super().__init__(name)
        self.is_disk, self.description = folder is not None, str(folder or "host memory")


class Tier(Channel, ABC):
    """Each `start_` method takes flat bytes, and returns the function that waits. The caller holds them until then."""

    def __init__(self, name: str, copier: Copier, pool: Pool, folder: Path | None = None) -> None:
        super().__init__(name)
        self.copier, self.pool, self.in_trace = copier, pool, TierName(name, folder)
        self._homes = pool  # For what stays from step to step.
        self._last_store: Event | None = None

    @abstractmethod
    def start_out(self, source: torch.Tensor) -> Callable[[], Any]:
        """The result stands for the copy, which lives as long as it does."""

    @abstractmethod
    def start_in(self, target: torch.Tensor, stored: Any) -> Callable[[], None]: ...

    @abstractmethod
    def start_store(self, relocated: torch.Tensor, source: torch.Tensor) -> Callable[[], None]:
        """The host may read `relocated` only after `synchronize`."""

    @abstractmethod
    def start_add(self, relocated: torch.Tensor, term: torch.Tensor) -> Callable[[], None]:
        """Like `start_store`, for two tensors of one shape, dtype and layout."""

    def blank_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """An ordinary CPU tensor with the strides of a dense one, whose memory is the tier's."""
        return self._homes.take(tensor.nbytes).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    def relocate(self, shard: torch.Tensor) -> torch.Tensor:
        """The same, with its values."""
        relocated = self.blank_like(shard := dense(shard.detach()))
        self._fill(memory_of(relocated), memory_of(shard))
        return relocated

    def reserve(self, size: int) -> torch.Tensor | None:
        """Takes the room for a tensor of so many bytes, which is to be housed as soon as the result has gone."""
        return None

    def _fill(self, relocated: torch.Tensor, data: torch.Tensor) -> None:
        self.copier.now().synchronize()  # A copy from the block's last tenant may still be queued.
        relocated.copy_(data)

    def start_fetch(self, target: torch.Tensor, relocated: torch.Tensor) -> Callable[[], None]:
        # The host waits too, because an optimizer on the CPU may write to the weight next.
        return self.copier.start(target, relocated, self.copier.now()).synchronize

    def maps(self, tensor: torch.Tensor) -> bool:
        """Whether its memory is the tier's."""
        return self._homes.owns(tensor)

    def release(self, relocated: torch.Tensor) -> None:
        """The host has worked on it, and will not for a while."""

    def synchronize(self) -> None:
        if self._last_store is not None:
            self._last_store.synchronize()
            self._last_store = None


class HostTier(Tier):
    """All copies run in order on one stream, so a block of the pool can be reused as soon as it is let go."""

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
