"""From a model's requests and one capture to its programs. Nothing here runs a trace or talks to another rank."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from thunder.core.trace import TraceCtx

from tracefit.capture.joint import Capture
from tracefit.capture.joint_passes import is_joint_pass
from tracefit.capture.tracing import Options
from tracefit.executors.float8 import float8_matmul
from tracefit.executors.opaque import describe_calls
from tracefit.executors.quantized.formats import packing_of
from tracefit.executors.rules.device import Device, profile_of
from tracefit.executors.unsynced import STORE, Sync, Unsynced
from tracefit.executors.updates import OPTIMIZERS
from tracefit.ir import ops_of, tag_of
from tracefit.planner.call import CallSizes
from tracefit.planner.fit import Fitted, Fitter
from tracefit.planner.host_capacity import overflow
from tracefit.planner.optimizer import MakeOptimizer
from tracefit.planner.refusal import NoPlan, tier_refusal
from tracefit.planner.simulate import Timeline
from tracefit.runtime.extensions import Extensions
from tracefit.runtime.program import Program
from tracefit.runtime.resident import ResidentCounter
from tracefit.runtime.same_batch import SameBatch
from tracefit.runtime.step import Step
from tracefit.runtime.tensor_axis import TensorAxis
from tracefit.runtime.updates.backward import InBackward
from tracefit.runtime.updates.residence import Residence
from tracefit.runtime.weights import WeightPolicy
from tracefit.transforms.float8.choice import NotInFloat8
from tracefit.transforms.lower import Joint, lower
from tracefit.transforms.passes import Context
from tracefit.transforms.plan import OffDevice
from tracefit.transforms.requests import FSDP, ChunkedLoss, Fit, Request, first_of

_MOST_PROGRAMS, _MOST_SIZES = 16, 256
_STEPS = 128  # Other tensors are counted in units of a whole device's budget divided by this.
_CORES = 16  # The cores of the host that the profiles' rates are for.


class Compiler:
    """The settings that all captures of a model, and of its copies, are compiled with.

    `profile` is given for a dry run.
    """

    def __init__(
        self,
        policy: WeightPolicy,
        requests: Sequence[Request],
        extensions: Extensions,
        budget: int | None,
        profile: Device | None = None,
    ) -> None:
        self.policy, self.axis, self.extensions = policy, TensorAxis(policy.placed, policy.layout), extensions
        self.batch = SameBatch(policy.layout)
        fit, tiers = first_of(requests, Fit), policy.tiers
        self.requests, self.budget, self.profile = requests, budget, profile
        self.unit = -(-budget // _STEPS) if budget and fit and fit.budget is None and profile is None else None
        self.optimizer: MakeOptimizer | None = None if fit is None else fit.optimizer
        # torchrun gives each rank one thread. A dry run's ranks fill hosts of eight.
        ranks = policy.layout.mesh.size() if policy.layout.mesh else 1
        cores = min(1, torch.get_num_threads() / _CORES) if profile is None else 1 / min(ranks, 8)
        self.residence_for = functools.partial(
            Residence, tiers=tiers, profile=profile or profile_of(tiers.device), cores=cores
        )
        self.channels = {each.name: each for each in (*policy.links.values(), self.axis.link, *tiers.all()) if each}
        self.options = Options(
            first_of(requests, ChunkedLoss) is not None,
            (first_of(requests, FSDP) or FSDP()).param_dtype,
            tiers.device if tiers.of_parameter else None,
            interpreter=extensions.interpreter,
            passes=[*filter(is_joint_pass, requests)],
            needs_bounds=budget is not None,
        )
        self._warned: set[str] = set()

    def warn_of_eager_calls(self, captured: Capture) -> None:
        """Warn of the capture's graph breaks (calls that run eagerly), once for each reason."""
        for reason, text in describe_calls(ops_of(captured.trace)).items():
            if reason not in self._warned:
                self._warned.add(reason)
                warnings.warn(text, stacklevel=2)

    def warn_if_no_float8(self, joint: TraceCtx) -> None:
        """Warn if `Float8Matmul` has left all matmuls of a trace as they are."""
        if not any(op.sym is float8_matmul.symbol for op in ops_of(joint)):
            reasons = dict.fromkeys(left.reason for op in ops_of(joint) if (left := tag_of(op, NotInFloat8)))
            why = "; or ".join(reasons) or "it is no plain matmul of activations by a whole weight"
            warnings.warn(f"Float8Matmul has no effect on this model. Each matmul stays, because {why}.", stacklevel=2)


@dataclass
class Run:
    """The program for one call. `present` and `sync` are those of its backward pass, once that has started."""

    entry: "Entry"
    program: Program
    call: CallSizes
    fitted: Fitted | None = None
    present: int | None = None
    sync: Sync | None = None


class Entry:
    """A cache entry for one capture: how to call it, and its programs. It holds no tensor of the call."""

    def __init__(
        self, compiler: Compiler, updates: InBackward, name: str, unsynced: Unsynced, captured: Capture
    ) -> None:
        model, parameters = updates.residence.model, updates.residence.parameters_of(captured)
        policy, axis, extensions, tiers = compiler.policy, compiler.axis, compiler.extensions, compiler.policy.tiers
        self.compiler, self.constants = compiler, compiler.batch.constants(captured)
        self.interpreter, self.lacks_loss = captured.interpreter, captured.lacks_loss
        compiler.warn_of_eager_calls(captured)
        self.has_opaque_calls = bool(captured.calls)
        known = {*map(id, model.parameters()), *map(id, model.buffers())}
        # Tensors on the model that are neither parameters nor buffers, so no rank has broadcast them.
        held = (each for each in captured.inputs if each.path.startswith("self.") and id(each.real) not in known)
        self.unregistered = [(each.path, each.position) for each in held]
        buffers = set(map(id, model.buffers()))
        self.buffers = [(x.path, x.position) for x in captured.inputs if id(x.real) in buffers and not x.is_written()]
        self.counter = ResidentCounter(
            updates.residence, parameters, captured, compiler.optimizer, unsynced, compiler.profile, compiler.unit
        )
        if compiler.budget is not None and self.counter.device.type != tiers.device.type and [*model.parameters()]:
            warnings.warn(
                f"The model was on {tiers.device} at thunder.jit, and Fit chose its fusion and checked its budget for "
                f"that device. Move the model to {self.counter.device} before thunder.jit.",
                stacklevel=2,
            )
        device = self.counter.device
        context = Context(
            axis.splits_of(captured, model),
            policy.sharding_of(captured, model),
            {each.name: each.in_trace for each in tiers.all()},
            extensions.fuser,
            [each.name for each in captured.trace.args],
            parameters,
            self.has_opaque_calls,
            policy.context_axis_of(captured, compiler.budget is not None),
            {each.proxy.name for each in captured.inputs if each.belongs_to_model()},
            None if compiler.budget is None else captured.examples(),
            {each.proxy.name: packing for each in captured.inputs if (packing := packing_of(each.real))},
            policy.moves_tokens,
            captured.is_of_root,
            policy.float8_choice_of(
                captured, model, compiler.profile or profile_of(device), None if compiler.profile else device
            ),
        )
        joint = Joint(captured, context, extensions.fuses_loss, policy.rematerialized, tiers.routes, tiers.spare)
        if context.float8 and captured.is_of_root:
            compiler.warn_if_no_float8(joint.trace)
        self.step = Step(captured, joint.trace, axis.wrappers(captured.trace, joint.trace))
        self.fitter = (
            None
            if compiler.budget is None
            else Fitter(joint, compiler.budget, compiler.profile is None, tiers.capacity)
        )
        self._asked_for = functools.lru_cache(_MOST_SIZES)(lambda call: joint.plan(call.sizes(), call.off_device))
        self.reserve = 0  # The bytes for joining collectives that only other ranks' traces have.
        self._within_capacity: set[CallSizes] = set()
        bindings, ranks = {**compiler.channels, STORE.name: unsynced, OPTIMIZERS.name: updates}, policy.layout.ranks
        self._program = functools.lru_cache(_MOST_PROGRAMS)(
            lambda plan: Program(name, lower(joint, plan), ranks, extensions, bindings)
        )

    def highest_level(self, call: CallSizes) -> int | NoPlan:
        """The highest level at which this call fits, as in `Fitter.highest_level`, or why it does not fit.

        The ranks must agree on a level. Without `Fit` it is 0, and only the tiers' capacity is checked.
        """
        if self.fitter is not None:
            return self.fitter.highest_level(call)
        if (tiers := self.compiler.policy.tiers).all() and call not in self._within_capacity:
            if overflow(lowered := self._program(self._asked_for(call)).lowered, call, tiers.capacity):
                return tier_refusal(Timeline(lowered, call), call, tiers.capacity) or 0
            self._within_capacity = {call, *(self._within_capacity if len(self._within_capacity) < _MOST_SIZES else ())}
        return 0

    def level_or_off_device(
        self, call: CallSizes, tensors: Sequence[torch.Tensor], may_move: bool
    ) -> int | OffDevice | NoPlan:
        """The result of `highest_level` or, if no plan fits as things are, what to offload so that one would.

        It proposes to offload only if the parameters `may_move`.
        """
        if not (self.fitter and may_move):
            return self.highest_level(call)
        # The search for a plan is slow, and is in vain if not even what is resident fits.
        is_hopeless = call.resident.weights + call.resident.optimizer_state > (self.compiler.budget or 0)
        level = None if is_hopeless else self.highest_level(call)
        if level is not None and (not isinstance(level, NoPlan) or level.is_tier_full):
            return level

        def call_with(off_device: OffDevice) -> CallSizes:
            other = self.counter.count(tensors, dict(call.symbols), call.sync, off_device, call.resident.shared)
            return dataclasses.replace(other, resident=dataclasses.replace(other.resident, others=call.resident.others))

        if isinstance(found := self.fitter.off_device_for(call.off_device, call_with), OffDevice | NoPlan):
            return found
        return self.highest_level(call) if found is not None or level is None else level

    def run(self, call: CallSizes, level: int) -> Run:
        """Plan this call at the `level` that the ranks have agreed on, and return its program without running it."""
        if self.fitter is None:
            return Run(self, self._program(self._asked_for(call)), call)
        fitted = self.fitter.plan(call, level)
        return Run(self, self._program(fitted.plan), call, fitted)
