"""Turning terms of a head's logits into one op on the projection's own inputs, and one more in the backward pass."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tracefit.capture.logits import Product
from tracefit.capture.moves import Move
from tracefit.capture.recorder import Recorder
from tracefit.capture.terms import Applied, Given, Moved, Term
from tracefit.compat import functional
from tracefit.errors import Unsupported
from tracefit.executors.cross_entropy import summed_dtype
from tracefit.executors.rows import Formula, Ref, Step, chunked_rows
from tracefit.ir import must_run, needed_for

Moves = tuple[Move, ...]


class Wanted(NamedTuple):
    """A term that gives `count` numbers for each row."""

    term: Term
    dtype: torch.dtype
    is_differentiable: bool
    count: Any = 1


def cannot_chunk(reason: str) -> Unsupported:
    return Unsupported(f"ChunkedLoss cannot chunk its loss: {reason}. Leave ChunkedLoss() out.")


def check_first_order() -> None:
    if torch.is_grad_enabled():
        raise cannot_chunk("the model differentiates it with create_graph=True")


def _leaves(term: Any, moves: Moves = ()) -> Iterator[tuple[Product | Given, Moves]]:
    if isinstance(term, Moved):
        yield from _leaves(term.term, (term.move, *moves))
    elif isinstance(term, Applied):
        yield from (leaf for each in term.args for leaf in _leaves(each, moves))
    elif isinstance(term, Product | Given):
        yield term, moves


def _key(term: Any, moves: Moves) -> tuple[Any, ...]:
    return term, *(each.key for each in moves)


def _needs_gradient(leaf: Product | Given) -> bool:
    if isinstance(leaf, Given):
        return leaf.tensor.requires_grad
    return not leaf.is_cut_off and any(x is not None and x.requires_grad for x in (leaf.hidden, leaf.weight, leaf.bias))


class Heads:
    """Terms of the same rows share their ops, so the projection runs once in each pass for all of them."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._in_grad_mode = recorder, torch.is_grad_enabled()
        self._by_rows: dict[Any, list[_Head]] = defaultdict(list)

    def clear(self) -> None:
        for each in itertools.chain(*self._by_rows.values()):
            vars(each).clear()  # Its autograd node leads back to it.
        self._by_rows.clear()

    def __bool__(self) -> bool:
        return bool(self._by_rows)

    def compute(self, wanted: Sequence[Wanted], class_dim: int) -> list[torch.Tensor]:
        """Each result has two dimensions, the first for the rows."""
        leaves = [leaf for each in wanted for leaf in _leaves(each.term)]
        products = (each for each in leaves if isinstance(each[0], Product))
        widest = max(products, key=lambda each: (each[0].weight.size(0), _needs_gradient(each[0])))  # type: ignore[union-attr]
        trained = {_key(*each) for each in leaves if _needs_gradient(each[0])}
        heads = self._by_rows[*_key(*widest), class_dim]
        # A checkpoint would expect these ops again when it repeats the model's code.
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: x)
        with torch.set_grad_enabled(self._in_grad_mode or torch.is_grad_enabled()), torch._C._DisableAutocast(), hooks:
            if not (heads and heads[-1].can_take(trained)):
                heads.append(_Head(self._recorder, *widest, class_dim))
            return heads[-1].add(wanted)


class _Head:
    def __init__(self, recorder: Recorder, product: Any, moves: Moves, class_dim: int) -> None:
        self._recorder, self._class_dim, self._has_bias = recorder, class_dim, product.bias is not None
        hidden, self._weight, bias = _factors(product)
        self._hidden = self._as_rows(hidden, moves)
        self._tensors: dict[str, list[torch.Tensor]] = {"extra": [bias] * self._has_bias, "row": []}
        self._written: dict[int, Any] = {}  # Their proxies, from before any later write.
        self._refs = {_key(product, moves): Ref("logits")}
        self._steps: list[Step] = []
        self._results: list[Ref] = []
        self._op: Any = None
        self._link: torch.Tensor | None = None
        self._linked: list[torch.Tensor] = []
        self.gradients: dict[int, torch.Tensor] = {}

    def can_take(self, trained: set[Any]) -> bool:
        """Autograd has been told of its inputs."""
        return self._link is None or trained <= self._refs.keys()

    def _as_rows(self, tensor: torch.Tensor, moves: Moves) -> torch.Tensor:
        for move in moves:
            tensor = move.apply(tensor)
        return tensor.movedim(self._class_dim, -1).reshape(-1, tensor.size(self._class_dim))

    def _input(self, kind: str, tensor: torch.Tensor) -> Ref:
        self._tensors[kind].append(tensor)
        return Ref(kind, len(self._tensors[kind]) - 1)

    def _step(self, op: Any, *args: Any, **kwargs: Any) -> Ref:
        self._steps.append(Step(op, args, kwargs))
        return Ref("step", len(self._steps) - 1)

    def _ref(self, term: Any, moves: Moves) -> Any:
        if isinstance(term, Moved):
            return self._ref(term.term, (term.move, *moves))
        if not isinstance(term, Applied | Given | Product):
            return term
        if (key := _key(term, moves)) not in self._refs:
            self._refs[key] = self._new_ref(term, moves)
        return self._refs[key]

    def _new_ref(self, term: Applied | Given | Product, moves: Moves) -> Ref:
        if isinstance(term, Applied):
            return self._step(term.op, *(self._ref(each, moves) for each in term.args), **term.kwargs)
        if isinstance(term, Product):  # Such as an adapter's.
            hidden, weight, bias = _factors(term)
            factors = self._input("row", self._as_rows(hidden, moves)), self._input("extra", weight)
            if bias is None:
                return self._step(torch.mm, *factors)
            return self._step(torch.addmm, self._input("extra", bias), *factors)
        if term.shape is None:
            return self._input("extra", term.tensor.reshape(-1) if term.tensor.dim() else term.tensor)
        return self._input("row", self._as_rows(term.tensor.expand(term.shape), moves))

    def _inputs(self) -> list[torch.Tensor]:
        return [self._hidden, self._weight, *self._tensors["extra"], *self._tensors["row"]]

    def _bind(self, gradients: list[Any], wanted: list[bool], output: Any) -> Any:
        recorder, count = self._recorder, 2 + len(self._tensors["extra"])
        proxies = [self._written.setdefault(id(x), recorder.proxy(functional.unwrap(x))) for x in self._inputs()]
        formula = Formula(recorder.names.like("formula"), self._has_bias, self._steps, self._results)
        return chunked_rows.bind([formula, *proxies[:2], proxies[2:count], proxies[count:], gradients, wanted], output)

    def add(self, wanted: Sequence[Wanted]) -> list[torch.Tensor]:
        first, recorder = len(self._results), self._recorder
        self._results += (self._ref(each.term, ()) for each in wanted)
        blanks = [self._hidden.new_empty(self._hidden.size(0), each.count, dtype=each.dtype) for each in wanted]
        own, none = tuple(recorder.declare(functional.unwrap(each)) for each in blanks), [False] * len(self._inputs())
        earlier = self._op.output[0] if self._op else ()
        self._op = self._put(recorder.emit(self._bind([], none, ((*earlier, *own), (None,) * len(none)))), own)
        if self._link is None and any(each.is_differentiable for each in wanted):
            self._linked = self._inputs()
            self._link = _Inputs.apply(self, *self._linked)
        return [
            _Result.apply(self, first + at, [blank], self._link) if each.is_differentiable else blank
            for at, (each, blank) in enumerate(zip(wanted, blanks, strict=True))
        ]

    def _put(self, op: Any, own: tuple[Any, ...]) -> Any:
        """The new op takes the earlier one's place if its inputs can be made before that. Else both run."""
        ops = self._recorder.ops
        if self._op is None:
            return op
        start = next(at for at in reversed(range(len(ops))) if ops[at] is self._op)
        needed = needed_for(op.args, ops[start:-1], lambda _: False)
        if any(each is self._op or must_run(each) for each in needed):
            unused = (each.renamed(self._recorder.names.numbered("t")) for each in self._op.output[0])
            ops[-1] = op.from_bsym(output=((*unused, *own), op.output[1]))
            return ops[-1]
        moved = set(map(id, needed))
        ops[start:] = [*needed, op, *(each for each in ops[start + 1 : -1] if id(each) not in moved)]
        return op

    def backward(self) -> list[torch.Tensor | None]:
        recorder, inputs, rows = self._recorder, self._inputs(), {*map(id, (self._hidden, *self._tensors["row"]))}
        trained = {id(each) for each in self._linked if each.requires_grad}
        blanks = [
            None
            if id(x) not in trained
            else x.new_empty(x.shape)
            if id(x) in rows
            else torch.empty_like(x, dtype=summed_dtype(x.dtype))
            for x in inputs
        ]
        given = [self.gradients.pop(at, None) for at in range(len(self._results))]
        given = [None if x is None else recorder.proxy(functional.unwrap(x)) for x in given]
        made = tuple(None if x is None else recorder.declare(functional.unwrap(x)) for x in blanks)
        recorder.emit(self._bind(given, [x is not None for x in blanks], ((), made)))
        places = {
            id(each): iter([b for x, b in zip(inputs, blanks, strict=True) if x is each]) for each in self._linked
        }
        return [next(places[id(each)]) for each in self._linked]


def _factors(product: Product) -> list[Any]:
    factors = product.hidden, product.weight, product.bias
    return [each.detach() if each is not None and product.is_cut_off else each for each in factors]


class _Inputs(torch.autograd.Function):
    """It runs once all of a head's results have handed over their gradients."""

    @staticmethod
    def forward(ctx: Any, head: _Head, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.head = head
        ctx.set_materialize_grads(False)
        return inputs[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        check_first_order()
        return None, *ctx.head.backward()


class _Result(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: _Head, at: int, box: list[torch.Tensor], link: torch.Tensor) -> torch.Tensor:
        ctx.head, ctx.at = head, at
        return box[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        ctx.head.gradients[ctx.at] = gradient
        return None, None, None, None
