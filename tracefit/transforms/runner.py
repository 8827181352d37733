"""What a call of the jitted model does: find or compile a trace, agree with the other ranks, and run it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from thunder.common import CompileStats
from torch import nn

from tracefit.capture.cache import Cache
from tracefit.capture.joint import Capture
from tracefit.compat import engine
from tracefit.errors import TracefitError, listing
from tracefit.executors.step import Step
from tracefit.ir import ops_of
from tracefit.transforms.memory.recompute import Region
from tracefit.transforms.pipeline import Compiled, Program, likely_gradients
from tracefit.transforms.requests import Rematerialize
from tracefit.transforms.selection import select
from tracefit.transforms.sharding.layout import Layout

_ADVICE = "Every rank must call the model as often, in the same mode, and use the same parameters in the same order."
_serial_numbers = itertools.count(1)


def regions_of(model: nn.Module, requests: Sequence[Any]) -> list[Region]:
    regions = [Region(select(model, request.modules), frozenset(request.keep)) for request in requests]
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
    forward: Compiled
    backward: Compiled | None


class Runner:
    def __init__(
        self, model: nn.Module, layout: Layout, requests: Sequence[Rematerialize], stats: CompileStats
    ) -> None:
        self.layout = layout
        self._model = model
        self._requests = requests
        self._stats = stats
        self._cache: Cache[_Entry] = Cache()
        # Two models of one structure issue the same collectives, and ranks that mixed them up would mix their weights.
        self._name = layout.ranks.from_first(f"{type(model).__name__} number {next(_serial_numbers)}")

    def for_copy(self, model: nn.Module, stats: CompileStats) -> "Runner":
        return Runner(model, self.layout, self._requests, stats)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        stats = self._stats
        stats.calls += 1
        roots = {"self": self._model, "args": args, "kwargs": kwargs}
        with self.layout.ranks.together(_ADVICE) as vote:
            if engine.in_forward_mode():
                raise TracefitError("Forward-mode AD and torch.func are not supported. Use an eager copy of the model.")
            if (found := self._cache.find(roots)) is None:
                stats.cache_misses += 1
                found = self._cache.add(roots, self._compile)
            else:
                stats.cache_hits += 1
            entry, state = found
            entry.step.check(state)
            vote.claim = entry.forward.claim
        stats.last_traces, stats.last_computation = entry.forward.traces, entry.forward.function
        stats.last_backward_traces = entry.backward.traces if entry.backward else []
        return entry.step(state)

    def _compile(self, captured: Capture) -> _Entry:
        regions = regions_of(self._model, self._requests)
        program = Program(self._name, captured.trace, self.layout.ranks, self.layout.sharding_of(captured), regions)
        backward, backward_for = None, None
        if captured.differentiable_outputs:
            indices = sorted(output.index for output in captured.differentiable_outputs)
            backward = program.backward(likely_gradients(captured.trace, indices))
            backward_for = functools.partial(_agree_on_backward, program, self.layout, self._stats)
        reads_offsets = any("as_strided" in op.sym.name for op in ops_of(captured.trace))
        return _Entry(Step(captured, program.forward.function, backward_for, reads_offsets), program.forward, backward)


def _agree_on_backward(
    program: Program, layout: Layout, stats: CompileStats, present: int, check: Callable[[], None]
) -> Callable[..., Any]:
    with layout.ranks.together(_ADVICE) as vote:
        check()
        backward = program.backward(present)
        vote.claim = backward.claim
    stats.last_backward_traces = backward.traces
    return backward.function
