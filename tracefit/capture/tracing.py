"""One run of a module's forward and backward on fake tensors, with the user's objects put back afterwards."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, ModuleType
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from torch.distributed.tensor import DTensor

from tracefit.capture import introspection, precision, randomness
from tracefit.capture.epilogue import Epilogue, Packer
from tracefit.capture.executed import Executed
from tracefit.capture.findings import Findings
from tracefit.capture.function import Function
from tracefit.capture.gradients import Backward, Output, TakesNone
from tracefit.capture.inputs import FakeInput, fake_input
from tracefit.capture.interpreted import Interpretation, Interpreter
from tracefit.capture.kernels import traced_kernels
from tracefit.capture.lists import followed_lists
from tracefit.capture.loops import MOST_OPS, LongLoops
from tracefit.capture.loss.chunker import Chunker
from tracefit.capture.opaque.arguments import CallArguments
from tracefit.capture.opaque.call import Call
from tracefit.capture.opaque.record import OpaqueCalls
from tracefit.capture.origins import Line, Origins
from tracefit.capture.recorder import Recorder
from tracefit.capture.unguarded import Unguarded, precision_settings
from tracefit.capture.values import ValueGuard, ValueReader
from tracefit.compat import calls, engine, fake, functional, private, symbolic
from tracefit.compat.calls import COMPILED_CALL
from tracefit.errors import TracefitError
from tracefit.integrations import liger
from tracefit.integrations.transformers import tracing as transformers
from tracefit.ir import Tensor
from tracefit.patching import replaced
from tracefit.state.code import Author, author_of, is_model_file, names_in
from tracefit.state.reads import Reads
from tracefit.state.signature import as_captured, is_traceable
from tracefit.state.stores import REGISTRIES, Contents, Items, Store, changes_between, join
from tracefit.state.walk import State
from tracefit.state.watch import classes
from tracefit.state.watch.attributes import AttributeUse

# Up to this many functions of the user's are all guarded, which is cheaper than finding out which of them run.
FEW_FUNCTIONS = 100
FixedSizes = dict[Line | None, set[int]]  # The symbolic sizes that each line has made ints of.


@dataclass(frozen=True)
class Options:
    """What the transforms ask of a capture."""

    chunks_loss: bool = False
    param_dtype: torch.dtype | None = None
    param_device: torch.device | None = None  # Where offloaded parameters are used.
    survey_on: torch.device | None = None  # Forward alone, as if all tensors were there, for a trace that never runs.
    dry_run_on: torch.device | None = None  # The same with the backward pass.
    interpreter: Interpreter | None = None
    heads: frozenset[int] = frozenset()  # The indices of the matmuls that give log-probabilities.
    passes: Sequence[Any] = ()  # The transforms that have `transform_joint_trace`.
    needs_bounds: bool = False  # Whether each data-dependent size must have a bound.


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
        """Whether the real tensor is an `nn.Parameter`."""
        return isinstance(self.real, torch.nn.Parameter)

    def is_written(self) -> bool:
        """Whether the call writes to the tensor in place, in the forward or the backward pass."""
        return self.written_as is not None or self.written_in_backward is not None

    def belongs_to_model(self) -> bool:
        """Whether it is a leaf tensor that the model holds, unlike an argument or an earlier call's result."""
        return self.path.startswith("self.") and self.real.is_leaf


@dataclass
class Traced:
    """What one successful attempt has recorded, before it is assembled into a `Capture`."""

    inputs: list[Input]
    epilogue: Epilogue
    outputs: list[Any]
    attributes: tuple[str, ...] = ()
    executed: frozenset[CodeType] | None = None  # None if any code may have run.
    ops: list[BoundSymbol] = field(default_factory=list)
    values: ValueGuard = field(init=False)
    reads: Reads = field(init=False)
    written: Collection[tuple[int, Any]] = ()  # Python state, by the id of a store's target and a key.
    taking_none: Sequence[TakesNone] = ()
    pinned: Collection[Any] = ()
    calls: Sequence[Call] = ()
    fixed_sizes: FixedSizes = field(default_factory=dict)
    differentiable_outputs: tuple[Output, ...] = ()
    cached_outputs: frozenset[int] = frozenset()
    earlier: Sequence[TraceCtx] = ()
    lacks_loss: bool = False


class Tracer:
    """One attempt at a capture. It is also the `Listener` of the attempt's `Executed`.

    `roots` holds the model as `self`, the call's `args` and `kwargs`, and an `entry`: what is called if that is not the
    model, or else None.
    """

    def __init__(self, roots: dict[str, Any], options: Options, findings: Findings) -> None:
        self._roots, self._options, self._findings = roots, options, findings
        self.origins = Origins(roots["self"])
        self.recorder = Recorder(self.origins)
        self.mode = functional.Functionalize(self.recorder.last_line)
        self._chunker = Chunker(self.recorder, options.chunks_loss, options.heads)
        self.use, self.own_writes = AttributeUse(REGISTRIES), set[tuple[int, Any]]()
        inner = (each for each in roots["self"].modules() if each is not roots["self"] and each is not roots["entry"])
        self.inner = set(map(id, inner))
        self.used: set[str] = set()  # The modules' attributes that were read or written.
        self.could_follow_sizes = self.has_lazy_lists = False
        self._is_inference = torch.is_inference_mode_enabled()  # The capture itself runs outside that mode.
        self._precisions: list[tuple[Any, Unguarded]] = []  # The settings after each change, and its place.
        self._entering: Callable[[CodeType, dict[str, Any]], None] | None = None

    def entering(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Prepare for one of the model's functions, which is about to run for the first time."""
        if self._entering is not None:
            self._entering(code, namespace)

    def unguarded(self, name: str) -> Unguarded:
        """The exception that ends the attempt at a call of `name`, whose result no guard can check."""
        return Unguarded.of_call(name, self.origins.frames(), self.inner)

    def has_set_precision(self) -> None:
        """Note a change of torch's precision settings. The attempt fails if the call ends with other settings."""
        reason = "It changes one of torch's settings of precision for a while, and a trace runs under a single one."
        self._precisions.append((precision_settings(), Unguarded(reason, self.origins.frames(), self.inner)))

    def trace(self, varying: Mapping[str, Collection[int]], with_gaps: Collection[str]) -> Traced:
        """Run the call on fake tensors, and return what was recorded.

        `varying` gives the symbolic dimensions by a tensor's path. The tensors whose paths are in `with_gaps` keep
        their exact strides.
        """
        try:
            return self._trace(varying, with_gaps)
        finally:
            self.recorder.stop()
            self.origins.stop()
            self._chunker.clear()
            self.used = self.use.read | {name for _, name in self.use.written}
            self.use.written.clear()
            self._entering = None

    def _trace(self, varying: Mapping[str, Collection[int]], with_gaps: Collection[str]) -> Traced:
        roots, options, findings, recorder, use = self._roots, self._options, self._findings, self.recorder, self.use
        state, outside = State(roots), functional.outside_from_now()
        has_many_functions = len(state.lookups.code) > FEW_FUNCTIONS
        executed = Executed(options.interpreter is not None, self, findings.unseen_calls)
        dtypes = precision.computed_dtypes(roots["self"], options.param_dtype)
        devices = {id(each): options.param_device for each in roots["self"].parameters()}
        fixed_sizes: FixedSizes = {}
        with (
            randomness.generators_untouched(state.objects, findings.finds_draw),
            state.restoring(),
            _arrays_untouched(state),
            _fake_modes(recorder, self.mode),
            functional.as_compiler(findings.is_compiling),
            replaced(self.mode, "around", executed.unseen),
            fake.without_log(),
            calls.without_dynamo(),
            symbolic.remembered_arithmetic(),
            symbolic.matmul_for_any_size(any(varying.values()) or findings.generalises),
            contextlib.ExitStack() as stack,
        ):
            fake_inputs = [
                fake_input(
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
            _share_cache_sizes(state, fake_inputs)
            _install(state, fake_inputs)
            run_outside = functools.partial(executed.unseen, outside)
            known = _knowable(fake_inputs)
            values = ValueReader(recorder, self.origins, known, run_outside, findings.has_symbols, findings.generalises)
            stack.callback(values.forget)
            call_arguments = CallArguments(
                roots, state, fake_inputs, run_outside, use, findings.sites.followed, options.param_dtype
            )
            opaque = OpaqueCalls(recorder, self.origins, values, call_arguments, findings.sites, self.inner)
            self.own_writes = call_arguments.own_writes
            recorder.read, recorder.follow = values.read, functools.partial(self._follow, values)
            if options.interpreter is None:
                weights = {x.proxy.name for x in fake_inputs if isinstance(x.real, torch.nn.Parameter)}
                reason = f"It loops for over {MOST_OPS} ops, which would take minutes to compile."
                loops = LongLoops(weights, self.origins.frames, functools.partial(opaque.avoid, reason))
                recorder.on_forward_op = loops.note
                stack.callback(loops.stop)
            recorder.start()
            self.origins.start()

            def list_varies(reason: str) -> bool:
                if options.interpreter is not None or not findings.has_symbols:
                    return False
                opaque.avoid(reason)
                self.has_lazy_lists = findings.lists_are_lazy
                return findings.lists_are_lazy

            def size_is_fixed(size: int) -> None:
                if (line := self.origins.line()) in findings.loops:
                    opaque.avoid("It loops over a size, so a trace would serve no other.")
                fixed_sizes.setdefault(line, set()).add(size)

            @contextlib.contextmanager
            def as_model() -> Iterator[None]:
                with (
                    randomness.traced_generator_calls(recorder),
                    transformers.eager_attention_masks(values.assume),
                    transformers.without_reading_addresses(),
                    introspection.eager_introspection(fake_inputs, recorder, findings.is_compiling),
                    introspection.in_inference_mode(self._is_inference),
                    engine.noting_none_gradients(is_model_file),
                    liger.without_shortcut(),
                    use.watching(),
                    self._chunker.active(self.mode),
                    precision.matching_weights(options.param_dtype),
                    followed_lists(recorder, values, findings.generalises, list_varies),
                    symbolic.noting_fixed_sizes(size_is_fixed),
                    opaque.active(is_dry_run=options.dry_run_on is not None),
                    traced_kernels(recorder, call_arguments),
                ):
                    yield

            self._entering = stack.enter_context(self._following(state, fake_inputs))
            parts = roots, state, fake_inputs, recorder, self.origins, use, as_model, self._chunker, options, executed
            modules = [each for each in state.objects if isinstance(each, ModuleType)]
            traced = executed.run(functools.partial(_run, *parts), modules)
            for _, temporary in (each for each in self._precisions if each[0] != precision_settings()):
                raise temporary
            traced.calls = opaque.finish()
        randomness.check_generators_are_held(recorder, state.objects)
        traced.attributes = tuple(sorted(use.read - {COMPILED_CALL}))
        traced.executed = executed.code if has_many_functions or call_arguments.own_writes else None
        traced.ops, traced.values = recorder.ops, values.guard(recorder.symbols.guards())
        if self._is_inference and any(
            "is_inference_mode_enabled" in x.co_names for x, _ in executed.reads.functions.values()
        ):
            executed.reads.getters["inference mode"] = torch.is_inference_mode_enabled
        traced.reads, traced.pinned, traced.fixed_sizes = executed.reads, [*call_arguments.pinned.values()], fixed_sizes
        return traced

    @contextlib.contextmanager
    def _following(
        self, state: State, fake_inputs: list[FakeInput]
    ) -> Iterator[Callable[[CodeType, dict[str, Any]], None]]:
        """Yield the callback that prepares for each of the model's functions before it first runs."""
        real = {id(each.visible): each.real for each in fake_inputs}
        with contextlib.ExitStack() as stack:
            lend_type = stack.enter_context(
                classes.overriding_type(functools.partial(introspection.class_of, real=real))
            )

            def entering(code: CodeType, namespace: dict[str, Any]) -> None:
                names = names_in(code)
                if "type" in names.globals and self._options.interpreter is None:
                    lend_type(namespace)
                if author_of(code.co_filename) is Author.USER:
                    state.follow(code, namespace)
                    if "__class__" in names.mentioned:
                        stack.enter_context(introspection.posing_tensors(real))
                if not {"__getattribute__", "getattr_static"}.isdisjoint(
                    names.mentioned
                ):  # These bypass `AttributeUse`.
                    self.use.read.update(names.strings)

            yield entering

    def _follow(self, values: ValueReader, op: BoundSymbol, unknowns: list[Any]) -> dict[str, Any]:
        """Have the guard compute an op's data-dependent sizes, and return them by the names of their symbols.

        A size with a bound needs no guard, and so no wait for the GPU, unless the code then asks for its value.
        """
        reads = values.size_reads(op, unknowns)
        if not self._findings.follows_sizes and all(map(self.recorder.symbols.has_bound, unknowns)):
            self.could_follow_sizes |= bool(reads)
            return {}
        return {name: values.follow(ops) for name, ops in reads.items()}


def _run(
    roots: dict[str, Any],
    state: State,
    fake_inputs: list[FakeInput],
    recorder: Recorder,
    origins: Origins,
    use: AttributeUse,
    as_model: Callable[[], contextlib.AbstractContextManager[None]],
    chunker: Chunker,
    options: Options,
    executed: Executed,
) -> Traced:
    """Run the forward pass and then the backward pass on the fake inputs. `as_model` is open while model code runs."""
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
    before += state.contents[len(before) :]  # The walk has followed code that nothing names.

    packer = Packer(state, {id(each.visible): each.real for each in fake_inputs}, chunker.is_dropped)
    packer.pack(result, writes := _writes(state, before, after, use))
    inputs = [_after_forward(each, packer) for each in fake_inputs]
    values = [functional.unwrap(out) if isinstance(out, torch.Tensor) else out for out in packer.outputs]
    traced = Traced(inputs, packer.epilogue(), recorder.proxy(values), earlier=seen.traces if seen else ())
    traced.written = {(id(store.target), key) for store, changes in writes for key in changes}
    reachable = State({"result": result, "args": args, "kwargs": kwargs}, code=False).objects
    cached = set(map(id, transformers.cached_tensors(reachable)))
    traced.cached_outputs = frozenset(index for index, each in enumerate(packer.outputs) if id(each) in cached)
    if options.survey_on is not None:
        return traced
    chunker.check(recorder.ops, traced.outputs, packer.outputs)
    traced.lacks_loss = chunker.lacks_loss()
    checked: set[Any] = set()
    recorder.check_assertions(checked)

    needing = [(each, faked) for each, faked in zip(inputs, fake_inputs, strict=True) if faked.real.requires_grad]
    if needing and any(isinstance(out, torch.Tensor) and out.requires_grad for out in packer.outputs):
        backward = Backward(recorder, packer.outputs)
        traced.differentiable_outputs = backward.describe(_aliased(packer.outputs, [s.visible for s in fake_inputs]))
        needing = [(each, faked) for each, faked in needing if faked.leaf.requires_grad]
        traced.taking_none, executed.is_in_backward = backward.taking_none(), True
        with (
            as_model(),
            replaced(use, "on_read", executed.note_attribute),
        ):  # A checkpoint runs the code again.
            gradients = backward.record([faked.leaf for _, faked in needing])
        executed.is_in_backward = False
        for (each, _), gradient in zip(needing, gradients, strict=True):
            each.gradient = gradient
        for each, faked in zip(inputs, fake_inputs, strict=True):
            if faked.has_new_value():
                each.written_in_backward = recorder.proxy(functional.unwrap(faked.visible))
        recorder.check_assertions(checked)
        _check_backward_left_state(state, before, after)
    return traced


def _after_forward(faked: FakeInput, packer: Packer) -> Input:
    result = Input(faked.real, faked.path, faked.proxy, faked.symbols)
    if faked.leaf.grad is not None:
        raise TracefitError("It calls backward() itself. Return the loss and call backward() outside the model.")
    if faked.has_new_value():
        result.written_as = packer.output(faked.visible if faked.has_new_history() else faked.visible.detach())
    is_leaf = faked.visible is faked.leaf and not faked.has_new_history()
    if is_leaf and faked.leaf.requires_grad != faked.real.requires_grad:
        result.requires_grad = faked.leaf.requires_grad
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
    for store, path, old, new in zip(state.stores, state.store_paths, before, after, strict=False):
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


def _share_cache_sizes(state: State, fake_inputs: list[FakeInput]) -> None:
    """Equate the symbols of the KV cache's equal sizes. With one for each layer, no size arithmetic could be reused."""
    cached = set(map(id, transformers.cached_tensors(state.objects)))
    first: dict[tuple[int, int], Any] = {}
    for each in fake_inputs:
        for dim in each.symbols if id(each.real) in cached else ():
            private.check(
                each.visible.size(dim) == first.setdefault((dim, each.real.size(dim)), each.visible.size(dim))
            )


def _install(state: State, fake_inputs: list[FakeInput]) -> None:
    visible = {id(each.real): each.visible for each in fake_inputs}
    state.substitute(lambda tensor: visible.get(id(tensor), tensor))
    for each in fake_inputs:
        vars(each.visible).update(vars(each.real))


def _knowable(fake_inputs: list[FakeInput]) -> dict[str, Callable[[], Any]]:
    known: dict[str, Callable[[], Any]] = {}
    for each in fake_inputs:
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
def _fake_modes(recorder: Recorder, mode: functional.Functionalize) -> Iterator[None]:
    grad_mode = torch.set_grad_enabled(torch.is_grad_enabled())
    try:
        with recorder.mode, mode, functional.functional_tensor_fixes(), grad_mode:
            yield
    finally:
        torch.clear_autocast_cache()  # It holds casts of the fake tensors.
