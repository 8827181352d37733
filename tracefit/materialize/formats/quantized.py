"""Checkpoints whose weights are stored quantized: gpt-oss's MXFP4, float8 with block scales, and tracefit's own.

Each such weight becomes one `Stored` with the weight's name and shape. Its values can be read like any other's, and
`as_packed` gives its bytes instead.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from tracefit.executors.quantized.formats import FLOAT8, MXFP4, Packing
from tracefit.materialize.formats.stored import Piece, Stored
from tracefit.mesh.shards import Box

_CHUNK_VALUES = 2**22
_MX_BLOCK, _USUAL_BLOCK = 32, 128
BlockSize = Callable[[], Sequence[int] | None]


@dataclasses.dataclass(frozen=True)
class _Rows:
    """A `Readable` that fills a uint8 target with packed rows, and any other with their values.

    `read` gives the whole packed rows in a box of the leading dimensions.
    """

    packing: Packing
    read: Callable[[Box], torch.Tensor]

    def read_into(self, target: torch.Tensor, corner: Sequence[int]) -> None:
        is_packed = target.dtype is torch.uint8
        if not is_packed and self.packing.is_transposed:
            target, corner = target.mT, self.packing.in_stored_order(corner)
        outer, *inner = (range(x, x + size) for x, size in zip(corner[:-1], target.shape, strict=False))
        step = max(1, _CHUNK_VALUES // (math.prod(map(len, inner)) * self.packing.width))
        for start in range(0, len(outer), step):
            rows = self.read((outer[start : start + step], *inner))
            rows = rows if is_packed else self.packing.unpack_rows(rows)
            target[start : start + step] = rows.narrow(-1, corner[-1], target.size(-1))


def _joined(key: str, packing: Packing, outer: Sequence[int], parts: Sequence[Stored], read: Any) -> Stored:
    shape = packing.in_stored_order((*outer, packing.width))

    @functools.cache
    def locate() -> _Rows:
        for each in parts:
            each.check(None)
        return _Rows(packing, read)

    return Stored(parts[0].path, key, packing.dtype, shape, [Piece((0,) * len(shape), shape, locate, packing)])


def _read_rows(stored: Stored, box: Box, dtype: torch.dtype | None = None) -> torch.Tensor:
    return stored.read((*box, *map(range, stored.shape[len(box) :])), dtype or stored.dtype, "cpu")


def from_packed(stored: Stored, packing: Packing) -> Stored:
    """The weight whose packed bytes are `stored`, as `tracefit.save` writes them."""
    return _joined(stored.key, packing, stored.shape[:-1], [stored], functools.partial(_read_rows, stored))


def _from_mxfp4(key: str, blocks: Stored, scales: Stored) -> Stored:
    is_bytes = blocks.dtype == scales.dtype == torch.uint8
    if not (is_bytes and len(scales.shape) == 3 and blocks.shape == (*scales.shape, _MX_BLOCK // 2)):
        return Stored(blocks.path, key, fault=f"is not MXFP4: its blocks do not go with {scales.key}")
    packing = Packing(MXFP4, _MX_BLOCK, torch.float32, scales.shape[-1] * _MX_BLOCK)

    def read(box: Box) -> torch.Tensor:
        codes = _read_rows(blocks, box)
        return packing.rows_of(codes << 4 | codes >> 4, _read_rows(scales, box)[..., None])

    return _joined(key, packing, scales.shape[:-1], [blocks, scales], read)


def _from_float8(codes: Stored, scales: Stored, asked: Sequence[int] | None) -> Stored:
    """Each row gets a copy of its blocks' scales, so that it can be sharded alone."""
    grid = scales.shape[-2:] if len(scales.shape) == len(codes.shape) else (1, 1)
    is_single = math.prod(scales.shape) == 1
    even = [size // max(1, count) or 1 for size, count in zip(codes.shape[-2:], grid, strict=True)]
    candidates = (each for each in (asked, even, (_USUAL_BLOCK,) * 2) if each)
    size = next(
        (x for x in candidates if tuple(-(-n // m) for n, m in zip(codes.shape[-2:], x, strict=True)) == grid), None
    )
    if size is None or not (is_single or scales.shape == (*codes.shape[:-2], *grid)):
        return Stored(codes.path, codes.key, fault=f"has a shape that does not go with that of {scales.key}")
    block = _USUAL_BLOCK if grid[1] == 1 else math.gcd(size[1], _USUAL_BLOCK)
    packing = Packing(FLOAT8, block, torch.float32, width := codes.shape[-1])

    def read(box: Box) -> torch.Tensor:
        own = scales.read(None, scales.dtype, "cpu") if is_single else _read_rows(scales, box[:-1])
        own = (own.float() - 127).exp2() if scales.dtype is torch.uint8 else own.float()
        own = own.reshape(1, 1).expand(*map(len, box[:-1]), 1, 1) if is_single else own
        rows = torch.arange(box[-1].start, box[-1].stop, device="cpu") // size[0]
        columns = torch.arange(0, width, block, device="cpu") // size[1]
        padded = torch.nn.functional.pad(_read_rows(codes, box).view(torch.uint8), (0, -width % block))
        return packing.rows_of(padded.unflatten(-1, (-1, block)), own[..., rows, :][..., columns, None])

    return _joined(codes.key, packing, codes.shape[:-1], [codes, scales], read)


def with_scales_joined(tensors: Mapping[str, Stored], own: Collection[str], block_size: BlockSize) -> dict[str, Stored]:
    """The tensors, with each pair of codes and scales as one weight.

    `own` has the last parts of the model's names, since a model may hold codes and scales itself. `block_size` gives
    the rows and columns of a float8 block, if a config says.
    """
    result, block_size = dict(tensors), functools.cache(block_size)
    for key, scales in tensors.items():
        if key.rpartition(".")[2] in own or scales.fault:
            continue
        if key.endswith("_scales") and (blocks := tensors.get(f"{(name := key.removesuffix('_scales'))}_blocks")):
            del result[key], result[f"{name}_blocks"]
            result[name] = _from_mxfp4(name, blocks, scales)
        codes = tensors.get(name := key.removesuffix("_scale_inv"))
        if name != key and codes and codes.dtype is torch.float8_e4m3fn and len(codes.shape) > 1:
            del result[key]
            result[name] = _from_float8(codes, scales, block_size())
    return result


def as_packed(stored: Stored, dtype: torch.dtype) -> tuple[Packing, Stored] | None:
    """The packing and the bytes of a weight that is to have this dtype, if it consists of whole packed rows."""
    if len(found := {each.packing for each in stored.pieces}) != 1 or (packing := found.pop()) is None:
        return None
    widths = {packing.in_stored_order(shape)[-1] for shape in (stored.shape, *(x.shape for x in stored.pieces))}
    if widths != {packing.width} or (packing.format not in (MXFP4, FLOAT8) and dtype != packing.dtype):
        return None
    pieces = [Piece(packing.in_stored_order(x.offsets), packing.packed_shape(x.shape), x.locate) for x in stored.pieces]
    packed = dataclasses.replace(stored, dtype=torch.uint8, shape=packing.packed_shape(stored.shape), pieces=pieces)
    return packing._replace(dtype=dtype), packed
