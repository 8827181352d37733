"""Advice on a plan that fits, but badly: where it spends much time or memory, and which change would help."""

from collections.abc import Iterator

from tracefit.planner.refusal import changes_that_save, logits_bytes
from tracefit.report.facts import Facts
from tracefit.transforms.budget import format_bytes

_LARGE = 0.1  # The share of the peak, or of the step's time, from which something is worth a remark.


def advice_on(facts: Facts) -> list[str]:
    """One sentence for each problem, with its remedy. Times are estimates from the device's profile."""
    return [*_on_time(facts), *_on_memory(facts)]


def _on_time(facts: Facts) -> Iterator[str]:
    timeline, times = facts.timeline, facts.estimated_seconds()
    if (share := timeline.extra_seconds() / times["step"]) >= _LARGE:
        if facts.budget is None:
            remedy = "Fit(budget), in the place of Rematerialize and Offload, does no more of that than it must."
        else:
            changes = ["a larger budget", *changes_that_save(timeline, facts.run.call, has_cache=False)]
            remedy = f"Try {', '.join(changes)}."
        yield f"Recomputation and waiting for copies take an estimated {share:.0%} of the step. {remedy}"
    if timeline.sizes.is_cpu:
        return
    if times["sending"] > times["computing"]:
        yield (
            f"Communication takes an estimated {times['sending'] / times['computing']:.1f} times as long as the "
            "computation. Use more tokens on each rank, or fewer ranks."
        )
    if timeline.backward_ops and timeline.device_share() < 0.5:
        yield "The GPU mostly waits for the host to start its kernels. A larger batch would take little more time."


def _on_memory(facts: Facts) -> Iterator[str]:
    timeline, step = facts.timeline, facts.run.call.resident.optimizer_step
    least = _LARGE * timeline.peak
    if (logits := logits_bytes(timeline)) >= least:
        yield f"Each copy of the logits takes {format_bytes(logits)}. ChunkedLoss() computes the loss without them."
    if (cache := timeline.held_bytes(timeline.lowered.joint.cached_outputs)) >= least and timeline.backward_ops:
        yield f"The cache of keys and values takes {format_bytes(cache)}. Pass use_cache=False to train without it."
    if step and timeline.peaks_at_end() and step.scratch >= least:
        yield (
            f"The peak is in the optimizer's step, whose temporaries take {format_bytes(step.scratch)}. Call "
            "attach(model, optimizer), or pass fused=True if the optimizer has that option."
        )
