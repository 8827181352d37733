"""Turning terms of a head's logits into one op on the projection's own inputs, and one more in the backward pass."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tracefit.capture.loss.moves import Move, same
from tracefit.capture.loss.terms import Applied, Given, Matmul, Moved, Term
from tracefit.capture.recorder import Recorder
from tracefit.compat import functional, private
from tracefit.errors import Unsupported
from tracefit.executors.loss.chunks import chunked_loss
from tracefit.executors.loss.formula import Formula, Ref, Step, summed_dtype
from tracefit.ir import must_run, needed_for

Moves = tuple[Move, ...]


class Wanted(NamedTuple):
    """A request to compute a term, which gives `count` numbers for each row."""

    term: Term
    dtype: torch.dtype
    is_differentiable: bool
    count: Any = 1


def cannot_chunk(reason: str) -> Unsupported:
    """The error that says why `ChunkedLoss` cannot handle the model's loss."""
    return Unsupported(f"ChunkedLoss cannot chunk its loss: {reason}. Leave ChunkedLoss() out.")


def check_first_order() -> None:
    """Raise if the running backward pass has `create_graph=True`, since a chunked loss has no second derivative."""
    if torch.is_grad_enabled():
        raise cannot_chunk("the model differentiates it with create_graph=True")


def _leaves(term: Any, moves: Moves = ()) -> Iterator[tuple[Matmul | Given, Moves]]:
    if isinstance(term, Moved):
        yield from _leaves(term.term, (term.move, *moves))
    elif isinstance(term, Applied):
        yield from (leaf for each in term.args for leaf in _leaves(each, moves))
    elif isinstance(term, Matmul | Given):
        yield term, moves


def _key(term: Any, moves: Moves) -> tuple[Any, ...]:
    return term, *(each.key for each in moves)


def _needs_gradient(leaf: Matmul | Given) -> bool:
    if isinstance(leaf, Given):
        return leaf.tensor.requires_grad
    return not leaf.is_detached and any(
        x is not None and x.requires_grad for x in (leaf.hidden, leaf.weight, leaf.bias)
    )


class Heads:
    """All heads of one capture. Terms of the same rows share a `Head`, so its matmul runs once in each pass."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._in_grad_mode = recorder, torch.is_grad_enabled()
        self._all: list[Head] = []
        self._by_rows: dict[Any, Head] = {}

    def clear(self) -> None:
        """Release all fake tensors."""
        for each in self._all:
            vars(each).clear()  # Its autograd node leads back to it.
        self._all, self._by_rows = [], {}

    def __bool__(self) -> bool:
        return bool(self._all)

    @contextlib.contextmanager
    def outside_model(self, is_trained: bool) -> Iterator[None]:
        """A context for the chunked loss's own ops, without autocast or the model's saved-tensor hooks.

        Activation checkpointing must not see what they save, since it would expect the same when it recomputes.
        """
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: x)
        with torch.set_grad_enabled(is_trained), private.without_autocast(), hooks:
            yield

    def new(self, terms: Sequence[Term], vocab_dim: int, kind: type[Formula] = Formula) -> "Head":
        """A head for these terms, which has no results yet."""
        self._all.append(Head(self._recorder, kind, *_widest(terms), vocab_dim))
        return self._all[-1]

    def compute(self, wanted: Sequence[Wanted], vocab_dim: int) -> list[torch.Tensor]:
        """Emit the ops for the terms, and return their values. Each has two dimensions, the first for the rows."""
        terms = [each.term for each in wanted]
        trained = {_key(*leaf) for each in terms for leaf in _leaves(each) if _needs_gradient(leaf[0])}
        rows = *_key(*_widest(terms)), vocab_dim
        with self.outside_model(self._in_grad_mode or torch.is_grad_enabled()):
            if rows not in self._by_rows or not self._by_rows[rows].can_take(trained):
                self._by_rows[rows] = self.new(terms, vocab_dim)
            return self._by_rows[rows].add(wanted)


class Head:
    """Builds a formula of one matmul's logits, and emits its `chunked_loss` ops."""

    def __init__(self, recorder: Recorder, kind: type[Formula], matmul: Matmul, moves: Moves, vocab_dim: int) -> None:
        self._recorder, self._kind, self._vocab_dim, self._has_bias = recorder, kind, vocab_dim, matmul.bias is not None
        self._hidden, self._weight, bias = self._factors(matmul, moves)
        self._tensors: dict[str, list[torch.Tensor]] = {"extra": [bias] * self._has_bias, "row": []}
        self._written: dict[int, Any] = {}  # Their proxies, from before any later write.
        self._refs = {_key(matmul, moves): Ref("logits")}
        self._steps: list[Step] = []
        self.results: list[Ref] = []
        self._op: Any = None
        self._link: torch.Tensor | None = None
        self._linked: list[torch.Tensor] = []
        self.gradients: dict[int, torch.Tensor] = {}

    def can_take(self, trained: set[Any]) -> bool:
        """Whether terms with these trained leaves can be added. Autograd is told of a head's inputs only once."""
        return self._link is None or trained <= self._refs.keys()

    def inputs(self) -> list[torch.Tensor]:
        """The tensors that its op takes, in the order of their gradients."""
        return [self._hidden, self._weight, *self._tensors["extra"], *self._tensors["row"]]

    def input(self, kind: str, tensor: torch.Tensor) -> Ref:
        """Add an input of the op, and return its reference. A "row" tensor is chunked, and an "extra" one is not."""
        self._tensors[kind].append(tensor)
        return Ref(kind, len(self._tensors[kind]) - 1)

    def ref(self, term: Any, moves: Moves = ()) -> Any:
        """Add a term's steps and inputs to the formula, and return its reference.

        Its moves are applied to the inputs.
        """
        if isinstance(term, Moved):
            return self.ref(term.term, (term.move, *moves))
        if not isinstance(term, Applied | Given | Matmul):
            return term
        if (key := _key(term, moves)) not in self._refs:
            self._refs[key] = self._new_ref(term, moves)
        return self._refs[key]

    def _new_ref(self, term: Applied | Given | Matmul, moves: Moves) -> Ref:
        if isinstance(term, Applied):
            return self._step(term.op, *(self.ref(each, moves) for each in term.args), **term.kwargs)
        if isinstance(term, Matmul):  # An adapter's, or a second model's head.
            hidden, weight, bias = self._factors(term, moves)
            factors = self.input("row", hidden), self.input("extra", weight)
            if bias is None:
                return self._step(torch.mm, *factors)
            return self._step(torch.addmm, self.input("extra", bias), *factors)
        if term.shape is None:
            return self.input("extra", _columns(term.tensor.reshape(-1), moves) if term.tensor.dim() else term.tensor)
        return self.input("row", self._as_rows(term.tensor.expand(term.shape), moves))

    def _step(self, op: Any, *args: Any, **kwargs: Any) -> Ref:
        self._steps.append(Step(op, args, kwargs))
        return Ref("step", len(self._steps) - 1)

    def _factors(self, matmul: Matmul, moves: Moves) -> tuple[Any, Any, Any]:
        factors = matmul.hidden, matmul.weight, matmul.bias
        hidden, weight, bias = (x.detach() if x is not None and matmul.is_detached else x for x in factors)
        return self._as_rows(hidden, moves), _columns(weight, moves), None if bias is None else _columns(bias, moves)

    def _as_rows(self, tensor: Any, moves: Moves) -> torch.Tensor:
        tensor = functools.reduce(lambda each, move: move.apply(each), moves, tensor)
        return tensor.movedim(self._vocab_dim, -1).reshape(-1, tensor.size(self._vocab_dim))

    def emit(self, gradients: Sequence[Any], wanted: list[bool], values: Sequence[torch.Tensor]) -> list[Any]:
        """Emit a `chunked_loss` op whose results are the fake tensors `values`. Return the `wanted` input gradients.

        `gradients` has the incoming gradients of the formula's results.
        """
        recorder, inputs, count = self._recorder, self.inputs(), 2 + len(self._tensors["extra"])

        def blank(at: int, like: torch.Tensor) -> torch.Tensor:
            return (
                torch.empty_like(like, dtype=summed_dtype(like.dtype)) if 0 < at < count else like.new_empty(like.shape)
            )

        def proxies(make: Any, tensors: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(None if each is None else make(functional.unwrap(each)) for each in tensors)

        blanks = [blank(at, each) if wanted[at] else None for at, each in enumerate(inputs)]
        own = [self._written.setdefault(id(x), recorder.proxy(functional.unwrap(x))) for x in inputs]
        formula = self._kind(recorder.names.like("formula"), self._has_bias, self._steps, self.results)
        args = formula, *own[:2], own[2:count], own[count:], [*proxies(recorder.proxy, gradients)], wanted
        recorder.emit(chunked_loss.bind(args, (proxies(recorder.declare, values), proxies(recorder.declare, blanks))))
        return blanks

    def add(self, wanted: Sequence[Wanted]) -> list[torch.Tensor]:
        """Add terms to the results of its forward op, and return their values."""
        first = len(self.results)
        self.results += (self.ref(each.term) for each in wanted)
        blanks = [self._hidden.new_empty(self._hidden.size(0), each.count, dtype=each.dtype) for each in wanted]
        self.emit([], [False] * len(self.inputs()), blanks)
        self._op = self._joined(self._recorder.ops.pop())
        if self._link is None and any(each.is_differentiable for each in wanted):
            self._linked = self.inputs()
            self._link = _Inputs.apply(self, *self._linked)
        return [
            _Result.apply(self, first + at, [blank], self._link) if each.is_differentiable else blank
            for at, (each, blank) in enumerate(zip(wanted, blanks, strict=True))
        ]

    def _joined(self, op: Any) -> Any:
        """Merge a new forward op into the earlier one, if its inputs can be computed before that.

        Otherwise both run.
        """
        ops, start, needed, earlier = self._recorder.ops, len(self._recorder.ops), [], ()
        if self._op is not None:
            at = next(at for at in reversed(range(len(ops))) if ops[at] is self._op)
            before, earlier = needed_for(op.args, ops[at:], lambda _: False), self._op.output[0]
            if any(each is self._op or must_run(each) for each in before):
                earlier = tuple(each.renamed(self._recorder.names.numbered("t")) for each in earlier)
            else:
                start, needed = at, before
        op, moved = op.from_bsym(output=((*earlier, *op.output[0]), op.output[1])), set(map(id, needed))
        ops[start:] = [*needed, op, *(each for each in ops[start + 1 :] if id(each) not in moved)]
        return op

    def backward(self) -> list[torch.Tensor | None]:
        """Emit its backward op. Returns the gradients of the inputs that autograd knows."""
        inputs, trained = self.inputs(), {id(each) for each in self._linked if each.requires_grad}
        given = [self.gradients.pop(at, None) for at in range(len(self.results))]
        pairs = [*zip(inputs, self.emit(given, [id(each) in trained for each in inputs], ()), strict=True)]
        places = {id(each): iter([blank for x, blank in pairs if x is each]) for each in self._linked}
        return [next(places[id(each)]) for each in self._linked]


def _widest(terms: Sequence[Term]) -> tuple[Matmul, Moves]:
    """The matmul whose logits are chunked, with its moves. The others become steps of the formula.

    It is not a gate of one column, which is broadcast, nor a teacher's head, which has no gradient, nor an adapter,
    whose input is narrower.
    """
    matmuls = ((leaf, moves) for each in terms for leaf, moves in _leaves(each) if isinstance(leaf, Matmul))
    return max(
        matmuls,
        key=lambda each: (not same(each[0].weight.size(1), 1), _needs_gradient(each[0]), each[0].weight.size(0)),
    )


def _columns(tensor: Any, moves: Moves) -> torch.Tensor:
    """The columns of a weight, or of a vector, that the moves keep. A single one is broadcast to all."""
    kept = (each.columns for each in moves if each.columns and tensor.size(-1) != 1)
    return functools.reduce(lambda each, columns: each[..., columns], kept, tensor)


class _Inputs(torch.autograd.Function):
    """The autograd node that emits a head's backward op, once all of its results have handed over their gradients."""

    @staticmethod
    def forward(ctx: Any, head: Head, *inputs: torch.Tensor) -> torch.Tensor:
        """Return an empty tensor, which links each `_Result` to this node."""
        ctx.head = head
        ctx.set_materialize_grads(False)
        return inputs[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        """Emit the head's backward op, and return the gradients of its inputs."""
        check_first_order()
        return None, *ctx.head.backward()


class _Result(torch.autograd.Function):
    """The autograd node of one result of a head. It collects that result's gradient for `_Inputs`."""

    @staticmethod
    def forward(ctx: Any, head: Head, at: int, box: list[torch.Tensor], link: torch.Tensor) -> torch.Tensor:
        """Return the result, which is passed in `box` so that autograd does not take it for an input."""
        ctx.head, ctx.at = head, at
        return box[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        """Store the gradient on the head."""
        ctx.head.gradients[ctx.at] = gradient
        return None, None, None, None
