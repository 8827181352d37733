"""Copies between a device and the host, on a stream beside the one that computes."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Protocol

import torch


class Event(Protocol):
    """The end of a copy, or of some computation."""

    def wait(self) -> None:
        """Make all computation that is queued from now on wait for the event."""

    def synchronize(self) -> None:
        """Block the calling thread until the event has happened."""


class _Done:
    """An event that has already happened."""

    def wait(self) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Copier:
    """The interface for asynchronous copies, and its form on the CPU, where a copy is done when it returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def now(self) -> Event:
        """An event that marks the computation that has been queued so far, and the copies that it waits for."""
        return _Done()

    def start(self, target: torch.Tensor, source: torch.Tensor, after: Event) -> Event:
        """Start to copy `source` into `target` once `after` has happened. Return the event of the copy's end."""
        target.copy_(source)
        return _Done()

    def start_add(self, total: torch.Tensor, term: torch.Tensor, spare: torch.Tensor, after: Event) -> Event:
        """Start to add `term` to a `total` on the host. `spare` is a buffer like `term`, on the device."""
        after.wait()
        total.add_(term)
        return _Done()


class _CudaEvent:
    """An `Event` that wraps a recorded CUDA event."""

    def __init__(self, event: Any, device: torch.device) -> None:
        self._event, self._device = event, device

    def wait(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._event)

    def synchronize(self) -> None:
        self._event.synchronize()


class _CudaCopier(Copier):
    """A `Copier` that runs its copies on a CUDA stream of its own.

    Device tensors are allocated and freed on the computing stream, which waits first: none needs `record_stream`.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)

    def now(self) -> Event:
        return _CudaEvent(torch.cuda.current_stream(self.device).record_event(), self.device)

    def start(self, target: torch.Tensor, source: torch.Tensor, after: Event) -> Event:
        with self._beside(after):
            target.copy_(source, non_blocking=True)
            return self.now()

    def start_add(self, total: torch.Tensor, term: torch.Tensor, spare: torch.Tensor, after: Event) -> Event:
        with self._beside(after):
            total.copy_(spare.copy_(total, non_blocking=True).add_(term), non_blocking=True)
            return self.now()

    @contextlib.contextmanager
    def _beside(self, after: Event) -> Iterator[None]:
        # A background thread starts on GPU 0. Going back to that GPU's stream would open a context there.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            after.wait()
            yield


@functools.cache
def copier_for(device: torch.device) -> Copier:
    """The device's one `Copier`. All tiers of a device share its stream, as they share its pinned memory."""
    return _CudaCopier(device) if device.type == "cuda" else Copier(torch.device("cpu"))
