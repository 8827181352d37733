"""The ops that drop a batch's padded tokens, and lay the others out as one row."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors.attention.conditions import Array, AtLeast
from tracefit.executors.attention.visible import Mask, VisibleKeys, sides_of
from tracefit.executors.host import HostFunction, Recipe, to_device
from tracefit.executors.rules.base import Rules, Sizes, Trait, two_temporaries
from tracefit.executors.rules.elementwise import VIEW
from tracefit.executors.symbols import Named, Operator
from tracefit.ir import Size

COUNT = "n_tokens"  # The symbol for the length of the row.
_LEAST_IGNORED = 1 / 64  # A full row of tokens has one ignored label, which is not worth an index.
_LENGTHS = 32  # The row's length is rounded up, to between so many and twice as many, since each needs a plan.


def labelled_rows(has_label: Array, device: torch.device) -> torch.Tensor | None:
    """The indices of the rows that have a label, or None if that is nearly all of them."""
    rows = numpy.flatnonzero(has_label)
    return None if len(rows) >= (1 - _LEAST_IGNORED) * len(has_label) else to_device(rows, device)


class Tokens:
    """The tokens that one call needs: those with a label, and those that attention can see.

    `index` has their places in the flattened batch. A few unneeded tokens follow the first `count`, to fill the row.
    """

    def __init__(self, is_needed: Array, has_label: Array, device: torch.device) -> None:
        self._length, self._has_label, self._device = is_needed.shape[1], has_label, device
        self.count, step = int(is_needed.sum()), 1 << max(3, (is_needed.size // (2 * _LENGTHS)).bit_length())
        self.index = numpy.argsort(~is_needed.ravel(), kind="stable")[: max(1, -(-self.count // step)) * step]

    @functools.cached_property
    def on_device(self) -> Sequence[torch.Tensor]:
        """The index, and each token's row and its place in that."""
        return to_device(numpy.stack([self.index, *numpy.divmod(self.index, self._length)]), self._device).unbind()

    def labelled(self) -> torch.Tensor | None:
        """`labelled_rows` of the row."""
        return labelled_rows(self._has_label[self.index], self._device)


class TokensRecipe(Recipe):
    """Makes a call's `Tokens`. Its function gives the batch and the length, and the targets and the `vectors`.

    `padding` has, for each mask, the comparisons that its visible keys pass.
    """

    def __init__(
        self, function: HostFunction, padding: Sequence[Sequence[AtLeast]], vectors: Sequence[Any], device: torch.device
    ) -> None:
        super().__init__(function, self._tokens, lambda sizes: sizes.rounded(32 * sizes.symbols[COUNT]) + 2**10)
        self._padding, self._vectors, self._device = padding, vectors, device

    def _tokens(self, shape: Sequence[int], values: Sequence[Any]) -> Tokens:
        has_label, given = numpy.asarray(values[0]).ravel() >= 0, dict(zip(self._vectors, values[1:], strict=True))
        is_needed = has_label.reshape(shape)
        for comparisons in self._padding:
            sides = (sides_of(each, (shape[0], 1, shape[1]), given) for each in comparisons)
            is_needed = is_needed | numpy.all([each.keys >= each.least for each in sides], 0)
        return Tokens(is_needed, has_label, self._device)

    def length(self, arguments: Any) -> int:
        """The value of `COUNT`, from the trace's other arguments by name. The planner needs it in advance."""
        return len(self.finish(*self.function.now(*(arguments[each.name] for each in self.function.inputs))).index)


def _take(
    whole: torch.Tensor, tokens: Callable[[], Tokens], batch_dim: int | None, dim: int, order: Sequence[int]
) -> Any:
    """The kept tokens of a tensor. Its `batch_dim` is `dim` if it is flattened, and None if all rows share it."""
    index, rows, places = tokens().on_device
    if batch_dim is None or batch_dim == dim:
        kept = whole.index_select(dim, places if batch_dim is None else index)
    else:
        kept = whole.movedim((batch_dim, dim), (0, 1))[rows, places][None].movedim((0, 1), (batch_dim, dim))
    return kept.permute(*order).contiguous().permute(*numpy.argsort(order).tolist())


def _put(kept: Any, tokens: Callable[[], Tokens], batch_dim: int | None, dim: int, order: Any, shape: Any) -> Any:
    """The whole tensor, with zeros for the dropped tokens."""
    index, rows, places = tokens().on_device
    whole = torch.empty_permuted(shape, order, dtype=kept.dtype, device=kept.device).zero_()
    if batch_dim is None or batch_dim == dim:
        return whole.index_copy_(dim, index, kept)
    whole.movedim((batch_dim, dim), (0, 1))[rows, places] = kept.movedim((batch_dim, dim), (0, 1))[0]
    return whole


class MaskInRow(Named):
    """The mask whose `VisibleKeys` a `visible_tokens` op makes, for a row of `length` tokens."""

    def __init__(self, name: str, mask: Mask, length: Size) -> None:
        super().__init__(name)
        self.mask, self.length = mask, length


def _visible(_: MaskInRow, visible: Callable[[], VisibleKeys], tokens: Callable[[], Tokens]) -> Any:
    return functools.cache(lambda: visible().among(tokens().index, tokens().count))


def _visible_bytes(op: BoundSymbol, result: Any, sizes: Sizes) -> int:
    return op.args[0].mask.held_bytes((1, op.args[0].length, op.args[0].length), sizes)


_MOVING = Rules(scratch=two_temporaries, traits=Trait.LINEAR | Trait.FRESH)
take_tokens = Operator("take_tokens", _take, rules=_MOVING)
put_tokens = Operator("put_tokens", _put, rules=_MOVING)
visible_tokens = Operator("visible_tokens", _visible, rules=VIEW.but(result_bytes=_visible_bytes))
labelled_tokens = Operator("labelled_tokens", lambda tokens: functools.cache(lambda: tokens().labelled()), rules=VIEW)
