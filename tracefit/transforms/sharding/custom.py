"""The public protocol of `FSDP(gather=...)`, and the float8 gather."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import torch

from tracefit.errors import TracefitError


class Gather(ABC):
    """The base class for a custom format in which `FSDP` all-gathers chosen weights, such as a quantized one.

        class HalfGather(tracefit.Gather):
            def encode(self, shard):
                return [shard.half()]

            def decode(self, pieces, dtype):
                return pieces[0].to(dtype)

        model = thunder.jit(model, transforms=[FSDP(gather=HalfGather())])

    The model computes with the decoded weights, and their gradients pass straight through to the master shards.
    `encode` and `decode` run again for the backward pass, so they must give the same results each time.
    """

    def applies_to(self, name: str, parameter: torch.Tensor) -> bool:
        """Whether to encode this parameter. By default, those of two or more dimensions are encoded.

        `parameter` is on the meta device, and has the unsharded shape.
        """
        return parameter.dim() > 1

    @abstractmethod
    def encode(self, shard: torch.Tensor) -> Sequence[torch.Tensor]:
        """The tensors to send for this rank's rows. `shard` is padded with zero rows, so all ranks have as many."""

    @abstractmethod
    def decode(self, pieces: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        """The rows of all ranks, from their `pieces` joined along the first dimension.

        `dtype` is the one in which the model computes.
        """


class Float8Gather(Gather):
    """A `Gather` that sends matrices as `float8_e4m3fn`, with a float32 scale for each row.

        model = thunder.jit(model, transforms=[FSDP(gather=Float8Gather("*.mlp.*"))])

    Args:
        names: A glob on parameter names, or several. By default, all matrices are sent in float8.
    """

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
