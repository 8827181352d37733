"""A report for a terminal."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.errors import printable
from tracefit.executors.costs import computes
from tracefit.executors.loss.chunks import Shape
from tracefit.executors.offload.ops import fetch
from tracefit.executors.offload.tier import HOST, Tier
from tracefit.executors.opaque import describe_calls
from tracefit.executors.rules.base import Sizes, Trait, has
from tracefit.executors.tiles import tile_sizes
from tracefit.ir import Region, Tag, loops_in, ops_of, tag_of, unfused
from tracefit.planner.host_capacity import describe_away
from tracefit.planner.simulate import Timeline
from tracefit.report.choices import recomputed_ops
from tracefit.report.context import describe_context
from tracefit.report.experts import describe_experts, describe_quantized
from tracefit.report.facts import Facts
from tracefit.report.float8 import describe_float8
from tracefit.report.modules import describe_placement, gathered
from tracefit.report.names import alike, folded
from tracefit.report.tokens import describe_tokens
from tracefit.transforms.budget import format_bytes
from tracefit.transforms.chunks import is_loss
from tracefit.transforms.parameters import Update

_MOST_LISTED, _MOST_TENSORS, _MOST_MODULES, _WIDTH = 4, 5, 12, 72
_UPDATES = {
    Update.RESIDENT: "on the device",
    Update.STREAMED: "streamed through the device",
    Update.IN_PLACE: "where they lie",
}
_BARS = "▁▂▃▄▅▆▇█"


def summary(facts: Facts) -> Iterator[str]:
    """The sentences that open a report, in every format."""
    timeline, compiler = facts.timeline, facts.run.entry.compiler
    budget = "" if facts.budget is None else f", of a budget of {format_bytes(facts.budget)}"
    yield f"Peak: {format_bytes(timeline.peak)}{budget}."
    yield timeline.describe_peak()
    if timeline.held_output_bytes:
        yield f"Keeping the other outputs adds {format_bytes(timeline.held_output_bytes)}."
    if timeline.backward_ops:
        counts = f"{len(recomputed_ops(timeline))} of {sum(map(computes, unfused(timeline.forward_ops)))}"
        yield f"Saved for backward: {format_bytes(timeline.saved_bytes)}. Recomputed: {counts} ops."
    if (weights := gathered(timeline))[0]:
        yield f"Gathered again in backward: {len(weights[1])} of {len(weights[0])} weights."
    if plan := compiler.axis.plan:
        yield f"Tensor parallel: {sum(x.dim is not None for x in plan.values())} of {len(plan)} weights are split."
    yield from describe_context(facts)
    yield from describe_experts(facts)
    yield from describe_quantized(facts)
    yield from describe_float8(facts)
    yield from describe_tokens(facts)
    yield from (line for tier in compiler.policy.tiers.all() for line in _describe_tier(tier, timeline))
    yield from _describe_parameters(facts)
    yield from _describe_loops(timeline)
    yield f"Front end: {facts.run.entry.interpreter or 'direct capture of aten ops'}."
    yield from (printable(x) for x in describe_calls(timeline.forward_ops).values())
    if compiler.extensions.fuser is not None:
        own = [*timeline.forward_ops, *timeline.backward_ops]
        own += [op for each in loops_in(own) for op in ops_of(each.body)]
        fused = [each.ops for op in own if (each := tag_of(op, Region))]
        count = sum(computes(op) for ops in fused for op in ops)
        yield f"Given to {compiler.extensions.fuser}: {count} ops in {len(fused)} regions."
    if count := sum(Tag.ADAPTER in op.tags for op in unfused(timeline.forward_ops)) // 2:
        yield f"Low-rank adapters: the matmuls of {count} run in bfloat16, as under autocast."
    losses = filter(is_loss, (*timeline.forward_ops, *timeline.backward_ops))
    yield from dict.fromkeys(_describe_loss(op, timeline.sizes) for op in losses)
    yield from _describe_time(facts)


def _describe_parameters(facts: Facts) -> Iterator[str]:
    for name, kinds in facts.away.items():
        where = (
            "Host memory"
            if name == HOST
            else f"In {printable(facts.run.program.lowered.joint.context.places[name].description)}"
        )
        yield f"{where}: {format_bytes(kinds.total())}, for {describe_away(kinds)}."
    rows = [each for each in facts.run.program.lowered.joint.context.parameters.values() if each.is_trained]
    updates = Counter((each.stepping.in_backward, each.update(facts.plan.off_device)) for each in rows if each.stepping)
    if updates and facts.timeline.backward_ops:
        parts = (
            f"{count} {_UPDATES[where]}{', in the backward pass' * is_early}"
            for (is_early, where), count in updates.items()
        )
        yield f"Weights that the attached optimizer updates: {'; '.join(parts)}."


def _describe_loops(timeline: Timeline) -> Iterator[str]:
    loops = loops_in([*timeline.forward_ops, *timeline.backward_ops])
    for name, is_attention in ("Tiles of tokens", False), ("Groups of heads", True):
        if own := [each for each in loops if has(each.ops[0], Trait.ATTENTION) is is_attention]:
            ops = sum(computes(op) for each in own for op in each.ops)
            most = max(tile_sizes(each, timeline.sizes)[1] for each in own)
            counts = f"{ops} op{'s' * (ops > 1)} in {len(own)} loop{'s' * (len(own) > 1)}"
            yield f"{name}: {counts} of up to {most} iterations."


def _describe_loss(op: BoundSymbol, sizes: Sizes) -> str:
    shape = Shape.of(op, sizes)
    again = " A second pass over the vocabulary makes the head's gradient." * shape.has_second_pass
    return f"Loss: {shape.rows} rows in chunks of {shape.step}{', fused' * op.kwargs.get('is_fused', False)}.{again}"


def _describe_time(facts: Facts) -> Iterator[str]:
    device = facts.run.call.device
    if facts.device is not None:
        times, name = facts.estimated_seconds(), printable(facts.device.name)
        parts = " and ".join(f"{times[what]:.3g} s of {what}" for what in ("computing", "sending") if times[what])
        yield f"Estimated from the profile of {name}, not measured: {times['step']:.3g} s in each step, with {parts}."
    elif extra := facts.timeline.extra_seconds():
        yield f"Recomputing and copying add an estimated {1000 * extra:.2f} ms."
    if device.type == "cuda" and facts.device is None:
        live, reserved = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
        yield f"Measured on {device} so far: at most {format_bytes(live)} live, {format_bytes(reserved)} reserved."


def _describe_tier(tier: Tier, timeline: Timeline) -> Iterator[str]:
    name = tier.in_trace
    sizes = [size for each, size in timeline.offloaded.values() if each is name]
    fetched = sum(x.args[0].example_bytes for x in timeline.forward_ops if x.sym is fetch.symbol and x.args[-1] is name)
    moved = format_bytes(sum(sizes)) + f", and {format_bytes(fetched)} of weights" * bool(fetched)
    yield f"Offloaded to {printable(name.description)}: {len(sizes)} saved tensors of {moved}."
    if (pool := tier.pool).reserved or pool.pageable:
        rest = f" Past that limit, up to {format_bytes(pool.pageable)} went to pageable memory." * bool(pool.pageable)
        yield f"Pinned: {format_bytes(pool.reserved)} of at most {format_bytes(pool.limit)}.{rest}"


def details(facts: Facts, advice: Sequence[str]) -> Iterator[str]:
    """The lines that follow the summary: the memory over the step, the tables, and the advice."""
    yield from ("", "Memory over the step:", f"  {_sparkline(facts.timeline.live)}")
    yield from _table(
        "The largest tensors at the peak:",
        (
            (
                format_bytes(x.bytes),
                x.type,
                x.module or "the model",
                os.path.basename((x.source or "").partition(": `")[0]),
            )
            for x in facts.largest[:_MOST_TENSORS]
        ),
    )
    sized = [(x, (x.saved_bytes, x.recomputed_bytes, x.offloaded_bytes)) for x in facts.modules]
    sized = sorted((each for each in sized if any(each[1])), key=lambda each: -sum(each[1]) * len(each[0].modules))
    rows = [(*(format_bytes(x) if x else "-" for x in sizes), row.name or "the model") for row, sizes in sized]
    more = f", for the largest {_MOST_MODULES} of {len(rows)} kinds" * (len(rows) > _MOST_MODULES)
    yield from _table(f"In each module{more}:", rows[:_MOST_MODULES], ("saved", "recomputed", "offloaded", ""))
    yield from _table(
        "Collectives, with the bytes of the whole tensors:",
        (
            (format_bytes(x.bytes), f"{x.count} of {x.op}", f"in {x.phase}", f"over {x.ranks} ranks")
            for x in facts.collectives
        ),
    )
    yield from _table("The plan:", ((f"{label}: {text}",) for label, text in facts.choices))
    groups = alike((name, describe_placement(placed)) for name, placed in facts.run.entry.compiler.axis.plan.items())
    names = ((name, note) for x, note in groups for name in ([folded(x)] if len(x) > _MOST_LISTED else x))
    yield from _table("Tensor-parallel weights:", ((f"{name}: {note}",) for name, note in names))
    yield from _table("Advice:", ((each,) for each in advice))


def _sparkline(live: Sequence[int]) -> str:
    count = min(_WIDTH, len(live))
    highest = (max(live[at * len(live) // count : (at + 1) * len(live) // count]) for at in range(count))
    top = max(live)
    bars = "".join(_BARS[(len(_BARS) - 1) * each // top] for each in highest)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return bars if encoding.lower().startswith("utf") else bars.translate(str.maketrans(_BARS, "_.-:=+*#"))


def _table(title: str, rows: Iterable[Sequence[str]], head: Sequence[str] | None = None) -> Iterator[str]:
    if cells := [[*map(printable, row)] for row in rows]:
        cells = [[*head], *cells] if head else cells
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        yield from ("", title)
        yield from (f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in cells)
