"""What `Fit` says when no plan fits."""

from typing import NamedTuple

import torch

from tracefit.executors.rules.base import kind_of
from tracefit.executors.unsynced import Sync
from tracefit.planner.call import CallSizes
from tracefit.planner.simulate import Timeline
from tracefit.transforms.budget import enough_for, format_bytes


class NoPlan(NamedTuple):
    need: int
    message: str
    kinds: tuple[tuple[str, int], ...]  # What fills the smallest plan's peak.
    notes: tuple[str, ...] = ()


def refusal(smallest: Timeline, call: CallSizes, budget: int) -> NoPlan:
    need, held = smallest.own_need, smallest.held_output_bytes
    outputs = f" Outputs other than the loss add {format_bytes(held)}." if 100 * held > need else ""
    if has_cache := 100 * (cache := smallest.held_bytes(smallest.lowered.joint.cached_outputs)) > need:
        outputs += f" The cache of keys and values that it returns takes {format_bytes(cache)}."
    if others := call.resident.others:
        outputs += f" Other tensors on the device take about {format_bytes(others)}."
    has_logits = any(kind_of(op) is torch.ops.aten.nll_loss_forward for op in smallest.forward_ops)
    is_new = smallest.lowered.joint.movable.spare is None and bool(smallest.backward_ops)
    ways = [
        *["use_cache=False"] * has_cache,
        "FSDP() on more ranks",
        *["ChunkedLoss()"] * has_logits,
        *["offload_to="] * is_new,
        "or a smaller batch",
    ]
    if call.sync is not Sync.REDUCE:
        note = "Under no_sync(), each rank keeps whole gradients. Without it, they accumulate in their shards."
    elif present := call.resident.gradients:
        note = f"That counts {format_bytes(present)} of earlier gradients. If they are not meant to accumulate, "
        note += "call zero_grad() before the forward pass."
    else:
        note = f"Gradients that are kept from one call to the next add up to {format_bytes(smallest.gradient_bytes)}."
    return NoPlan(
        need,
        f"No plan fits in {format_bytes(budget)}; the smallest needs {format_bytes(need, round_up=True)}.\n"
        f"{smallest.describe_peak()}{outputs}\n{note}\n"
        f'Try Fit("{enough_for(need)}"), {", ".join(ways)}.',
        tuple((kind.value, size) for kind, size in smallest.at_peak()[1].items()),
    )
