"""What a plan does with each module's activations and weights, and who asked for it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tracefit.executors.costs import computes
from tracefit.executors.offload import ops as copies
from tracefit.ir import Tag, origin_of, unfused
from tracefit.planner.simulate import Kind, Timeline
from tracefit.report.names import alike, folded
from tracefit.runtime.compiler import Run
from tracefit.transforms.sharding.bucket import weight_gathers
from tracefit.transforms.tensor_parallel.plan import Placed


class ModuleRow(NamedTuple):
    """What a plan does with a group of alike modules, and why. The bytes are those of each of `modules`."""

    name: str
    modules: list[str]
    saved_bytes: int
    recomputed_bytes: int
    offloaded_bytes: int
    why: list[str]
    weights: list[str]


def module_rows(run: Run, timeline: Timeline) -> list[ModuleRow]:
    """A row for each group of alike modules, in the order in which they run."""
    saved, recomputed, offloaded = Counter[str](), Counter[str](), Counter[str]()
    why: dict[str, set[str]] = defaultdict(set)
    joint, ops = run.program.lowered.joint, timeline.forward_ops
    for storage in timeline.saved:
        if storage.kind is Kind.ACTIVATIONS and storage.bytes:
            saved[module := origin_of(ops[storage.first]).module] += storage.bytes
            why[module].add(_why_saved(run))

    again = {
        each.name for op in unfused(timeline.backward_ops) if Tag.RECOMPUTED in op.tags for each in op.flat_proxy_outs
    }
    for op in filter(computes, unfused(ops)):
        for each in op.flat_proxy_outs:
            if f"{each.name}_recomputed" in again and each.name not in joint.transient:
                recomputed[module := origin_of(op).module] += timeline.sizes.bytes(each)
                is_asked = joint.fixed.get(each.name, False)
                is_cheap = each.name in run.program.lowered.plan.cheap
                reason = "a fused kernel makes it cheaply" if is_cheap else "Fit needs the memory"
                why[module].add(f"recomputed: {'Rematerialize selects it' if is_asked else reason}")

    for op in ops:
        if op.sym is copies.offload.symbol:
            offloaded[module := origin_of(op).module] += timeline.sizes.bytes(op.args[0])
            is_asked = op.args[0].name in joint.movable.fixed(timeline.sizes)
            why[module].add(
                f"offloaded to {op.args[-1].description}: "
                + ("Offload selects it" if is_asked else "Fit needs the memory")
            )

    weights: dict[str, list[str]] = defaultdict(list)
    for name, note in _weights(run, timeline):
        module, _, own = name.rpartition(".")
        weights[module].append(f"{own}: {note}")
    order = dict.fromkeys([*(origin_of(op).module for op in unfused(ops)), *weights])
    facts = ((x, (saved[x], recomputed[x], offloaded[x], (*sorted(why[x]),), (*weights[x],))) for x in order)
    return [
        ModuleRow(folded(names), names, *key[:3], list(key[3]), list(key[4])) for names, key in alike(facts) if any(key)
    ]


def _why_saved(run: Run) -> str:
    if run.entry.fitter is not None:
        return "saved: backward reads it, and it fits"
    return "saved: backward reads it" + ", or recomputes from it" * run.program.lowered.joint.is_rematerialized


def gathered(timeline: Timeline) -> tuple[set[str], set[str]]:
    """The weights that are gathered in the forward pass, and in the backward pass."""
    forward, backward = (
        {name for _, payload in weight_gathers(ops) for name in payload.weights}
        for ops in (timeline.forward_ops, timeline.backward_ops)
    )
    return forward, backward


def _weights(run: Run, timeline: Timeline) -> Iterator[tuple[str, str]]:
    sharding, (_, again) = run.program.lowered.joint.context.sharding, gathered(timeline)
    held = {each.name: each for each in sharding.held.values()} if sharding else {}
    plan, rows = run.program.lowered.plan, run.program.lowered.joint.context.parameters
    for name in dict.fromkeys([*held, *run.entry.compiler.axis.plan, *rows]):
        notes = [describe_placement(placed)] if (placed := run.entry.compiler.axis.plan.get(name)) else []
        if name in held and sharding and sharding.groups:
            if name in run.program.lowered.joint.local_stacks:
                notes.append("each rank keeps its experts")
            elif held[name].rows is None:
                layout = run.entry.compiler.policy.layout
                is_asked = layout.replicates or name in layout.replicated
                notes.append("replicated" if is_asked else "not sharded, because a rank would get no row")
            else:
                notes.append(f"sharded by FSDP, gathered {'again in backward' if name in again else 'once'}")
        if name in held and (tier := held[name].tier):
            notes.append(f"kept in {tier.description} by Offload")
        elif moved := [
            x for x, names in zip(("values", "gradient", "state"), plan.off_device, strict=True) if name in names
        ]:
            notes.append(f"its {' and '.join(moved)} moved to the tier: Fit needs the memory")
        if name in plan.updated:
            notes.append("updated in the backward pass")
        if notes:
            yield name, "; ".join(notes)


def describe_placement(placed: Placed) -> str:
    """How tensor parallelism splits a weight, and why."""
    return ("" if placed.dim is None else f"split along dimension {placed.dim}, ") + placed.note
