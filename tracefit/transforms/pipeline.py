"""The passes, in their order: from a capture to the functions that run."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from thunder.core.trace import TraceCtx

from tracefit.capture.joint import Capture
from tracefit.executors import unsynced
from tracefit.executors.collectives import is_collective
from tracefit.executors.lockstep import in_lockstep
from tracefit.executors.unsynced import Sync
from tracefit.ir import Cargo, Random, Reach, ops_of, origin_of, results_of, tag_of
from tracefit.ranks import Claim, Ranks
from tracefit.transforms.deliver import deliver_gradients
from tracefit.transforms.free import del_last_used
from tracefit.transforms.memory.costs import profile_of
from tracefit.transforms.memory.offload import Movable, offload_saved
from tracefit.transforms.memory.recompute import Region, Values, rematerialize
from tracefit.transforms.memory.reuse import reuse_buffers
from tracefit.transforms.memory.simulate import Timeline
from tracefit.transforms.overlap import overlap_collectives, overlap_copies
from tracefit.transforms.prune import prune_gradients
from tracefit.transforms.sharding.bucket import bucket_gathers
from tracefit.transforms.sharding.gather import gather_weights
from tracefit.transforms.sharding.reduce import reduce_gradients
from tracefit.transforms.sharding.sharding import Sharding
from tracefit.transforms.situation import Situation
from tracefit.transforms.split import split
from tracefit.transforms.verify import verify, verify_effects

Pass = Callable[[TraceCtx], TraceCtx]
_MOST_SIZES = 256


@dataclass(frozen=True)
class Choices:
    """What `Fit` decides, beyond what `Rematerialize` and `FSDP` have fixed."""

    recomputed: frozenset[str] = frozenset()
    offloaded: frozenset[str] = frozenset()
    kept_weights: frozenset[str] = frozenset()
    gathered_before: tuple[tuple[str, str], ...] = ()  # A weight, and a result of the backward op that it precedes.
    overlap: int = 2  # 0 has no buckets and nothing in flight, 1 one collective in flight, and 2 the device's window.
    is_fitted: bool = False
    growth: float = 1  # Of what is offloaded, since the call that was captured.


@dataclass(frozen=True)
class Compiled:
    """`traces` has each pass's result, and `function` runs the last of them."""

    traces: list[TraceCtx]
    function: Callable[..., Any]
    claim: Claim
    draws: tuple[Random, ...]
    differentiated: frozenset[int] = frozenset()  # The inputs that it computes a gradient for.


class Pipeline:
    """The passes that come before any choice about memory, and the facts that those choices start from."""

    def __init__(
        self,
        name: str,
        captured: Capture,
        ranks: Ranks,
        sharding: Sharding | None,
        regions: Sequence[Region],
        movable: Movable,
        earlier: Sequence[TraceCtx] = (),
    ) -> None:
        self.name, self.ranks, self.sharding = name, ranks, sharding
        self.is_sharded = sharding is not None and sharding.links is not None
        self.movable = movable
        fetches = any(each.tier for each in (sharding.held.values() if sharding else ()))
        self.must_move = self.is_sharded or fetches or movable.has_routes
        self.has_tiers = fetches or movable.has_routes or movable.spare is not None
        self._routed: dict[Hashable, Choices] = {}
        self._arguments = [arg.name for arg in captured.trace.args]
        self.traces = _run(
            [*earlier, captured.trace], [functools.partial(gather_weights, sharding=sharding)] if sharding else []
        )
        self.joint = self.traces[-1]
        _verify(self.traces[len(earlier) :])
        self.weights = {each.proxy.name: each.proxy for each in captured.inputs if each.is_parameter()}
        self.profile = profile_of(next((each.torch_device for each in self.weights.values()), torch.device("cpu")))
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

    def routed(self, situation: Situation) -> Choices:
        """What `Offload` moves at these sizes."""
        if situation.symbols not in self._routed:
            if len(self._routed) >= _MOST_SIZES:
                self._routed.clear()
            names = self.movable.fixed(sizes := situation.sizes())
            self._routed[situation.symbols] = Choices(offloaded=names, growth=self.movable.growth(names, sizes))
        return self._routed[situation.symbols]

    def split(self, joint: TraceCtx) -> tuple[TraceCtx, TraceCtx | None]:
        forward, backward = split(joint)
        return forward, self.specialised(backward, self.likely, Sync.REDUCE, 0)[-1] if self.likely else None

    def specialised(self, backward: TraceCtx, present: int, sync: Sync, bucket_bytes: int) -> list[TraceCtx]:
        pruned = prune_gradients(backward, present)
        if self.sharding is None:
            return [pruned]
        return [pruned, reduce_gradients(pruned, self.sharding, self._arguments, sync, bucket_bytes)]


class Program:
    """The forward pass, and a backward pass for each set of outputs that turns out to have gradients.

    The traces are verified and turned into functions only when they are to run, as most of Fit's never do.
    In `present`, bit i says that output i has a gradient.
    """

    def __init__(self, pipeline: Pipeline, choices: Choices) -> None:
        self._pipeline, self.choices = pipeline, choices
        self._joints = [pipeline.joint]
        if pipeline.sharding or pipeline.has_regions or choices.recomputed or choices.offloaded:
            recomputed = pipeline.values.recomputed(choices.recomputed, choices.kept_weights, choices.offloaded)
            self._joints.append(rematerialize(pipeline.joint, recomputed, choices.gathered_before))
        if choices.offloaded:
            self._joints.append(
                offload_saved(self._joints[-1], pipeline.movable.tiers(choices.offloaded), choices.growth)
            )
        self._passes: list[Pass] = [reuse_buffers] if choices.is_fitted else []
        self._bucket_bytes = pipeline.profile.bucket if choices.overlap else 0
        if pipeline.is_sharded and choices.overlap:
            window = pipeline.profile.window if choices.overlap > 1 else 1
            self._passes.append(functools.partial(bucket_gathers, most_bytes=self._bucket_bytes))
            self._passes.append(functools.partial(overlap_collectives, window=window))
        if pipeline.has_tiers and choices.overlap:
            window = pipeline.profile.copy_window if choices.overlap > 1 else 1
            self._passes.append(functools.partial(overlap_copies, window=window))
        forward, self._backward = split(self._joints[-1])
        self._forward_traces = _run([forward], self._passes)
        self._backward_traces: dict[tuple[int, Sync], list[TraceCtx]] = {}
        self._backwards: dict[tuple[int, Sync], Compiled] = {}

    @functools.cached_property
    def forward(self) -> Compiled:
        _verify(self._joints[1:])
        verify_effects(self._joints[0], self._joints[-1])
        verify_effects(self._joints[-1], self._forward_traces[0], verify(self._backward))
        return self._finish(
            f"a forward pass of {self._pipeline.name}",
            [*self._pipeline.traces, *self._joints[1:]],
            self._forward_traces,
        )

    def backward(self, present: int | None = None, sync: Sync = Sync.REDUCE) -> Compiled:
        key = self._pipeline.likely if present is None else present, sync
        if key not in self._backwards:
            what = f"a backward pass of {self._pipeline.name}" + " under no_sync()" * (sync is Sync.KEEP)
            traces = self._specialised(*key)
            gradients = enumerate(results_of(traces[-1])["gradients"])
            self._backwards[key] = dataclasses.replace(
                self._finish(what, [self._backward], traces),
                differentiated=frozenset(index for index, each in gradients if each is not None),
            )
        return self._backwards[key]

    def timeline(self, situation: Situation, present: int | None = None) -> Timeline:
        present = self._pipeline.likely if present is None else present
        backward = self._specialised(present, situation.sync)[-1] if present else None
        return Timeline(
            self._forward_traces[-1], backward, situation.sizes(), situation.resident, self._pipeline.scalars
        )

    def _specialised(self, present: int, sync: Sync) -> list[TraceCtx]:
        if (present, sync) not in self._backward_traces:
            traces = self._pipeline.specialised(self._backward, present, sync, self._bucket_bytes)
            delivers = self.choices.is_fitted or self._pipeline.sharding is not None
            self._backward_traces[present, sync] = _run(traces, [*[deliver_gradients] * delivers, *self._passes])
        return self._backward_traces[present, sync]

    def _finish(self, what: str, earlier: list[TraceCtx], own: list[TraceCtx]) -> Compiled:
        traces = _run(list(own), [del_last_used])
        _verify(traces)
        collectives = (
            f"{op.sym.name} for {', '.join(cargo.weights)}"
            for op in ops_of(traces[-1])
            if (cargo := tag_of(op, Cargo)) and (is_collective(op) or op.sym is unsynced.keep.symbol)
        )
        function = in_lockstep(traces[-1], self._pipeline.ranks)
        others = (
            f"{op.sym.name} in {origin_of(op).module or 'the model'}"
            for op in ops_of(traces[-1])
            if is_collective(op) and not tag_of(op, Cargo)
        )
        draws = tuple(dict.fromkeys(filter(None, (tag_of(op, Random) for op in ops_of(traces[-1])))))
        claim = Claim([what], data=collectives, tensor=[*others, f"draws from {len(draws)} generators"])
        return Compiled([*earlier, *traces], function, claim, draws)


def _run(traces: list[TraceCtx], passes: Iterable[Pass]) -> list[TraceCtx]:
    for each in passes:
        traces.append(each(traces[-1]))
    return traces


def _verify(traces: Sequence[TraceCtx]) -> None:
    for trace in traces:
        verify(trace)
    for before, after in itertools.pairwise(traces):
        verify_effects(before, after)
