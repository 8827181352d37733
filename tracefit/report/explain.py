"""A report on the plan that a model last ran with."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.errors import TracefitError
from tracefit.executors.offload.ops import fetch
from tracefit.executors.offload.tier import Tier
from tracefit.ir import Fused, Tag, tag_of, unfused
from tracefit.transforms.memory.budget import format_bytes, unit_for
from tracefit.transforms.memory.costs import computes
from tracefit.transforms.memory.simulate import Timeline
from tracefit.transforms.parallel.plan import Placed
from tracefit.transforms.sharding.bucket import weight_gathers

_MOST_LISTED = 4


@dataclass(frozen=True)
class Report:
    """`peak_bytes` is for a caller who keeps only the loss. Keeping the other outputs adds `held_output_bytes`."""

    peak_bytes: int
    held_output_bytes: int
    _text: str = field(repr=False)

    def __repr__(self) -> str:
        return self._text


def explain(model: Callable[..., Any]) -> Report:
    """The memory of the jitted model's last call on this rank. Print it, or read its attributes."""
    runner = getattr(model, "__dict__", {}).get("_forward_fn")
    if runner is None or not hasattr(runner, "last_timeline"):
        raise TracefitError(
            "explain takes a model or a function that thunder.jit returned, with tracefit's transforms."
        )
    timeline, device = runner.last_timeline()
    budget = "" if runner.budget is None else f", of a budget of {format_bytes(runner.budget)}"
    again = [op for op in unfused(timeline.backward_ops) if Tag.RECOMPUTED in op.tags]
    lines = [f"Peak: {format_bytes(timeline.peak)}{budget}.", describe_peak(timeline)]
    if timeline.held_output_bytes:
        lines.append(f"Keeping the other outputs adds {format_bytes(timeline.held_output_bytes)}.")
    if timeline.backward_ops:
        counts = f"{sum(map(computes, again))} of {sum(map(computes, unfused(timeline.forward_ops)))}"
        lines.append(f"Saved for backward: {format_bytes(timeline.saved_bytes)}. Recomputed: {counts} ops.")
    if gathered := _gathered(timeline.forward_ops):
        lines.append(f"Gathered again in backward: {len(_gathered(again))} of {len(gathered)} weights.")
    lines += (line for tier in runner.tiers for line in _describe_tier(tier, timeline))
    lines.append(f"Front end: {runner.extensions.interpreter or 'direct capture of aten ops'}.")
    if runner.extensions.kernels is not None:
        fused = [each.ops for op in (*timeline.forward_ops, *timeline.backward_ops) if (each := tag_of(op, Fused))]
        count = sum(computes(op) for ops in fused for op in ops)
        lines.append(f"Given to {runner.extensions.kernels}: {count} ops in {len(fused)} regions.")
    lines += _describe_plan(runner.axis.plan)
    if extra := timeline.extra_seconds():
        lines.append(f"Recomputing and copying add an estimated {1000 * extra:.2f} ms.")
    if device.type == "cuda":
        live, reserved = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
        lines.append(
            f"Measured on {device} so far: at most {format_bytes(live)} live, {format_bytes(reserved)} reserved."
        )
    return Report(timeline.peak, timeline.held_output_bytes, "\n".join(lines))


def _describe_plan(plan: Mapping[str, Placed]) -> Iterator[str]:
    """Weights that differ only in their block's number, and are placed alike, share a line if there are many."""
    alike: dict[tuple[str, ...], list[tuple[str, re.Match[str] | None]]] = {}
    for name, placed in plan.items():
        number = re.search(r"(?<![^.])\d+(?![^.])", name)
        around = (name[: number.start()], name[number.end() :]) if number else (name,)
        split = "" if placed.dim is None else f"split along dimension {placed.dim}, "
        alike.setdefault((split + placed.note, *around), []).append((name, number))
    if plan:
        yield f"Tensor parallel: {sum(x.dim is not None for x in plan.values())} of {len(plan)} weights are split."
    for (note, *parts), members in alike.items():
        names, numbers = [name for name, _ in members], [int(each[0]) for _, each in members if each]
        if len(numbers) > _MOST_LISTED and numbers == list(range(numbers[0], numbers[-1] + 1)):
            names = [f"[{numbers[0]}-{numbers[-1]}]".join(parts)]
        yield from (f"  {name if name.isprintable() else ascii(name)}: {note}" for name in names)


def _describe_tier(tier: Tier, timeline: Timeline) -> Iterator[str]:
    sizes = [size for each, size in timeline.offloaded if each is tier]
    fetched = sum(
        op.args[0].example_bytes for op in timeline.forward_ops if op.sym is fetch.symbol and op.args[-1] is tier
    )
    weights = f", and {format_bytes(fetched)} of weights" * bool(fetched)
    yield f"Offloaded to {tier}: {len(sizes)} saved tensors of {format_bytes(sum(sizes))}{weights}."
    if (pool := tier.pool).reserved or pool.pageable:
        rest = f" Past that limit, up to {format_bytes(pool.pageable)} went to pageable memory." * bool(pool.pageable)
        yield f"Pinned: {format_bytes(pool.reserved)} of at most {format_bytes(pool.limit)}.{rest}"


def _gathered(ops: Iterable[BoundSymbol]) -> set[str]:
    return {name for _, cargo in weight_gathers(ops) for name in cargo.weights}


def describe_peak(timeline: Timeline) -> str:
    when, kinds = timeline.at_peak()
    name, unit = unit_for(timeline.peak)
    return (
        f"At its peak, {when}: {', '.join(f'{kind.value} {size / unit:.1f}' for kind, size in kinds.items())} {name}."
    )
