"""Users' passes on the joint trace: `transform_joint_trace`.

Each op that a pass adds or changes is run on fake tensors and recorded anew. So it becomes aten ops with their tags and
symbolic sizes, whichever symbol it was written in, and its shapes and dtypes are checked by torch's own kernels.
"""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from thunder.core.prims import PrimIDs
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.capture.origins import Line
from tracefit.capture.recorder import Recorder
from tracefit.compat import functional, symbols
from tracefit.errors import TracefitError
from tracefit.executors.aten import RUN_AS, operator_for
from tracefit.executors.codegen import take
from tracefit.executors.rules.base import Trait, has, kind_of, overload_of
from tracefit.executors.symbols import executor
from tracefit.ir import (
    GradientOf,
    Origin,
    Tag,
    Tensor,
    halves,
    make_trace,
    map_proxies,
    needed_for,
    ops_of,
    proxies_in,
    results_of,
    rewritten,
    storages_of,
    substitute,
    tag_of,
    values_of,
)
from tracefit.ir.verify import InvalidTrace, type_of, verify, verify_effects
from tracefit.state.walk import State
from tracefit.trees import leaves_in, map_leaves

aten = torch.ops.aten
_WRITES = "a trace's ops do not write to their inputs"


class PassError(TracefitError):
    """A fault in a user's pass, for which the model is not to blame."""


def is_joint_pass(transform: object) -> bool:
    """Whether `transform` is an instance, and not a class, that has a `transform_joint_trace` method."""
    return hasattr(transform, "transform_joint_trace") and not isinstance(transform, type)


def settings_of(passes: Sequence[object]) -> object:
    """A key of the passes' attributes and of what their code can name.

    When it changes, their traces are out of date.
    """
    return State({"passes": (*passes,)}).key if passes else None


def apply(transform: Any, joint: TraceCtx, recorder: Recorder) -> TraceCtx:
    """Run a user's pass on a copy of the joint trace, and return its result as checked and tagged aten ops.

    It raises `PassError` if the pass fails, returns an invalid trace, or relies on a size that is symbolic.
    """
    name = type(transform).__name__
    copies = [op.from_bsym(args=substitute(op.args, {}), kwargs=substitute(op.kwargs, {})) for op in ops_of(joint)]
    given = rewritten(joint, copies, joint.get_provenance().pss, results=dict(results_of(joint)))
    given.names.update(each.name for each in values_of(joint))
    try:
        with symbols.in_users_pass() as read:
            result = transform.transform_joint_trace(given)
    except Exception as error:  # It is the user's code.
        raise PassError(f"{name}.transform_joint_trace raised {type(error).__name__}: {error}") from error
    if not isinstance(result, TraceCtx) or [op.sym.id for op in result.bound_symbols[-1:]] != [PrimIDs.RETURN]:
        raise PassError(f"{name}.transform_joint_trace must return a trace that ends in its `return`.")
    if [*map(id, result.args)] != [*map(id, joint.args)]:
        raise PassError(f"{name}.transform_joint_trace must keep the trace's arguments. Start from from_trace(trace).")
    if not isinstance(results_of(result), dict) or results_of(result).keys() != results_of(joint).keys():
        raise PassError(f"{name}.transform_joint_trace must keep the keys of what the trace returns.")
    written = rewritten(joint, (op.from_bsym() for op in ops_of(result)), name, results=results_of(result))
    try:
        verify_effects(joint, written)
        adoption = _Adoption(joint, written, recorder)
        adopted = adoption.trace()
    except InvalidTrace as error:
        raise PassError(f"{error.fault} Correct {name}.transform_joint_trace.") from error.__cause__
    sizes = (size for each in (*read, *adoption.sized) for size in getattr(adoption.of(each), "sizes", ()))
    if not all(isinstance(size, int) for size in sizes):
        raise PassError(f"{name} uses a tensor's shape, and that varies.")
    return adopted


def _identity(op: BoundSymbol) -> Hashable:
    return op.sym.id, *op.kwargs, *map(id, leaves_in(object, (op.args, op.kwargs, op.output)))


def _note_reach(op: BoundSymbol, reach: dict[str, int], inputs: Any, like: BoundSymbol | None) -> int:
    """The outputs whose gradients lead to the op, as a bit mask."""
    own = getattr(like and tag_of(like, GradientOf), "outputs", 0)
    if op.sym is take.symbol:
        reach |= {each.name: 1 << at for at, each in enumerate(op.output) if each is not None}
    return functools.reduce(operator.or_, (reach.get(each.name, 0) for each in proxies_in(inputs)), own)


def _strides(tree: Any) -> list[Any]:
    return [getattr(each, "strides", None) for each in proxies_in(tree)]


class _Adoption:
    """Checks the trace that a user's pass has `written`, and records its new and changed ops as a capture would.

    `sized` collects the inputs of the ops that are right only for the sizes of this call.
    """

    def __init__(self, before: TraceCtx, written: TraceCtx, recorder: Recorder) -> None:
        self._before, self._written, self._recorder = before, written, recorder
        self._originals = {_identity(op): op for op in ops_of(before)}
        self._made_by = {each.name: op for op in ops_of(before) for each in op.flat_proxy_outs}
        self._values = {each.name: each for each in before.args}
        self._reach: dict[str, int] = {}
        self._old_reach: dict[str, int] = {}
        for op in ops_of(before):
            reach = _note_reach(op, self._old_reach, op.flat_proxy_args, op)
            self._old_reach |= {each.name: reach for each in op.flat_proxy_outs if reach}
        self._for_outputs = set(map(id, needed_for(results_of(written)["outputs"], ops_of(written), lambda op: False)))
        self._place: tuple[Origin, Line | None] = Origin(), None
        self._is_backward = False
        self.sized: list[Any] = []

    def of(self, proxy: Any) -> Any:
        """The proxy in the adopted trace that corresponds to one in the user's trace."""
        return self._values.get(proxy.name, proxy)

    def trace(self) -> TraceCtx:
        """Build the adopted trace, without dead code and with forward before backward. It raises `InvalidTrace`."""
        ops: list[BoundSymbol] = []
        for op in self._written.bound_symbols:
            if missing := [each.name for each in op.flat_proxy_args if each.name not in self._values]:
                raise InvalidTrace(self._written, op, f"{missing[0]} is not defined there")
            ops += self._adopted(op) if op.sym.id is not PrimIDs.RETURN else ()
        name, results = self._written.get_provenance().pss, substitute(results_of(self._written), self._values)
        if map_proxies(type_of, results_of(self._before)) != map_proxies(type_of, results):
            raise InvalidTrace(self._written, None, "its results must keep their order, shapes and dtypes")
        results = self._unaliased(results, ops)
        forward, backward = halves(verify(rewritten(self._written, needed_for(results, ops), name, results=results)))
        if late := {x.name for op in backward for x in op.flat_proxy_outs} & {
            x.name for x in proxies_in(results["outputs"])
        }:
            raise InvalidTrace(self._written, None, f"the output {min(late)} is a result of the backward pass")
        return rewritten(self._written, forward + backward, name, results=results)

    def _unaliased(self, results: dict[str, Any], ops: list[BoundSymbol]) -> dict[str, Any]:
        """Clone each result that now aliases another tensor of the capture, such as a weight. It may be written to."""
        old_base, new_base = storages_of(ops_of(self._before)), storages_of(ops)
        captured = {each.name for each in values_of(self._before)}

        def own(old: Any, new: Any, tags: list[object]) -> Any:
            if not isinstance(new, Tensor) or new_base(new) == old_base(old) or new_base(new) not in captured:
                return new
            copy = new.renamed(self._recorder.names.numbered("t"))
            ops.append(operator_for(aten.clone.default).bind([new], copy, tags))
            return copy

        return {
            key: tuple(own(*pair, [Tag.BACKWARD] * (key != "outputs")) for pair in zip(old, results[key], strict=True))
            for key, old in results_of(self._before).items()
        }

    def _adopted(self, op: BoundSymbol) -> list[BoundSymbol]:
        """The ops that replace one op of the user's trace.

        A new op belongs to the module of the op before it. It is also in the same pass, unless an output needs it.
        """
        if again := [each.name for each in op.flat_proxy_outs if each.name in self._values]:
            raise InvalidTrace(self._written, op, f"{again[0]} is defined twice")
        original = self._originals.get(_identity(op))
        like = original or next(filter(None, (self._made_by.get(each.name) for each in op.flat_proxy_outs)), None)
        if like is not None:
            line = like.source_filename and Line(like.source_filename, like.source_positions.lineno)
            self._place, self._is_backward = (tag_of(like, Origin) or Origin(), line), Tag.BACKWARD in like.tags
        given, before = substitute((op.args, op.kwargs), self._values), like and (like.args, like.kwargs)
        reach = _note_reach(op, self._reach, given, like)
        has_types = [*map(type_of, proxies_in(before))] == [*map(type_of, proxies_in(given))]
        has_strides = _strides(before) == _strides(given)
        if like is not None and has(op, Trait.STRIDED) and not has_strides:
            raise InvalidTrace(self._written, op, "it reads by strides, and its input now has others")
        is_own = overload_of(op) is None and op.sym.executor is executor
        if is_own and not (
            like and has_types and _identity(like.from_bsym(args=op.args, kwargs=op.kwargs)) == _identity(op)
        ):
            raise InvalidTrace(self._written, op, "it is no op of torch's, so its tensors must keep their types")
        if like is not None and (is_own or (original is not None and has_types and has_strides)):
            ops, results = [kept := like.from_bsym(args=given[0], kwargs=given[1])], op.output
            if Tag.ACCUMULATE not in kept.tags and reach != _note_reach(like, self._old_reach, before, like):
                kept.tags = {tag for tag in kept.tags if type(tag) is not GradientOf} | {GradientOf(reach)}
        else:
            is_sum = Tag.ACCUMULATE in op.tags and kind_of(op) is aten.add and len(op.flat_proxy_args) == len(op.args)
            tags = [Tag.ACCUMULATE] if is_sum and not op.kwargs else [GradientOf(reach)] * bool(reach)
            is_backward = self._is_backward and (like is not None or id(op) not in self._for_outputs)
            ops, results = self._recorded(op, [*tags, *[Tag.BACKWARD] * is_backward])
        for declared, made in zip(op.flat_proxy_outs, proxies_in(results), strict=True):
            if isinstance(declared, Tensor) and type_of(declared) != type_of(made):
                fault = f"it gives a {made.type_string()}, not a {declared.type_string()}"
                raise InvalidTrace(self._written, op, fault)
            self._values[declared.name] = made
            self._reach |= {made.name: reach} if reach else {}
        return ops

    def _recorded(self, op: BoundSymbol, tags: list[object]) -> tuple[list[BoundSymbol], Any]:
        recorder, inputs = self._recorder, [*{each.name: each for each in op.flat_proxy_args}.values()]
        self.sized += () if symbols.is_one_call(op) else inputs
        if symbols.writes(op):
            raise InvalidTrace(self._written, op, _WRITES)
        try:
            with recorder.resumed(lambda _: (self._place, tags)) as ops, functional.Functionalize(recorder.last_line):
                given = [recorder.fake_for(self.of(each)) for each in inputs]
                before = [*map(functional.unwrap, given)]
                result = _function_for(op, inputs)(*given)
                if any(functional.unwrap(now) is not old for now, old in zip(given, before, strict=True)):
                    raise TracefitError(_WRITES)
                results = recorder.proxy(map_leaves(torch.Tensor, functional.unwrap, result))
        except Exception as error:  # torch's kernels raise many kinds.
            raise InvalidTrace(self._written, op, f"{type(error).__name__}: {error}".rstrip(".")) from error
        if len(proxies_in(results)) != len(op.flat_proxy_outs):
            raise InvalidTrace(self._written, op, f"it has {len(proxies_in(results))} results")
        return ops, results


def _function_for(op: BoundSymbol, inputs: list[Any]) -> Any:
    if (function := overload_of(op) or getattr(op.sym, "function", None)) is None:
        op = op.from_bsym(**symbols.plain({"args": op.args, "kwargs": op.kwargs, "output": op.output}))
        return symbols.as_function(make_trace("op", "", symbols.plain(inputs), [op], op.output))

    def call(*given: Any) -> Any:
        args, kwargs = substitute((op.args, op.kwargs), {x.name: value for x, value in zip(inputs, given, strict=True)})
        return RUN_AS.get(function, function)(*args, **kwargs)

    return call
