"""Answering a model that asks for a tensor's value, as `if mask.all():` does, or makes a size of one.

Where the value follows from the arguments and buffers alone, it is computed for real, and the few ops that compute it
become a guard that runs before every later call. That either expects the same value, or gives it to the trace as a
symbol. A value that depends on weights or on chance cannot be known without running the model.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from thunder.core.symbol import BoundSymbol

from tracefit.capture.origins import Line, Origins
from tracefit.capture.recorder import Recorder
from tracefit.compat import functional
from tracefit.executors import sizes
from tracefit.executors.aten import operator_for
from tracefit.executors.codegen import to_function
from tracefit.executors.symbols import Operator
from tracefit.ir import Tensor, Value, make_trace, must_run, needed_for, producers, proxies_in
from tracefit.trees import leaves_in

aten = torch.ops.aten


class _Differs(Exception):
    pass


def _expect(value: Any, expected: str, question: int) -> None:
    if repr(value) != expected:
        raise _Differs(question)


_expecting = Operator("expect", _expect)
tolist = Operator("tolist", torch.Tensor.tolist)


class _Question(NamedTuple):
    """The last of its `ops` gives the answer. Without an `expected` one, that is a symbol."""

    position: int  # Among the recorded ops.
    ops: Sequence[BoundSymbol]
    expected: str | None
    line: Line | None


@dataclass(frozen=True)
class ValueGuard:
    """All of a capture's questions as one function of the `inputs`, which gives the values of the `derived` symbols."""

    ops: Sequence[BoundSymbol]
    function: Callable[..., Any] | None
    inputs: tuple[str, ...]
    derived: Mapping[str, int]  # With their values in the captured call.
    lines: Sequence[Line | None]
    fixes_numbers: bool  # A symbol or an opaque call could take the place of a value that it expects.

    def guard_values(self, values: Mapping[str, Any]) -> dict[str, int] | str:
        """The derived symbols, or else what has changed."""
        if self.function is None:
            return {}
        try:
            return dict(zip(self.derived, self.function(*(values[name] for name in self.inputs)), strict=True))
        except _Differs as error:
            return f"the tensor value that is read at {self.lines[error.args[0]]}"
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):  # A capture will say what is wrong.
            return "the values that the model's code computes from its arguments"


class ValueReader:
    """`known` gives the real value of each trace input that a guard may read. `run` calls what computes on those.

    Without `has_symbols` each size that it follows is fixed. If it `generalises`, an int that is read is a symbol too.
    """

    def __init__(
        self,
        recorder: Recorder,
        origins: Origins,
        known: Mapping[str, Callable[[], Any]],
        run: Callable[[Callable[[], Any]], Any],
        has_symbols: bool,
        generalises: bool,
    ) -> None:
        self._recorder, self._origins, self._run = recorder, origins, run
        self._has_symbols, self._generalises = has_symbols, generalises
        self._values = dict(known)
        self._known, self._seen = {*known}, 0
        self._questions: list[_Question] = []
        self._derived: dict[str, int] = {}
        self._fixes_numbers = False

    def knows(self, tree: Any) -> bool:
        """Whether these proxies follow from the arguments and the buffers."""
        for op in self._recorder.ops[self._seen :]:
            if not must_run(op) and all(each.name in self._known for each in op.flat_proxy_args):
                self._known.update(each.name for each in op.flat_proxy_outs)
        self._seen = len(self._recorder.ops)
        return all(each.name in self._known for each in proxies_in(tree))

    def real(self, tree: Any, extra: Sequence[BoundSymbol] = ()) -> Any:
        """The values of proxies that it `knows`, or that `extra` ops make of such."""
        ops = (
            op for op in (*self._recorder.ops, *extra) if not any(x.name in self._values for x in op.flat_proxy_outs)
        )
        needed = needed_for(tree, [*ops], keep=lambda op: False)
        inputs = _inputs_of(needed, tree)
        function = to_function(make_trace("guard", "tracefit", inputs, needed, tree))
        return self._run(lambda: function(*(self._values[each.name]() for each in inputs)))

    def remember(self, proxy: Tensor, value: torch.Tensor) -> None:
        self._values[proxy.name] = lambda: value

    def forget(self) -> None:
        self._values.clear()

    def question(self, operator: Operator, *args: Any) -> BoundSymbol:
        return operator.bind(args, Value(self._recorder.names.numbered("answer"), "number"))

    def read(self, question: BoundSymbol) -> Any:
        """None if the answer cannot be known."""
        if not self.knows(question.flat_proxy_args):
            return None
        answer = self.real(question.output, [question])
        if type(answer) is int and self._generalises:
            number = self._recorder.symbols.new_number(answer)
            self.define(number, [question])
            return number
        self._fixes_numbers |= type(answer) in (int, list)
        self.define(answer, [question])
        return answer

    def assume(self, condition: torch.Tensor, useful: Callable[[], bool]) -> bool:
        """True, with a guard, if `condition` holds and `useful()`. Otherwise the trace assumes nothing."""
        scalar = self._recorder.proxy(functional.unwrap(condition))
        question = self.question(operator_for(aten._local_scalar_dense.default), scalar)
        if not (self.knows(scalar) and self.real(question.output, [question]) and useful()):
            return False
        self.define(True, [question])
        return True

    def new_size(self, value: int) -> Any:
        """It must be given to `define`."""
        return self._recorder.symbols.new_size(value) if self._has_symbols and value > 1 else value

    def define(self, answer: Any, ops: Sequence[BoundSymbol]) -> None:
        """The last of the `ops` gives this new symbol, or must give this value."""
        expected = None if isinstance(answer, torch.SymInt) else repr(answer)
        if expected is None:
            symbol = self._recorder.bind(answer.node._expr)
            value = self._derived[symbol.name] = answer.node.hint
            self._known.add(symbol.name)
            self._values[symbol.name] = lambda: value
            ops = [*ops[:-1], ops[-1].from_bsym(output=symbol)]
        self._questions.append(_Question(len(self._recorder.ops), ops, expected, self._origins.line()))

    def size_questions(self, op: BoundSymbol, unknowns: Collection[sympy.Symbol]) -> dict[str, list[BoundSymbol]]:
        """How to compute the sizes of its results that depend on data. Empty if they cannot be known."""
        if self.knows(op.flat_proxy_args):
            dims = ((size, x, dim) for x in op.flat_proxy_outs for dim, size in enumerate(x.sizes) if size in unknowns)
            found = {size.name: [op, self.question(sizes.size, tensor, dim)] for size, tensor, dim in dims}
            return found if len(found) == len(unknowns) else {}
        is_index = op.sym is operator_for(aten.index.Tensor).symbol and len(unknowns) == 1
        masks = [x for x in proxies_in(op.args[1]) if x.torch_dtype is torch.bool] if is_index else []
        if len(masks) != 1 or not self.knows(op.args[1]):
            return {}
        count = Tensor(self._recorder.names.numbered("t"), (), (), torch.int64, masks[0].torch_device)
        item = self.question(operator_for(aten._local_scalar_dense.default), count)
        return {each.name: [operator_for(aten.sum.default).bind(masks, count), item] for each in unknowns}

    def follow(self, ops: Sequence[BoundSymbol]) -> Any:
        size = self.new_size(self.real(ops[-1].output, ops))
        self.define(size, ops)
        return size

    def guard(self, conditions: Iterable[sympy.Basic]) -> ValueGuard:
        """Each of the `conditions` on derived symbols is checked as soon as it can be, since later ops rely on it."""
        recorded, names, bound = self._recorder.ops, self._recorder.names, self._recorder.bound
        order = {name: at for at, name in enumerate(self._derived)}
        after: dict[str, dict[sympy.Basic, None]] = {}
        for each in conditions:
            if own := order.keys() & map(str, each.free_symbols):
                after.setdefault(max(own, key=order.__getitem__), {})[each] = None
        ops, start = list[BoundSymbol](), 0
        for at, (position, asking, expected, _) in enumerate(self._questions):
            ops += (*recorded[start:position], *asking)
            start, answer = position, asking[-1].output
            ops += [] if expected is None else [_expecting.bind((answer, expected, at), None)]
            for each in after.get(answer.name, ()):
                ops.append(holds := sizes.evaluate(each, bound, names.numbered("n"), ()))
                ops.append(_expecting.bind((holds.output, "True", at), None))
        results = [bound[name] for name in self._derived]
        ops = needed_for(results, [*{id(op): op for op in ops}.values()], lambda op: op.sym is _expecting.symbol)
        inputs = _inputs_of(ops, results)
        function = None
        if inputs or results or any(map(_reads_outer_tensor, ops)):  # Otherwise it cannot fail.
            function = to_function(make_trace("guard", "tracefit", inputs, ops, results))
        lines = [each.line for each in self._questions]
        fixes_numbers = self._fixes_numbers and function is not None
        return ValueGuard(ops, function, tuple(x.name for x in inputs), self._derived, lines, fixes_numbers)


def _inputs_of(ops: Sequence[BoundSymbol], results: Any) -> list[Any]:
    made, used = producers(ops), proxies_in([[op.flat_proxy_args for op in ops], results])
    return [*{each.name: each for each in used if each.name not in made}.values()]


def _reads_outer_tensor(op: BoundSymbol) -> bool:
    """What `torch.tensor(...)` makes is cloned."""
    return op.sym is not operator_for(aten.clone.default).symbol and bool(leaves_in(torch.Tensor, (op.args, op.kwargs)))
