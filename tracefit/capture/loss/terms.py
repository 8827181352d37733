"""Following what is computed from each row of a matmul, in case it turns out to be a head's log-probabilities.

A followed tensor has a term: an expression tree of the ops that make it from the matmul, written as if each tensor had
only two dimensions, the rows and the vocabulary.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from tracefit.capture.loss.moves import Move, changes_nothing, move_of, moves_to_parts, same
from tracefit.compat import functional
from tracefit.compat.private import tree_leaves
from tracefit.compat.symbolic import Symbolic
from tracefit.executors.loss.formula import summed_dtype

aten = torch.ops.aten
_SOFTMAXES = (aten._softmax.default, aten._log_softmax.default)
_NORMALISING = (*_SOFTMAXES, aten.logsumexp.default, aten.exp.default)
_REDUCTIONS = (
    *(aten.logsumexp.default, aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default),
    *(aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim, aten.all.dim, aten.any.dim),
    *(aten.linalg_vector_norm.default, aten.std.correction, aten.var.correction),
)
_SUMS, _MEANS = (aten.sum.default, aten.sum.dim_IntList), (aten.mean.default, aten.mean.dim)
_ELEMENT_LOSSES = (aten.mse_loss.default, aten.smooth_l1_loss.default, aten.huber_loss.default)
_OVER_STACKS = (aten.logsumexp.default, aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default)
_NONE, _MEAN = 0, 1  # aten's numbers for a loss's reduction.
_MOST_OPS = 128  # A longer chain is the model's residual stream.


@dataclass(frozen=True, eq=False)
class Matmul:
    """The term `hidden @ weight + bias`, where all following starts."""

    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    result: torch.Tensor | None = None  # Below autograd.
    is_detached: bool = False


@dataclass(frozen=True, eq=False)
class Applied:
    """A term that applies an op to other terms, which are among its `args`."""

    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class OverStack:
    """The pointwise op that stacks its operands and reduces them again, as a mixture of two distributions does."""

    reduction: Any

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        if self.reduction is aten.logsumexp.default:
            return functools.reduce(torch.logaddexp, tensors)
        return self.reduction(torch.stack(torch.broadcast_tensors(*tensors)), [0])


@dataclass(frozen=True, eq=False)
class Moved:
    """A term whose rows are rearranged."""

    term: Any
    move: Move


@dataclass(frozen=True, eq=False)
class Given:
    """A term for a tensor that is not followed, such as labels. All rows share it, unless it is expanded to `shape`."""

    tensor: torch.Tensor
    shape: Sequence[Any] | None = None


Term = Applied | Moved | Given | Matmul


class Total(NamedTuple):
    """How a reduction goes on after it has summed each row: over these `dims`, and for a mean, over `count` numbers."""

    dims: tuple[int, ...]
    count: Any = None


@dataclass(frozen=True, eq=False)
class Followed:
    """What is known of a tensor that is computed from matmuls: its term, and which of its dimensions are rows.

    `rows` is its shape without `vocab_dim`, the vocabulary dimension. If it `is_reduced`, that dimension is gone or has
    few entries. `path` has the tensors on the way from the matmuls to it. With a `total`, the term is only each row's
    sum, from which the tensor follows.
    """

    term: Term
    vocab_dim: int
    rows: tuple[Any, ...]
    matmuls: frozenset[Matmul]
    ops: tuple[Any, ...] = ()
    is_detached: bool = False  # No gradient flows through it.
    is_reduced: bool = False
    is_elementwise: bool = True  # Each column is computed from the same column of the matmuls.
    operands: tuple[tuple[torch.Tensor, torch.Tensor], ...] = ()  # All else that went in, with its value then.
    path: tuple[torch.Tensor, ...] = ()
    total: Total | None = None

    def is_current(self) -> bool:
        """Whether none of its operands has been written to since it was used."""
        return all(functional.unwrap(tensor) is value for tensor, value in self.operands)

    def is_logits(self, apart_from: Any = None) -> bool:
        """Whether no op has normalised or reduced it. The op `apart_from` does not count."""
        return not self.is_reduced and {*self.ops} & {*_NORMALISING, *_REDUCTIONS} <= {apart_from}

    def is_normalised(self) -> bool:
        """Whether it has gone through a softmax, a log-softmax, a `logsumexp` or an `exp`."""
        return any(each in self.ops for each in _NORMALISING)


class TermFollower:
    """Watches the ops of a capture, and builds the term of each tensor that is computed row by row from a matmul.

    `matmuls` are in the order in which they ran. `reductions` has each result that is small but needs a whole row.
    """

    def __init__(self) -> None:
        self.matmuls: list[Matmul] = []
        self.reductions: dict[int, tuple[torch.Tensor, torch.Tensor, Followed]] = {}
        self._known: dict[int, tuple[torch.Tensor, torch.Tensor, Followed]] = {}
        self._lost: dict[int, tuple[torch.Tensor, str]] = {}
        self._stacks: dict[int, tuple[list[torch.Tensor], list[torch.Tensor], int]] = {}

    def clear(self) -> None:
        """Release all fake tensors."""
        for each in (self.matmuls, self.reductions, self._known, self._lost, self._stacks):
            each.clear()

    def of(self, tensor: Any) -> Followed | None:
        """What is known of a tensor. None if it has no term, was written to since, or has left a custom Function."""
        if id(tensor) not in self._known:
            return None
        _, value, found = self._known[id(tensor)]
        has_own_backward = found.is_detached and tensor.grad_fn is not None  # It has left a custom Function.
        return None if has_own_backward or functional.unwrap(tensor) is not value else found

    def obstacle(self, tensor: Any) -> str | None:
        """Why a tensor that is computed from a matmul has no term."""
        if id(tensor) in self._known and self.of(tensor) is None:
            is_written = functional.unwrap(tensor) is not self._known[id(tensor)][1]
            return "a write to a part of them" if is_written else "a custom autograd.Function"
        return self._lost[id(tensor)][1] if id(tensor) in self._lost else None

    def note(self, tensor: torch.Tensor, found: Followed) -> None:
        """Record the term of a tensor, which holds until the tensor is written to."""
        self._known[id(tensor)] = tensor, functional.unwrap(tensor), found
        self._lost.pop(id(tensor), None)

    def before(self, func: Any, args: Any, kwargs: Any) -> Callable[[Any], None]:
        """Look at an op before it runs, and return the function to call with its result."""
        if func is aten.stack.default:
            return functools.partial(self._note_stack, *args)
        if func in _OVER_STACKS and (over_stack := self._over_stack(func, args, kwargs)):
            func, args, kwargs = over_stack
        sources = {at: found for at, arg in enumerate(args) if (found := self.of(arg)) and not found.total}
        for each in args[1] if sources and func is aten.index.Tensor else ():
            if each is not None and each.dtype is torch.bool:
                functional.unwrap(each).nonzero()  # So that the trace does not read the count of rows off the logits.
        obstacle = str(func) if sources else next(filter(None, map(self.obstacle, args)), None)
        is_detached = not torch.is_grad_enabled() or func is aten.detach.default

        def after(result: Any) -> None:
            results = result if isinstance(result, tuple | list) else [result]
            if not (results and all(map(functional.is_wrapped, results))):
                return
            for each in results if obstacle else ():  # Unless it gets a term below.
                self._known.pop(id(each), None)
                self._lost[id(each)] = each, str(obstacle)
            if (matmul := _matmul_of(func, args, kwargs, result)) is not None:
                self.matmuls.append(matmul := dataclasses.replace(matmul, is_detached=is_detached))
                made: Sequence[Followed | None] = [Followed(matmul, 1, (result.size(0),), frozenset([matmul]))]
                used: dict[int, Followed] = {}
            elif sources:
                made, used = _follow(func, args, kwargs or {}, results, sources)
            else:
                return
            others = (x for at, arg in enumerate(args) if at not in used for x in tree_leaves(arg))
            operands = [(x, functional.unwrap(x)) for x in others if functional.is_wrapped(x)]
            for each, found in zip(results, made, strict=False):
                if found is not None and len(found.path) < _MOST_OPS:
                    self._add(each, func, found, [*used.values()], operands, is_detached)

        return after

    def _note_stack(self, tensors: Sequence[torch.Tensor], *rest: Any) -> None:
        """Remember a stack of followed tensors. `rest` is its dimension, if that was given, and the result."""
        if any(map(self.of, tensors)):
            result, values = rest[-1], [*map(functional.unwrap, (rest[-1], *tensors))]
            self._stacks[id(result)] = [result, *tensors], values, (rest[0] if rest[1:] else 0) % result.dim()
            self._lost[id(result)] = result, str(aten.stack.default)

    def _over_stack(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any] | None:
        """If the op reduces just the new dimension of a stack, the same as a pointwise op of the stacked tensors."""
        if id(args[0]) not in self._stacks or kwargs or any(args[2:]) or len(args) < 2:
            return None
        tensors, values, dim = self._stacks[id(args[0])]
        is_current = all(functional.unwrap(x) is value for x, value in zip(tensors, values, strict=True))
        is_along = [each % args[0].dim() for each in args[1] or ()] == [dim]
        return (OverStack(func), tuple(tensors[1:]), {}) if is_current and is_along else None

    def _add(
        self, result: torch.Tensor, func: Any, found: Followed, used: list[Followed], operands: Any, is_detached: bool
    ) -> None:
        was_detached = bool(used) and all(each.is_detached for each in used)
        was_detached &= not any(each.requires_grad for each, _ in operands)
        needs_detach = is_detached and bool(used) and not was_detached
        found = dataclasses.replace(
            found,
            term=Applied(torch.detach, (found.term,)) if needs_detach else found.term,
            matmuls=found.matmuls.union(*(each.matmuls for each in used)),
            ops=(*dict.fromkeys(op for each in used for op in each.ops), func),
            is_detached=is_detached or was_detached,
            is_elementwise=all(x.is_elementwise for x in used) and not (found.is_reduced or func in _SOFTMAXES),
            operands=(*{id(pair): pair for each in used for pair in each.operands}.values(), *operands),
            path=(*{id(tensor): tensor for each in used for tensor in each.path}.values(), result),
        )
        self.note(result, found)
        if found.is_reduced and not all(each.is_reduced for each in used):
            self.reductions[id(result)] = self._known[id(result)]


def _matmul_of(func: Any, args: Any, kwargs: Any, result: Any) -> Matmul | None:
    if func is aten.mm.default:
        return Matmul(args[0], args[1], None, functional.unwrap(result))
    if func is aten.addmm.default and args[0].dim() == 1 and not kwargs and same(len(args[0]), result.size(1)):
        return Matmul(args[1], args[2], args[0], functional.unwrap(result))
    return None


def _pure_pointwise(func: Any, args: Any, kwargs: Any, result: torch.Tensor) -> tuple[Any, Any] | None:
    """For a pointwise op, return its out-of-place variant and its keyword arguments. None if it cannot be followed."""
    if isinstance(func, OverStack) or (func in _ELEMENT_LOSSES and args[2:3] == (_NONE,)):
        return func, kwargs
    if func is aten._to_copy.default and result.device == args[0].device:
        return func, {"dtype": result.dtype}
    if torch.Tag.pointwise not in func.tags or torch.Tag.nondeterministic_seeded in func.tags:
        return None
    if func._schema.is_mutable:
        func = getattr(getattr(aten, func.overloadpacket.__name__.removesuffix("_"), None), func._overloadname, None)
        tensors = (each for each in args if isinstance(each, torch.Tensor) and each.dim())
        if any(torch.promote_types(each.dtype, result.dtype) != result.dtype for each in tensors):
            return None
    return None if func is None or any(isinstance(x, torch.Tensor) for x in kwargs.values()) else (func, kwargs)


def _rows(tensor: torch.Tensor, dim: int) -> tuple[Any, ...]:
    return tuple(size for at, size in enumerate(tensor.shape) if at != dim)


def _moved(source: Followed, move: Move | None, result: torch.Tensor) -> Followed | None:
    return move and dataclasses.replace(
        source, term=Moved(source.term, move), vocab_dim=move.vocab_dim, rows=_rows(result, move.vocab_dim)
    )


def _follow(
    func: Any, args: Any, kwargs: Any, results: Sequence[torch.Tensor], sources: dict[int, Followed]
) -> tuple[Sequence[Followed | None], dict[int, Followed]]:
    """Return the term of each result of an op, and those of the `sources` that the terms are made from."""
    source, result = sources.get(0), results[0]
    if (pointwise := _pure_pointwise(func, args, kwargs, result)) is not None and len(results) == 1:
        return _pointwise(*pointwise, args, result, sources)
    if func in _ELEMENT_LOSSES and args[0].dim() == args[1].dim() and all(map(same, args[0].shape, args[1].shape)):
        made, used = _pointwise(func, kwargs, (*args[:2], _NONE, *args[3:]), args[0], sources)
        is_mean = args[2:3] in ((), (_MEAN,))
        return [_totalled(x, args[0], range(args[0].dim()), is_mean) for x in made if not x.is_reduced], used
    if source is None:
        return [], {}
    dim, first = source.vocab_dim, {0: source}
    if func is aten.detach.default or changes_nothing(func, args, result):
        return [source], first
    if source.is_reduced:  # Only the dimension that it has lost may come back.
        is_back = func is aten.unsqueeze.default and args[0].dim() == len(source.rows) and args[1] % result.dim() == dim
        return [source] * is_back, first
    if parts := moves_to_parts(func, args, results, dim):
        return [_moved(source, *each) for each in zip(parts, results, strict=True)], first
    if (move := move_of(func, args, result, dim)) is not None:
        return [_moved(source, move, result)], first
    if func is aten.index.Tensor:
        return [_picked_by_indices(source, args[0], args[1], result)], first

    along = args[1] if args[1:] else kwargs.get("dim")
    if func in (*_SUMS, *_MEANS):
        dims = {each % args[0].dim() for each in along or range(args[0].dim())}
        if dims > {dim}:
            return [_totalled(source, args[0], dims, func in _MEANS) if result.is_floating_point() else None], first
    if func is aten.topk.default:
        is_along = type(args[1]) is int and (args[2] if args[2:] else -1) % args[0].dim() == dim
        return _reduced(source, Applied(func, (source.term, args[1], 1, *args[3:])), 2 * is_along), first
    if func is aten.linalg_vector_norm.default:
        along = args[2] if args[2:] else None
    along = along[0] if isinstance(along, list | tuple) and len(along) == 1 else along
    if type(along) is not int or along % args[0].dim() != dim:
        return [], {}
    if func is aten.slice.Tensor and source.is_elementwise:
        columns = slice(*args[2:]) if args[3:] else slice(args[2], None)
        return [_moved(source, Move(f"columns{columns}", lambda x: x, dim, columns), result)], first
    if func in (*_SOFTMAXES, aten.slice.Tensor) and not any(isinstance(each, Symbolic) for each in args):
        return [dataclasses.replace(source, term=Applied(func, (source.term, 1, *args[2:])))], first
    if func is aten.gather.default:
        return [_gathered(source, args[0], args[2])], first
    if func not in _REDUCTIONS:
        return [], {}
    options: dict[str, Any] = {"dtype": kwargs["dtype"]} if kwargs.get("dtype") else {}
    if func in (aten.std.correction, aten.var.correction):
        options = {"correction": kwargs.get("correction"), "keepdim": True}
        return _reduced(source, Applied(func, (source.term, [1]), options), 1), first
    own = (
        (args[1], [1])
        if func is aten.linalg_vector_norm.default
        else ([1] if isinstance(args[1], list | tuple) else 1,)
    )
    return _reduced(source, Applied(func, (source.term, *own, True), options), len(results)), first


def _reduced(source: Followed, term: Applied, count: int) -> list[Followed]:
    """The terms of a reduction that has `count` results."""
    terms = [term] if count == 1 else [Applied(operator.getitem, (term, at)) for at in range(count)]
    return [dataclasses.replace(source, term=each, is_reduced=True) for each in terms]


def _totalled(source: Followed, tensor: torch.Tensor, dims: Collection[int], is_mean: bool) -> Followed:
    """The term of a sum or a mean over the vocabulary and over further `dims` of `tensor`."""
    term = Applied(aten.sum.dim_IntList, (source.term, [1], True), {"dtype": summed_dtype(tensor.dtype)})
    total = Total(tuple(dims), math.prod(tensor.size(each) for each in dims) if is_mean else None)
    return dataclasses.replace(source, term=term, is_reduced=True, total=total)


def _gathered(source: Followed, tensor: torch.Tensor, index: torch.Tensor) -> Followed:
    """The term of a `gather` along the vocabulary. The index may have fewer rows than the logits."""
    term, dim = source.term, source.vocab_dim
    for at, (size, own) in enumerate(zip(index.shape, tensor.shape, strict=True)):
        if at != dim and not guard_or_false(size == own):
            term = Moved(term, Move(f"first{at, size!r}", operator.methodcaller("narrow", at, 0, size), dim))
    picked = Applied(aten.gather.default, (term, 1, Given(index, index.shape)))
    return dataclasses.replace(source, term=picked, rows=_rows(index, dim), is_reduced=True)


def _picked_by_indices(source: Followed, tensor: torch.Tensor, indices: Any, result: torch.Tensor) -> Followed | None:
    """The term of indexing such as `logits[arange(n), labels]`, or None for any other kind of indexing."""
    is_whole = len(indices) == tensor.dim() == source.vocab_dim + 1 > 1
    if not is_whole or any(each is None or each.dtype in (torch.bool, torch.uint8) for each in indices):
        return None
    shape, count = result.shape, tensor.size(-1)
    key = f"pick{[id(functional.unwrap(each)) for each in indices]}"
    rows = Moved(source.term, Move(key, lambda x: x[tuple(each.expand(shape) for each in indices[:-1])], len(shape)))
    labels = Moved(Given(indices[-1], shape), Move("last", lambda x: x[..., None], len(shape)))
    term = Applied(_pick, (rows, labels, count))
    return Followed(term, len(shape), tuple(shape), source.matmuls, is_reduced=True) if type(count) is int else None


def _pick(rows: torch.Tensor, labels: torch.Tensor, count: int) -> torch.Tensor:
    return rows.gather(1, torch.where(labels < 0, labels + count, labels).long())


def _pointwise(
    func: Any, kwargs: Any, args: Any, result: torch.Tensor, sources: dict[int, Followed]
) -> tuple[list[Followed], dict[int, Followed]]:
    def fits(at: int, found: Followed, dim: int) -> bool:
        has_rows = args[at].dim() == result.dim() == len(found.rows) + 1 and found.vocab_dim == dim
        return has_rows and all(map(same, found.rows, _rows(result, dim)))

    dim = min(sources.values(), key=lambda each: each.is_reduced).vocab_dim
    used = {at: found for at, found in sources.items() if fits(at, found, dim)}
    if not used or any(isinstance(each, Symbolic) for each in args):
        return [], {}
    operands = []
    for at, arg in enumerate(args):
        if at in used:
            arg = used[at].term
        elif isinstance(arg, torch.Tensor):
            sizes = [*[1] * (result.dim() - arg.dim()), *arg.shape]
            if all(same(size, 1) for own, size in enumerate(sizes) if own != dim):
                arg = Given(arg)
            elif same(sizes[dim], 1):
                arg = Given(arg, [1 if own == dim else size for own, size in enumerate(result.shape)])
            else:
                return [], {}
        operands.append(arg)
    is_reduced = all(each.is_reduced for each in used.values())
    term = Applied(func, tuple(operands), dict(kwargs))
    return [Followed(term, dim, _rows(result, dim), frozenset(), is_reduced=is_reduced)], used
