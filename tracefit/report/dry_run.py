"""The plan for a step on any number of ranks, from the real passes, with no weights, GPU or process group."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

import torch
from thunder.executors.torch_compile import torch_compile_ex
from torch import nn

from tracefit.capture.joint import capture
from tracefit.capture.joint_passes import is_joint_pass
from tracefit.compat.collector import rare_collections
from tracefit.errors import TracefitError, printable
from tracefit.executors.quantized.formats import packing_of
from tracefit.executors.rules.device import Device
from tracefit.executors.unsynced import Sync, Unsynced
from tracefit.integrations import quantized
from tracefit.materialize.formats.stored import slice_box
from tracefit.materialize.slots import slots_of
from tracefit.mesh.layout import Layout
from tracefit.planner.capacity import NEEDS_A_BUDGET, safe_bytes_of
from tracefit.planner.optimizer import MakeOptimizer
from tracefit.planner.refusal import NoPlan
from tracefit.progress import compiling
from tracefit.report.axes import RankCounts, simulated_layout
from tracefit.report.devices import device_for
from tracefit.report.explain import Report
from tracefit.report.facts import Facts
from tracefit.report.simulated import CPU, GpuKernels, SimulatedTiers, move_to
from tracefit.runtime.compiler import Compiler, Entry
from tracefit.runtime.extensions import Extensions, fusion_for, rewrites_early
from tracefit.runtime.setup import check_model
from tracefit.runtime.updates.backward import InBackward
from tracefit.runtime.updates.probe import check_pieces
from tracefit.runtime.weights import WeightPolicy
from tracefit.transforms.budget import format_bytes
from tracefit.transforms.plan import OffDevice
from tracefit.transforms.requests import Fit, Materialize, Parallel, Request, TensorParallel, budget_of, first_of

Inputs = Mapping[str, Any] | tuple[Any, ...]


class Attach(Enum):
    """Whether a dry run plans for an attached optimizer, and whether that updates inside the backward pass."""

    NO = auto()
    YES = auto()
    IN_BACKWARD = auto()


def plan(
    model: nn.Module,
    inputs: Inputs,
    *,
    transforms: Sequence[Request] = (),
    ranks: int = 1,
    tensor_ranks: int | None = None,
    context_ranks: int | None = None,
    expert_ranks: int | None = None,
    device: str | os.PathLike[str] | None = None,
    optimizer: MakeOptimizer | None = None,
    executors: Sequence[str] | None = None,
    attach: bool = False,
    in_backward: bool = False,
) -> Report:
    """What `explain` would say on the first rank after one step. `model` may be on the meta device, and stays as it is.

    `inputs` are one rank's: a dict of keyword arguments, or a tuple. `tensor_ranks` of the `ranks` go to
    `TensorParallel`, `context_ranks` to `ContextParallel`, and `expert_ranks` to `ExpertParallel`. `device` names a
    profile or a file. `optimizer` is counted as that of `Fit` is. `executors` may be `["torch"]` or `["torchcompile"]`,
    as for `thunder.jit`. `attach` and `in_backward` plan for a call of `tracefit.attach` with that optimizer.
    """
    attachment = Attach.IN_BACKWARD if in_backward else Attach.YES if attach else Attach.NO
    counts = RankCounts(ranks, tensor_ranks, context_ranks, expert_ranks)
    result = dry_run(model, inputs, transforms, counts, device_for(device), optimizer, executors, attachment)
    if isinstance(result, NoPlan):
        raise TracefitError("\n".join([result.message, *result.notes]))
    return result


def dry_run(
    model: nn.Module,
    inputs: Inputs,
    transforms: Sequence[Request],
    counts: RankCounts,
    device: Device,
    optimizer: MakeOptimizer | None,
    executors: Sequence[str] | None,
    attach: Attach,
) -> Report | NoPlan:
    """Capture and plan a step as the first rank would. Returns the report, or why no plan fits."""
    _check(model, inputs, transforms)
    if executors not in (None, ["torch"], ("torch",), ["torchcompile"], ("torchcompile",)):
        raise TracefitError(f'A dry run takes executors=["torch"] or ["torchcompile"], not {executors!r}.')
    if device.type == "cuda" and torch.is_autocast_enabled("cuda"):
        raise TracefitError(
            'A dry run is captured on the CPU, where autocast("cuda") has no effect. Use FSDP(param_dtype=...), '
            'or autocast("cpu"), whose rules are similar.'
        )
    args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    target, name, kernels = torch.device(device.type), type(model).__name__, GpuKernels()
    with compiling(name, is_first=True), rare_collections(), torch.enable_grad():
        quantized.keep_packing(model := _without_weights(model))
        layout, named, ranks = simulated_layout(transforms, counts, device), executors or (), counts.all
        extensions = Extensions(
            None, *fusion_for(transforms, [torch_compile_ex] * ("torchcompile" in named), "torch" in named, target)
        )
        budget, notes = _budget(first_of(transforms, Fit), device, ranks)
        compiler = Compiler(
            _laid_out(model, inputs, transforms, layout, device), transforms, extensions, budget, device
        )
        if optimizer is not None and compiler.optimizer not in (None, optimizer):
            raise TracefitError("Both Fit and `optimizer` name an optimizer. Keep one.")
        compiler.optimizer = compiler.optimizer or optimizer

        residence, trained = compiler.residence_for(model), [each for each in model.parameters() if each.requires_grad]
        if attach is not Attach.NO:
            if compiler.optimizer is None or not trained:
                raise TracefitError(
                    "Only an optimizer can be attached. Name one, for a model that has weights to train."
                )
            stepper, in_backward = compiler.optimizer(trained), attach is Attach.IN_BACKWARD
            residence.add(stepper, in_backward, check_pieces(stepper, by_rows=in_backward and ranks > 1))
        roots = {"self": model, "entry": None, "args": args, "kwargs": kwargs}
        with kernels if target != CPU else contextlib.nullcontext():
            captured = capture(roots, {}, dataclasses.replace(compiler.options, dry_run_on=CPU))
        move_to(captured, target)
        kernels.restore_dropout(captured)
        entry = Entry(compiler, InBackward(residence), name, Unsynced(), captured)
        tensors = captured.state.tensors
        level: int | OffDevice | NoPlan = residence.off_device
        while isinstance(level, OffDevice):
            call = entry.counter.count(tensors, entry.step.symbols(captured.state), Sync.REDUCE, level)
            level = entry.level_or_off_device(call, tensors, may_move=True)
        if isinstance(level, NoPlan):
            return level._replace(notes=(*notes, *kernels.notes))
        facts = Facts(entry.run(call, level), device)
        return Report(facts, [*notes, *kernels.notes, *_overflow(facts.timeline.peak, device, ranks)])


def _budget(fit: Fit | None, device: Device, ranks: int) -> tuple[int | None, list[str]]:
    """The budget in bytes, with a remark if it is less than was asked for."""
    asked, safe, name = budget_of(fit), safe_bytes_of(device, ranks > 1), printable(device.name)
    if fit is None or (asked is not None and asked <= (safe or asked)):
        return asked, []
    if asked is None and (safe is None or device.type != "cuda"):
        raise TracefitError(
            NEEDS_A_BUDGET.format(f"{name}, whose memory is not known" if device.type == "cuda" else "the CPU")
        )
    if asked is None or safe is None:
        return safe, []
    if device.memory is not None and asked > device.memory:
        raise TracefitError(
            f"The budget of {format_bytes(asked)} is more than the {format_bytes(device.memory)} that {name} has."
        )
    return safe, [f"The plan is for {format_bytes(safe)}: kernels and the allocator's reserve need the rest of {name}."]


def _overflow(peak: int, device: Device, ranks: int) -> list[str]:
    if (usable := safe_bytes_of(device, ranks > 1)) is None or peak <= usable:
        return []
    verdict = "does not fit" if peak > (device.memory or 0) else "may not fit"
    return [f"This {verdict} on {printable(device.name)}, of which about {format_bytes(usable)} are usable."]


def _check(model: nn.Module, inputs: Inputs, transforms: Sequence[Request]) -> None:
    if not isinstance(model, nn.Module):
        raise TracefitError(f"plan takes an nn.Module, not a {type(model).__name__}. For a name, run `tracefit plan`.")
    if not isinstance(inputs, Mapping | tuple | list):
        raise TracefitError("`inputs` is a dict of keyword arguments or a tuple. For one argument, write `(x,)`.")
    if not isinstance(transforms, list | tuple) or not all(map(_can_be_planned, transforms)):
        raise TracefitError(
            f"A dry run takes a list of tracefit's own transforms, and passes on the joint trace, not {transforms!r}."
        )
    if any(isinstance(each, Parallel) and each.mesh is not None for each in transforms):
        raise TracefitError(
            "A dry run has no meshes. Leave them out, and pass `ranks`, `tensor_ranks` or `context_ranks`."
        )
    check_model(model, Materialize())


def _can_be_planned(transform: Any) -> bool:
    return isinstance(transform, Request) or (is_joint_pass(transform) and not rewrites_early(transform))


def _without_weights(model: nn.Module) -> nn.Module:
    """A copy of the model on the meta device. It shares the buffers, which a capture may read but never writes."""
    memo: dict[int, Any] = {id(each): each for each in model.buffers()}
    memo |= {id(x): nn.Parameter(torch.empty_like(x, device="meta"), x.requires_grad) for x in model.parameters()}
    for each in filter(packing_of, model.parameters()):
        memo[id(each)].packing = packing_of(each)
    for each in filter(quantized.is_packed, model.parameters()):
        memo[id(each)].quant_state = memo[id(each.quant_state)] = each.quant_state  # type: ignore[attr-defined]
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:  # The model's own `__deepcopy__` may raise anything.
        raise TracefitError(f"A dry run works on a copy of the model, and copy.deepcopy fails: {error}") from error


def _laid_out(
    model: nn.Module, inputs: Inputs, transforms: Sequence[Request], layout: Layout, device: Device
) -> WeightPolicy:
    """Lays out the weights of `model`."""
    has_example = hasattr(model, "dummy_inputs")
    transforms = [
        dataclasses.replace(each, example_inputs=inputs)
        if isinstance(each, TensorParallel) and each.example_inputs is None and not has_example
        else each
        for each in transforms
    ]
    policy = WeightPolicy(model, transforms, layout, SimulatedTiers(model, transforms, device), CPU)
    policy.mark_packed(slots := slots_of(model) if layout.mesh or policy.packings else [])
    for slot in slots:
        if slot.is_parameter and (layout.mesh or slot.packing):
            whole = (
                slot.tensor.new_empty(slot.stored_shape, dtype=torch.uint8) if slot.packing else slot.tensor.detach()
            )
            shard = slot.as_parameter(slice_box(whole, slot.box(policy.layout, whole.shape)), policy.layout)
            vars(shard).update(vars(slot.tensor))
            slot.replace(shard)
    return policy
