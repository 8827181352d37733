"""From a joint trace and a plan to the forward and backward traces that carry it out."""

import dataclasses
import weakref
from collections.abc import Iterable, Sequence

from thunder.core.trace import TraceCtx

from tracefit.capture.joint import Capture
from tracefit.executors.loss import Chunking
from tracefit.executors.offload.tier import TierName
from tracefit.executors.rows import chunked_rows
from tracefit.executors.rules.base import Sizes
from tracefit.executors.unsynced import Sync
from tracefit.ir import GradientOf, ops_of, results_of, tag_of
from tracefit.transforms.check import verify_all
from tracefit.transforms.chunks import is_loss, loss_name
from tracefit.transforms.memory.offload import Movable, Route
from tracefit.transforms.memory.recompute import ForwardValues, Rematerialized
from tracefit.transforms.passes import Context, Stage, run_passes
from tracefit.transforms.plan import InFlight, Plan
from tracefit.transforms.split import split


class Joint:
    """A captured step as this rank computes it, with the facts that any plan for it starts from."""

    def __init__(
        self,
        captured: Capture,
        context: Context,
        fuses_loss: bool,
        rematerialized: Sequence[Rematerialized],
        routes: Sequence[Route],
        spare: TierName | None,
    ) -> None:
        self.context, self.fuses_loss, self.cached_outputs = context, fuses_loss, captured.cached_outputs
        verify_all(own := run_passes(Stage.CAPTURED, captured.trace, context))
        self.traces, self.trace, sharding = [*captured.earlier, *own], own[-1], context.sharding
        whole = own[-2] if sharding else own[-1]  # Its weights are not yet shards.
        self.weights = {x.name: x for x, each in zip(whole.args, captured.inputs, strict=False) if each.is_parameter()}
        self.movable = Movable(whole, routes, spare)
        self.is_sharded = sharding is not None and sharding.groups is not None
        self.must_move = self.is_sharded or bool(routes)
        self.losses = list(filter(is_loss, ops_of(self.trace)))
        self.values, self.is_rematerialized = ForwardValues(self.trace, rematerialized), bool(rematerialized)
        self.transient, self.fixed = self.values.transient(), self.values.fixed()
        self._lowered: weakref.WeakValueDictionary[Plan, Lowered] = weakref.WeakValueDictionary()

        # Backward is compiled in advance for the loss: the scalar that most ops lead to, or else all outputs.
        outputs = results_of(self.trace)["outputs"]
        differentiable = sorted(output.index for output in captured.differentiable_outputs)
        self.scalars = [index for index, each in enumerate(outputs) if getattr(each, "sizes", None) == ()]
        losses = [index for index in self.scalars if index in differentiable]
        reaches = [reach.outputs for op in ops_of(self.trace) if (reach := tag_of(op, GradientOf))]
        losses.sort(key=lambda index: -sum(mask >> index & 1 for mask in reaches))
        if any(op.sym is chunked_rows.symbol for op in self.losses):  # The loss may be made of these outside.
            losses[1:] = (index for index in differentiable if len(outputs[index].sizes) < 3)
        else:
            del losses[1:]
        self.likely = sum(1 << index for index in {*losses} or differentiable)

    def plan(
        self,
        sizes: Sizes,
        recomputed: frozenset[str] = frozenset(),
        offloaded: Iterable[str] = (),
        kept_gathered: frozenset[str] = frozenset(),
        in_flight: InFlight = InFlight.WINDOW,
    ) -> Plan:
        """What `Rematerialize`, `Offload` and `FSDP` ask for at these sizes, with these choices beside it."""
        profile, fuser, offloaded = sizes.profile, self.context.fuser, self.movable.fixed(sizes).union(offloaded)

        def window(size: int) -> int:
            return {InFlight.NONE: 0, InFlight.ONE: 1, InFlight.WINDOW: size}[in_flight]

        return Plan(
            recomputed=self.values.recomputed(recomputed, kept_gathered, offloaded),
            offloaded=self.movable.with_tiers(offloaded),
            growth=self.movable.growth(offloaded, sizes),
            chunkings=tuple((loss_name(op), Chunking()) for op in self.losses if self.fuses_loss),
            kept_gathered=kept_gathered,
            bucket_bytes=profile.bucket if self.is_sharded and in_flight is not InFlight.NONE else 0,
            collective_window=window(profile.window) if self.is_sharded else 0,
            copy_window=window(profile.copy_window) if self.context.places else 0,
            fused_by=None if fuser is None else str(fuser),
            fuses_loss=self.fuses_loss,
            delivers_early=self.context.sharding is not None,
        )

    def unplanned(self) -> tuple[TraceCtx, TraceCtx | None]:
        """The forward and backward passes if everything is saved."""
        (forward, backward), context = split(self.trace), dataclasses.replace(self.context, present=self.likely)
        return forward, run_passes(Stage.GRADIENTS, backward, context)[-1] if self.likely else None


class Lowered:
    """Each list has the result of every pass. There is a backward pass for each set of outputs with gradients."""

    def __init__(self, joint: Joint, plan: Plan) -> None:
        self.joint, self.plan, self._context = joint, plan, dataclasses.replace(joint.context, plan=plan)
        self.joints = run_passes(Stage.JOINT, joint.trace, self._context)
        forward, self.unpruned = split(self.joints[-1])
        self.forward = run_passes(Stage.FORWARD, forward, self._context)
        self._backward: dict[tuple[int, Sync], list[TraceCtx]] = {}

    def backward(self, present: int, sync: Sync) -> list[TraceCtx]:
        if (present, sync) not in self._backward:
            context = dataclasses.replace(self._context, present=present, sync=sync)
            self._backward[present, sync] = run_passes(Stage.GRADIENTS | Stage.BACKWARD, self.unpruned, context)
        return self._backward[present, sync]


def lower(joint: Joint, plan: Plan) -> Lowered:
    """The same object, for as long as someone holds it."""
    return joint._lowered.get(plan) or joint._lowered.setdefault(plan, Lowered(joint, plan))
