"""What a call of the jitted model does: find or compile a trace, agree with the other ranks, and run it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from thunder.common import CompileStats
from torch import nn

from tracefit.capture.cache import Cache
from tracefit.capture.joint import Capture
from tracefit.capture.state import State
from tracefit.capture.tracing import Options
from tracefit.compat import engine
from tracefit.errors import TracefitError, listing
from tracefit.executors import unsynced
from tracefit.executors.step import Step
from tracefit.executors.unsynced import Sync
from tracefit.progress import compiling
from tracefit.ranks import Claim
from tracefit.transforms.extensions import Extensions
from tracefit.transforms.finish import Finishing
from tracefit.transforms.fit import Fitter, NoPlan
from tracefit.transforms.generate import generate
from tracefit.transforms.memory.budget import parse_bytes
from tracefit.transforms.memory.offload import Movable
from tracefit.transforms.memory.recompute import Region
from tracefit.transforms.memory.simulate import Timeline
from tracefit.transforms.parallel.axis import Axis
from tracefit.transforms.pipeline import Pipeline, Program
from tracefit.transforms.requests import FSDP, ChunkedLoss, Fit, Rematerialize, Request, first_of
from tracefit.transforms.selection import select
from tracefit.transforms.sharding.policy import Policy
from tracefit.transforms.situation import Census, Situation

_ADVICE = "Every rank must call the model as often, in the same mode, and use the same parameters in the same order."
_MOST_PROGRAMS = 16
_serial_numbers = itertools.count(1)


def regions_of(model: nn.Module, requests: Sequence[Any]) -> list[Region]:
    regions = [
        Region(select(model, request.modules), frozenset(request.keep))  # type: ignore[arg-type]
        for request in requests
        if isinstance(request, Rematerialize)
    ]
    for index, region in enumerate(regions):
        for other in regions[:index]:
            if region.keep != other.keep and (both := sorted(set(region.modules) & set(other.modules))):
                raise TracefitError(
                    f"Two Rematerialize transforms with different `keep` select {listing(both, 3)}. Let one of them go."
                )
    return regions


@dataclass(frozen=True)
class _Entry:
    step: Step
    census: Census
    plans: Callable[[Situation], Program] | Fitter


@dataclass
class _Run:
    program: Program
    situation: Situation
    fitter: Fitter | None
    present: int | None = None


class Runner:
    def __init__(
        self,
        model: nn.Module,
        policy: Policy,
        axis: Axis,
        requests: Sequence[Request],
        extensions: Extensions,
        stats: CompileStats,
    ) -> None:
        self._model, self._policy, self._requests, self._stats = model, policy, requests, stats
        self.extensions = extensions
        self.before_compile: Callable[[], None] = lambda: None
        self.layout, self.axis, self._ranks = policy.layout, axis, policy.layout.ranks
        self._syncs, self._has_unsynced = True, False
        fit = first_of(requests, Fit)
        self.budget = None if fit is None else parse_bytes(fit.budget)
        self._optimizer = None if fit is None else fit.optimizer
        fsdp = first_of(requests, FSDP) or FSDP()
        self.tiers, self.device = policy.tiers.all(), policy.tiers.device if policy.tiers.of_parameter else None
        self.holds_weights = self.layout.mesh is not None or self.device is not None  # Eager code cannot use them.
        chunks_loss = first_of(requests, ChunkedLoss) is not None
        options = Options(chunks_loss, fsdp.param_dtype, self.device, interpreter=extensions.interpreter)
        self._cache: Cache[_Entry] = Cache(options)
        self._last: _Run | None = None
        # Two models of one structure issue the same collectives, and ranks that mixed them up would mix their weights.
        self._name = self._ranks.from_first(f"{type(model).__name__} number {next(_serial_numbers)}")

    def for_copy(self, model: nn.Module, stats: CompileStats) -> "Runner":
        return Runner(model, self._policy, self.axis, self._requests, self.extensions, stats)

    def last_timeline(self) -> tuple[Timeline, torch.device]:
        if self._last is None:
            raise TracefitError("There is no plan yet, because plans depend on the batch. Call the model once first.")
        return self._last.program.final_timeline(self._last.situation, self._last.present), self._last.situation.device

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call("", args, kwargs)

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        return generate(self, self._model, *args, **kwargs)

    def call(self, submodule: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with contextlib.ExitStack() as waiting:
            state, step, run = self._prepare(submodule, args, kwargs, waiting)
            self._last, forward, stats = run, run.program.forward(run.situation), self._stats
            stats.last_traces, stats.last_computation = forward.traces, forward.function
            stats.last_backward_traces = run.program.backward(run.situation).traces if step.is_differentiable else []
        self.axis.share_generators(forward.draws)
        return step(state, forward.function, functools.partial(self._backward, step, run))

    def _prepare(
        self, submodule: str, args: tuple[Any, ...], kwargs: dict[str, Any], waiting: contextlib.ExitStack
    ) -> tuple[State, Step, _Run]:
        stats, ranks = self._stats, self._ranks
        stats.calls += 1
        roots = {"self": self._model, "entry": submodule, "args": args, "kwargs": kwargs}
        with ranks.together(_ADVICE) as vote:
            if engine.in_forward_mode():
                raise TracefitError("Forward-mode AD and torch.func are not supported. Use an eager copy of the model.")
            if (found := self._cache.find(roots)) is None:
                stats.cache_misses += 1
                self.before_compile()
                waiting.enter_context(compiling(type(self._model).__name__, self.layout.is_first))
                found = self._cache.add(roots, self._compile)
            else:
                stats.cache_hits += 1
            entry, state = found
            step, plans = entry.step, entry.plans
            step.check(state)
            situation = entry.census.situation(state.tensors, step.symbols(state), self._sync(step.tensors(state)))
            batch = [*self.axis.describe(step.arguments(state), (args, kwargs))]
            if isinstance(plans, Fitter):
                vote.claim = Claim(tensor=batch)
                level = plans.highest_level(situation)
            else:
                run = _Run(plans(situation), situation, None)
                vote.claim = run.program.forward(situation).claim.extended(tensor=batch)
        if isinstance(plans, Fitter):
            agreed = ranks.least(-1 if isinstance(level, NoPlan) else level)
            if agreed < 0:  # The budget to suggest is that of the rank that needs most.
                raise TracefitError(max(each for each in ranks.from_all(level) if isinstance(each, NoPlan)).message)
            with ranks.together(_ADVICE) as vote:
                run = _Run(plans.program(situation, agreed), situation, plans)
                vote.claim = run.program.forward(situation).claim
        return state, step, run

    def _compile(self, captured: Capture) -> _Entry:
        earlier = captured.trace
        captured, wrappers = self.axis.parallelized(captured, self._model)
        sharding, regions = self._policy.sharding_of(captured, self._model), regions_of(self._model, self._requests)
        movable = Movable(captured.trace, self._policy.tiers.routes, self._policy.tiers.spare)
        history = [*captured.earlier, *[earlier] * (earlier is not captured.trace)]
        finishing = Finishing(self._ranks, self.extensions, self.budget)
        pipeline = Pipeline(self._name, captured, finishing, sharding, regions, movable, history)
        step, census = Step(captured, wrappers), Census(self._model, captured, self._optimizer, self._policy.tiers)
        if self.budget is not None:
            return _Entry(step, census, Fitter(pipeline, self.budget))
        program = functools.lru_cache(_MOST_PROGRAMS)(functools.partial(Program, pipeline))
        return _Entry(step, census, lambda situation: program(pipeline.routed(situation)))

    def _sync(self, tensors: Sequence[torch.Tensor | None]) -> Sync:
        if not self._syncs and self.layout.data_dims and self.layout.data_group.size() > 1:
            return Sync.KEEP
        return Sync.MERGE if unsynced.any_kept(tensors) else Sync.REDUCE

    def _backward(self, step: Step, run: _Run, present: int, check: Callable[[], None], *args: Any) -> dict[str, Any]:
        """`args` are the backward trace's."""
        inputs = args[-1]
        sync = self._sync(inputs) if engine.accumulates_everywhere() else Sync.REDUCE
        with self._ranks.together(_ADVICE) as vote:
            check()
            backward = run.program.backward(run.situation, present, sync)
            if run.fitter is not None and backward is not run.program.backward(run.situation):
                run.fitter.check(run.program, run.situation, present, sync)
            merged = (inputs[index] for index in backward.differentiated if sync is Sync.MERGE)
            left = {} if sync is Sync.KEEP else self._unsynced_apart_from(merged)
            incoming = ((at, x) for at, x in enumerate(args[1]) if x is not None and at not in step.wrappers)
            vote.claim = backward.claim.extended(
                data=(f"a gradient of {name} from under no_sync()" for name in left),
                tensor=self.axis.describe((f"a gradient for output {at}", x) for at, x in incoming),
            )
        self.axis.share_generators(backward.draws)
        run.present, self._stats.last_backward_traces = present, backward.traces
        self._has_unsynced |= sync is Sync.KEEP
        results = backward.function(*args)
        unsynced.reduce_now(left.values())
        self._has_unsynced = sync is Sync.KEEP
        return results

    def _unsynced_apart_from(self, merged: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
        if not self._has_unsynced:
            return {}
        skipped = set(map(id, merged))
        named = self._model.named_parameters()
        return {name: each for name, each in named if unsynced.any_kept([each]) and id(each) not in skipped}

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        unsynced.watch_optimizers()
        before, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = before
