"""A published checkpoint's tensors, as transformers renames, splits and fuses them on load.

Each conversion first runs on meta tensors. If it only slices and concatenates, its result is again a list of regions of
files, and a rank can read just its shard. Any other conversion runs on real, whole tensors when its result is read.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from tracefit.compat.fake import storage_id
from tracefit.compat.private import OpOverload, TorchDispatchMode
from tracefit.integrations.transformers import pretrained
from tracefit.materialize.formats.stored import FileRegion, Piece, Stored, slice_box

aten = torch.ops.aten


def converted(model: nn.Module, names: Collection[str], stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """The `stored` tensors under the names and in the shapes that the model uses, after transformers' conversions.

    `names` are the keys of the model's state dict. No tensor data is read.
    """
    result: dict[str, Stored] = {}
    for name, keys, convert in pretrained.conversions_on_load(model, names, stored):
        sources = [stored[key] for key in keys]
        for target, each in (_apply_conversion(convert, name, sources) if convert else {name: sources[0]}).items():
            first = result.setdefault(target, each)
            if first is not each:
                result[target] = dataclasses.replace(first, fault=f"is ambiguous, because {each.key} fits there too")
    return result


def _apply_conversion(convert: pretrained.Convert, name: str, sources: Sequence[Stored]) -> dict[str, Stored]:
    first = sources[0]
    if faulty := [each for each in sources if each.fault]:
        return {name: faulty[0]}
    label = first.key if len(sources) == 1 else f"{first.key} (joined with {len(sources) - 1} more)"
    places = _PieceTracker()
    try:
        with places:
            results = convert([places.placeholder(each) for each in sources])
    except Exception as error:  # Whatever a conversion raises, the sources do not fit it.
        return {name: Stored(first.path, label, fault=f"cannot be converted to {name} ({error})")}

    def stored(target: str, result: torch.Tensor) -> Stored:
        shape = tuple(result.shape)
        computed = functools.partial(_Computed, convert, sources, target)
        pieces = places.of(result) or [Piece((0,) * len(shape), shape, computed)]
        return Stored(first.path, label, result.dtype, shape, pieces, sources=[each.key for each in sources])

    return {target: stored(target, result) for target, result in results.items()}


@dataclasses.dataclass(frozen=True)
class _Computed:
    """A `Readable` for a conversion that does more than slice and concatenate, and so must read its sources whole."""

    convert: pretrained.Convert
    sources: Sequence[Stored]
    target: str

    def read_into(self, target: torch.Tensor, corner: Sequence[int]) -> None:
        whole = self.convert([each.read(None, each.dtype, "cpu") for each in self.sources])[self.target]
        target.copy_(
            slice_box(
                whole, tuple(range(first, first + size) for first, size in zip(corner, target.shape, strict=True))
            )
        )


class _PieceTracker(TorchDispatchMode):
    """A dispatch mode that tracks, where it can, which regions of files each meta tensor consists of."""

    def __init__(self) -> None:
        super().__init__()
        self._bases: dict[int, tuple[torch.Tensor, Sequence[Piece]]] = {}

    def placeholder(self, stored: Stored) -> torch.Tensor:
        """A meta tensor that represents `stored` in a conversion."""
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
        self._bases[storage_id(tensor)] = tensor, stored.pieces
        return tensor

    def of(self, tensor: torch.Tensor) -> Sequence[Piece] | None:
        """The pieces that the tensor consists of, or None if they are unknown."""
        base, pieces = self._bases.get(storage_id(tensor), (None, ()))
        if base is None or base.dtype != tensor.dtype:
            return None
        if (base.shape, base.stride()) == (tensor.shape, tensor.stride()):
            return pieces
        region = pieces[0].locate() if len(pieces) == 1 else None
        if not isinstance(region, FileRegion) or (region.shape, region.stride) != (base.shape, base.stride()):
            return None
        start = region.start + int(tensor.storage_offset()) * tensor.itemsize
        return Stored.of("", FileRegion(region.path, start, region.dtype, tuple(tensor.shape), tensor.stride())).pieces

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func._schema.is_mutable:
            self._bases.clear()
        elif func is aten.clone.default and (pieces := self.of(args[0])):
            self._bases[storage_id(result)] = result, pieces
        elif func in (aten.cat.default, aten.stack.default) and all(map(self.of, args[0])):
            dim = (*args[1:], (kwargs or {}).get("dim", 0))[0] % result.dim()
            self._bases[storage_id(result)] = result, self._joined(args[0], dim, func is aten.stack.default)
        return result

    def _joined(self, parts: Sequence[torch.Tensor], dim: int, is_new_dim: bool) -> list[Piece]:
        joined, offset = [], 0
        for part in parts:
            for piece in self.of(part) or ():
                piece = _unsqueezed(piece, dim) if is_new_dim else piece
                offsets = (*piece.offsets[:dim], piece.offsets[dim] + offset, *piece.offsets[dim + 1 :])
                joined.append(dataclasses.replace(piece, offsets=offsets))
            offset += 1 if is_new_dim else part.size(dim)
        return joined


def _unsqueezed(piece: Piece, dim: int) -> Piece:
    def insert(values: tuple[int, ...], value: int) -> tuple[int, ...]:
        return (*values[:dim], value, *values[dim:])

    locate = functools.partial(_Unsqueezed, piece.locate, dim)
    return Piece(insert(piece.offsets, 0), insert(piece.shape, 1), locate, piece.packing)


@dataclasses.dataclass(frozen=True)
class _Unsqueezed:
    """A `Readable` that presents another one with a new dimension of size one at `dim`, for `torch.stack`."""

    locate: Callable[[], Any]
    dim: int

    def read_into(self, target: torch.Tensor, corner: Sequence[int]) -> None:
        self.locate().read_into(target.squeeze(self.dim), [*corner[: self.dim], *corner[self.dim + 1 :]])
