"""The passes, in their order: from a capture to the functions that run."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from thunder.core.trace import TraceCtx
from thunder.executors.passes import del_last_used

from tracefit.capture.joint import Capture
from tracefit.executors.lockstep import in_lockstep
from tracefit.ir import Reach, Tag, ops_of, results_of, tag_of
from tracefit.ranks import Claim
from tracefit.transforms.deliver import deliver_gradients
from tracefit.transforms.memory.recompute import Region, Values, rematerialize
from tracefit.transforms.memory.reuse import reuse_buffers
from tracefit.transforms.memory.simulate import Timeline
from tracefit.transforms.prune import prune_gradients
from tracefit.transforms.sharding.gather import gather_weights, reduce_gradients
from tracefit.transforms.sharding.layout import Layout
from tracefit.transforms.sharding.overlap import overlap_collectives
from tracefit.transforms.situation import Situation
from tracefit.transforms.split import split
from tracefit.transforms.verify import verify, verify_effects

Pass = Callable[[TraceCtx], TraceCtx]


@dataclass(frozen=True)
class Choices:
    """What `Fit` decides, beyond what `Rematerialize` and `FSDP` have fixed."""

    recomputed: frozenset[str] = frozenset()
    kept_weights: frozenset[str] = frozenset()
    gathered_before: tuple[tuple[str, str], ...] = ()  # A weight, and a result of the backward op that it precedes.
    prefetch: int = 1
    is_fitted: bool = False


@dataclass(frozen=True)
class Compiled:
    """`traces` has each pass's result, and `function` runs the last of them."""

    traces: list[TraceCtx]
    function: Callable[..., Any]
    claim: Claim


class Pipeline:
    """The passes that come before any choice about memory, and the facts that those choices start from."""

    def __init__(self, name: str, captured: Capture, layout: Layout, regions: Sequence[Region]) -> None:
        self.name, self.ranks = name, layout.ranks
        sharding = layout.sharding_of(captured)
        self.is_sharded = sharding is not None
        passes = [functools.partial(each, sharding=sharding) for each in (reduce_gradients, gather_weights) if sharding]
        self.traces = _run([captured.trace], passes)
        self.joint = self.traces[-1]
        _verify(self.traces)
        self.weights = {each.proxy.name: each.proxy for each in captured.inputs if each.is_parameter()}
        self.values = Values(self.joint, regions)
        self.has_regions = bool(regions)
        self.transient, self.fixed = self.values.transient(), self.values.fixed()

        # Backward is compiled in advance for the loss: the scalar that most ops lead to, or else all outputs.
        outputs = results_of(self.joint)["outputs"]
        differentiable = sorted(output.index for output in captured.differentiable_outputs)
        self.scalars = [index for index, each in enumerate(outputs) if getattr(each, "sizes", None) == ()]
        losses = [index for index in self.scalars if index in differentiable]
        reaches = [reach.outputs for op in ops_of(self.joint) if (reach := tag_of(op, Reach))]
        losses.sort(key=lambda index: -sum(mask >> index & 1 for mask in reaches))
        self.likely = sum(1 << index for index in losses[:1] or differentiable)

    def split(self, joint: TraceCtx) -> tuple[TraceCtx, TraceCtx | None]:
        forward, backward = split(joint)
        return forward, prune_gradients(backward, self.likely) if self.likely else None

    def program(self, choices: Choices) -> "Program":
        return Program(self, choices)


class Program:
    """The forward pass, and a backward pass for each set of outputs that turns out to have gradients.

    The traces are verified and turned into functions only when they are to run, as most of Fit's never do.
    In `present`, bit i says that output i has a gradient.
    """

    def __init__(self, pipeline: Pipeline, choices: Choices) -> None:
        self._pipeline, self.choices = pipeline, choices
        self._joints = [pipeline.joint]
        if pipeline.is_sharded or pipeline.has_regions or choices.recomputed:
            recomputed = pipeline.values.recomputed(choices.recomputed, choices.kept_weights)
            self._joints.append(rematerialize(pipeline.joint, recomputed, choices.gathered_before))
        self._passes: list[Pass] = [reuse_buffers] if choices.is_fitted else []
        if pipeline.is_sharded and choices.prefetch:
            self._passes.append(functools.partial(overlap_collectives, ahead=choices.prefetch))
        forward, self._backward = split(self._joints[-1])
        self._forward_traces = _run([forward], self._passes)
        self._backward_traces: dict[int, list[TraceCtx]] = {}
        self._backwards: dict[int, Compiled] = {}

    @functools.cached_property
    def forward(self) -> Compiled:
        _verify(self._joints[1:])
        verify_effects(self._joints[0], self._joints[-1])
        verify_effects(self._joints[-1], self._forward_traces[0], verify(self._backward))
        return self._finish("forward", [*self._pipeline.traces, *self._joints[1:]], self._forward_traces)

    def backward(self, present: int | None = None) -> Compiled:
        present = self._pipeline.likely if present is None else present
        if present not in self._backwards:
            self._backwards[present] = self._finish("backward", [self._backward], self._pruned(present))
        return self._backwards[present]

    def timeline(self, situation: Situation, present: int | None = None) -> Timeline:
        present = self._pipeline.likely if present is None else present
        backward = self._pruned(present)[-1] if present else None
        return Timeline(
            self._forward_traces[-1], backward, situation.sizes(), situation.resident, self._pipeline.scalars
        )

    def _pruned(self, present: int) -> list[TraceCtx]:
        if present not in self._backward_traces:
            passes = [*self._passes, *[deliver_gradients] * self.choices.is_fitted]
            self._backward_traces[present] = _run([prune_gradients(self._backward, present)], passes)
        return self._backward_traces[present]

    def _finish(self, what: str, earlier: list[TraceCtx], own: list[TraceCtx]) -> Compiled:
        traces = _run(list(own), [del_last_used])
        _verify(traces)
        collectives = (
            f"{op.sym.name} for {op.output.name.partition('_pending')[0].removeprefix('t_')}"
            for op in ops_of(traces[-1])
            if Tag.ASYNC in op.tags
        )
        claim = Claim([f"a {what} pass of {self._pipeline.name}", *collectives])
        return Compiled([*earlier, *traces], in_lockstep(traces[-1], self._pipeline.ranks), claim)


def _run(traces: list[TraceCtx], passes: Iterable[Pass]) -> list[TraceCtx]:
    for each in passes:
        traces.append(each(traces[-1]))
    return traces


def _verify(traces: Sequence[TraceCtx]) -> None:
    for trace in traces:
        verify(trace)
    for before, after in itertools.pairwise(traces):
        verify_effects(before, after)
