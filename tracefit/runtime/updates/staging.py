"""Staging: copying offloaded tensors to the device for the length of an update."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch

from tracefit.compat import dtensor
from tracefit.compat.optimizers import repoint
from tracefit.executors.gradients import with_strides_of
from tracefit.executors.offload.tier import Tier, memory_of


class Staging:
    """The device's copies of some tensors that live on a tier.

    Making one starts the copies. Only the `written` tensors are sent back.
    """

    def __init__(self, tier: Tier, written: Sequence[torch.Tensor], read: Sequence[torch.Tensor] = ()) -> None:
        self._tier, self._tensors, self._count = tier, [*written, *read], len(written)
        self._stored = [dtensor.local(each).detach() for each in self._tensors]
        self._copies = [torch.empty_like(each, device=tier.copier.device) for each in self._stored]
        pairs = zip(self._copies, self._stored, strict=True)
        self._arrivals = [tier.start_fetch(memory_of(copy), memory_of(stored)) for copy, stored in pairs]

    def arrived(self) -> "Staging":
        """Wait for the copies to the device, and return this staging."""
        while self._arrivals:
            self._arrivals.pop()()
        return self

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        """A context manager in which each tensor keeps its identity, but uses the memory of its copy on the device."""
        for each, copy in zip(self._tensors, self._copies, strict=True):
            repoint(each, copy)
        try:
            yield
        finally:
            self._copies = [dtensor.local(each).detach() for each in self._tensors]  # An optimizer may assign `.data`.
            for each, stored in zip(self._tensors, self._stored, strict=True):
                repoint(each, stored)

    def send(self) -> Callable[[], None]:
        """Start to copy the written tensors back. The returned function waits, and then frees the device's memory."""
        pairs = zip(self._stored[: self._count], self._copies, strict=False)
        departures = [self._tier.start_store(memory_of(x), memory_of(with_strides_of(x, copy))) for x, copy in pairs]
        self._copies = []

        def finish() -> None:
            while departures:
                departures.pop()()

        return finish
