"""Block formats for quantized weights, in which each value is an entry of a table times the scale of its block.

A packed weight is a uint8 tensor with the weight's leading dimensions. Its last dimension is a row of blocks, and each
block has its codes and then its scale. So any rows can be sharded, gathered or offloaded like those of another tensor.
"""

import copy
import functools
import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from tracefit.errors import TracefitError

NF4, INT8, MXFP4, FLOAT8 = "nf4", "int8", "mxfp4", "float8"
TARGETS = NF4, INT8  # The formats that values can be rounded to. The others only come from checkpoints.
TARGET_BLOCK = 64
# The quantiles of a normal distribution that QLoRA's paper defines, as bitsandbytes has them.
_NORMAL = """-1 -0.6961928009986877 -0.5250730514526367 -0.39491748809814453 -0.28444138169288635 -0.18477343022823334
-0.09105003625154495 0 0.07958029955625534 0.16093020141124725 0.24611230194568634 0.33791524171829224
0.44070982933044434 0.5626170039176941 0.7229568362236023 1"""
_E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
_CHUNK_VALUES = {"cpu": 2**18, "cuda": 2**25}  # So many are converted at a time by torch's own ops.
_BYTES_PER_VALUE = 14  # In the temporaries of such a chunk.
_HAS_TRITON = importlib.util.find_spec("triton") is not None


@functools.cache
def table_of(format: str, device: torch.device) -> torch.Tensor:
    """The float32 value of each code, before it is scaled."""
    codes = torch.arange(256, device="cpu")
    if format == FLOAT8:
        return codes.to(torch.uint8).view(torch.float8_e4m3fn).float().to(device)
    if format == INT8:
        return (codes - 127).clamp(max=127).float().div(127).to(device)
    values = [*map(float, _NORMAL.split())] if format == NF4 else [*_E2M1, *(-each for each in _E2M1)]
    return torch.tensor(values, dtype=torch.float32, device=device)


class Packing(NamedTuple):
    """How one weight is stored: its format, the values in a block, and the dtype and length of its unpacked rows.

    Of two 4-bit codes in a byte, the first is in the upper half.
    """

    format: str
    block: int
    dtype: torch.dtype
    width: int

    @property
    def is_transposed(self) -> bool:
        """Whether the stored rows are the weight's columns, as they are in gpt-oss's files."""
        return self.format == MXFP4

    @property
    def code_bytes(self) -> int:
        """The bytes of one block's codes."""
        return self.block // 2 if self.format in (NF4, MXFP4) else self.block

    @property
    def scale_bytes(self) -> int:
        """The bytes of a scale, which is an exponent, a bfloat16 or a float32.

        The largest of some bfloat16 values is one itself, so it loses nothing in two bytes.
        """
        return 1 if self.format == MXFP4 else 2 if self.format in TARGETS and self.dtype is torch.bfloat16 else 4

    @property
    def block_bytes(self) -> int:
        """The bytes of one block with its scale."""
        return self.code_bytes + self.scale_bytes

    def in_stored_order(self, entries: Sequence[Any]) -> tuple[Any, ...]:
        """Something for each dimension of the weight, in the order of the packed tensor's. It is its own inverse."""
        return (*entries[:-2], entries[-1], entries[-2]) if self.is_transposed else tuple(entries)

    def packed_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape in which a weight of this shape, or a shard of it, is stored."""
        *outer, width = self.in_stored_order(shape)
        return *outer, -(-width // self.block) * self.block_bytes

    def weight_shape(self, packed: Sequence[int]) -> tuple[int, ...]:
        """The inverse of `packed_shape`."""
        return self.in_stored_order((*packed[:-1], min(self.width, packed[-1] // self.block_bytes * self.block)))

    def can_shard(self, ndim: int, dim: int, ranks: int) -> bool:
        """Whether even shards of the packed tensor along `dim` hold the same shards of the weight."""
        return not self.is_transposed and (dim < ndim - 1 or self.width % (self.block * ranks) == 0)

    def pack(self, weight: torch.Tensor) -> torch.Tensor:
        """Round a weight, or a shard of it, to one of the `TARGETS`. No block depends on another."""
        packed = weight.new_empty(self.packed_shape(weight.shape), dtype=torch.uint8)
        table = table_of(self.format, weight.device)
        bounds = (table[:-1] + table[1:]) / 2
        for values, target in _chunks(weight.detach(), packed):
            blocks = F.pad(values.float(), (0, -values.size(1) % self.block)).unflatten(1, (-1, self.block))
            scales = blocks.abs().amax(2, keepdim=True)
            codes = torch.bucketize(blocks * (1 / scales.clamp(min=1e-38)), bounds, out_int32=True).to(torch.uint8)
            codes = codes if self.code_bytes == self.block else codes[..., ::2] * 16 + codes[..., 1::2]
            target.copy_(self.rows_of(codes, scales.bfloat16() if self.scale_bytes == 2 else scales))
        return packed

    def rows_of(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Packed rows, from codes of the shape [..., blocks, bytes] and scales of the shape [..., blocks, 1]."""
        return torch.cat(
            [codes, scales.reshape(-1).view(torch.uint8).view(*scales.shape[:-1], scales.itemsize)], -1
        ).flatten(-2)

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        """The values of a packed weight or shard. They are contiguous, or the transpose of a contiguous tensor."""
        rows = self.unpack_rows(packed)
        return rows.mT if self.is_transposed else rows

    def unpack_rows(self, packed: torch.Tensor) -> torch.Tensor:
        """The values of the stored rows, in a contiguous tensor. `packed` may be a slice with whole blocks."""
        rows = packed.new_empty(self.in_stored_order(self.weight_shape(packed.shape)), dtype=self.dtype)
        table = table_of(self.format, packed.device)
        if packed.is_cuda and _HAS_TRITON and rows.numel():
            from tracefit.executors.quantized.kernel import unpack_into

            unpack_into(rows, packed, table, self.block, self.code_bytes, self.scale_bytes)
            return rows
        for target, source in _chunks(rows, packed):
            codes, scales = source.unflatten(1, (-1, self.block_bytes)).split([self.code_bytes, self.scale_bytes], 2)
            codes = codes if self.code_bytes == self.block else torch.stack([codes >> 4, codes & 15], 3).flatten(2)
            values = table.index_select(0, codes.int().flatten()).view(codes.shape).mul_(self._scales(scales))
            target.copy_(values.flatten(1)[:, : target.size(1)])
        return rows

    def _scales(self, stored: torch.Tensor) -> torch.Tensor:
        if self.scale_bytes == 1:
            return (stored.int() << 23).clamp_(min=1 << 22).view(torch.float32)
        own = torch.empty(stored.shape, dtype=torch.uint8, device=stored.device).copy_(stored)
        return own.view(torch.bfloat16 if self.scale_bytes == 2 else torch.float32)

    def scratch_bytes(self, values: int, device_type: str) -> int:
        """The bytes that unpacking so many values needs beside its result."""
        if device_type == "cuda" and _HAS_TRITON:
            return 2**10
        rows = max(1, min(values, _CHUNK_VALUES.get(device_type, _CHUNK_VALUES["cpu"])) // self.width)
        return 2**11 + _BYTES_PER_VALUE * rows * -(-self.width // self.block) * self.block


def _chunks(values: torch.Tensor, packed: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Views of the same few rows of both tensors, as matrices."""
    step = max(1, _CHUNK_VALUES.get(values.device.type, _CHUNK_VALUES["cpu"]) // max(1, values.size(-1)))
    if values.dim() == 2 or (values.is_contiguous() and packed.is_contiguous()):
        yield from zip(values.flatten(0, -2).split(step), packed.flatten(0, -2).split(step), strict=True)
    else:
        for pair in zip(values, packed, strict=True):
            yield from _chunks(*pair)


class PackedWeight(nn.Parameter):
    """A frozen parameter that holds packed bytes. Unlike another parameter, a copy keeps its attributes."""

    packing: Packing

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        result = super().__deepcopy__(memo)
        vars(result).update(copy.deepcopy(vars(self), memo))
        return result

    def requires_grad_(self, requires_grad: bool = True) -> "PackedWeight":
        """Raise unless the weight is to stay frozen."""
        if requires_grad:
            raise TracefitError(
                "A quantized weight cannot be trained. Add adapters and `modules_to_save` before thunder.jit, or name "
                "its module in Quantize(skip=...)."
            )
        return self


def packing_of(tensor: object) -> Packing | None:
    """How a parameter is packed, or None if it holds its values themselves."""
    packing = getattr(tensor, "packing", None) if getattr(tensor, "dtype", None) is torch.uint8 else None
    return packing if isinstance(packing, Packing) else None


def as_weight(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or if it is packed, a meta tensor with the shape, dtype and strides that the model computes with."""
    if (packing := packing_of(tensor)) is None:
        return tensor
    order = packing.in_stored_order(range(tensor.dim()))
    return torch.empty_permuted(packing.weight_shape(tensor.shape), order, dtype=packing.dtype, device="meta")
