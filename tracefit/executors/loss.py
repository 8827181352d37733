"""An output projection and its cross entropy, a few rows at a time."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch._ops import OpOverload

from tracefit.executors.symbols import Named, Operator

Gradients = list[torch.Tensor | None]


@dataclass(frozen=True)
class Operand:
    """In the arguments of an `Adjustment`: the extra tensor of this index, or with None the logits."""

    index: int | None

    def among(self, logits: torch.Tensor, extras: Sequence[torch.Tensor]) -> torch.Tensor:
        return logits if self.index is None else extras[self.index]


class Adjustment(NamedTuple):
    """An elementwise op between the projection and the loss: a bias, a scale, a soft cap, a cast."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def saves_a_copy(self) -> bool:
        name, is_unary = self.op.overloadpacket.__name__, sum(isinstance(each, Operand) for each in self.args) == 1
        return not (name in ("add", "sub", "_to_copy") or (name in ("mul", "div") and is_unary))


class Recipe(Named):
    def __init__(
        self, name: str, has_bias: bool, adjustments: Sequence[Adjustment], dtype: torch.dtype, options: dict[str, Any]
    ) -> None:
        super().__init__(name)
        self.has_bias, self.adjustments, self.dtype, self.options = has_bias, adjustments, dtype, options

    @staticmethod
    def chunk_rows(rows: int, width: int) -> int:
        """Enough that adding to the weight's gradient costs little beside the products."""
        return max(1, min(max(width // 2, 32), -(-rows // 4)))

    @staticmethod
    def chunk_classes(classes: int) -> int:
        """A half-precision product cannot be added in place to a float32 sum, so it is made in aligned eighths."""
        return min(classes, -(-classes // (8 * 64)) * 64)

    def scratch_bytes(self, rows: int, width: int, classes: int, dtype: torch.dtype, is_split: bool) -> int:
        """The logits, their log-softmax and two gradients, and what the adjustments save."""
        copies = 4 + sum(each.saves_a_copy() for each in self.adjustments) + bool(self.options["label_smoothing"])
        rows = self.chunk_rows(rows, width)
        chunk = rows * classes * (summed_dtype(self.dtype) if is_split else self.dtype).itemsize
        widened = width * (self.chunk_classes(classes) * (dtype.itemsize + 4) + rows * 4)  # Products summed in float32.
        return copies * chunk + (dtype.itemsize < 4) * widened

    def adjusted(self, logits: torch.Tensor, extras: Sequence[torch.Tensor]) -> torch.Tensor:
        for op, args, kwargs in self.adjustments:
            operands = (each.among(logits, extras) if isinstance(each, Operand) else each for each in args)
            logits = op(*operands, **kwargs)
        return logits


def _over_all_classes(
    recipe: Recipe,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    extras: Sequence[torch.Tensor],
    target: torch.Tensor,
    class_weights: torch.Tensor | None,
    wanted: Sequence[bool],
    row_gradients: torch.Tensor | None,
) -> tuple[torch.Tensor, Gradients]:
    losses = functools.partial(F.cross_entropy, weight=class_weights, reduction="none", **recipe.options)
    return in_chunks(recipe, losses, hidden, weight, extras, target, wanted, row_gradients)


def in_chunks(
    recipe: Recipe,
    losses_of: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    hidden: torch.Tensor,
    weight: torch.Tensor,
    extras: Sequence[torch.Tensor],
    target: torch.Tensor,
    wanted: Sequence[bool],
    row_gradients: torch.Tensor | None,
) -> tuple[torch.Tensor, Gradients]:
    """Each row's loss, and the `wanted` gradients of their sum for `hidden`, `weight` and the `extras`.

    A bias is the first of the extras. The gradients that all chunks add to are at least float32.
    """
    losses = hidden.new_empty(len(hidden), dtype=recipe.dtype)
    wants_hidden, *wants_others = wanted
    totals: Gradients = [
        torch.zeros_like(each, dtype=summed_dtype(each.dtype)) if wants else None
        for each, wants in zip((weight, *extras), wants_others, strict=True)
    ]
    of_hidden = hidden.new_empty(hidden.shape) if wants_hidden else None
    leaves: list[Any] = [
        each.detach().requires_grad_(wants) for each, wants in zip(extras, wants_others[1:], strict=True)
    ]

    def run(rows: slice) -> None:
        product = torch.addmm(leaves[0].detach(), hidden[rows], weight) if recipe.has_bias else hidden[rows] @ weight
        loss = losses_of(recipe.adjusted(product.requires_grad_(any(wanted)), leaves), target[rows])
        losses[rows] = loss.detach()
        if not any(wanted):
            return
        loss.backward(torch.ones_like(loss) if row_gradients is None else row_gradients[rows])
        gradient: Any = product.grad
        if of_hidden is not None:
            torch.mm(gradient, weight.T, out=of_hidden[rows])
        if totals[0] is not None and totals[0].dtype == gradient.dtype:
            totals[0].addmm_(hidden[rows].T, gradient)
        elif totals[0] is not None:
            count = recipe.chunk_classes(weight.size(1))
            for columns, part in zip(totals[0].split(count, 1), gradient.split(count, 1), strict=True):
                columns.add_(hidden[rows].T @ part)
        for index, (extra, total) in enumerate(zip(leaves, totals[1:], strict=True)):
            if total is not None:
                total.add_(gradient.sum(0, dtype=total.dtype) if recipe.has_bias and index == 0 else extra.grad)
                extra.grad = None

    step = recipe.chunk_rows(*hidden.shape)
    for start in range(0, len(hidden), step):
        run(slice(start, start + step))
    return losses, [of_hidden, *totals]


def summed_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


chunked_loss = Operator("chunked_cross_entropy", _over_all_classes)
