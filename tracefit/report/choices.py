"""A plan's choices in the model's own terms: its modules, its parameters and its ops."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from thunder.core.symbol import BoundSymbol

from tracefit.errors import listing, printable
from tracefit.executors.costs import computes
from tracefit.executors.rules.base import Trait, has, name_of
from tracefit.executors.tiles import tile_sizes
from tracefit.ir import Tag, loops_in, origin_of, unfused
from tracefit.planner.simulate import Timeline
from tracefit.report.modules import gathered
from tracefit.report.names import alike, folded
from tracefit.transforms.budget import format_bytes

_MOST_LISTED = 4


def choices_in(timeline: Timeline) -> list[tuple[str, str]]:
    """A label and a description for each choice that the plan makes.

    ("Recomputed in backward", "mlp and input_layernorm in model.layers.[0-7] (170 of 340 ops)")
    """
    rows = *_activations(timeline), *_parameters(timeline), *_overlap(timeline)
    return [(label, text) for label, text in rows if text]


def recomputed_ops(timeline: Timeline) -> list[BoundSymbol]:
    """The forward ops that the backward pass repeats. One that several fused regions repeat is listed once."""
    ops = (op for op in unfused(timeline.backward_ops) if Tag.RECOMPUTED in op.tags and computes(op))
    return [*{op.flat_proxy_outs[0].name: op for op in ops}.values()]


def _activations(timeline: Timeline) -> Iterator[tuple[str, str]]:
    if again := recomputed_ops(timeline):
        total = sum(map(computes, unfused(timeline.forward_ops)))
        yield "Recomputed in backward", f"{_places(again)} ({len(again)} of {total} ops)"
    by_tier = defaultdict[str, list[BoundSymbol]](list)
    for time, (tier, _) in timeline.offloaded.items():
        by_tier[printable(tier.description)].append(timeline.forward_ops[time])
    for description, ops in by_tier.items():
        yield f"Offloaded to {description}", f"activations of {_places(ops, names_ops=False)}"
    loops = [*loops_in([*timeline.forward_ops, *timeline.backward_ops])]
    for label, is_attention in ("Run in tiles of tokens", False), ("Run in groups of heads", True):
        if own := [each for each in loops if has(each.ops[0], Trait.ATTENTION) is is_attention]:
            most = max(tile_sizes(each, timeline.sizes)[1] for each in own)
            ops = [op for each in own for op in each.ops if computes(op)]
            yield label, f"{_places(ops)} (up to {most} iterations)"


def _parameters(timeline: Timeline) -> Iterator[tuple[str, str]]:
    plan, (forward, backward) = timeline.lowered.plan, gathered(timeline)
    if timeline.backward_ops:
        for label, some in ("only once", forward - backward), ("again in backward", backward):
            yield f"Weights gathered {label}", f"all {len(some)}" if some and some == forward else _names(some)
    for kind, names in zip(("Weights", "Gradients", "Optimizer state"), plan.off_device, strict=True):
        yield f"{kind} offloaded", _names(names)
    yield "Weights updated in backward", _names(plan.updated)


def _overlap(timeline: Timeline) -> Iterator[tuple[str, str]]:
    plan = timeline.lowered.plan
    if plan.bucket_bytes:
        yield "Small tensors share a collective", f"in buckets of up to {format_bytes(plan.bucket_bytes)}"
    for label, window in ("Collectives in flight", plan.collective_window), ("Copies in flight", plan.copy_window):
        if window:
            yield label, f"up to {format_bytes(window)}" if window > 1 else "one at a time"


def _places(ops: Iterable[BoundSymbol], names_ops: bool = True) -> str:
    """Where these ops ran: each block's submodules, and the names of the ops that the block runs itself."""
    parts: dict[str, dict[str, None]] = defaultdict(dict)
    for op in ops:
        origin = origin_of(op)
        child = origin.module.removeprefix(origin.block).lstrip(".").partition(".")[0]
        child = f"{origin.block}.{child}" if child.isdigit() else child
        is_in_list = any(each.is_entry for each in origin.calls)
        own = name_of(op) if names_ops and (is_in_list or not origin.block) else ""
        parts[origin.block].update(dict.fromkeys(filter(None, [child or own])))
    groups = alike((block, frozenset(names)) for block, names in parts.items())
    texts = (_place(folded(blocks) or "the model", [*parts[blocks[0]]]) for blocks, _ in groups)
    return _shortened([*texts], "; ")


def _place(blocks: str, parts: Sequence[str]) -> str:
    return printable(f"{listing(parts, 2 * _MOST_LISTED)} in {blocks}" if parts else blocks)


def _names(parameters: Iterable[str]) -> str:
    """The names of these parameters, with those of repeated blocks folded into one."""
    groups = alike((name, None) for name in sorted(parameters))
    return _shortened([printable(folded(names)) for names, _ in groups], ", ")


def _shortened(texts: Sequence[str], separator: str) -> str:
    rest = len(texts) - _MOST_LISTED
    return separator.join([*texts[:_MOST_LISTED], *[f"and {rest} more"] * (rest > 0)])
