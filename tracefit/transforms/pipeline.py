"""The passes, in their order: from a capture to the functions that run."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from thunder.core.trace import TraceCtx

from tracefit.capture.joint import Capture
from tracefit.executors.loss import Chunking
from tracefit.executors.rules.device import Device
from tracefit.executors.unsynced import Sync
from tracefit.ir import Reach, ops_of, results_of, tag_of
from tracefit.transforms.chunks import is_loss, size_chunks
from tracefit.transforms.deliver import deliver_gradients
from tracefit.transforms.finish import Compiled, Finishing, verify_all
from tracefit.transforms.fusion.cheap import mark_cheap
from tracefit.transforms.fusion.exact import mark_exact
from tracefit.transforms.fusion.order import input_gradients_first
from tracefit.transforms.fusion.regions import fuse
from tracefit.transforms.fusion.sums import fold_sums
from tracefit.transforms.memory.offload import Movable, offload_saved
from tracefit.transforms.memory.recompute import Rematerialized, Values, rematerialize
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
    cheap: frozenset[str] = frozenset()  # Recomputed too, inside each fused region that needs them.
    offloaded: frozenset[str] = frozenset()
    chunkings: tuple[tuple[str, Chunking], ...] = ()  # By the first result of each chunked loss.
    kept_weights: frozenset[str] = frozenset()
    gathered_before: tuple[tuple[str, str], ...] = ()  # A weight, and a result of the backward op that it precedes.
    overlap: int = 2  # 0 has no buckets and nothing in flight, 1 one collective in flight, and 2 the device's window.
    is_fitted: bool = False
    growth: float = 1  # Of what is offloaded, since the call that was captured.


class Pipeline:
    """The passes that come before any choice about memory, and the facts that those choices start from."""

    def __init__(
        self,
        name: str,
        captured: Capture,
        profile: Device,
        finishing: Finishing,
        sharding: Sharding | None,
        regions: Sequence[Rematerialized],
        movable: Movable,
        earlier: Sequence[TraceCtx] = (),
    ) -> None:
        self.name, self.finishing, self.sharding = name, finishing, sharding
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
        verify_all(self.traces[len(earlier) :])
        self.weights = {each.proxy.name: each.proxy for each in captured.inputs if each.is_parameter()}
        self.profile, self.cached_outputs = profile, captured.cached_outputs
        self.fuser, self.fuses_loss = finishing.extensions.fuser, finishing.extensions.fuses_loss
        self.losses = list(filter(is_loss, ops_of(self.joint)))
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
        is_fused = self.fuser is not None and self.fuser.keeps_in_registers
        passes: list[Pass] = [input_gradients_first, fold_sums] if is_fused else []
        traces = _run([prune_gradients(backward, present)], passes)
        if self.sharding is None:
            return traces
        return [*traces, reduce_gradients(traces[-1], self.sharding, self._arguments, sync, bucket_bytes)]


class Program:
    """The forward pass, and a backward pass for each set of outputs that turns out to have gradients.

    The traces are verified and turned into functions only when they are to run, as most of Fit's never do.
    In `present`, bit i says that output i has a gradient.
    """

    def __init__(self, pipeline: Pipeline, choices: Choices) -> None:
        self.pipeline, self.choices = pipeline, choices
        self._joints = [pipeline.joint]
        if pipeline.losses and (choices.chunkings or pipeline.fuses_loss):
            self._joints.append(size_chunks(pipeline.joint, dict(choices.chunkings), pipeline.fuses_loss))
        if choices.cheap:
            self._joints.append(mark_cheap(self._joints[-1], choices.cheap))
        if pipeline.sharding or pipeline.has_regions or choices.recomputed or choices.cheap or choices.offloaded:
            chosen = choices.recomputed | choices.cheap
            recomputed = pipeline.values.recomputed(chosen, choices.kept_weights, choices.offloaded)
            if pipeline.fuser is not None:
                self._joints.append(mark_exact(self._joints[-1], recomputed))
            self._joints.append(rematerialize(self._joints[-1], recomputed, choices.gathered_before))
        if choices.offloaded:
            self._joints.append(
                offload_saved(self._joints[-1], pipeline.movable.tiers(choices.offloaded), choices.growth)
            )
        self._passes: list[Pass] = []
        self._bucket_bytes = pipeline.profile.bucket if choices.overlap else 0
        if pipeline.is_sharded and choices.overlap:
            window = pipeline.profile.window if choices.overlap > 1 else 1
            self._passes.append(functools.partial(bucket_gathers, most_bytes=self._bucket_bytes))
            self._passes.append(functools.partial(overlap_collectives, window=window))
        if pipeline.has_tiers and choices.overlap:
            window = pipeline.profile.copy_window if choices.overlap > 1 else 1
            self._passes.append(functools.partial(overlap_copies, window=window))
        if pipeline.fuser is not None:
            self._passes.append(functools.partial(fuse, fuser=pipeline.fuser))
        if choices.is_fitted:
            self._passes.append(functools.partial(reuse_buffers, fuser=pipeline.fuser))
        forward, self._backward = split(self._joints[-1])
        self._forward_traces = _run([forward], self._passes)
        self._backward_traces: dict[tuple[int, Sync], list[TraceCtx]] = {}
        self._compiled: dict[tuple[int, Sync], Compiled] = {}

    @functools.cached_property
    def forward(self) -> Compiled:
        verify_all(self._joints[1:])
        verify_effects(self._joints[0], self._joints[-1])
        verify_effects(self._joints[-1], self._forward_traces[0], verify(self._backward))
        what, earlier = f"a forward pass of {self.pipeline.name}", [*self.pipeline.traces, *self._joints[1:]]
        return self.pipeline.finishing(what, earlier, self._forward_traces)

    def backward(self, situation: Situation, present: int | None = None, sync: Sync | None = None) -> Compiled:
        key = self.pipeline.likely if present is None else present, sync or situation.sync
        if key not in self._compiled:
            what = f"a backward pass of {self.pipeline.name}" + " under no_sync()" * (key[1] is Sync.KEEP)
            self._compiled[key] = self.pipeline.finishing(what, [self._backward], self._specialised(*key))
        return self._compiled[key]

    def timeline(self, situation: Situation, present: int | None = None) -> Timeline:
        present = self.pipeline.likely if present is None else present
        backward = self._specialised(present, situation.sync)[-1] if present else None
        return Timeline(
            self._forward_traces[-1], backward, situation.sizes(), situation.resident, self.pipeline.scalars
        )

    def _specialised(self, present: int, sync: Sync) -> list[TraceCtx]:
        if (present, sync) not in self._backward_traces:
            traces = self.pipeline.specialised(self._backward, present, sync, self._bucket_bytes)
            delivers = self.choices.is_fitted or self.pipeline.sharding is not None
            self._backward_traces[present, sync] = _run(traces, [*[deliver_gradients] * delivers, *self._passes])
        return self._backward_traces[present, sync]


def _run(traces: list[TraceCtx], passes: Iterable[Pass]) -> list[TraceCtx]:
    for each in passes:
        traces.append(each(traces[-1]))
    return traces
