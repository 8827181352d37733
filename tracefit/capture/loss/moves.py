"""The ops that only rearrange the rows of logits. Doing the same to a projection's input gives the same rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tracefit.compat import functional

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten.alias.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim)


class Move(NamedTuple):
    """A rearrangement of the rows of logits, such as a reshape, a transpose or a slice. Equal moves have equal keys.

    `apply` accepts any size in the vocabulary dimension, which ends up at `vocab_dim`.
    """

    key: str
    apply: Callable[[torch.Tensor], torch.Tensor]
    vocab_dim: int
    columns: slice | None = None  # The columns that it keeps. The head's weight is sliced instead.


def same(one: Any, other: Any) -> bool:
    """Whether two sizes are known to be equal, without adding a guard."""
    return statically_known_true(one == other)


def changes_nothing(func: Any, args: Any, result: torch.Tensor) -> bool:
    """Whether the op returns its first argument's values and shape, as a clone or a full slice does."""
    source = args[0]
    if func in (aten.slice.Tensor, aten.expand.default):
        return source.dim() == result.dim() and all(map(same, source.shape, result.shape))
    return func in _COPIES


def move_of(func: Any, args: Any, result: torch.Tensor, dim: int) -> Move | None:
    """The move that an op makes, or None if it is not one. The first of `args` has the vocabulary in `dim`."""
    source = args[0]
    count, is_last = source.size(dim), dim == source.dim() - 1
    if func in _RESHAPES and is_last and result.dim() and same(result.size(-1), count):
        rows = result.shape[:-1]
        return Move(f"reshape{rows}", lambda x: x.reshape(*rows, x.size(-1)), result.dim() - 1)
    if func in (aten.permute.default, aten.transpose.int, aten.t.default):
        order = [each % source.dim() for each in args[1]] if func is aten.permute.default else [*range(source.dim())]
        if func is not aten.permute.default:
            one, other = args[1:] or (0, -1)
            order[one], order[other] = order[other], order[one]
        return Move(f"permute{order}", lambda x: x.permute(order), order.index(dim))
    if func in (aten.slice.Tensor, aten.select.int) and (args[1:] or [0])[0] % source.dim() != dim:
        is_dropped = func is aten.select.int and args[1] % source.dim() < dim
        return Move(f"{func}{args[1:]!r}", lambda x: func(x, *args[1:]), dim - is_dropped)
    if func is aten.index.Tensor and is_last:
        indices = args[1]
        if sum(max(1, each.dim()) if each is not None and each.dtype is torch.bool else 1 for each in indices) <= dim:
            key = f"index{[id(functional.unwrap(each)) for each in indices]}"
            return Move(key, lambda x: func(x, indices), result.dim() - 1)
    return None


def moves_to_parts(func: Any, args: Any, parts: Any, dim: int) -> list[Move | None]:
    """The move that gives each of the `parts` of a `split` or an `unbind`. The list is empty for any other op."""
    source = args[0]
    if func is aten.unbind.int:
        along = args[1] if args[1:] else 0
        return [move_of(aten.select.int, (source, along, at), part, dim) for at, part in enumerate(parts)]
    if func not in (aten.split.Tensor, aten.split_with_sizes.default):
        return []
    along, start, moves = args[2] if args[2:] else 0, 0, []
    for part in parts:
        moves.append(move_of(aten.slice.Tensor, (source, along, start, start + part.size(along)), part, dim))
        start += part.size(along)
    return moves
