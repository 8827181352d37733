"""Activation checkpointing: which forward values the backward pass recomputes, and the pass that does so."""

import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from torch import nn

from tracefit.compat.private import OpOverload
from tracefit.errors import TracefitError, listing
from tracefit.executors import rng
from tracefit.executors.rules.base import Trait, has, overload_of
from tracefit.ir import (
    Call,
    Names,
    Random,
    Tag,
    Tensor,
    halves,
    map_proxies,
    needed_for,
    origin_of,
    producers,
    results_of,
    rewritten,
    storages_of,
    tag_of,
    with_inputs,
)
from tracefit.transforms.requests import Rematerialize
from tracefit.transforms.selection import select


@dataclass(frozen=True)
class Rematerialized:
    """A `Rematerialize` request for one model: recompute what `modules` make, except results of the ops in `keep`."""

    modules: Collection[str]
    keep: Collection[OpOverload]


def rematerialized_in(model: nn.Module, requests: Sequence[Any]) -> list[Rematerialized]:
    """Resolve each `Rematerialize` among the requests to module names. Two that overlap must have the same `keep`."""
    asked: list[Any] = [each for each in requests if isinstance(each, Rematerialize)]
    found = [Rematerialized(select(model, each.modules), frozenset(each.keep)) for each in asked]
    for one, other in itertools.combinations(found, 2):
        if one.keep != other.keep and (both := sorted(set(one.modules) & set(other.modules))):
            raise TracefitError(
                f"Two Rematerialize transforms with different `keep` select {listing(both, 3)}. Remove one of them."
            )
    return found


class _Value(NamedTuple):
    """The facts about one forward value that decide whether it is saved or recomputed."""

    call: Call | None = None  # The call of a selected module that made the value.
    view_of: str | None = None
    is_pinned: bool = True  # It cannot be recomputed, or the user asked to keep it.
    is_transient: bool = False  # It must not be saved.
    copy_of: str | None = None  # Its only input, if that has the same sizes: a cast, for one.


class ForwardValues:
    """The forward values of a joint trace, and what `Rematerialize` and `FSDP` ask of them.

    Inside a selected module everything is recomputed, except the values that leave it. Those are some other code's
    inputs, and saving them is what ends the chain of recomputation.
    """

    def __init__(self, joint: TraceCtx, requests: Collection[Rematerialized]) -> None:
        self._values = values = {arg.name: _Value() for arg in joint.args}
        self._leaving: set[str] = set()
        base = storages_of(forward := halves(joint)[0])
        for op in forward:
            (call, keep), inputs = _outermost_selected(op, requests), op.flat_proxy_args
            view_of = inputs[0].name if Tag.VIEW in op.tags and isinstance(op.args[0], Proxy) else None
            is_unary = len(inputs) == 1 or has(op, Trait.SCALED_CAST)
            for result in op.flat_proxy_outs:
                is_tensor = isinstance(result, Tensor)
                is_copy = is_tensor and is_unary and getattr(inputs[0], "sizes", None) == result.sizes
                is_pinned = not is_tensor or Tag.EFFECT in op.tags or overload_of(op) in keep or has(op, Trait.SCALE)
                own = _Value(call, view_of, is_pinned, Tag.TRANSIENT in op.tags, inputs[0].name if is_copy else None)
                # A gathered weight that is to stay must not be gathered again by the module around it.
                own = values[result.name] = _Value() if Tag.WAIT in op.tags and not own.is_transient else own
                if is_tensor and own.view_of is None:
                    self._leaving.update(name for name in map(base, inputs) if values[name].call != own.call)
        self.recomputed = functools.lru_cache(16)(self._recomputed)

    def transient(self, kept: Collection[str] = ()) -> set[str]:
        """The values that are never saved, such as gathered weights that are not `kept`, with their views and casts."""
        found: set[str] = set()
        for name, each in self._values.items():
            is_derived = each.view_of in found or (each.copy_of in found and not each.is_pinned)
            if is_derived or (each.is_transient and name not in kept):
                found.add(name)
        return found

    def _recomputed(
        self, chosen: Collection[str] = (), kept: Collection[str] = (), offloaded: Collection[str] = ()
    ) -> frozenset[str]:
        """The values to recompute if backward needs them, including the `chosen` and the views of the `offloaded`."""
        found = self.transient(kept)
        for name, each in self._values.items():
            is_inside = each.call and not (each.is_pinned or each.is_transient or name in self._leaving)
            if (each.view_of in found or each.view_of in offloaded) if each.view_of else (is_inside or name in chosen):
                found.add(name)
        return frozenset(found)

    def fixed(self) -> dict[str, bool]:
        """For each value that `Fit` has no choice about, whether it is recomputed."""
        pinned = {name: False for name, each in self._values.items() if each.is_pinned}
        return pinned | dict.fromkeys(self.recomputed(), True)


def _outermost_selected(op: BoundSymbol, requests: Collection[Rematerialized]) -> tuple[Call | None, Collection[Any]]:
    selected = ((call, each.keep) for call in origin_of(op).calls for each in requests if call.module in each.modules)
    return next(selected, (None, ()))


def rematerialize(joint: TraceCtx, recomputed: Collection[str], early: Sequence[tuple[str, str]] = ()) -> TraceCtx:
    """Recompute these values, each just before the backward op that first needs it, or that `early` pairs it with.

    h = dropout(x)                state = save_generator()
    ...                           h = dropout(x)
    dw = mm(g, h)         ->      ...
                                  h_recomputed = replay_dropout(state, x)
                                  dw = mm(g, h_recomputed)
    """
    earlier: dict[str, list[str]] = {}
    for value, result in early:
        earlier.setdefault(result, []).append(value)
    (forward, captured), names = halves(joint), Names(joint)
    made_by = producers(forward)
    order = {id(op): index for index, op in enumerate(forward)}
    copies: dict[str, Proxy] = {}
    saves: dict[int, BoundSymbol] = {}

    def missing_for(values: Iterable[str]) -> list[BoundSymbol]:
        found: dict[int, BoundSymbol] = {}
        pending = list(values)
        while pending:
            name = pending.pop()
            if name in recomputed and name not in copies and id(made_by[name]) not in found:
                found[id(made_by[name])] = made_by[name]
                pending += (proxy.name for proxy in made_by[name].flat_proxy_args)
        return sorted(found.values(), key=lambda op: order[id(op)])

    def repeat(op: BoundSymbol) -> BoundSymbol:
        output = map_proxies(lambda proxy: proxy.renamed(names.like(f"{proxy.name}_recomputed")), op.output)
        copy = with_inputs(op, copies).from_bsym(output=output, tags=op.tags | {Tag.BACKWARD, Tag.RECOMPUTED})
        pairs = zip(op.flat_proxy_outs, copy.flat_proxy_outs, strict=True)
        copies.update((old.name, new) for old, new in pairs if old.name in recomputed)
        if (random := tag_of(op, Random)) is None:
            return copy
        saves[id(op)] = rng.save_before(op, random, names.numbered("state"))
        return rng.replayed(copy, saves[id(op)].output)

    backward: list[BoundSymbol] = []
    for op in captured:
        for result in op.flat_proxy_outs[:1]:
            backward += map(repeat, missing_for(earlier.get(result.name, ())))
        backward += map(repeat, missing_for(proxy.name for proxy in op.flat_proxy_args))
        backward.append(with_inputs(op, copies))
    forward = [each for op in forward for each in (saves.get(id(op)), op) if each is not None]
    return rewritten(joint, needed_for(results_of(joint), [*forward, *backward]))
