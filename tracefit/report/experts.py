"""What a report says of quantized weights and of expert parallelism."""

from collections import defaultdict
from collections.abc import Iterator

from tracefit.errors import listing, printable
from tracefit.executors.experts import Exchange, expert_mm
from tracefit.ir import halves
from tracefit.report.facts import Facts
from tracefit.report.names import alike, folded
from tracefit.transforms.budget import format_bytes


def describe_quantized(facts: Facts) -> Iterator[str]:
    """The summary's sentence on how many of the step's weights are packed, and in which formats."""
    joint, sizes = facts.run.program.lowered.joint, defaultdict[str, list[int]](list)
    for name, packing in joint.context.packings.items():
        sizes[packing.format].append(joint.weights[name].example_bytes)
    if sizes:
        parts = (f"{len(own)} weights in {format} ({format_bytes(sum(own))})" for format, own in sizes.items())
        yield f"Quantized: {listing(parts)}."


def describe_experts(facts: Facts) -> Iterator[str]:
    """The summary's sentences on the matmuls whose rows travel to their experts, and on those that gather instead."""
    joint = facts.run.program.lowered.joint
    ops = halves(joint.trace)[0] if joint.context.moves_tokens else []
    if moving := [op for op in ops if op.sym is expert_mm.symbol]:
        ranks = moving[0].args[-1].size
        most = max(Exchange(**op.kwargs).rows_for_each(ranks, op.args[0].torch_dtype) for op in moving)
        yield (
            f"Expert parallel over {ranks} ranks: the rows of {len(moving)} grouped matmuls travel to their experts, "
            f"in rounds of up to {most} for each rank."
        )
    held = joint.context.sharding.held if ops and joint.context.sharding else {}
    stacks = (held[name] for name, each in joint.weights.items() if name in held and each.ndim == 3)
    if gathered := {each.name: None for each in stacks if each.name not in joint.local_stacks}:
        places = (printable(folded(group)) for group, _ in alike(gathered.items()))
        yield f"These stacks are gathered, since not only grouped matmuls use them: {listing(places, 3)}."
