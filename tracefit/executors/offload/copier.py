"""Copies between a device and the host, on a stream beside the one that computes."""

from typing import Any, Protocol

import torch


class Copy(Protocol):
    def wait(self) -> None:
        """What is computed from now on comes after the copy."""

    def synchronize(self) -> None:
        """The calling thread waits for it."""


class _Done:
    def wait(self) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Copier:
    """On the CPU, where a copy is done when it returns."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def now(self) -> Any:
        """Marks the computation that has been queued so far."""
        return None

    def start(self, target: torch.Tensor, source: torch.Tensor, after: Any) -> Copy:
        target.copy_(source)
        return _Done()


class _CudaCopy:
    def __init__(self, event: Any, device: torch.device) -> None:
        self._event, self._device = event, device

    def wait(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._event)

    def synchronize(self) -> None:
        self._event.synchronize()


class _CudaCopier(Copier):
    """Device tensors are allocated and freed on the computing stream, which waits first: none needs `record_stream`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)

    def now(self) -> Any:
        return torch.cuda.current_stream(self.device).record_event()

    def start(self, target: torch.Tensor, source: torch.Tensor, after: Any) -> Copy:
        self._stream.wait_event(after)
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return _CudaCopy(self._stream.record_event(), self.device)


def copier_for(device: torch.device) -> Copier:
    return _CudaCopier(device) if device.type == "cuda" else Copier(device)
