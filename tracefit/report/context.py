"""What a report says of context parallelism."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from thunder.core.symbol import BoundSymbol

from tracefit.errors import listing, printable
from tracefit.executors.rules.attention import Attention
from tracefit.executors.rules.base import Trait, has, name_of
from tracefit.ir import Tag, halves, origin_of
from tracefit.report.facts import Facts
from tracefit.report.names import alike, folded


class MixingRow(NamedTuple):
    """A group of alike modules, and their ops that mix tokens."""

    modules: str
    ops: list[str]


def mixing_ops(facts: Facts) -> list[MixingRow]:
    """The forward ops that get whole inputs, for each group of alike modules."""
    by_module: dict[str, dict[str, None]] = defaultdict(dict)
    for op in _forward(facts):
        if Tag.MIXES in op.tags:
            by_module[origin_of(op).module][name_of(op)] = None
    groups = alike((module, tuple(ops)) for module, ops in by_module.items())
    return [MixingRow(folded(modules), [*ops]) for modules, ops in groups]


def describe_context(facts: Facts) -> Iterator[str]:
    """The summary's sentences on context parallelism: how attention runs, and which ops are not sharded."""
    if (context_axis := facts.run.program.lowered.joint.context.context_axis) is None:
        return
    attention = [Attention.of(op) for op in _forward(facts) if has(op, Trait.ATTENTION) and Tag.MIXES not in op.tags]
    calls = {
        "exchanges tokens for heads": sum(not each.query_shard for each in attention),
        "gathers the keys and values": sum(bool(each.query_shard) for each in attention),
    }
    strategies = " and ".join(f"{how} in {count} call{'s' * (count > 1)}" for how, count in calls.items() if count)
    yield f"Context parallel over {context_axis.group.size} ranks." + f" Fused attention {strategies}." * bool(
        strategies
    )
    if rows := mixing_ops(facts):
        found = (f"{' '.join(x.ops)} in {printable(x.modules) or 'the model'}" for x in rows)
        yield f"These ops mix tokens, so every rank runs them on whole inputs: {listing(found)}."


def _forward(facts: Facts) -> list[BoundSymbol]:
    return halves(facts.run.program.lowered.joint.trace)[0]
