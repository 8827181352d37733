"""Checksums of tensors, with which tensor- and context-parallel ranks detect that they were given different values."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable

import torch
from torch.distributed.tensor import DTensor

from tracefit.compat import private
from tracefit.executors.collectives import as_bytes
from tracefit.mesh.claims import Near

_EXACT_BYTES, _ROW, _PROJECTIONS = 2**20, 2**10, 4
_LATE = 2  # A GPU's checksums are compared this many passes late, except in the first passes.


class Checksums:
    """Describes each pass's tensors for a handshake.

    After the first passes, a GPU's checksums are reported late, so that the host does not wait for them.
    """

    def __init__(self) -> None:
        self._passes, self._late = 0, deque[list[Callable[[], str]]]()

    def lines(self, tensors: Iterable[tuple[str, torch.Tensor]], are_exact: bool) -> list[str]:
        """The lines of a `Claim` that describe one pass's tensors, and any checksums now due from an earlier pass.

        Unless `are_exact`, floating-point tensors may differ as much as the results of atomic additions do.
        """
        self._passes += 1
        lines, late = [], []
        for path, tensor in tensors:
            subject = f"{path} of the shape {list(tensor.shape)}"
            if isinstance(tensor, DTensor):
                lines.append(subject)
            elif _is_on_host(tensor) or self._passes <= _LATE:
                lines.append(_line(subject, tensor, are_exact)())
            else:
                lines.append(subject)
                late.append(_line(f"in an earlier call, {subject}", tensor, are_exact))
        self._late.append(late)
        return [*lines, *(each() for each in (self._late.popleft() if len(self._late) > _LATE else ()))]


def _is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def _line(subject: str, tensor: torch.Tensor, is_exact: bool) -> Callable[[], str]:
    if is_exact or not (tensor.is_floating_point() and tensor.numel()):
        data = _start_copy_to_host(_summed(tensor))
        return lambda: f"{subject} and the checksum {zlib.crc32(data().numpy().data):08x}"
    sketch, share = _start_copy_to_host(_sketched(tensor)), max(1e-4, 4 * torch.finfo(tensor.dtype).eps)

    def line() -> str:
        norm, *numbers = sketch().nan_to_num(0, 0, 0).tolist()
        found = Near(f"{subject}, the norm {norm:.3g} and the projections {', '.join(f'{x:.2g}' for x in numbers)}")
        found.subject, found.numbers, found.tolerance = subject, [norm, *numbers], share * norm
        return found

    return line


def _start_copy_to_host(small: torch.Tensor) -> Callable[[], torch.Tensor]:
    if small.is_cpu:
        return small.clone().detach
    copy, done = small.to("cpu", non_blocking=True), torch.Event(small.device)
    done.record()

    def arrived() -> torch.Tensor:
        done.synchronize()
        return copy

    return arrived


def checksum(tensor: torch.Tensor) -> int:
    """A CRC-32 of the tensor's contents. It waits for the device."""
    return zlib.crc32(_summed(tensor).cpu().numpy().data)


def _summed(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes to take a checksum of. A large tensor is first summed on its own device, in short rows."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    data = as_bytes(flat.as_strided([flat.numel()], [1]))
    if len(data) <= _EXACT_BYTES:
        return data
    rows, rest = (data.clone() if data.storage_offset() % 8 else data).tensor_split([len(data) // _ROW * _ROW])
    return torch.cat([as_bytes(rows.view(-1, _ROW).view(torch.int64).sum(1)), rest])


def _sketched(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's norm, and its inner products with a few fixed pseudo-random tensors."""
    rows = torch.atleast_2d(tensor.detach()).flatten(0, -2)

    def noise(count: int, start: float) -> torch.Tensor:
        places = torch.arange(count * _PROJECTIONS, dtype=torch.float32, device=rows.device).view(count, -1)
        return (places + start).square().sin()

    with private.without_autocast():
        projections = (rows @ noise(rows.size(1), 1).to(rows.dtype)).float() * noise(len(rows), 0.5)
    return torch.cat([torch.linalg.vector_norm(rows).float()[None], projections.sum(0)])
