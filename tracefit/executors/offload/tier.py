"""What a place for offloaded tensors must do, and the one in the host's memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tracefit.executors.channels import Channel
from tracefit.executors.offload.copier import Copier
from tracefit.executors.offload.pinned import PinnedPool
from tracefit.executors.symbols import Named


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

    def __init__(self, name: str, copier: Copier, pool: PinnedPool, folder: Path | None = None) -> None:
        super().__init__(name)
        self.copier, self.pool, self.in_trace = copier, pool, TierName(name, folder)

    @abstractmethod
    def start_out(self, source: torch.Tensor) -> Callable[[], Any]:
        """The result stands for the copy, which lives as long as it does."""

    @abstractmethod
    def start_in(self, target: torch.Tensor, stored: Any) -> Callable[[], None]: ...

    @abstractmethod
    def _house(self, data: torch.Tensor) -> torch.Tensor: ...

    def house(self, shard: torch.Tensor) -> torch.Tensor:
        """An ordinary CPU tensor with these values and strides, whose memory is the tier's."""
        shard = dense(shard)
        return self._house(memory_of(shard)).view(shard.dtype).as_strided(shard.shape, shard.stride())

    def start_fetch(self, target: torch.Tensor, housed: torch.Tensor) -> Callable[[], None]:
        # The host waits too, because an optimizer on the CPU may write to the weight next.
        return self.copier.start(target, housed, self.copier.now()).synchronize

    def maps(self, tensor: torch.Tensor) -> bool:
        """Whether it is a CPU tensor that takes no memory, because a file holds it."""
        return False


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

    def _house(self, data: torch.Tensor) -> torch.Tensor:
        return self.pool.take(len(data)).copy_(data)
