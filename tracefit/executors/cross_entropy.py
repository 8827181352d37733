"""The cross entropy of one chunk of logits, and its gradient, which is written over them.

With z for a row's adjusted logits, its loss is `scale * logsumexp(z) - linear(z)`. The linear part is the target's
logit and, with label smoothing, a little of every other. Both parts add up over the classes, so ranks can share those.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch._ops import OpOverload

from tracefit.compat import inductor
from tracefit.executors.kernel import Kernel
from tracefit.executors.symbols import Named

_ROWS, _CLASSES = (sympy.Symbol(name, integer=True, positive=True) for name in ("rows", "classes"))
_SLICES, _LEAST_SLICED = 4, 2**16


def summed_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def slice_rows(rows: int, classes: int) -> int:
    """Unfused, each step makes a float32 tensor, so a large chunk is treated in slices."""
    return max(1, rows if rows * classes < _LEAST_SLICED else -(-rows // _SLICES))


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


class Recipe(Named):
    """How a model computes its loss from the projection. `dtype` is that of the adjusted logits."""

    def __init__(
        self, name: str, has_bias: bool, adjustments: Sequence[Adjustment], dtype: torch.dtype, options: dict[str, Any]
    ) -> None:
        super().__init__(name)
        self.has_bias, self.adjustments, self.dtype, self.options = has_bias, adjustments, dtype, options
        self.steps = sum(each.op is not torch.ops.aten._to_copy.default for each in adjustments)
        self.kernels: dict[Hashable, Kernel] = {}

    def adjusted(self, logits: torch.Tensor, extras: Sequence[torch.Tensor]) -> torch.Tensor:
        for op, args, kwargs in self.adjustments:
            operands = (each.among(logits, extras) if isinstance(each, Operand) else each for each in args)
            logits = op(*operands, **kwargs)
        return logits

    def temporaries(self, is_narrow: bool) -> int:
        """How many float32 tensors of a slice's size are alive at once, unfused."""
        return 1 + is_narrow + bool(self.options["label_smoothing"]) + (2 + self.steps if self.steps else 0)

    def stored_when_fused(self, sums_columns: bool, is_cpu: bool) -> int:
        """How many float32 tensors of a chunk's size Inductor may store. On a CPU it repeats no costly function."""
        return sums_columns + (is_cpu or sums_columns) * bool(self.steps) * 2


class Targets(NamedTuple):
    """For each row: its class, the factor of that logit, that of the smoothing, and the gradient of its loss."""

    indices: torch.Tensor
    hits: torch.Tensor
    counts: torch.Tensor
    scales: torch.Tensor
    gradients: torch.Tensor
    smoothing: torch.Tensor  # For each class, or empty.

    @staticmethod
    def of(
        recipe: Recipe, target: torch.Tensor, weights: torch.Tensor | None, gradients: torch.Tensor | None, classes: int
    ) -> "Targets":
        dtype, smoothing = summed_dtype(recipe.dtype), recipe.options["label_smoothing"]
        weights = target.new_ones(classes, dtype=dtype) if weights is None else weights.to(dtype)
        is_counted = target != recipe.options["ignore_index"]
        indices, counts = target * is_counted, is_counted.to(dtype)
        hits = scales = weights.index_select(0, indices) * counts  # This also refuses a target that is out of range.
        spread = weights[:0]
        if smoothing:
            hits, spread = hits * (1 - smoothing), weights * (smoothing / classes)
            scales = hits + counts * spread.sum()
        return Targets(indices, hits, counts, scales, counts if gradients is None else counts * gradients, spread)

    def for_rows(self, rows: slice) -> "Targets":
        return Targets(*(each[rows] for each in self[:-1]), self.smoothing)  # type: ignore[call-arg]

    def for_classes(self, classes: slice) -> "Targets":
        indices = self.indices - classes.start if classes.start else self.indices
        return self._replace(indices=indices, smoothing=self.smoothing[classes])

    def losses(self, normalisers: torch.Tensor, linear: torch.Tensor) -> torch.Tensor:
        return torch.where(self.counts > 0, self.scales * normalisers - linear, 0)


class CrossEntropy:
    """Each method takes the chunk, its `Targets` and the extra tensors. Those that are `wanted` get gradients."""

    def __init__(self, recipe: Recipe, wanted: Sequence[bool], is_fused: bool, has_any_classes: bool = False) -> None:
        self._recipe, self._wanted, self._is_fused = recipe, tuple(wanted), is_fused
        self._has_any_classes = has_any_classes

    def statistics(self, chunk: torch.Tensor, targets: Targets, extras: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Each row's logsumexp and linear part."""
        return self._run(CrossEntropy._statistics, 2, chunk, targets, extras)

    def gradient(
        self, chunk: torch.Tensor, targets: Targets, extras: Sequence[torch.Tensor], normalisers: torch.Tensor
    ) -> list[torch.Tensor]:
        """Overwrites the chunk, and returns the gradients of the extras."""
        return self._run(CrossEntropy._gradient, 0, chunk, targets, extras, normalisers)

    def both(self, chunk: torch.Tensor, targets: Targets, extras: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return self._run(CrossEntropy._both, 2, chunk, targets, extras)

    def _run(
        self,
        step: Callable[..., list[torch.Tensor]],
        by_row: int,
        chunk: torch.Tensor,
        targets: Targets,
        extras: Sequence[torch.Tensor],
        *rest: torch.Tensor,
    ) -> list[torch.Tensor]:
        """The first `by_row` results of `step` have an entry for each row, and the others are sums over the rows."""
        if not self._is_fused:
            return self._in_slices(step, by_row, chunk, targets, extras, *rest)
        by_class = [*[targets.smoothing] * bool(len(targets.smoothing)), *extras]
        tensors = [chunk, *targets[:-1], *rest, *by_class]
        key = step, self._wanted, self._has_any_classes, *(each.numel() > 1 for each in by_class)
        if key not in self._recipe.kernels:
            self._recipe.kernels[key] = self._kernel(step, by_row, tensors, len(rest), len(extras))
        return [*self._recipe.kernels[key](tuple(chunk.shape[: 1 + self._has_any_classes]), tensors)]

    def _in_slices(
        self, step: Callable[..., Any], by_row: int, chunk: torch.Tensor, targets: Targets, extras: Any, *rest: Any
    ) -> list[torch.Tensor]:
        count, parts = slice_rows(*chunk.shape), []
        for start in range(0, len(chunk), count):
            rows = slice(start, start + count)
            parts.append(step(self, False, chunk[rows], targets.for_rows(rows), extras, *(x[rows] for x in rest)))
        return [torch.cat(x) if at < by_row else sum(x[1:], x[0]) for at, x in enumerate(zip(*parts, strict=True))]

    def _kernel(self, step: Callable[..., Any], by_row: int, tensors: Sequence[Any], rest: int, extras: int) -> Kernel:
        first = len(Targets._fields)
        classes = _CLASSES if self._has_any_classes else tensors[0].size(1)
        sizes = [(_ROWS, classes), *[(_ROWS,)] * (first - 1 + rest)]
        sizes += [(classes,) if each.numel() > 1 else tuple(each.shape) for each in tensors[first + rest :]]

        def unpacked(chunk: torch.Tensor, *others: torch.Tensor) -> tuple[Any, ...]:
            by_class = others[first - 1 + rest :]
            smoothing = by_class[0] if len(by_class) > extras else others[1][:0]
            targets = Targets(*others[: first - 1], smoothing)  # type: ignore[call-arg]
            return chunk, targets, by_class[len(by_class) - extras :], *others[first - 1 : first - 1 + rest]

        return Kernel(
            "the cross entropy",
            lambda _, *tensors: step(self, True, *unpacked(*tensors)),
            [each.name for each in (_ROWS, _CLASSES)[: 1 + self._has_any_classes]],
            sizes,
            lambda _, *tensors: self._in_slices(step, by_row, *unpacked(*tensors)),
            {"split_reductions": False},
        )

    def _widened(self, chunk: torch.Tensor, extras: Sequence[torch.Tensor]) -> torch.Tensor:
        logits = self._recipe.adjusted(chunk, extras) if self._recipe.steps or chunk.itemsize > 2 else chunk
        return logits.to(summed_dtype(self._recipe.dtype))

    def _statistics(self, is_traced: bool, chunk: torch.Tensor, targets: Targets, extras: Any) -> list[torch.Tensor]:
        logits = self._widened(chunk, extras)
        if is_traced:
            normalisers = inductor.logsumexp_in_one_pass(logits)
            linear = torch.where(_is_target(chunk, targets), logits, 0).sum(1) * targets.hits
        else:
            (places, is_own), normalisers = _places(chunk, targets), logits.logsumexp(1)
            linear = torch.where(is_own, logits.gather(1, places)[:, 0], 0) * targets.hits
        if self._recipe.options["label_smoothing"]:
            linear = linear + (logits * targets.smoothing).sum(1) * targets.counts
        return [normalisers, linear]

    def _gradient(
        self, is_traced: bool, chunk: torch.Tensor, targets: Targets, extras: Any, normalisers: torch.Tensor
    ) -> list[torch.Tensor]:
        recipe, wanted = self._recipe, self._wanted
        has_bias = recipe.has_bias and wanted[0]
        with torch.set_grad_enabled(bool(recipe.steps)):  # Only the adjustments are left to autograd.
            source = chunk.detach().requires_grad_(bool(recipe.steps))
            leaves = [x.detach().requires_grad_(wanted[at] and at >= recipe.has_bias) for at, x in enumerate(extras)]
            logits = self._widened(source, leaves)

        gradient = (logits.detach() - normalisers[:, None]).exp_().mul_((targets.scales * targets.gradients)[:, None])
        hits = (targets.hits * targets.gradients)[:, None]
        if is_traced:
            gradient = torch.where(_is_target(chunk, targets), gradient - hits, gradient)
        else:
            places, is_own = _places(chunk, targets)
            gradient.scatter_(1, places, gradient.gather(1, places) - hits * is_own[:, None])
        if recipe.options["label_smoothing"]:
            gradient.addcmul_(targets.gradients[:, None], targets.smoothing, value=-1)

        sums = []
        if recipe.steps:
            gradient, *sums = torch.autograd.grad(logits, [source, *(x for x in leaves if x.requires_grad)], gradient)
        sums = [gradient.sum(0, dtype=summed_dtype(gradient.dtype)), *sums] if has_bias else sums
        chunk.copy_(gradient)
        return [each.to(summed_dtype(each.dtype)) for each in sums]

    def _both(self, is_traced: bool, chunk: torch.Tensor, targets: Targets, extras: Any) -> list[torch.Tensor]:
        statistics = self._statistics(is_traced, chunk, targets, extras)
        return [*statistics, *self._gradient(is_traced, chunk, targets, extras, statistics[0])]


def _is_target(chunk: torch.Tensor, targets: Targets) -> torch.Tensor:
    return torch.arange(chunk.size(1), device=chunk.device, dtype=torch.int32) == targets.indices.int()[:, None]


def _places(chunk: torch.Tensor, targets: Targets) -> tuple[torch.Tensor, torch.Tensor]:
    """A row whose target is not among these classes gets any place."""
    places = targets.indices.clamp(0, chunk.size(1) - 1)
    return places[:, None], places == targets.indices
