"""One run of a module's forward and backward on fake tensors, with the user's objects put back afterwards."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from torch.distributed.tensor import DTensor

from tracefit.capture import precision, randomness
from tracefit.capture.epilogue import Epilogue, Packer
from tracefit.capture.executed import Executed
from tracefit.capture.function import Function
from tracefit.capture.gradients import Backward, Output
from tracefit.capture.inputs import StandIn, stand_in
from tracefit.capture.interpreted import Interpretation, Interpreter
from tracefit.capture.loss import Chunker
from tracefit.capture.origins import Origins
from tracefit.capture.recorder import Recorder
from tracefit.capture.values import ValueGuard, ValueReader
from tracefit.compat import fake, functional, routes, symbolic, transformers
from tracefit.compat.answers import eager_answers
from tracefit.compat.attributes import AttributeUse
from tracefit.errors import TracefitError
from tracefit.ir import Tensor
from tracefit.state.code import is_model_file, is_users_file
from tracefit.state.signature import as_captured, is_traceable
from tracefit.state.stores import REGISTRIES, Contents, Items, Store, changes_between, join
from tracefit.state.walk import State

# Up to this many functions of the user's are all guarded, which is cheaper than finding out which of them run.
FEW_FUNCTIONS = 100


@dataclass(frozen=True)
class Options:
    """What the transforms ask of a capture."""

    chunks_loss: bool = False
    param_dtype: torch.dtype | None = None
    param_device: torch.device | None = None  # Where offloaded parameters are used.
    survey_on: torch.device | None = None  # Forward alone, as if all tensors were there, for a trace that never runs.
    dry_run_on: torch.device | None = None  # The same with the backward pass.
    interpreter: Interpreter | None = None
    heads: frozenset[int] = frozenset()  # Among the products in their order, those that give log-probabilities.
    passes: Sequence[Any] = ()  # The transforms that have `transform_joint_trace`.


@dataclass
class Input:
    """A real tensor, and what the traced call did with it."""

    real: torch.Tensor
    path: str
    proxy: Tensor
    symbols: dict[int, str]
    position: int = -1  # Among the tensors of the capture's `state`.
    gradient: Tensor | None = None
    written_as: int | None = None  # The output that holds its new value.
    written_in_backward: Tensor | None = None
    requires_grad: bool | None = None  # Set if the call changes the flag.

    def is_parameter(self) -> bool:
        return isinstance(self.real, torch.nn.Parameter)

    def is_written(self) -> bool:
        return self.written_as is not None or self.written_in_backward is not None

    def is_models_own(self) -> bool:
        """A trainable tensor that hangs on the model, unlike an argument or an earlier call's result."""
        return self.path.startswith("self.") and self.real.is_leaf


@dataclass
class Traced:
    inputs: list[Input]
    epilogue: Epilogue
    outputs: list[Any]
    attributes: tuple[str, ...] = ()
    executed: frozenset[CodeType] | None = None  # None if any code may have run.
    ops: list[BoundSymbol] = field(default_factory=list)
    value_guards: list[ValueGuard] = field(default_factory=list)
    differentiable_outputs: tuple[Output, ...] = ()
    cached_outputs: frozenset[int] = frozenset()
    earlier: Sequence[TraceCtx] = ()
    lacks_loss: bool = False


def trace_call(
    roots: dict[str, Any],
    varying: Mapping[str, Collection[int]],
    with_gaps: Collection[str],
    recorder: Recorder,
    origins: Origins,
    mode: functional.Functionalize,
    chunker: Chunker,
    options: Options,
) -> Traced:
    """`roots` holds `self`, `args`, `kwargs`, and an `entry`: what is called, if that is not the model.

    `varying` gives the symbolic dimensions by a tensor's path.
    """
    state = State(roots)
    use, executed = AttributeUse(REGISTRIES), Executed(interpreted=options.interpreter is not None)
    dtypes = precision.computed_dtypes(roots["self"], options.param_dtype)
    devices = {id(each): options.param_device for each in roots["self"].parameters()}
    with (
        randomness.generators_untouched(state.objects),
        state.restoring(),
        _arrays_untouched(state),
        _fake_world(recorder, mode),
        fake.without_log(),
        symbolic.remembered_arithmetic(),
        symbolic.matmul_for_any_size(any(varying.values())),
    ):
        stand_ins = [
            stand_in(
                recorder,
                tensor,
                path,
                varying.get(path, ()),
                path in with_gaps,
                dtypes.get(id(tensor)),
                options.survey_on or options.dry_run_on or devices.get(id(tensor)),
            )
            for tensor, path in zip(state.tensors, state.tensor_paths, strict=True)
            if is_traceable(tensor)
        ]
        _share_cache_sizes(state, stand_ins)
        _install(state, stand_ins)
        values = ValueReader(recorder, origins, _knowable(stand_ins))
        recorder.read = values.read
        recorder.start()
        origins.start()

        @contextlib.contextmanager
        def as_model() -> Iterator[None]:
            with (
                randomness.traced_generator_calls(recorder),
                transformers.eager_attention_masks(values.assume),
                transformers.without_reading_addresses(),
                eager_answers(stand_ins, is_model_file, is_users_file),
                use.watching(),
                chunker.active(mode),
                precision.matching_weights(options.param_dtype),
            ):
                yield

        with executed.watching() if len(state.lookups.code) > FEW_FUNCTIONS else contextlib.nullcontext():
            traced = _run(roots, state, stand_ins, recorder, origins, use, as_model, chunker, options)
    randomness.check_generators_are_held(recorder, state.objects)
    traced.attributes, traced.executed = tuple(sorted(use.read - {routes.ATTRIBUTE})), executed.code
    traced.ops, traced.value_guards = recorder.ops, values.guards
    return traced


def _run(
    roots: dict[str, Any],
    state: State,
    stand_ins: list[StandIn],
    recorder: Recorder,
    origins: Origins,
    use: AttributeUse,
    as_model: Callable[[], contextlib.AbstractContextManager[None]],
    chunker: Chunker,
    options: Options,
) -> Traced:
    """`as_model` is open while the model's code runs."""
    before = [store.read() for store in state.stores]
    with precision.cast_arguments(roots["args"], roots["kwargs"], options.param_dtype) as (args, kwargs):
        entry, seen = roots["self"] if roots["entry"] is None else roots["entry"], None
        if options.interpreter is not None:
            seen = Interpretation(options.interpreter, entry, args, kwargs, origins)
            use.read.update(seen.attributes)
        with as_model():
            call = entry.forward if isinstance(entry, Function) else entry  # A function has no module's hooks.
            result = call(*args, **kwargs) if seen is None else seen.run()
    after = [store.read() for store in state.stores]

    packer = Packer(state, {id(each.visible): each.real for each in stand_ins}, chunker.is_dropped)
    packer.pack(result, _writes(state, before, after, use))
    inputs = [_after_forward(each, packer) for each in stand_ins]
    values = [functional.unwrap(out) if isinstance(out, torch.Tensor) else out for out in packer.outputs]
    traced = Traced(inputs, packer.epilogue(), recorder.proxy(values), earlier=seen.traces if seen else ())
    reachable = State({"result": result, "args": args, "kwargs": kwargs}, code=False).objects
    cached = set(map(id, transformers.cached_tensors(reachable)))
    traced.cached_outputs = frozenset(index for index, each in enumerate(packer.outputs) if id(each) in cached)
    if options.survey_on is not None:
        return traced
    chunker.check(recorder.ops, traced.outputs, packer.outputs)
    traced.lacks_loss = chunker.lacks_loss()
    checked: set[Any] = set()
    recorder.check_assertions(checked)

    needing = [(each, stand) for each, stand in zip(inputs, stand_ins, strict=True) if stand.real.requires_grad]
    if needing and any(isinstance(out, torch.Tensor) and out.requires_grad for out in packer.outputs):
        backward = Backward(recorder, packer.outputs)
        traced.differentiable_outputs = backward.describe(_aliased(packer.outputs, [s.visible for s in stand_ins]))
        needing = [(each, stand) for each, stand in needing if stand.leaf.requires_grad]
        with as_model():  # A checkpoint runs the code again.
            gradients = backward.record([stand.leaf for _, stand in needing])
        for (each, _), gradient in zip(needing, gradients, strict=True):
            each.gradient = gradient
        for each, stand in zip(inputs, stand_ins, strict=True):
            if stand.has_new_value():
                each.written_in_backward = recorder.proxy(functional.unwrap(stand.visible))
        recorder.check_assertions(checked)
        _check_backward_left_state(state, before, after)
    return traced


def _after_forward(stand: StandIn, packer: Packer) -> Input:
    result = Input(stand.real, stand.path, stand.proxy, stand.symbols)
    if stand.leaf.grad is not None:
        raise TracefitError("It calls backward() itself. Return the loss and call backward() outside the model.")
    if stand.has_new_value():
        result.written_as = packer.output(stand.visible if stand.has_new_history() else stand.visible.detach())
    is_leaf = stand.visible is stand.leaf and not stand.has_new_history()
    if is_leaf and stand.leaf.requires_grad != stand.real.requires_grad:
        result.requires_grad = stand.leaf.requires_grad
    return result


def _writes(
    state: State, before: list[Contents], after: list[Contents], use: AttributeUse
) -> list[tuple[Store, Contents]]:
    writes = [(store, changes_between(old, new)) for store, old, new in zip(state.stores, before, after, strict=True)]
    # No guard covers an attribute that is only written, so it is written each time, even if this call changed nothing.
    for (_, name), module in use.written.items():
        if id(module) in state.position and name in vars(module):
            writes.append((Items(vars(module)), {name: vars(module)[name]}))
    return [(store, changes) for store, changes in writes if changes]


def _check_backward_left_state(state: State, before: list[Contents], after: list[Contents]) -> None:
    for store, path, old, new in zip(state.stores, state.store_paths, before, after, strict=True):
        for key, value in changes_between(new, store.read()).items():
            # A checkpointed module stores again what it stored in forward.
            if not (isinstance(value, torch.Tensor) and key in changes_between(old, new)):
                raise TracefitError(
                    f"Its backward pass changes {join(path, key)}, and Python code runs only while it is traced. "
                    "Put the hook on a parameter, or move this out of the backward pass."
                )


def _aliased(outputs: list[Any], inputs: list[torch.Tensor]) -> frozenset[int]:
    """The outputs that share their storage with an input or with another output."""
    storages = [fake.storage_id(functional.unwrap(out)) if functional.is_wrapped(out) else None for out in outputs]
    given = {fake.storage_id(functional.unwrap(tensor)) for tensor in inputs}
    return frozenset(
        index
        for index, storage in enumerate(storages)
        if storage is not None and (storage in given or storages.count(storage) > 1)
    )


def _share_cache_sizes(state: State, stand_ins: list[StandIn]) -> None:
    """With a symbol of its own for each layer's length, no arithmetic on sizes could be reused."""
    cached = set(map(id, transformers.cached_tensors(state.objects)))
    first: dict[tuple[int, int], Any] = {}
    for each in stand_ins:
        for dim in each.symbols if id(each.real) in cached else ():
            torch._check(each.visible.size(dim) == first.setdefault((dim, each.real.size(dim)), each.visible.size(dim)))


def _install(state: State, stand_ins: list[StandIn]) -> None:
    visible = {id(each.real): each.visible for each in stand_ins}
    state.substitute(lambda tensor: visible.get(id(tensor), tensor))
    for each in stand_ins:
        vars(each.visible).update(vars(each.real))


def _knowable(stand_ins: list[StandIn]) -> dict[str, Callable[[], Any]]:
    known: dict[str, Callable[[], Any]] = {}
    for each in stand_ins:
        known |= {name: functools.partial(each.real.size, dim) for dim, name in each.symbols.items()}
        if not (isinstance(each.real, torch.nn.Parameter | DTensor) or each.real.is_meta):
            known[each.proxy.name] = functools.partial(as_captured, each.real)
    return known


@contextlib.contextmanager
def _arrays_untouched(state: State) -> Iterator[None]:
    copies = [array.copy() for _, array in state.arrays]
    yield
    for (path, array), copy in zip(state.arrays, copies, strict=True):
        if array.tobytes() != copy.tobytes():
            array[...] = copy
            raise TracefitError(f"It writes to the NumPy array {path}, which a trace cannot repeat. Use a tensor.")


@contextlib.contextmanager
def _fake_world(recorder: Recorder, mode: functional.Functionalize) -> Iterator[None]:
    grad_mode = torch.set_grad_enabled(torch.is_grad_enabled())
    try:
        with recorder.mode, mode, functional.functional_tensor_fixes(), functional.as_compiler(), grad_mode:
            yield
    finally:
        torch.clear_autocast_cache()  # It holds casts of the stand-ins.
