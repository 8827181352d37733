"""Putting a call that runs eagerly into the trace that is being captured."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from tracefit.capture.opaque.arguments import CallArguments
from tracefit.capture.opaque.call import Call, Outcome
from tracefit.capture.opaque.packing import stores_of
from tracefit.capture.opaque.probing import CannotBeOpaque, Probing
from tracefit.capture.opaque.sites import Cause, Restart, Sites, callers_in, kind_of
from tracefit.capture.origins import Line, Origins
from tracefit.capture.recorder import Recorder
from tracefit.capture.values import ValueReader
from tracefit.compat import calls, functional
from tracefit.errors import TracefitError, printable
from tracefit.executors import opaque, sizes
from tracefit.integrations.flex import kernels as flex
from tracefit.integrations.flex import planned as flex_plan
from tracefit.integrations.transformers import tracing as transformers
from tracefit.ir import Tag, Tensor, Value
from tracefit.patching import replaced
from tracefit.state.code import is_model_file
from tracefit.state.stores import Store


class OpaqueCalls:
    """Intercepts the calls that must run eagerly in one capture, probes them, and records them as ops.

    `inner` has the ids of the modules that may be sites.
    """

    def __init__(
        self,
        recorder: Recorder,
        origins: Origins,
        values: ValueReader,
        call_arguments: CallArguments,
        sites: Sites,
        inner: set[int],
    ) -> None:
        self._recorder, self._origins, self._values, self._call_arguments, self._sites = (
            recorder,
            origins,
            values,
            call_arguments,
            sites,
        )
        self._inner = inner
        self._made: list[tuple[Call, Sequence[torch.Tensor], Sequence[int], bool]] = []

    def finish(self) -> list[Call]:
        """After the model's code has run, note which of each call's tensors it wrote to later. Return the calls."""
        made, self._made = self._made, []
        for call, tensors, versions, _ in made:
            call.written_later = [at for at, each in enumerate(tensors) if each._version != versions[at]]
            call.may_repeat = call.site is not None and not any(has_effect for *_, has_effect in made)
        return [call for call, *_ in made]

    @contextlib.contextmanager
    def active(self, is_dry_run: bool) -> Iterator[None]:
        """In this block, calls of the chosen sites, and of FlexAttention's functions, become opaque ops.

        In a dry run, FlexAttention's functions are traced through placeholders instead.
        """
        chosen = self._sites.chosen
        with contextlib.ExitStack() as stack:
            for function, instead in (flex_plan if is_dry_run else flex).functions().items():
                handler = functools.partial(_traced if is_dry_run else self._by_design, instead)
                stack.enter_context(calls.function_through(function, handler))
            for site in chosen:
                if isinstance(site, CodeType) and (function := calls.function_of(site)):
                    stack.enter_context(calls.function_through(function, functools.partial(self._at_site, site)))
            if kinds := {site[0] for site in chosen if isinstance(site, tuple)}:

                def takes(module: nn.Module) -> bool:
                    return type(module) in kinds and id(module) in self._inner and self._kind_of(module) in chosen

                stack.enter_context(calls.modules_through(takes, lambda x, *y: self._at_site(self._kind_of(x), x, *y)))
            yield

    def avoid(self, reason: str, frames: Sequence[FrameType] | None = None) -> None:
        """Report that the running line, or that of the first of `frames`, can be traced but had better run eagerly.

        Raise `Restart` if a site around it is found.
        """
        frames = self._origins.frames() if frames is None else frames
        callers = [*callers_in(frames, self._inner)]
        lines = (Line(x.f_code.co_filename, x.f_lineno) for x in frames if is_model_file(x.f_code.co_filename))
        if package := transformers.missing_package(frames):
            reason += f" On a GPU, `pip install {package}` replaces it with a much faster kernel."
        with self._call_arguments.unwatched():
            if self._sites.choose(callers, Cause(next(lines, None), reason), self._kind_of, takes_large=False):
                raise Restart

    def _kind_of(self, module: nn.Module) -> Hashable:
        with self._call_arguments.unwatched():
            return kind_of(module, self._call_arguments.as_found(module))

    def _at_site(self, site: Hashable, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        cause, is_module = self._sites.chosen[site], isinstance(function, nn.Module)
        title = printable(self._origins.name_of(function) or "" if is_module else f"{function.__qualname__}()")
        try:
            return self._record(title, function, args, kwargs, site)
        except CannotBeOpaque as error:
            self._sites.reject(site, f"{title} cannot run eagerly inside a trace, since {error}." * is_module)
            self._sites.is_hopeless |= is_module and cause.error is not None and error.raised is cause.error
            raise Restart from None

    def _by_design(self, instead: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return self._record(function.__name__, instead, args, kwargs, None)
        except CannotBeOpaque as error:
            raise TracefitError(f"{function.__name__} cannot be an op of the trace, since {error}.") from error

    def _record(self, title: str, function: Any, args: Any, kwargs: dict[str, Any], site: Hashable) -> Any:
        recorder, call_arguments, cause = self._recorder, self._call_arguments, self._sites.chosen.get(site)
        try:
            call, tensors, numbers, holders = call_arguments.call(
                recorder.names.numbered("call"), title, function, args, kwargs
            )
        except TracefitError as error:
            raise CannotBeOpaque(str(error)) from error
        call.kind = type(function).__name__ if isinstance(function, nn.Module) else "function"
        call.site, call.reason = site, None if cause is None else str(cause)
        proxies = recorder.proxy([*map(functional.unwrap, tensors)])
        probing = Probing(
            call, tensors, proxies, numbers, recorder, self._values, call_arguments, bool(cause and cause.has_effect)
        )
        probing.run(function, may_fix_sizes=cause is None or cause.error is not None)
        if Tag.EFFECT in probing.tags and cause is not None and cause.error is None:
            raise CannotBeOpaque("it changes Python state")
        call.work = flex.with_scores(call.work, function, args, kwargs)
        with self._origins.inside(function):
            emit = _Emitter(call, probing, proxies, recorder.proxy(numbers), recorder, self._values)
            results = _Node.apply(emit, *tensors) if call.differentiated else emit.forward()
        result = self._apply(call, probing.outcome, results, emit.numbers, tensors, holders)
        self._made.append((call, both := [*tensors, *results], [x._version for x in both], Tag.EFFECT in probing.tags))
        return result

    def _apply(self, call: Call, outcome: Outcome, results: Any, numbers: Any, tensors: Any, holders: Any) -> Any:
        result, stored, written = outcome.packed.opened(results, numbers, holders).load()
        stores: dict[int, Store] = {at: each.store for at, each in call.watches.items()}
        stores |= {-at: store for at, store in enumerate((x for each in holders for x in stores_of(each)), 1)}
        for (at, key), value in zip(outcome.keys, stored, strict=True):
            stores[at].write({key: value})
        for at, value in zip(call.written, written, strict=True):
            with torch.set_grad_enabled(value.requires_grad):
                tensors[at].copy_(value)
        return result


def _traced(instead: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return instead(*args, **kwargs)


class _Emitter:
    """Records the forward op and the backward op of one opaque call."""

    def __init__(
        self, call: Call, probing: Probing, inputs: Any, numbers: Any, recorder: Recorder, values: ValueReader
    ) -> None:
        self.call, self._probing, self._recorder, self._values = call, probing, recorder, values
        self._inputs, self._given_numbers = inputs, numbers
        self.numbers: list[Any] = []

    def forward(self) -> tuple[torch.Tensor, ...]:
        """Emit the snapshot op and the forward op, and return fake tensors for the results. Also set `numbers`."""
        call, probing, recorder, names = self.call, self._probing, self._recorder, self._recorder.names
        if probing.sizes is None:
            found = [*map(self._values.new_size, probing.probe.sizes)]
        else:
            found = [*map(recorder.symbols.value_of, probing.sizes)]
        pending, results = iter(found), []
        for like, count in zip(call.results, probing.probe.dimensions, strict=True):
            results.append(self._blank([next(pending) for _ in range(count)], like.order, like.dtype, like.device))
        self.numbers = [*pending]
        self._outputs = [recorder.declare(functional.unwrap(each)) for each in results]
        numbers = [Value(names.numbered("n"), "number") for _ in self.numbers]
        self._tape: tuple[Any, ...] = ()
        if call.differentiated:
            flat = Tensor(
                names.numbered("t"), [probing.flat_bytes], [probing.probe.flat_bytes], torch.uint8, call.device
            )
            self._tape = Value(names.numbered("tape"), "tape"), flat
        expected = [None] * len(found) if probing.sizes is None else recorder.proxy(found)
        python_snapshot = recorder.emit(
            opaque.python_snapshot.bind([call], Value(names.numbered("snapshot"), "Python state"))
        ).output
        args = call, python_snapshot, self._inputs, self._given_numbers, expected
        recorder.emit(opaque.forward.bind(args, (*self._outputs, *numbers, *self._tape), probing.tags))
        if probing.sizes is None:
            for proxy, value in zip(self._outputs, probing.values, strict=True):
                self._values.remember(proxy, value)
            read_ops: list[Any] = [(sizes.size, each, dim) for each in self._outputs for dim in range(each.ndim)]
            for size, read_op in zip(found, [*read_ops, *((sizes.same, each) for each in numbers)], strict=True):
                self._values.define(size, [self._values.read_op(*read_op)])
        return tuple(results)

    def backward(self, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """Emit the backward op, and return a fake gradient, or None, for each input."""
        call, recorder, found = self.call, self._recorder, dict[int, torch.Tensor]()
        likes = []
        for at in call.differentiated:
            like = self._inputs[at]
            shape = [*map(recorder.symbols.value_of, like.sizes)]
            found[at] = self._blank(shape, range(len(shape)), like.torch_dtype, like.torch_device)
            likes.append((recorder.proxy(shape), like.torch_dtype, like.torch_device))
        given = [[*self._inputs, *self._outputs][at] for at in call.given_back]
        incoming = [None if each is None else recorder.proxy(functional.unwrap(each)) for each in gradients]
        outputs = [recorder.declare(functional.unwrap(each)) for each in found.values()]
        absent = Value(recorder.names.numbered("absent"), "set")
        recorder.emit(opaque.backward.bind((call, *self._tape, given, incoming, likes), (*outputs, absent)))
        return [*map(found.get, range(len(self._inputs)))]

    def _blank(self, shape: Any, order: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        with replaced(self._recorder.mode, "listener", None):
            return torch.empty_permuted(shape, [*order], dtype=dtype, device=device)


class _Node(torch.autograd.Function):
    """The autograd node that makes the capture's backward pass emit an opaque call's backward op."""

    @staticmethod
    def forward(ctx: Any, emit: _Emitter, *tensors: torch.Tensor) -> Any:
        """Emit the forward op, and mark the results that need no gradient."""
        ctx.emit, results = emit, emit.forward()
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(x for x, y in zip(results, emit.call.results, strict=True) if not y.requires_grad)
        )
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        """Emit the backward op, unless no result has a gradient."""
        if all(each is None for each in gradients):
            return (None,) * len(ctx.needs_input_grad)
        return None, *ctx.emit.backward(gradients)
