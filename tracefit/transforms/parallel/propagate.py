"""The tensor-parallel pass: each op runs on this rank's part of its operands, wherever a rule allows."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.codegen import take
from tracefit.executors.collectives import Group
from tracefit.executors.rules.base import Trait, has, kind_of, tensors_of
from tracefit.executors.rules.dimensions import dimensions_of, has_constant_tensor
from tracefit.ir import Tag, Tensor, halves, needed_for, placed_like, results_of, rewritten
from tracefit.mesh.placement import PARTIAL, WHOLE, Pattern, Placement, Split, chunks
from tracefit.transforms.parallel.irregular import IrregularOps
from tracefit.transforms.parallel.versions import Versions, is_cheap_to_repeat
from tracefit.transforms.parallel.ways import Way, uniform, way_for, way_to

aten = torch.ops.aten


class Splits(NamedTuple):
    """How arguments are `stored` on the tensor axis, and where the `features` of a split weight are needed."""

    group: Group
    stored: Mapping[str, Split]
    features: Mapping[str, Pattern]
    may_stay: Collection[int]  # The outputs that need not be made whole.
    replicas: Collection[int] = ()  # The positions of the parameters that are not split.


def parallelize(joint: TraceCtx, given: Splits) -> TraceCtx:
    """Run each op on this rank's part, and add the sums and exchanges between them.

    h = mm(x, up)            h = mm(x, up_columns)
    y = mm(h, down)    ->    part = mm(h, down_rows)
    z = add(x, y)            y = wait(all_reduce_sum(part))
                             z = add(x, y)

    Gradients come out as their arguments are stored. Outputs are whole, apart from those in `may_stay` that a DTensor
    can hold as they are.
    """
    group, splits, features, may_stay, _ = given
    results, versions = results_of(joint), Versions(joint, group)
    args = [versions.declare(each, splits[each.name]) if each.name in splits else each for each in joint.args]
    stored = [splits.get(each.name, WHOLE) for each in joint.args]
    needs: dict[str, list[Placement]] = defaultdict(list)
    for gradient, placement in zip(results["gradients"], stored, strict=False):
        if gradient is not None:
            needs[gradient.name].append(placement)
    forward, backward = halves(joint)
    placer = _Placer(versions, _wanted(backward, needs), dict(features))

    for op in forward:
        placer.place(op)
    placements = [
        _kept(each, versions) if index in may_stay else WHOLE for index, each in enumerate(results["outputs"])
    ]
    outputs = _finished(versions, results["outputs"], placements, set())
    for op in backward:
        if op.sym is take.symbol:
            pairs = zip(op.output, placements, strict=True)
            versions.ops.append(
                op.from_bsym(output=tuple(x if x is None else versions.declare(x, p) for x, p in pairs))
            )
        else:
            placer.place(op)
        for each in op.flat_proxy_outs:
            _finished(versions, [each] * len(needs.get(each.name, ())), needs.get(each.name, ()), placed_like(op))
    results = {
        "outputs": outputs,
        "gradients": _finished(versions, results["gradients"], stored, {Tag.BACKWARD}),
        "written": _finished(versions, results["written"], [WHOLE] * len(stored), {Tag.BACKWARD}),
    }
    return rewritten(joint, needed_for(results, versions.ops), args=args, results=results)


def _finished(
    versions: Versions, values: Sequence[object], placements: Sequence[Placement], tags: set[object]
) -> tuple[object, ...]:
    pairs = zip(values, placements, strict=False)
    return tuple(versions.get(each, placement, tags) if isinstance(each, Tensor) else each for each, placement in pairs)


def _kept(output: Tensor, versions: Versions) -> Placement:
    split = versions.placement_of(output)
    if not isinstance(split, Split) or not isinstance(size := output.sizes[split.dim], int):
        return WHOLE
    return split if split.pattern == chunks(size, versions.ranks) and split.pattern.reaches(versions.ranks) else WHOLE


def _wanted(backward: Sequence[BoundSymbol], needs: Mapping[str, Sequence[Placement]]) -> dict[str, Placement]:
    """A split weight's gradient is made split from the product on, even if both factors of that are whole."""
    wanted: dict[str, Placement] = {
        name: placements[0] for name, placements in needs.items() if isinstance(placements[0], Split)
    }
    for op in reversed(backward):
        name = next((each.name for each in op.flat_proxy_outs if each.name in wanted), None)
        if name and (is_cheap_to_repeat(op) or kind_of(op) is aten.add) and (way := way_to(op, name, wanted[name])):
            for each, placement in zip(tensors_of(op), way.operands, strict=True):
                if isinstance(placement, Split):
                    wanted.setdefault(each.name, placement)
    return wanted


class _Placer:
    def __init__(self, versions: Versions, wanted: Mapping[str, Placement], features: dict[str, Pattern]) -> None:
        self._versions, self._wanted, self._features = versions, wanted, features
        self._irregular = IrregularOps(versions, wanted)

    def place(self, op: BoundSymbol) -> None:
        versions, operands = self._versions, tensors_of(op)
        versions.note(op)
        is_plain = all(versions.placed.get(each.name, WHOLE) is WHOLE for each in operands)
        if is_plain and not any(each.name in self._wanted for each in op.flat_proxy_outs):
            versions.ops.append(op)
        elif not self._irregular.place(op):
            way = next(filter(None, self._ways(op)), None) or uniform(op, WHOLE)
            versions.run(op, way)
            self._follow_features(op, way)

    def _ways(self, op: BoundSymbol) -> Iterator[Way | None]:
        """The best first."""
        operands, rule = tensors_of(op), dimensions_of(op)
        placements = [*map(self._versions.placement_of, operands)]
        for each in op.flat_proxy_outs:
            if each.name in self._wanted:
                yield way_to(op, each.name, self._wanted[each.name])
        if PARTIAL in placements and _keeps_partial(op, placements):
            yield uniform(op, PARTIAL)
        # A weight stays where it is stored. Elsewhere it is the smaller operand, and so the one to move.
        first = rule is not None and rule.is_product
        splits = [(index, each) for index, each in enumerate(placements) if isinstance(each, Split)]
        splits.sort(key=lambda item: ((operands[item[0]].name in self._features) != first, -operands[item[0]].ndim))
        yield from (way_for(op, index, split) for index, split in splits)

    def _follow_features(self, op: BoundSymbol, way: Way) -> None:
        """What a product makes of a split weight goes on to the ranks that need those features."""
        weights = [(x, p) for x, p in zip(tensors_of(op), way.operands, strict=True) if x.name in self._features]
        for weight, stored in weights:
            for result, placement in zip(op.flat_proxy_outs, way.results, strict=True):
                if not (isinstance(placement, Split) and isinstance(stored, Split)):
                    continue
                if placement.pattern != stored.pattern or stored != self._versions.placement_of(weight):
                    continue
                if is_cheap_to_repeat(op):
                    self._features[result.name] = self._features[weight.name]
                elif (rule := dimensions_of(op)) and rule.is_product and result.name not in self._wanted:
                    self._versions.placed[result.name] = Split(placement.dim, self._features[weight.name])


def _keeps_partial(op: BoundSymbol, placements: Sequence[Placement]) -> bool:
    """A sum over ranks is put off through views and additions, so that several can share one all-reduce."""
    kind, result = kind_of(op), op.flat_proxy_outs[0] if op.flat_proxy_outs else None
    if kind in (aten.add, aten.sub) and len(placements) == 2 and not has_constant_tensor(op):
        return set(placements) == {PARTIAL} or (Tag.ACCUMULATE in op.tags and set(placements) == {PARTIAL, WHOLE})
    if kind is aten._to_copy and result is not None:
        source = op.args[0]
        is_wider = result.torch_dtype.is_floating_point and result.torch_dtype.itemsize > source.torch_dtype.itemsize
        return is_wider and result.torch_device == source.torch_device
    return has(op, Trait.RESHAPE) or (Tag.VIEW in op.tags and dimensions_of(op) is not None)
