"""Capture: a call of a module becomes one trace of its forward and backward, with the conditions for reusing it.

    def joint(*tensors, *symbols, gradients):
        ...                                   # forward
        (t_grad_0, _) = take(gradients)       # one for each output
        ...                                   # backward
        return {"outputs": (...), "gradients": (...), "written": (...)}

"gradients" has one entry for each tensor argument, and so has "written", for what the backward pass writes to it.
"""

import contextlib
import dataclasses
import functools
import gc
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.capture import joint_passes
from tracefit.capture.backward_reads import BackwardReads
from tracefit.capture.epilogue import Epilogue
from tracefit.capture.findings import Findings
from tracefit.capture.function import Function
from tracefit.capture.gradients import INCOMING, Output, TakesNone
from tracefit.capture.interpreted import Interpreter
from tracefit.capture.loss.chunker import HeadsFound
from tracefit.capture.opaque.call import Call
from tracefit.capture.opaque.sites import Restart
from tracefit.capture.recorder import Recorder
from tracefit.capture.refusal import cannot_capture, refusal
from tracefit.capture.retry import Retry
from tracefit.capture.tracing import FixedSizes, Input, Options, Traced, Tracer
from tracefit.capture.unguarded import ADVICE, Unguarded
from tracefit.capture.values import ValueGuard
from tracefit.compat import functional
from tracefit.compat.symbols import noting_calls
from tracefit.errors import TracefitError
from tracefit.executors import sizes
from tracefit.executors.aten import operator_for
from tracefit.executors.attention import as_attention
from tracefit.ir import (
    Tag,
    Tensor,
    Value,
    make_trace,
    needed_for,
    normal,
    proxies_in,
    substitute,
    values_of,
    with_inputs,
)
from tracefit.progress import stage
from tracefit.state.lookups import Lookups, Narrowing
from tracefit.state.reads import ReadGuard
from tracefit.state.signature import as_captured, gaps
from tracefit.state.snapshot import Snapshot
from tracefit.state.stores import join
from tracefit.state.walk import State
from tracefit.trees import leaves_in


@dataclass(frozen=True)
class Capture:
    """The result of a capture: the joint trace, and all that is needed to guard it and to call it.

    `state` has the objects of the captured call, walked as far as its code looked. Positions refer to it.
    """

    trace: TraceCtx
    state: State
    attributes: tuple[str, ...]
    executed: frozenset[CodeType]
    snapshot: Snapshot
    traced_paths: dict[str, str]  # By a tensor's path in `state`, the one that `varying` must give it.
    inputs: list[Input]
    symbols: dict[str, tuple[int, int]]  # The tensor and dimension that each symbol is read from.
    bounds: dict[str, int]  # The upper bounds of the data-dependent symbols.
    size_guard: Callable[..., bool]
    values: ValueGuard
    fixed_sizes: FixedSizes
    calls: Sequence[Call]
    reads: ReadGuard
    backward_reads: BackwardReads
    taking_none: Sequence[TakesNone]
    pinned: Mapping[int, Any]  # By their positions, the objects that opaque calls refer to.
    epilogue: Epilogue
    output_count: int
    differentiable_outputs: tuple[Output, ...]
    strided: Collection[int]  # The positions of the tensors for which it matters whether they have gaps.
    cached_outputs: frozenset[int]  # The outputs that are keys and values of a KV cache.
    earlier: Sequence[TraceCtx]  # The traces that this one was made from.
    interpreter: Interpreter | None
    lacks_loss: bool  # ChunkedLoss has found no loss to chunk.
    is_of_root: bool  # The call is one of the model itself.

    def examples(self) -> dict[str, Any]:
        """The captured call's value for each symbol, and for each plain tensor that needs no gradient, by its name."""
        plain = (x for x in self.inputs if type(x.real) is torch.Tensor and not x.real.requires_grad)
        lengths = {name: self.state.tensors[at].size(dim) for name, (at, dim) in self.symbols.items()}
        return {each.proxy.name: as_captured(each.real) for each in plain} | lengths | self.state.derived


def capture(
    roots: dict[str, Any],
    varying: Mapping[str, Collection[int]],
    options: Options,
    executed: frozenset[CodeType] = frozenset(),
    findings: Findings | None = None,
) -> Capture:
    """Trace the call in `roots` into a joint trace, and try again with other settings until an attempt succeeds.

    `roots` is as for `Tracer`, and `varying` gives the symbolic dimensions by a tensor's path. The code that earlier
    captures `executed` is guarded too, so that they can share one walk. `findings` is updated in place with what the
    attempts learn. If no attempt can succeed, it raises a `TracefitError` that says why.
    """
    model, findings = roots["self"], findings or Findings()
    _check_no_iterators(model, (("args", each) for each in leaves_in(Iterator, roots["args"])))
    grad_enabled, with_gaps = torch.is_grad_enabled(), set[str]()
    while True:
        tracer, called, failure = Tracer(roots, options, findings), list[Any](), None
        try:
            with (
                noting_calls(called),
                stage(tracer.recorder.progress),
                functional.without_callers_hooks(),
                torch.inference_mode(False),
                torch.set_grad_enabled(grad_enabled),
            ):
                traced = tracer.trace(varying, with_gaps)
        except Restart:
            continue
        except HeadsFound as found:
            options = dataclasses.replace(options, heads=found.heads)
            continue
        except Unguarded as read:
            retry = Retry(roots, tracer, findings, has_sites=options.interpreter is None)
            if retry.for_unguarded(read, takes_large=not any(varying.values())):
                continue
            reasons = filter(None, (read.cause.reason, findings.sites.last_rejection, ADVICE))
            raise cannot_capture(model, read.cause.line, "\n".join(reasons)) from None
        except Exception as error:
            failure = error
        # Thunder's symbols work only in its interpreter, and so do its dtypes, on which torch's calls fail.
        has_thunders_value = isinstance(failure, TypeError) and isinstance(model, Function) and not varying
        if options.interpreter is None and (called or has_thunders_value):
            with contextlib.suppress(*[] if called else [TracefitError]):
                interpreted = dataclasses.replace(options, interpreter=Interpreter())
                return capture(roots, {}, interpreted, executed, Findings(has_symbols=False))
        retry = Retry(roots, tracer, findings, has_sites=options.interpreter is None)
        if failure is not None:
            if retry.after(failure, takes_large=not any(varying.values())):
                continue
            raise refusal(model, failure, options.param_dtype, findings.sites.last_rejection) from failure
        _check_nothing_escaped(model, tracer.mode)
        # A tensor is captured as if it had no gaps. In eager, `reshape()` may copy it, and then a write misses it.
        written = {each.path for each in traced.inputs if each.is_written() and gaps(each.real)} - with_gaps
        with_gaps |= written
        if not (written or (options.needs_bounds and retry.for_unbounded(traced.ops))):
            if traced.executed is not None:
                executed = traced.executed = executed | traced.executed
            snapshot = Snapshot(_lookups(roots, traced))
            state = State(roots, traced.attributes, snapshot=snapshot)
            if (guard := ReadGuard(traced.reads, state)).unseen:
                retry.for_unseen(guard.unseen, traced.reads)
            elif not (traced.calls and retry.for_writes(state, snapshot, traced.calls)):
                return _finished(traced, tracer.recorder, state, snapshot, guard, options, executed, with_gaps, roots)


def _finished(
    traced: Traced,
    recorder: Recorder,
    state: State,
    snapshot: Snapshot,
    guard: ReadGuard,
    options: Options,
    executed: frozenset[CodeType],
    with_gaps: Collection[str],
    roots: dict[str, Any],
) -> Capture:
    model = roots["self"]
    held = zip(state.store_paths, state.contents, strict=True)
    _check_no_iterators(
        model, ((join(path, key), x) for path, own in held for key, x in own.items() if isinstance(x, Iterator))
    )
    index = {id(tensor): position for position, tensor in enumerate(state.tensors)}
    # A tensor that no code looked at has no guard, and its symbols appear nowhere.
    traced.inputs = [dataclasses.replace(x, position=index[id(x.real)]) for x in traced.inputs if id(x.real) in index]
    symbols = {name: (each.position, dim) for each in traced.inputs for dim, name in each.symbols.items()}
    guards = (each for each in recorder.symbols.guards() if {str(s) for s in each.free_symbols} <= symbols.keys())
    state.derived = dict(traced.values.derived)
    trace, inputs = _assemble(traced, [recorder.bound[name] for name in (*symbols, *state.derived)], recorder)
    _settle_sizes(trace, recorder.symbols.equalities([*symbols, *state.derived]))
    traces = [*traced.earlier, trace]
    for transform in options.passes:
        traces.append(joint_passes.apply(transform, traces[-1], recorder))
    traces[-1].bound_symbols = [*map(as_attention, traces[-1].bound_symbols)]  # A user's pass sees torch's own ops.
    return Capture(
        traces[-1],
        state,
        traced.attributes,
        executed,
        snapshot,
        {state.tensor_paths[each.position]: each.path for each in traced.inputs},
        inputs,
        symbols,
        recorder.symbols.bounds(),
        sizes.predicate(guards, list(symbols)),
        traced.values,
        traced.fixed_sizes,
        traced.calls,
        guard,
        BackwardReads(traced.reads.in_backward, state, guard, traced.written),
        traced.taking_none,
        {state.position[id(each)]: each for each in traced.pinned if id(each) in state.position},
        traced.epilogue.located_in(state),
        len(traced.outputs),
        traced.differentiable_outputs if any(each.gradient is not None for each in inputs) else (),
        [each.position for each in traced.inputs if each.is_written() or each.path in with_gaps],
        traced.cached_outputs.difference(each.written_as for each in inputs),
        traces[:-1],
        options.interpreter,
        traced.lacks_loss,
        not isinstance(roots.get("entry"), torch.nn.Module),
    )


def _lookups(roots: dict[str, Any], traced: Traced) -> Lookups:
    """The names that the guard must read: those used by the functions that ran, or in doubt by all that could have."""
    wide = State(roots, traced.attributes)
    if traced.executed is None:
        return wide.lookups
    functions = [each for each in wide.objects if type(each) is FunctionType]
    narrow = State(roots, traced.attributes, lookups=Lookups(Narrowing(traced.executed, wide.lookups, functions)))
    narrow.lookups.narrowing = None  # It would keep each function alive, with its closure.
    if lost := set(map(id, wide.tensors)).difference(map(id, narrow.tensors)):
        used = {proxy.name for proxy in proxies_in([traced.outputs, [op.flat_proxy_args for op in traced.ops]])}
        used.update(traced.values.inputs)
        needed = [each.real for each in traced.inputs if each.proxy.name in used or _is_affected(each)]
        if not lost.isdisjoint(map(id, [*needed, *(value for _, value in traced.epilogue.references)])):
            return wide.lookups
    return narrow.lookups


def _assemble(traced: Traced, symbols: list[Value], recorder: Recorder) -> tuple[TraceCtx, list[Input]]:
    backward_results = [(each.gradient, each.written_in_backward) for each in traced.inputs]
    ops = needed_for((traced.outputs, backward_results), traced.ops)
    used = {proxy.name for op in ops for proxy in op.flat_proxy_args}
    used |= {proxy.name for proxy in proxies_in(traced.outputs)}
    used.update(traced.values.inputs)
    inputs = [each for each in traced.inputs if each.proxy.name in used or _is_affected(each)]

    copies = list(_copies_of_written(inputs, recorder))
    earlier = {copy.args[0].name: copy.output for copy in copies}
    results = {
        "outputs": tuple(traced.outputs),
        "gradients": tuple(each.gradient for each in inputs),
        "written": tuple(each.written_in_backward for each in inputs),
    }
    args = [*(each.proxy for each in inputs), *symbols, Value(INCOMING, "list")]
    ops = [*copies, *(with_inputs(op, earlier) for op in ops)]
    return make_trace("joint", "tracefit's capture", args, ops, substitute(results, earlier)), inputs


def _settle_sizes(trace: TraceCtx, equal: Mapping[Any, Any]) -> None:
    """Give equal sizes the same expression, also in the tensors that were made before the equality was known."""
    settled = functools.cache(lambda size: size if isinstance(size, int) else normal(size.xreplace(equal)))
    for each in values_of(trace):
        if isinstance(each, Tensor):
            each.sizes = tuple(map(settled, each.sizes))


def _is_affected(each: Input) -> bool:
    return each.is_written() or each.gradient is not None or each.requires_grad is not None


def _copies_of_written(inputs: list[Input], recorder: Recorder) -> Iterator[BoundSymbol]:
    """Yield an op that clones each input that the call writes to.

    The new value of such an input is copied into it after the trace, and backward may still need the old one.
    """
    for each in filter(Input.is_written, inputs):
        copy = each.proxy.renamed(recorder.names.like(f"{each.proxy.name}_before"))
        yield operator_for(torch.ops.aten.clone.default).bind([each.proxy], copy, [Tag.EFFECT])


def _check_nothing_escaped(model: torch.nn.Module, mode: functional.Functionalize) -> None:
    if mode.survivors():
        gc.collect()
    if survivors := mode.survivors():
        raise cannot_capture(
            model,
            survivors[-1],
            "The tensor made there is stored where tracefit cannot update it, such as in a library's cache or a queue. "
            "Return it, or store it on a module.",
        )


def _check_no_iterators(model: torch.nn.Module, iterators: Iterable[tuple[str, Any]]) -> None:
    for path, each in iterators:
        if not (type(each) in weakref.ProxyTypes or hasattr(each, "write")):
            reason = "It reads an iterator, or what holds one, as a trainer does. A trace would repeat one item. "
            reason += "Pass the item, or the number that it needs, as an argument."
            raise cannot_capture(model, path, reason)
