"""The public protocol of `FSDP(gather=...)`, and the float8 gather."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import torch

from tracefit.errors import TracefitError


class Gather(ABC):
    """How chosen weights travel. Their gradients pass straight through to the master shards.

    `encode` and `decode` run again for the backward pass, so they must give the same results each time.
    """

    def applies_to(self, name: str, parameter: torch.Tensor) -> bool:
        """`parameter` is on the meta device, with the whole shape. By default, matrices and larger are chosen."""
        return parameter.dim() > 1

    @abstractmethod
    def encode(self, shard: torch.Tensor) -> Sequence[torch.Tensor]:
        """The pieces to send for a rank's rows. Rows of zeros are added to `shard`, so all ranks have equally many."""

    @abstractmethod
    def decode(self, pieces: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        """The rows of all ranks, from their pieces joined along the first dimension. The model computes in `dtype`."""


class Float8Gather(Gather):
    """Send matrices as `float8_e4m3fn`, with a float32 scale for each row. `names` is a glob, or several."""

    def __init__(self, names: str | Iterable[str] = "*") -> None:
        self.names = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
        if not all(isinstance(glob, str) for glob in self.names):
            raise TracefitError(f'Float8Gather takes globs on parameter names, such as "*.mlp.*", not {names!r}.')

    def applies_to(self, name: str, parameter: torch.Tensor) -> bool:
        return super().applies_to(name, parameter) and any(fnmatchcase(name, glob) for glob in self.names)

    def encode(self, shard: torch.Tensor) -> Sequence[torch.Tensor]:
        rows = shard.flatten(1).float()
        scales = rows.abs().amax(1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        scales = scales.clamp(min=torch.finfo(torch.float32).tiny)
        return (rows / scales).to(torch.float8_e4m3fn).view(shard.shape), scales

    def decode(self, pieces: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        values, scales = pieces
        return values.flatten(1).float().mul_(scales).view(values.shape).to(dtype)
