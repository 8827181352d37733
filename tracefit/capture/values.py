"""Answering a model that asks for a tensor's value, as `if mask.all():` does.

Where the value follows from the arguments and buffers alone, it is computed for real, and the few ops that compute it
become a guard that runs before every later call. A value that depends on weights or on chance cannot be known without
running the model.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.capture.origins import Line, Origins
from tracefit.capture.recorder import Recorder
from tracefit.compat import functional
from tracefit.executors.aten import operator_for
from tracefit.executors.codegen import to_function
from tracefit.ir import Tag, Value, make_trace, must_run, needed_for, producers


@dataclass(frozen=True)
class ValueGuard:
    function: Callable[..., Any]
    inputs: tuple[str, ...]
    expected: str
    line: Line | None

    def holds(self, values: Mapping[str, Any]) -> bool:
        return repr(self.function(*(values[name] for name in self.inputs))) == self.expected


class ValueReader:
    """`known` gives the real value of each trace input that a guard may read."""

    def __init__(self, recorder: Recorder, origins: Origins, known: Mapping[str, Callable[[], Any]]) -> None:
        self.guards: list[ValueGuard] = []
        self._recorder = recorder
        self._origins = origins
        self._known = known

    def read(self, question: BoundSymbol) -> Any:
        answer, guard = self._evaluate(question)
        if guard is not None:
            self.guards.append(guard)
        return answer

    def assume(self, condition: torch.Tensor, useful: Callable[[], bool]) -> bool:
        """True, with a guard, if `condition` holds and `useful()`. Otherwise the trace assumes nothing."""
        scalar = self._recorder.proxy(functional.unwrap(condition))
        item = operator_for(torch.ops.aten._local_scalar_dense.default)
        answer, guard = self._evaluate(item.bind([scalar], Value("answer", "number")))
        if guard is None or not answer or not useful():
            return False
        self.guards.append(guard)
        return True

    def _evaluate(self, question: BoundSymbol) -> tuple[Any, ValueGuard | None]:
        ops = needed_for(question.output, [*self._recorder.ops, question], keep=lambda op: False)
        made = producers(ops)
        inputs = {arg.name: arg for op in ops for arg in op.flat_proxy_args if arg.name not in made}
        if any(must_run(op) or Tag.BACKWARD in op.tags for op in ops) or not inputs.keys() <= self._known.keys():
            return None, None
        with functional.without_callers_hooks():
            function = to_function(make_trace("guard", "tracefit", list(inputs.values()), ops, question.output))
            answer = function(*(self._known[name]() for name in inputs))
        return answer, ValueGuard(function, tuple(inputs), repr(answer), self._origins.line())
