"""What `Fit` says when no plan fits."""

from typing import NamedTuple

import torch

from tracefit.executors.rules.base import kind_of, tensors_of
from tracefit.executors.unsynced import Sync
from tracefit.ir import producers, unfused
from tracefit.planner.call import CallSizes
from tracefit.planner.host_capacity import SAVED, HostCapacity, away_bytes, on_host_and_disk, overflow
from tracefit.planner.simulate import Kind, Timeline
from tracefit.transforms.budget import enough_for, format_bytes


class NoPlan(NamedTuple):
    """Why a call is refused: the `message` for the user, and the figures behind it.

    The figures describe the smallest plan, or the one for which a tier is too small.
    """

    need: int
    message: str
    kinds: tuple[tuple[str, int], ...]  # What fills its peak.
    seconds: float
    held_output_bytes: int
    temporaries: int  # The optimizer's scratch bytes, if the peak is in its step.
    host_bytes: int
    disk_bytes: int
    offloaded_bytes: int  # The part of the host's and the disk's bytes that is activations.
    is_tier_full: bool = False
    notes: tuple[str, ...] = ()


def _failure(timeline: Timeline, call: CallSizes, message: str) -> NoPlan:
    step, away = call.resident.optimizer_step, away_bytes(timeline.lowered, call)
    return NoPlan(
        timeline.own_need,
        message,
        tuple((kind.value, size) for kind, size in timeline.at_peak()[1].items()),
        sum(timeline.durations()),
        timeline.held_output_bytes,
        step.scratch if step and timeline.peaks_at_end() else 0,
        *on_host_and_disk(away),
        sum(each[SAVED] for each in away.values()),
    )


def tier_refusal(timeline: Timeline, call: CallSizes, capacity: HostCapacity) -> NoPlan | None:
    """The refusal of a plan that offloads more than a tier can hold, or None if the tiers are large enough."""
    message = overflow(timeline.lowered, call, capacity)
    return None if message is None else _failure(timeline, call, message)._replace(is_tier_full=True)


def refusal(smallest: Timeline, call: CallSizes, budget: int) -> NoPlan:
    """The refusal of a call whose `smallest` plan exceeds the budget. It says what fills the peak, and what to try."""
    need, held = smallest.own_need, smallest.held_output_bytes
    outputs = f" Outputs other than the loss add {format_bytes(held)}." if 100 * held > need else ""
    if has_cache := 100 * (cache := smallest.held_bytes(smallest.lowered.joint.cached_outputs)) > need:
        outputs += f" The cache of keys and values that it returns takes {format_bytes(cache)}."
    if others := call.resident.others:
        outputs += f" Other tensors on the device take about {format_bytes(others)}."
    advice = ", ".join([f'Try Fit("{enough_for(need)}")', *changes_that_save(smallest, call, has_cache)])
    # By these words accelerate and Trainer know to try a smaller batch.
    outputs += " This batch would run out of memory." * ("a smaller batch" in advice)
    if call.sync is not Sync.REDUCE:
        note = "Under no_sync(), each rank keeps whole gradients. Without it, they accumulate in their shards."
    elif present := call.resident.gradients:
        note = f"That counts {format_bytes(present)} of earlier gradients. If they are not meant to accumulate, "
        note += "call zero_grad() before the forward pass."
    else:
        kept = smallest.gradient_bytes
        note = f"Gradients that are kept from one call to the next add up to {format_bytes(kept)}." * bool(kept)
    return _failure(
        smallest,
        call,
        f"No plan fits in {format_bytes(budget)}; the smallest needs {format_bytes(need, round_up=True)}.\n"
        f"{smallest.describe_peak()}{outputs}\n" + f"{note}\n" * bool(note) + f"{advice}.",
    )


def logits_bytes(timeline: Timeline) -> int:
    """The bytes of the largest logits that `ChunkedLoss` would surely avoid: those that come straight from a matmul."""
    ops, largest = [*unfused(timeline.forward_ops)], 0
    makers = producers(ops)
    for loss in (op for op in ops if kind_of(op) is torch.ops.aten.nll_loss_forward):
        op = makers.get(loss.args[0].name)
        while op is not None and len(operands := tensors_of(op)) == 1:
            op = makers.get(operands[0].name)
        if op is not None and kind_of(op) in (torch.ops.aten.mm, torch.ops.aten.addmm):
            largest = max(largest, timeline.sizes.bytes(loss.args[0]))
    return largest


def changes_that_save(smallest: Timeline, call: CallSizes, has_cache: bool) -> list[str]:
    """The changes to suggest to the user, which are only those that would lower this peak."""
    joint, kinds, resident = smallest.lowered.joint, smallest.at_peak()[1], call.resident
    large = {kind for kind, size in kinds.items() if 20 * size > smallest.peak}
    is_attached = any(each.stepping for each in joint.context.parameters.values())
    has_tier, trains = joint.movable.spare is not None, bool(smallest.backward_ops)
    has_temporaries = smallest.peaks_at_end() and resident.optimizer_step and resident.optimizer_step.scratch
    is_own = trains and bool(large & {Kind.WEIGHTS, Kind.GRADIENTS, Kind.OPTIMIZER})
    remedies = {
        "use_cache=False": has_cache,
        "fused=True in the optimizer": has_temporaries and not is_attached,
        "attach(model, optimizer)": not is_attached and (has_temporaries or (has_tier and is_own)),
        "attach(model, optimizer, in_backward=True)": Kind.GRADIENTS in large and not resident.gradients,
        "FSDP() on more ranks": is_own or Kind.WEIGHTS in large,
        "Offload(parameters=True)": Kind.WEIGHTS in large and not (trains or is_attached),
        "ChunkedLoss()": logits_bytes(smallest) and Kind.ACTIVATIONS in large,
        "offload_to=" + " with attach(model, optimizer)" * (is_own and not is_attached): trains and not has_tier,
        "a smaller batch": Kind.ACTIVATIONS in large,
    }
    found = [
        remedy
        for remedy, helps in remedies.items()
        if helps and not ("in_backward" in remedy and smallest.lowered.plan.updated)
    ]
    return [*found[:-1], *(f"or {remedy}" for remedy in found[-1:])]
