"""A function of each row of a chunk of logits, such as a log-probability, and its gradient."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from tracefit.compat import private
from tracefit.compat.functional import without_callers_hooks
from tracefit.executors.kernel import Kernel
from tracefit.executors.meter import Meter
from tracefit.executors.symbols import Named

Tensors = Sequence[torch.Tensor]
_ROWS, _COLUMNS = (sympy.Symbol(name, integer=True, positive=True) for name in ("rows", "columns"))
_SLICES, _LEAST_SLICED = 8, 2**14


def summed_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to add up many numbers of this one."""
    return torch.promote_types(dtype, torch.float32)


def spans(count: int, step: int) -> Iterator[slice]:
    """Slices of `step` indices that cover `count` of them."""
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


class Ref(NamedTuple):
    """An operand in a formula: the "logits", or by its index an "extra", a tensor by "row", or an earlier "step"."""

    kind: str
    at: int = 0


class Step(NamedTuple):
    """One call in a formula. Some of its `args` are `Ref`s."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Request(NamedTuple):
    """What to compute of a chunk. Its tensors are the chunk, the extras, those by row, and the results' gradients."""

    extras: int
    wanted: tuple[bool, ...]  # Which of the extras, and of the tensors by row, need a gradient.
    given: tuple[int, ...]  # The results that have a gradient. If any has, the chunk is overwritten by its own.
    values: int  # How many results to return before the wanted gradients.
    has_any_columns: bool = False  # The chunk is any range of the vocabulary.


class Formula(Named):
    """A recorded function of each row of logits, as a list of `steps` that can be run and differentiated.

    The steps act on a chunk of logits, on `extras` that all rows share, and on tensors with a row for each of the
    chunk's. Each of its `results` has two dimensions, the first for the rows. A bias is the first of the extras.
    Another head, such as an adapter's or a second model's, is a matmul among the steps.
    """

    description, fused_slices = "the log-probabilities", 4
    is_by_columns = False  # Whether it can run on a range of the vocabulary. Fused, it then needs no slices either.
    adjusts = True  # Whether its gradient needs autograd.

    def __init__(self, name: str, has_bias: bool, steps: Sequence[Step], results: Sequence[Ref]) -> None:
        super().__init__(name)
        self.has_bias, self.steps, self.results = has_bias, tuple(steps), tuple(results)
        self._kernels: dict[Hashable, Kernel] = {}
        self.metered = functools.lru_cache(256)(self._metered)

    def signature(self, is_whole: bool) -> object:
        """A value that is equal for formulas that compute the same."""
        return self.description, self.has_bias, self.steps, self.results

    def request(self, extras: Sequence[Any], gradients: Sequence[Any], wanted: Sequence[bool]) -> Request:
        """The request for an op with these arguments: the results in forward, or the gradients in backward."""
        own = tuple(wants and at >= self.has_bias for at, wants in enumerate(wanted[2:]))
        given = tuple(at for at, each in enumerate(gradients) if each is not None)
        return Request(len(extras), own, given, 0 if gradients else len(self.results))

    def other_inputs(self) -> list[int]:
        """Which tensors by row are the inputs of further heads."""
        return [each.args[-2].at for each in self.steps if each.op in (torch.mm, torch.addmm)]

    def slice_rows(self, rows: int, columns: int, is_fused: bool) -> int:
        """How many rows of a chunk to treat at once. The steps make float32 tensors, which should stay small."""
        return max(
            1, rows if rows * columns < _LEAST_SLICED else -(-rows // (self.fused_slices if is_fused else _SLICES))
        )

    def __call__(self, request: Request, is_fused: bool, *tensors: torch.Tensor) -> Tensors:
        """Return the requested values, and then the wanted gradients."""
        if not is_fused:
            return self._in_slices(request, False, functools.partial(self.compute, request, False), tensors)
        if request not in self._kernels:
            self._kernels[request] = self._kernel(request, tensors)
        kernel, count = self._kernels[request], 1 + request.has_any_columns
        return self._in_slices(request, True, lambda *own: kernel(tuple(own[0].shape[:count]), own), tensors)

    def compute(self, request: Request, is_traced: bool, chunk: torch.Tensor, *tensors: torch.Tensor) -> Tensors:
        """Do the work of `__call__` for one slice of rows. If it `is_traced`, Inductor will compile it."""
        with torch.set_grad_enabled(bool(request.given)):
            values, sources = self.evaluate(request, chunk, tensors)
        if not request.given:
            return values
        values, gradients = [values[at] for at in request.given], tensors[len(request.wanted) :]
        gradient, *others = torch.autograd.grad(values, sources, gradients, materialize_grads=True)
        chunk.copy_(gradient)
        return others

    def evaluate(self, request: Request, chunk: torch.Tensor, tensors: Tensors) -> tuple[Tensors, Tensors]:
        """Run the steps. Return the results and, in grad mode, the leaves: the chunk and the wanted tensors."""
        leaves, wanted = [chunk, *tensors], [True, *request.wanted] if torch.is_grad_enabled() else []
        leaves[: len(wanted)] = (x.detach().requires_grad_(wants) for x, wants in zip(leaves, wanted, strict=False))
        known = {"logits": leaves, "extra": leaves[1:], "row": leaves[1 + request.extras :], "step": []}
        for op, args, kwargs in self.steps:
            known["step"].append(op(*(known[x.kind][x.at] if isinstance(x, Ref) else x for x in args), **kwargs))
        return [known[x.kind][x.at] for x in self.results], [
            x for x, wants in zip(leaves, wanted, strict=False) if wants
        ]

    def _in_slices(self, request: Request, is_fused: bool, run: Callable[..., Tensors], tensors: Tensors) -> Tensors:
        (rows, columns), extras = tensors[0].shape, range(1, 1 + request.extras)
        if (step := self.slice_rows(rows, columns, is_fused)) >= rows:
            return run(*tensors)
        sums = range(request.values, request.values + sum(request.wanted[: request.extras]))
        made: dict[int, list[torch.Tensor]] = {}
        for part in spans(rows, step):
            for at, each in enumerate(run(*(x if at in extras else x[part] for at, x in enumerate(tensors)))):
                if at in sums and at in made:
                    made[at][0].add_(each)
                else:
                    made.setdefault(at, []).append(each.to(summed_dtype(each.dtype), copy=True) if at in sums else each)
        return [each[0] if at in sums else torch.cat(each) for at, each in made.items()]

    def _kernel(self, request: Request, tensors: Tensors) -> Kernel:
        columns = _COLUMNS if request.has_any_columns else tensors[0].size(1)
        extras, by_row = tensors[1 : 1 + request.extras], tensors[1 + request.extras :]
        sizes = [(columns,) if request.has_any_columns and x.numel() > 1 else tuple(x.shape) for x in extras]
        return Kernel(
            self.description,
            lambda _, *own: self.compute(request, True, *own),
            [each.name for each in (_ROWS, _COLUMNS)[: 1 + request.has_any_columns]],
            [(_ROWS, columns), *sizes, *((_ROWS, each.size(1)) for each in by_row)],
            lambda _, *own: self(request, False, *own),
            {"split_reductions": False},
        )

    def _metered(self, request: Request, blanks: tuple[tuple[tuple[int, ...], torch.dtype], ...]) -> Meter:
        """The measured memory and work of one unfused slice, for tensors of these sizes and dtypes."""
        with without_callers_hooks(), torch.inference_mode(False), torch.no_grad(), private.without_autocast():
            tensors = [torch.empty(sizes, dtype=dtype, device="meta") for sizes, dtype in blanks]
            with Meter(lambda tensor: -(-tensor.nbytes // 512) * 512) as meter:
                self.compute(request, False, *tensors)
        return meter
