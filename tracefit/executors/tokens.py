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
_LENGTHS = 32  # The row's length is rounded up, to between so many and twice as many, since each needs a plan.


class Tokens:
    """The tokens that one call needs: those with a label, and those that attention can see.

    `index` has their places in the flattened batch. After the first `count` it starts again, to fill the row. Those
    copies get no gradient. They have real tokens' values, since zeros could give NaN in a model's norm.
    `has_label` may be one column short, since the last token of a row predicts nothing.
    """

    def __init__(self, is_seen: Array, has_label: Array, device: torch.device) -> None:
        self._length, self._device = is_seen.shape[1], device
        self._has_label = numpy.pad(has_label, [(0, 0), (0, self._length - has_label.shape[1])]).ravel()
        needed = numpy.flatnonzero(is_seen.ravel() | self._has_label)
        self.count, step = max(1, len(needed)), 1 << max(3, (is_seen.size // (2 * _LENGTHS)).bit_length())
        self.index = numpy.resize(needed, min(is_seen.size, -(-self.count // step) * step))  # Zeros if it is empty.
        self._places: dict[tuple[int, bool], Sequence[torch.Tensor]] = {}

    def places(self, length: int, only_existing: bool) -> Sequence[torch.Tensor]:
        """For rows of this length, each token's flat index, row, place in that, and own index among the kept ones.

        With `only_existing`, the copies and the tokens beyond the length are left out. Else those get the last place.
        """
        if (key := (length, only_existing)) not in self._places:
            rows, places = numpy.divmod(self.index, self._length)
            last = places.clip(max=length - 1)
            table = numpy.stack([rows * length + last, rows, last, own := numpy.arange(len(rows))])
            table = table[:, (places < length) & (own < self.count)].copy() if only_existing else table
            self._places[key] = to_device(table, self._device).unbind()
        return self._places[key]

    def labelled(self) -> torch.Tensor:
        """The indices, among the kept tokens, of those that have a label."""
        return to_device(numpy.flatnonzero(self._has_label[self.index[: self.count]]), self._device)


class TokensRecipe(Recipe):
    """Makes a call's `Tokens`. Its function gives the batch and the length, and the labels and the `vectors`.

    `counted` reads the labels. `padding` has, for each mask, the comparisons that its visible keys pass.
    """

    def __init__(
        self,
        function: HostFunction,
        counted: Callable[[Any], Array],
        padding: Sequence[Sequence[AtLeast]],
        vectors: Sequence[Any],
        device: torch.device,
    ) -> None:
        super().__init__(function, self._tokens, lambda sizes: sizes.rounded(136 * sizes.symbols[COUNT]) + 2**11)
        self._counted, self._padding, self._vectors, self._device = counted, padding, vectors, device

    def _tokens(self, shape: Sequence[int], values: Sequence[Any]) -> Tokens:
        given, is_seen = dict(zip(self._vectors, values[1:], strict=True)), numpy.zeros(shape, bool)
        for comparisons in self._padding:
            sides = (sides_of(each, (shape[0], 1, shape[1]), given) for each in comparisons)
            is_seen |= numpy.all([each.keys >= each.least for each in sides], 0)
        return Tokens(is_seen, self._counted(values[0]).reshape(shape[0], -1), self._device)

    def length(self, arguments: Any) -> int:
        """The value of `COUNT`, from the trace's other arguments by name. The planner needs it in advance."""
        return len(self.finish(*self.function.now(*(arguments[each.name] for each in self.function.inputs))).index)


def _take(whole: Any, tokens: Callable[[], Tokens], batch_dim: int | None, dim: int, length: int, order: Any) -> Any:
    """The kept tokens of a tensor. Its `batch_dim` is `dim` if it is flattened, and None if all rows share it."""
    index, rows, places, _ = tokens().places(length, False)
    if batch_dim is None or batch_dim == dim:
        kept = whole.index_select(dim, places if batch_dim is None else index)
    else:
        kept = whole.movedim((batch_dim, dim), (0, 1))[rows, places][None].movedim((0, 1), (batch_dim, dim))
    return kept.permute(*order).contiguous().permute(*numpy.argsort(order).tolist())


def _put(kept: Any, tokens: Any, batch_dim: int | None, dim: int, length: int, order: Any, shape: Any) -> Any:
    """The whole tensor, with zeros for the dropped tokens."""
    index, rows, places, own = tokens().places(length, True)
    kept = kept if len(own) == kept.size(dim) else kept.index_select(dim, own)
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
