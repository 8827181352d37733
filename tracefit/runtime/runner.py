"""What a call of the jitted model does: find or compile a trace, agree with the other ranks, and run it."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from thunder.common import CompileStats
from torch import nn

from tracefit.capture.cache import Cache
from tracefit.capture.function import Function
from tracefit.capture.joint import Capture
from tracefit.compat import engine, optimizers
from tracefit.compat.collector import rare_collections
from tracefit.errors import RecaptureNeeded, TracefitError
from tracefit.executors import rng
from tracefit.executors.host import sharing_copies
from tracefit.executors.offload.tier import HOST
from tracefit.executors.unsynced import Sync, Unsynced
from tracefit.materialize.state_dict import TrainingState, packings_in
from tracefit.mesh.ranks import Vote
from tracefit.planner.call import CallSizes
from tracefit.planner.optimizer import MakeOptimizer
from tracefit.planner.refusal import NoPlan
from tracefit.planner.simulate import Timeline
from tracefit.progress import compiling
from tracefit.runtime.agreement import Agreement, Shared
from tracefit.runtime.compiler import Compiler, Entry, Run
from tracefit.runtime.lockstep import Promise
from tracefit.runtime.methods import Methods
from tracefit.runtime.routes import Routes
from tracefit.runtime.sharing import Pending, Sharing
from tracefit.runtime.updates.backward import InBackward, is_finite
from tracefit.runtime.updates.observe import Observer
from tracefit.state.walk import State
from tracefit.transforms.plan import OffDevice

_ADVICE = "Every rank must call the model as often and in the same mode, and call backward() on the same calls."
_NO_LOSS = (
    "ChunkedLoss found no loss that it can chunk in this training step, so the logits are held whole, and a loss "
    "outside the model is outside Fit's budget. Bring the loss inside: pass labels, or compute it in the forward of a "
    "module that holds the model, and jit that. Log-probabilities count too, if the logits are otherwise only reduced."
)
_RECENT_CALLS = 16
_serial_numbers = itertools.count(1)


class Runner(TrainingState):
    """Runs the calls of one jitted model: it finds or compiles their traces, and holds the state between them."""

    def __init__(self, model: nn.Module, compiler: Compiler, stats: CompileStats) -> None:
        self._model, self.compiler, self._stats = model, compiler, stats
        self.before_compile: Callable[[], None] = lambda: None
        self.layout, self._batch, self._ranks = compiler.policy.layout, compiler.batch, compiler.policy.layout.ranks
        self._syncs, self._unsynced = True, Unsynced()
        self._agreement = Agreement(model, compiler.policy, self._unsynced)
        self.residence = compiler.residence_for(model)
        self.updates, self._signature = InBackward(self.residence), self.residence.signature()
        has_param_device = compiler.options.param_device is not None
        # Eager code cannot use such weights.
        self.holds_weights = self.layout.mesh is not None or has_param_device or bool(packings_in(model))
        is_strict = self.holds_weights or compiler.budget is not None
        has_routes = self.holds_weights or not isinstance(model, Function)  # A function's modules are the user's own.
        self.routes, self.sharing = Routes(model, self.call, self.holds_weights, is_strict, has_routes), Sharing()
        self.methods = Methods(self.routes, self._batch, compiler.policy.tiers.device, has_param_device)
        unnamed = compiler.budget if compiler.optimizer is None else None
        self._observer = Observer(self.residence, self.layout, self._unsynced, self.sharing, unnamed)
        self._caches: dict[bool, Cache[Entry]] = {}  # By whether a loss is chunked.
        self._chunks_loss, self._has_missed_loss = compiler.options.chunks_loss, False
        self._recent: dict[tuple[int, bool], deque[Vote]] = {}
        self.last: Run | None = None
        # Two models of one structure issue the same collectives, and ranks that mixed them up would mix their weights.
        self._name = self._ranks.from_first(f"{type(model).__name__} number {next(_serial_numbers)}")

    def for_copy(self, model: nn.Module, stats: CompileStats) -> "Runner":
        """A runner for a deep copy of the model. It shares this one's compiler, and offloads the same parameters."""
        runner = Runner(model, self.compiler, stats)
        runner.move_to(self.residence.off_device)
        return runner

    def check_not_interrupted(self) -> None:
        self.residence.check_not_interrupted()

    def forget_updates(self) -> None:
        self.updates.forget_all()

    def placer_for(self, optimizer: torch.optim.Optimizer) -> Callable[[torch.Tensor, str, Any], Any] | None:
        return self.residence.loaded if self.residence.has(optimizer) else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(None, args, kwargs)

    def count_optimizer(self, make: MakeOptimizer | None) -> None:
        """Plan for the optimizer that `make` builds, or for none, in the place of `Fit`'s.

        It clears the trace caches.
        """
        self.compiler = copy.copy(self.compiler)  # Copies of the model share it.
        self.compiler.optimizer, self._observer.budget = make, None
        self._caches.clear()

    def check_ddp(self) -> None:
        """Raise if weights are offloaded from a GPU, where DDP would look for their gradients."""
        if self.compiler.options.param_device not in (None, torch.device("cpu")):
            raise TracefitError(
                "This model's weights are offloaded, and DistributedDataParallel needs them on the GPU. Add FSDP() to "
                "the transforms, which averages the gradients in DDP's place, and takes offloaded weights."
            )

    def move_to(self, off_device: OffDevice) -> None:
        """Let these parameters' tensors live on their tier from now on."""
        self.residence.move_to(off_device)
        if off_device.weights and (device := self.residence.tiers.device).type != "cpu":
            self.residence.settle()  # The next capture must see them where they will stay.
            self.holds_weights = self.routes.takes_root = self.methods.offloads = True
            self.compiler = copy.copy(self.compiler)
            self.compiler.options = dataclasses.replace(self.compiler.options, param_device=device)
            self._caches.clear()

    @contextlib.contextmanager
    def chunking(self, is_on: bool) -> Iterator[None]:
        """A context manager that turns `ChunkedLoss` on, or off so that calls return their logits."""
        before, self._chunks_loss = self._chunks_loss, is_on
        try:
            yield
        finally:
            self._chunks_loss = before

    def call(self, entry: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one forward pass through a trace, and start again whenever it must be recaptured.

        `entry` is what is called: a submodule or an earlier forward, or None for the model.
        """
        self._stats.calls += 1
        with self._ranks.signals_held(), self.routes.plainly(), self._unsynced.opened(), self.updates.unlocked():
            while True:
                with contextlib.suppress(RecaptureNeeded), sharing_copies((args, kwargs)):
                    return self._call(entry, args, kwargs)

    def _call(self, entry: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with contextlib.ExitStack() as waiting:
            while (prepared := self._prepare(entry, args, kwargs, waiting)) is None:
                pass
        state, run, promise = prepared
        self.last, step, forward, stats = run, run.entry.step, run.program.forward, self._stats

        def trace(*args: Any) -> Any:
            results = forward.function(promise, *args)
            if promise.vote.was_early:
                raise RecaptureNeeded("Another rank must run another trace.")
            return results

        may_repeat = run.entry.has_opaque_calls or self._ranks.count > 1
        with forward.function.keeping(promise):
            stats.last_traces, stats.last_computation = forward.traces, forward.function.function
            stats.last_backward_traces = run.program.backward(run.call.sync).traces if step.is_differentiable else []
            self.residence.tiers.on_host = sum(size for tier, _, size in run.call.resident.away if tier == HOST)
            self._batch.share_if_different(forward.random_ops, promise.vote)
            pending = None
            if run.fitted is not None:
                self._check_sharing(run.fitted.need, len(self.sharing.pending), not step.is_differentiable)
                pending = self.sharing.add(run.fitted.saved_bytes) if step.is_differentiable else None
            expect = functools.partial(self.updates.expect, run.program.lowered.plan.updated)
            try:
                with rng.restored_on(RecaptureNeeded, forward.random_ops if may_repeat else ()):
                    return step(state, trace, functools.partial(self._backward, run, pending), expect)
            except BaseException:
                self.sharing.pending -= {pending} if pending else set()
                raise

    def _check_sharing(self, need: int, calls: int, is_inference: bool = False) -> None:
        assert self.compiler.budget is not None
        self.sharing.check(need + self.sharing.bytes(), self.compiler.budget, calls, is_inference)

    def _prepare(
        self, called: Any, args: tuple[Any, ...], kwargs: dict[str, Any], waiting: contextlib.ExitStack
    ) -> tuple[State, Run, Promise] | None:
        """Find the call's trace and plan, and agree on them with the other ranks.

        Returns None if it must be repeated: parameters have had to move first, or other ranks' collectives need more
        memory.
        """
        ranks, place = self._ranks, f"a forward pass of {self._name}"
        self._agreement.forget()
        with ranks.starting(place, _ADVICE) as vote:
            entry, state = self._find({"self": self._model, "entry": called, "args": args, "kwargs": kwargs}, waiting)
            step, off_device = entry.step, self.residence.off_device
            step.check(state)
            sync, shared = self._sync(step.tensors(state)), self.sharing.bytes() + entry.reserve
            call = self._with_reserve(
                entry.counter.count(state.tensors, step.symbols(state), sync, off_device, shared), entry
            )
            tensors = [*step.arguments(state), *((path, state.tensors[at]) for path, at in entry.unregistered)]
            batch = [*self._batch.describe(tensors, args, kwargs), *entry.constants]
            batch += self._batch.describe_buffers((path, state.tensors[at]) for path, at in entry.buffers)
            level = entry.level_or_off_device(call, state.tensors, may_move=not self.sharing.pending)
            if entry.fitter is None and isinstance(level, NoPlan):
                raise TracefitError(level.message)
            # The ranks must take the same level. Each tries the lowest of recent calls, and most often that is it.
            recent = self._recent.setdefault((id(called), step.is_differentiable), deque(maxlen=_RECENT_CALLS))
            vote.number = level if isinstance(level, int) else -1
            usual = min((each.least() for each in recent), default=vote.number if entry.fitter is None else -1)
            vote.setting = vote.number if ranks.count == 1 else min(vote.number, usual)
            run = self._propose(vote, entry, call, batch) if vote.setting >= 0 else None

        if vote.least() < 0:
            results_by_rank = ranks.from_all(level)
            if failures := [each for each in results_by_rank if isinstance(each, NoPlan)]:
                raise TracefitError(max(failures).message)  # The budget to suggest is that of the rank that needs most.
            with ranks.together(_ADVICE):  # All move the same, or clipping would sum on different devices.
                self.move_to(OffDevice().union(*(each for each in results_by_rank if isinstance(each, OffDevice))))
            return None
        if run is None or not vote.is_settled():
            agreed = min((each.setting for each in vote.rows if each.setting >= 0), default=vote.least())
            agreed, highest = min(agreed, vote.least()), vote.number
            with ranks.starting(place, _ADVICE) as vote:
                vote.setting, vote.number = agreed, highest
                run = self._propose(vote, entry, call, batch)
        recent.append(vote)
        _, merged = self._agreement.on(vote, Shared.of(run.program.forward))
        if merged is not None and entry.fitter is not None:
            is_reserved, entry.reserve = (
                merged.reserve_bytes() <= entry.reserve,
                max(merged.reserve_bytes(), entry.reserve),
            )
            if not ranks.least(is_reserved):
                return None
        return state, run, Promise(vote, merged, step.sizes(state))

    def _propose(self, vote: Vote, entry: Entry, call: CallSizes, batch: Sequence[str]) -> Run:
        self.residence.settle()
        forward = (run := entry.run(call, vote.setting)).program.forward
        vote.claim, vote.generators = forward.claim.extended(batch=batch), self._batch.generators(forward.random_ops)
        vote.join, vote.hint = self._agreement.joining(forward), 2 * entry.step.is_differentiable + self._syncs
        if entry.step.is_differentiable:
            run.program.backward(call.sync)  # Now, while the compile's progress is shown.
        return run

    def _find(self, roots: dict[str, Any], waiting: contextlib.ExitStack) -> tuple[Entry, State]:
        if engine.in_forward_mode():
            raise TracefitError("Forward-mode AD and torch.func are not supported. Use an eager copy of the model.")
        if self.holds_weights and optimizers.is_under_ddp():
            self.check_ddp()
        if self.residence.attached:
            self.updates.check_call()
            self._observer.before_call()
            if self._signature != (signature := self.residence.signature()):
                self._signature, self._caches = signature, {}
        if (cache := self._caches.get(chunks := self._chunks_loss)) is None:
            cache = self._caches[chunks] = Cache(dataclasses.replace(self.compiler.options, chunks_loss=chunks))
        misses = self._stats.cache_misses
        if (found := cache.find(roots)) is None:
            self.before_compile()
            waiting.enter_context(compiling(type(self._model).__name__, self.layout.is_first))
            waiting.enter_context(rare_collections())
            with self.routes.closed():
                found = cache.add(roots, self._compile)
        self._stats.cache_hits += misses == self._stats.cache_misses
        return found

    def _compile(self, captured: Capture) -> Entry:
        self._stats.cache_misses += 1
        return Entry(self.compiler, self.updates, self._name, self._unsynced, captured)

    def _with_reserve(self, call: CallSizes, entry: Entry) -> CallSizes:
        """A copy of `call` that reserves memory for another call, if one is expected before its backward pass."""
        sharing, budget = self.sharing, self.compiler.budget
        if entry.fitter is None or not entry.step.is_differentiable:
            return call
        reserve = budget if sharing.expects_more() else sharing.expects_inference and entry.fitter.unsaved_bytes(call)
        if not reserve:
            return call
        return dataclasses.replace(
            call, resident=dataclasses.replace(call.resident, shared=call.resident.shared + reserve)
        )

    def _sync(self, tensors: Sequence[torch.Tensor | None]) -> Sync:
        if not self._syncs and self.layout.data_dims and self.layout.data_group.size() > 1:
            return Sync.KEEP
        return Sync.MERGE if self._unsynced.has_any(tensors) else Sync.REDUCE

    def _backward(self, *args: Any) -> dict[str, Any]:
        self._agreement.forget()
        with self._ranks.signals_held(), self._unsynced.opened(), self.updates.unlocked():
            return self._run_backward(*args)

    def _run_backward(
        self, run: Run, pending: Pending | None, present: int, check: Callable[[], None], *args: Any
    ) -> dict[str, Any]:
        """Check a backward pass, agree on it with the other ranks, and run it. `args` are the backward trace's."""
        inputs, fitter, place = args[-1], run.entry.fitter, f"a backward pass of {self._name}"
        sync = self._sync(inputs) if engine.accumulates_everywhere() else Sync.REDUCE
        with self._ranks.starting(place, _ADVICE) as vote:
            check()
            self.layout.check_averaged(inputs)
            backward = run.program.backward(sync, present)
            if fitter is not None and backward is not run.program.backward(run.call.sync):
                fitter.check_other(run.program.lowered, run.call, present, sync)
            updated = [inputs[index] for index in backward.updated]
            self.updates.check(updated, run.program.lowered.plan.updated, sync)
            vote.number = -1 if updated and not is_finite(args[1]) else 0
            if pending is not None:
                self.sharing.pending.discard(pending)
                if pending.is_followed:
                    call = run.entry.counter.with_gradients(dataclasses.replace(run.call, sync=sync), inputs)
                    self._check_sharing(
                        Timeline(run.program.lowered, call, present).own_need, len(self.sharing.pending) + 1
                    )
            if run.entry.lacks_loss and not self._has_missed_loss:
                self._has_missed_loss = True
                warnings.warn(_NO_LOSS, stacklevel=2)
            reduced = (inputs[index] for index in backward.differentiated if sync is Sync.MERGE)
            left = [] if sync is Sync.KEEP else self._unsynced_apart_from(reduced)
            incoming = ((at, x) for at, x in enumerate(args[1]) if x is not None and at not in run.entry.step.wrappers)
            vote.claim = backward.claim.extended(
                data=(f"a gradient of {name} from under no_sync()" for name in left),
                batch=self._batch.describe_gradients((f"a gradient for output {at}", x) for at, x in incoming),
            )
            accumulates, before = engine.accumulates_everywhere(), self._agreement.before(backward, inputs)
            vote.generators = self._batch.generators(backward.random_ops)
            vote.join = self._agreement.joining(backward) if accumulates and not left else None
            sizes = backward.function.sizes_in(args[0])
        shared, merged = self._agreement.on(
            vote, Shared.of(backward, left), run.program.lowered.plan.updated, accumulates
        )
        run.present, run.sync, self._stats.last_backward_traces = present, sync, backward.traces
        promise, skips = Promise(vote, merged, sizes), bool(updated) and vote.least() < 0
        with backward.function.keeping(promise), self.updates.updating(updated, skips):
            self._batch.share_if_different(backward.random_ops, vote)
            results = backward.function(promise, *args)
        if vote.was_early:
            shared, merged = self._agreement.rest_of(place, _ADVICE, backward)
        return self._agreement.finish(results, inputs, before, sync, shared, merged)

    def _unsynced_apart_from(self, merged: Iterable[torch.Tensor]) -> list[str]:
        if not self._unsynced:
            return []
        skipped = set(map(id, merged))
        named = self._model.named_parameters()
        return [name for name, each in named if self._unsynced.has_any([each]) and id(each) not in skipped]

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A context manager in which backward passes accumulate gradients without reducing them across ranks."""
        before, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = before
