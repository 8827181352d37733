"""From a joint trace and a plan to the forward and backward traces that carry it out."""

import dataclasses
import functools
import weakref
from collections.abc import Iterable, Sequence

from thunder.core.trace import TraceCtx

from tracefit.capture.joint import Capture
from tracefit.executors.loss.chunks import Chunking
from tracefit.executors.offload.tier import TierName
from tracefit.executors.rules.base import Sizes
from tracefit.executors.unsynced import Sync
from tracefit.ir import GradientOf, Tag, Tensor, ops_of, results_of, tag_of, weights_in
from tracefit.transforms.blocks import Blocks
from tracefit.transforms.check import verify_all
from tracefit.transforms.chunks import is_cross_entropy, is_loss, loss_name
from tracefit.transforms.memory.offload import Movable, Route
from tracefit.transforms.memory.recompute import ForwardValues, Rematerialized
from tracefit.transforms.memory.weights import Moved, Updated, aliases_in
from tracefit.transforms.parameters import Parameter
from tracefit.transforms.passes import Context, Stage, run_passes
from tracefit.transforms.plan import InFlight, OffDevice, Plan
from tracefit.transforms.split import split
from tracefit.transforms.tiles.loops import Tileable, tileable_tensors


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
        self.context = dataclasses.replace(context, examples=None)  # It must not keep the call's tensors alive.
        self.fuses_loss, self.cached_outputs = fuses_loss, captured.cached_outputs
        verify_all(own := run_passes(Stage.CAPTURED, captured.trace, context))
        self.traces, self.trace, sharding = [*captured.earlier, *own], own[-1], context.sharding
        whole = own[-2] if sharding else own[-1]  # Its weights are not yet shards.
        self.weights = {x.name: x for x, each in zip(whole.args, captured.inputs, strict=False) if each.is_parameter()}
        self.own = {
            x.name for x, each in zip(self.trace.args, captured.inputs, strict=False) if each.belongs_to_model()
        }
        self.movable = Movable(whole, routes, spare)
        self.is_sharded = sharding is not None and sharding.groups is not None
        self.must_move = self.is_sharded or bool(routes)
        self.losses = list(filter(is_loss, ops_of(self.trace)))
        self.values, self.is_rematerialized = ForwardValues(self.trace, rematerialized), bool(rematerialized)
        moves = (op for op in ops_of(whole) if op.tags & {Tag.ASYNC, Tag.WAIT})
        exchanged = {x.name for op in moves if Tag.TRANSIENT in op.tags for x in op.flat_proxy_outs}
        # `transient` has only weights, and not the tokens that ranks exchange.
        self.transient, self.fixed = self.values.transient(exchanged), self.values.fixed()
        self._effective = functools.lru_cache(16)(self._find_effective)
        self._lowered: weakref.WeakValueDictionary[Plan, Lowered] = weakref.WeakValueDictionary()

        # Backward is compiled in advance for the loss: the scalar that most ops lead to, or else all outputs.
        outputs = results_of(self.trace)["outputs"]
        differentiable = sorted(output.index for output in captured.differentiable_outputs)
        self.scalars = [index for index, each in enumerate(outputs) if getattr(each, "sizes", None) == ()]
        losses = [index for index in self.scalars if index in differentiable]
        reaches = [reach.outputs for op in ops_of(self.trace) if (reach := tag_of(op, GradientOf))]
        losses.sort(key=lambda index: -sum(mask >> index & 1 for mask in reaches))
        if not all(map(is_cross_entropy, self.losses)):  # The caller may compute its loss from these outputs.
            losses[1:] = (index for index in differentiable if len(outputs[index].sizes) < 3)
        else:
            del losses[1:]
        self.likely = sum(1 << index for index in {*losses} or differentiable)

    @functools.cached_property
    def blocks(self) -> Blocks:
        """The segments of the step, which are usually the model's blocks."""
        return Blocks(ops_of(self.trace), self.weights)

    @functools.cached_property
    def local_stacks(self) -> set[str]:
        """The names of the parameters of which each rank uses only its own experts."""
        own = self.context.sharding
        return {own.held[name].name for name, each in self.weights.items() if own and own.is_local(name, each)}

    @functools.cached_property
    def largest_tileable(self) -> Tensor | None:
        """The largest activation that a loop could hold one tile at a time, or None if there is none."""
        return max(tileable_tensors(self.trace, self.own), key=lambda each: each.example_bytes, default=None)

    def plan(
        self,
        sizes: Sizes,
        off_device: OffDevice,
        recomputed: frozenset[str] = frozenset(),
        offloaded: Iterable[str] = (),
        kept_gathered: frozenset[str] = frozenset(),
        in_flight: InFlight = InFlight.WINDOW,
    ) -> Plan:
        """The plan that `Rematerialize`, `Offload` and `FSDP` ask for at these sizes, with the given choices added."""
        profile, fuser, offloaded = sizes.profile, self.context.fuser, self.movable.fixed(sizes).union(offloaded)

        moved = {self.trace.args[at].name for at in self.fetched(off_device)}

        def window(size: int) -> int:
            return {InFlight.NONE: 0, InFlight.ONE: 1, InFlight.WINDOW: size}[in_flight]

        return Plan(
            recomputed=self.values.recomputed(recomputed, kept_gathered, offloaded | moved),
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
            off_device=self._effective(off_device),
            updated=frozenset(x.name for x in self._used() if x.is_trained and not x.has_gradient),
        )

    def _find_effective(self, off_device: OffDevice) -> OffDevice:
        """`off_device` without the gradients and the optimizer state that do not exist."""
        sizes = {name: each.away(off_device) for name, each in self.context.parameters.items()}
        return OffDevice(*(frozenset(name for name in sizes if sizes[name][kind]) for kind in range(len(off_device))))

    def _used(self) -> list[Parameter]:
        return [each for each in self.context.parameters.values() if each.position is not None]

    def fetched(self, off_device: OffDevice) -> dict[int, Moved]:
        """The weights that `Fit` has offloaded, by their positions among the trace's arguments."""
        moved = (each for each in self._used() if each.name in off_device.weights and not each.offloaded_to)
        return {x.position: Moved(x.name, x.tier) for x in moved if x.position is not None and x.tier}

    def context_for(self, plan: Plan) -> Context:
        """The passes' context under `plan`: it adds which weights are fetched or updated, and where gradients go."""
        stored, updates, off_device = {}, {}, plan.off_device
        for each in self._used():
            assert each.position is not None
            if each.name in plan.updated and each.stepping:
                cost = each.stepping.cost._replace(scratch=each.working_bytes(off_device))
                updates[each.position] = Updated(each.name, cost, each.brought(off_device), each.tier)
            elif each.name in off_device.gradients and each.tier:
                stored[each.position] = each.tier
        ready = (op.output[1][1] for op in self.losses if updates and is_cross_entropy(op))
        spent, fetched = [each.name for each in ready if each is not None], self.fetched(off_device)
        return dataclasses.replace(
            self.context, plan=plan, fetched=fetched, stored=stored, updates=updates, spent=spent
        )

    def unplanned(self) -> tuple[TraceCtx, TraceCtx | None]:
        """The forward and backward traces if everything is saved. There is no backward if no output needs one."""
        (forward, backward), context = split(self.trace), dataclasses.replace(self.context, present=self.likely)
        return forward, run_passes(Stage.GRADIENTS, backward, context)[-1] if self.likely else None


class Lowered:
    """The traces that carry out one plan. Each list of traces has the result of every pass, and its last one runs.

    There is a backward pass for each set of outputs that have gradients.
    """

    def __init__(self, joint: Joint, plan: Plan) -> None:
        self.joint, self.plan, self._context = joint, plan, joint.context_for(plan)
        self.joints = run_passes(Stage.JOINT, joint.trace, self._context)
        if (plan.tiles or plan.head_groups) and (largest := joint.largest_tileable) is not None:
            fuser = joint.context.fuser if joint.context.fuses_in_registers else None
            tileable = Tileable(joint.blocks, weights_in(self.joints[-1], joint.own), largest.example_bytes, fuser)
            self._context = dataclasses.replace(self._context, tileable=tileable)
        if self._context.updates:
            weights = {joint.trace.args[at].name: at for at in self._context.updates}
            self._context = dataclasses.replace(self._context, aliases=aliases_in(self.joints[-1], weights))
        forward, self.unpruned = split(self.joints[-1])
        self.forward = run_passes(Stage.FORWARD, forward, self._context)
        self._backward: dict[tuple[int, Sync], list[TraceCtx]] = {}

    def backward(self, present: int, sync: Sync) -> list[TraceCtx]:
        """The backward traces for the outputs in the bit mask `present`. They are lowered at first use, and kept."""
        if (present, sync) not in self._backward:
            context = dataclasses.replace(self._context, present=present, sync=sync)
            self._backward[present, sync] = run_passes(Stage.GRADIENTS | Stage.BACKWARD, self.unpruned, context)
        return self._backward[present, sync]


def lower(joint: Joint, plan: Plan) -> Lowered:
    """Lower a joint trace under a plan. Equal plans give the same object, for as long as someone holds it."""
    return joint._lowered.get(plan) or joint._lowered.setdefault(plan, Lowered(joint, plan))
