"""What each pass changed, block by block. Blocks that changed alike are printed once."""

import difflib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, tracectx

from tracefit.executors.costs import computes
from tracefit.ir import Origin, Tag, halves, ops_of, origin_of, tag_of
from tracefit.report.names import alike, folded

Signed = list[tuple[str, BoundSymbol]]


class Row(NamedTuple):
    """One line of a diff.

    `sign` is +, - or a space. If the op's module lies in the block, `module` is the rest of its name.
    """

    sign: str
    text: str
    module: str
    is_in_block: bool


class Hunk(NamedTuple):
    """The diff of a group of blocks that changed alike. The rows are those of the first of `blocks`."""

    name: str
    phase: str
    blocks: list[str]
    rows: list[Row]


class Change(NamedTuple):
    """What one pass did to one trace: its counts of added and removed ops, and its hunks."""

    name: str
    trace: str
    added: int
    removed: int
    hunks: list[Hunk]


def changes_in(forward: Sequence[TraceCtx], backward: Sequence[TraceCtx]) -> list[Change]:
    """The change of each pass, from the traces in the order in which they were made.

    A trace of another kind than the one before it is listed whole.
    """
    changes = []
    for before, after in (*itertools.pairwise([None, *forward]), *itertools.pairwise(backward)):
        kinds = tuple(each.siginfo().name for each in (before, after) if each is not None)
        if before is not None and (kinds[0] == kinds[1] or kinds == ("joint", "forward")):
            changes.append(_change(halves(before)[0] if kinds[1] == "forward" else ops_of(before), after))
        else:
            changes.append(_change([], after))
    return changes


def _change(before: Sequence[BoundSymbol], trace: TraceCtx) -> Change:
    old, new = _by_block(before), _by_block(ops_of(trace))
    diffs = {key: rows for key in new | old if (rows := _diff(old.get(key, []), new.get(key, [])))}
    signs = [sign for rows in diffs.values() for sign, _ in rows]
    groups = alike((block, (phase, _shape_of(block, rows))) for (phase, block), rows in diffs.items())
    with tracectx(trace):
        hunks = [Hunk(folded(x), phase, x, [*_rows(x[0], diffs[phase, x[0]])]) for x, (phase, _) in groups]
    name = provenance.pss.partition(" (took")[0] if (provenance := trace.get_provenance()) else "Thunder's front end"
    return Change(name.removeprefix("tracefit's "), trace.siginfo().name, signs.count("+"), signs.count("-"), hunks)


def _by_block(ops: Sequence[BoundSymbol]) -> dict[tuple[str, str], list[BoundSymbol]]:
    """The ops by phase and block. An op that only moves a tensor counts where it stands, so that a prefetch shows."""
    places: list[tuple[str, str] | None] = [
        ("backward" if Tag.BACKWARD in op.tags else "forward", origin_of(op).block)
        if computes(op) and tag_of(op, Origin) is not None
        else None
        for op in ops
    ]
    place = next(filter(None, reversed(places)), ("forward", ""))
    blocks: dict[tuple[str, str], list[BoundSymbol]] = {}
    for at in reversed(range(len(ops))):  # What stands between two blocks serves the next, but a `del` the last.
        places[at] = place = places[at] or place
    for at, op in enumerate(ops):
        places[at] = places[at - 1] if at and not op.flat_proxy_outs else places[at]
        blocks.setdefault(places[at] or place, []).append(op)
    return blocks


def _diff(old: Sequence[BoundSymbol], new: Sequence[BoundSymbol]) -> Signed:
    keys = [
        [(op.sym.name, *(x.name for x in (*op.flat_proxy_outs, *op.flat_proxy_args))) for op in ops]
        for ops in (old, new)
    ]
    rows: Signed = []
    groups = (
        difflib.SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_grouped_opcodes(1)
        if keys[0] != keys[1]
        else ()
    )
    for what, first, last, start, end in itertools.chain.from_iterable(groups):
        rows += (("-", op) for op in old[first:last] if what != "equal")
        rows += ((" " if what == "equal" else "+", op) for op in new[start:end])
    return rows


def _shape_of(block: str, rows: Signed) -> Hashable:
    places = (_place_in(block, op) for _, op in rows)
    return tuple(
        (sign, op.sym.name, is_inside and module, *(getattr(each, "sizes", None) for each in op.flat_proxy_outs))
        for (sign, op), (module, is_inside) in zip(rows, places, strict=True)
    )


def _place_in(block: str, op: BoundSymbol) -> tuple[str, bool]:
    module = origin_of(op).module
    is_inside = not module or module == block or module.startswith(f"{block}.")
    return module.removeprefix(block) if is_inside else module, is_inside


def _rows(block: str, rows: Signed) -> Iterator[Row]:
    for sign, op in rows:
        yield Row(sign, " ".join(op.python(indent=0, print_depth=1)), *_place_in(block, op))
