"""Thunder's own front end, as the first half of a capture.

The interpreter traces the forward pass, and other people's transforms rewrite that trace. It then runs in the model's
place, on the capture's fake tensors. So gradients are torch's, and guards and results work as for any other capture.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import thunder
import torch
from thunder.core.proxies import NumberProxy, Proxy, TensorProxy, pyval
from thunder.core.trace import TraceCtx
from thunder.core.transform_common import Transform
from thunder.extend import Executor
from torch import nn

from tracefit.capture import replay
from tracefit.capture.function import Function
from tracefit.capture.origins import Line, Origins
from tracefit.compat import fake, functional
from tracefit.compat.generated import function_of
from tracefit.compat.interpreter import operations
from tracefit.compat.interpreter import run as interpreter
from tracefit.errors import TracefitError, listing
from tracefit.ir import Call, Origin, tag_of
from tracefit.progress import stage
from tracefit.state.stores import Contents, Store, changes_between
from tracefit.state.walk import State


@dataclass(frozen=True)
class Interpreter:
    """The settings for a capture that goes through Thunder's interpreter.

    `transforms` rewrite its traces, and `executors` replace Python functions by symbols of their own.
    """

    transforms: tuple[Transform, ...] = ()
    executors: tuple[Executor, ...] = ()

    def __str__(self) -> str:
        return f"Thunder's interpreter, for {self._names() or 'code that uses its symbols'}"

    def advice(self) -> str:
        """The sentence for an error message that says how to avoid the interpreter."""
        return f"Without {self._names() or 'those symbols'}, the call does not need it."

    def _names(self) -> str:
        return listing([*(type(each).__name__ for each in self.transforms), *(each.name for each in self.executors)])


class Interpretation:
    """One call, traced by Thunder's interpreter and ready to be replayed. It is the interpreter's `Observer`.

    `attributes` has the names of the attributes that the call read.
    """

    def __init__(self, how: Interpreter, entry: nn.Module, args: Any, kwargs: Any, origins: Origins) -> None:
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise TracefitError(f"Autocast is on, which does not work in {how}. {how.advice()}")
        self.attributes, self.mode = {"function"}, fake.plain_mode()
        self._roots = {"self": entry, "args": args, "kwargs": kwargs}
        self._origins, self._calls, self._numbers = origins, list[Call](), itertools.count()
        self._state = State(self._roots)
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._placer = replay.Placer(origins)
        target = entry.function if isinstance(entry, Function) else entry
        transforms = [*(_Rewriter(each) for each in how.transforms), self._placer]
        jitted = thunder.jit(target, transforms=transforms, executors=how.executors, disable_torch_autograd=True)
        self._jitted, self._executor = jitted, thunder.compile_data(jitted).executors_list[0]
        try:
            with functional.without_callers_hooks(), self._state.restoring():
                self._state.substitute(self._blank)
                self._before = [store.read() for store in self._state.stores]
                with self.inside(entry), stage(self._progress):
                    traces = interpreter.interpret(jitted, self._roots["args"], self._roots["kwargs"], self)
                self._placer.note(traces[1], Origin((Call(origins.name_of(entry) or "", -1),)))
        except Exception as error:
            raise _failure(how, error) from error
        with functional.without_callers_hooks():
            self._entry = interpreter.build(jitted, traces)
        self.traces: list[TraceCtx] = self._placer.earlier(self._entry.computation_traces)

    def run(self) -> Any:
        """Replay the traces on the fake inputs, repeat the call's writes to Python state, and return its result."""
        with interpreter.in_context(self._jitted):
            inputs, others = self._entry.prologue_fn(*self._roots["args"], **self._roots["kwargs"])
        computed = self._placer.run(function_of(self._entry.computation_traces[-1]), inputs)
        values = self._entry.epilogue_fn(*others, *computed)
        new = dict(zip(map(id, self._proxies), values, strict=True))
        new |= {identity: original for identity, (_, original) in self._originals.items()}
        for store, changes in self._changes:
            store.write(changes)
        State({"result": (box := [self._result]), **self._roots}).substitute(lambda x: _real(x, new), _FOREIGN)
        return box[0]

    def _progress(self) -> str:
        return "interpreting " + ascii(Origin(tuple(self._calls)).block or "the call").strip("'")

    def read(self, name: str) -> None:
        """Note that the interpreted code has read an attribute of this name."""
        self.attributes.add(name)

    @contextlib.contextmanager
    def inside(self, module: nn.Module) -> Iterator[None]:
        """Tag the ops that are traced in the block with a call of `module`, unless an inner call has tagged them."""
        name = self._origins.name_of(module)
        if name is None or (self._calls and self._calls[-1].module == name):
            yield
            return
        ops = interpreter.current_ops() if self._calls else []
        self._calls.append(Call(name, next(self._numbers) - 1))
        first, origin = len(ops), Origin(tuple(self._calls))
        try:
            yield
        finally:
            self._calls.pop()
            for op in ops[first:]:
                op.tags.add(tag_of(op, Origin) or origin)

    def opaque(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a symbol that calls `function` itself when the trace is replayed."""
        return replay.opaque(self._executor, name, function)

    def results(self, value: Any) -> tuple[Any, ...]:
        """Note the call's result and its writes to Python state, and return the tensor proxies that they hold."""
        stores = zip(self._state.stores, self._before, strict=True)
        self._changes: list[tuple[Store, Contents]] = [(x, changes_between(old, x.read())) for x, old in stores]
        self._result = value
        found: dict[int, Any] = {}
        State({"result": [value], **self._roots}).substitute(lambda x: found.setdefault(id(x), x), TensorProxy)
        self._proxies = tuple(found.values())
        return self._proxies

    def _blank(self, tensor: torch.Tensor) -> torch.Tensor:
        """A plain fake tensor like this functional one. Thunder reads sizes outside the modes that the latter needs."""
        if not functional.is_wrapped(tensor):
            return tensor
        known = next((blank for blank, original in self._originals.values() if original is tensor), None)
        if known is None:
            known = fake.like(self.mode, functional.unwrap(tensor)).requires_grad_(tensor.requires_grad)
            if isinstance(tensor, nn.Parameter):
                functional.pose_as_parameter(known)
            self._originals[id(known)] = known, tensor
        return known


_FOREIGN = (torch.Tensor, Proxy, thunder.dtypes.dtype, thunder.devices.Device)


def _real(value: Any, new: dict[int, Any]) -> Any:
    if id(value) in new:
        return new[id(value)]
    return pyval(value) if isinstance(value, NumberProxy) else operations.as_in_torch(value)


class _Rewriter(Transform):
    """Runs only the `transform_traces_pre_prologue` hook of a transform, and checks the traces that it returns.

    The transform's other hooks have already been given the user's module, or get the final traces.
    """

    def __init__(self, transform: Transform) -> None:
        self._transform = transform

    def transform_traces_pre_prologue(self, *traces: TraceCtx, **options: Any) -> Sequence[TraceCtx]:
        name = type(self._transform).__name__
        result = self._transform.transform_traces_pre_prologue(*traces, **options)
        if not (isinstance(result, Sequence) and len(result) == len(traces)):
            raise TracefitError(f"{name} must return the prologue, the computation and the epilogue.")
        made = {each.name for each in result[1].args if isinstance(each, Proxy)}
        for op in result[1].bound_symbols:
            for each in op.flat_proxy_args if op.sym.name != "unpack_trivial" else ():
                if isinstance(each, TensorProxy) and each.name not in made:
                    raise TracefitError(
                        f"After {name}, {op.sym.name} reads {each.name}, which no earlier op makes. "
                        "Where an op is replaced, later ops must be given the new result."
                    )
            made.update(each.name for each in op.flat_proxy_outs)
        return result


def _failure(how: Interpreter, error: Exception) -> TracefitError:
    place = getattr(error, "place", None)
    cause = error.__cause__ or error  # Thunder's own message prints the whole model.
    what = str(cause) if isinstance(cause, TracefitError) else f"{type(cause).__name__}: {cause}"
    where = f" ({Line(*place)})" if place else ""
    return TracefitError(f"{what}{where}\nThe call was traced by {how}, which cannot follow that. {how.advice()}")
