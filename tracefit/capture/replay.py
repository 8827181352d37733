"""Replaying a trace from Thunder's interpreter under torch's autograd, as the model's own code would have run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from thunder.core import prims
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace
from thunder.core.transform_common import Transform
from thunder.extend import OperatorExecutor, TemporaryExecutor, get_always_executors

from tracefit.capture.origins import Line, Origins, last_model_line
from tracefit.compat.interpreter import operations
from tracefit.compat.interpreter import run as interpreter
from tracefit.errors import TracefitError
from tracefit.ir import Origin, tag_of

_executor = OperatorExecutor("tracefit_replay")


def _marker(name: str, function: Callable[..., Any]) -> Any:
    return _executor.register_operator(name, meta=lambda *_: None, fn=function, tags=(prims.OpTags.DONT_DCE,))


# Thunder drops its own, and marks the results instead, which a transform that makes new ops would lose.
_set_grad_mode = _marker("set_grad_mode", lambda mode: torch.set_grad_enabled(mode))
_move_to = _marker("move_to", lambda place: place())
_in_torch = _marker("in_torch", lambda call, *operands: call(*operands))
# An operand of each opaque symbol, which may be random or have effects, so that none is folded into a constant.
_unknown = _executor.register_operator("unknown", meta=lambda: operations.proxy_for(torch.empty(0)), fn=lambda: None)


class Placer(Transform):
    """The last transform: it marks each op's module and source line, and turns it back into the torch call it was."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._by_result: dict[str, Origin] = {}

    def note(self, trace: TraceCtx, outermost: Origin) -> None:
        """Remember each op's origin, and replace the changes of grad mode by ops that Thunder keeps.

        Call it before the other transforms. `outermost` is the origin of the ops that have none.
        """
        self._outermost = outermost
        for at, op in enumerate(trace.bound_symbols):
            if op.sym.id == "set_grad_enabled":
                trace.bound_symbols[at] = _set_grad_mode.bind(bool(*op.args, *op.kwargs.values()), output=None)
            elif op.sym.id is not prims.PrimIDs.UNPACK_TRIVIAL:
                origin = tag_of(op, Origin) or outermost
                self._by_result.update((each.name, origin) for each in op.flat_proxy_outs)

    def transform_traces_pre_prologue(
        self, prologue: TraceCtx, computation: TraceCtx, epilogue: TraceCtx, **options: Any
    ) -> Sequence[TraceCtx]:
        self._last, placed, origin = computation, from_trace(computation), self._outermost
        for op in computation.bound_symbols:
            _check_gradient(op, options["executors_list"])
            if op.flat_proxy_outs and op.sym.id is not prims.PrimIDs.UNPACK_TRIVIAL:
                # A transform's new op takes the place of the one whose result it makes, or else of the one before.
                origin = tag_of(op, Origin) or self._by_result.get(op.flat_proxy_outs[0].name, origin)
                line = Line(op.source_filename, op.source_positions.lineno) if op.source_positions else None
                placed.bound_symbols.append(_move_to.bind(_Place(self._origins, origin, line), output=None))
            placed.bound_symbols.append(_as_written(op, options["executors_list"]))
        return prologue, placed, epilogue

    def earlier(self, traces: Sequence[TraceCtx]) -> list[TraceCtx]:
        """The leading `traces`, up to this transform's input. They are the ones that a user of Thunder would expect."""
        return list(traces[: next(at for at, each in enumerate(traces) if each is self._last) + 1])

    def run(self, computation: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Call the computation. An error in generated code is raised again at the model's own source line."""
        try:
            return computation(*inputs)
        except Exception as error:
            line, last = self._origins.line(), last_model_line(error.__traceback__)
            if line is not None and last is not None and last.path.startswith("thunder."):  # Generated code.
                _raise_at(line, error)
            raise
        finally:
            self._origins.fixed = None


def _raise_at(line: Line, error: Exception) -> None:
    """Raise `error` as if from this source line, since messages take their line from the traceback."""
    exec(compile("\n" * (line.number - 1) + "raise error", line.path, "exec"), {"error": error.with_traceback(None)})


class _Place:
    """A callable that tells `Origins` which module and source line the following ops belong to."""

    def __init__(self, origins: Origins, origin: Origin, line: Line | None) -> None:
        self._origins, self._place = origins, (origin, line)

    def __call__(self) -> None:
        self._origins.fixed = self._place


def _as_written(op: BoundSymbol, executors: Sequence[Any]) -> BoundSymbol:
    """The op as the torch call that it came from, unless that is unknown or a user's executor can run the op.

    The call stays even if its result is unused: it may be a random op, or update statistics.
    """
    origin = tag_of(op, operations.StandsFor)
    if origin is None or (operands := origin.operands(op)) is None:
        return op
    if any(each.can_execute(op) for each in executors if each not in get_always_executors()):
        return op
    return _in_torch.bind(origin.call, *operands, output=tuple(op.flat_proxy_outs))


def _check_gradient(op: BoundSymbol, executors: Sequence[Any]) -> None:
    if interpreter.has_own_gradient(op.sym, executors):
        raise TracefitError(
            f"The symbol {op.sym.name} has a gradient rule in Thunder, and tracefit takes its gradients from torch. "
            "Implement the symbol with a torch.autograd.Function instead."
        )
    for each in op.subsymbols:
        _check_gradient(each, executors)


def opaque(executor: TemporaryExecutor, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A symbol that calls `function` itself, and that Thunder neither drops nor folds into a constant."""

    name = name.strip("_") if name.isidentifier() else "function"
    symbol = executor.register_operator(
        name,
        meta=lambda _, /, *args, **kwargs: operations.on_proxies(function, *args, **kwargs),
        fn=lambda _, /, *args, **kwargs: function(*args, **kwargs),
        tags=(prims.OpTags.DONT_DCE,),
    )
    return lambda *args, **kwargs: symbol(_unknown(), *args, **kwargs)
