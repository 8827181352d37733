"""The offload pass: which saved values may move to a tier (host memory or disk), and the ops that move them."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.channels import awaited
from tracefit.executors.offload import ops as copies
from tracefit.executors.offload.tier import TierName
from tracefit.executors.rules.base import Sizes
from tracefit.executors.symbols import Operator
from tracefit.ir import (
    Names,
    Payload,
    Tag,
    Tensor,
    Value,
    halves,
    ops_of,
    origin_of,
    placed_like,
    rewritten,
    storages_of,
    with_inputs,
)
from tracefit.transforms.plan import Plan

SMALLEST = 2**16


@dataclass(frozen=True)
class Route:
    """An `Offload` request for one model: what the named `modules` save for the backward pass moves to `tier`."""

    modules: Collection[str]
    tier: TierName


class Movable:
    """The storages that a captured forward pass makes, as candidates for offloading.

    `routes` fix the tier of some of them, and `Fit` may send the others to the tier `spare`.
    """

    def __init__(self, captured: TraceCtx, routes: Sequence[Route], spare: TierName | None) -> None:
        forward = halves(captured)[0] if routes or spare else []
        made = (each for op in forward if Tag.VIEW not in op.tags for each in op.flat_proxy_outs)
        self._tensors = {each.name: each for each in made if isinstance(each, Tensor)}
        self.spare = spare
        self._routed: dict[str, TierName] = {}
        base = storages_of(forward)
        for op in forward:
            modules = [call.module for call in origin_of(op).calls]
            if route := next((each for each in routes if any(module in each.modules for module in modules)), None):
                for each in (*op.flat_proxy_args, *op.flat_proxy_outs):
                    if (storage := base(each)) in self._tensors:
                        self._routed.setdefault(storage, route.tier)

    def fixed(self, sizes: Sizes) -> frozenset[str]:
        """The storages that `Offload` selects and that are large enough to move at these sizes."""
        return frozenset(name for name in self._routed if self._is_large(name, sizes))

    def free(self, sizes: Sizes) -> frozenset[str]:
        """The other storages that are large enough to move, from which `Fit` may choose if it has a tier."""
        names = self._tensors.keys() - self._routed.keys() if self.spare else ()
        return frozenset(name for name in names if self._is_large(name, sizes))

    def with_tiers(self, names: Collection[str]) -> frozenset[tuple[str, str]]:
        """Each of these storages paired with the name of its tier, as in `Plan.offloaded`."""
        return frozenset((name, tier.name) for name in names if (tier := self._routed.get(name, self.spare)))

    def growth(self, names: Collection[str], sizes: Sizes) -> float:
        """The ratio of these storages' bytes at `sizes` to their bytes in the captured call.

        It is rounded to a power of two, so that similar sizes share a program.
        """
        known = [self._tensors[name] for name in names if self._tensors[name].example_bytes]
        ratio = sum(map(sizes.bytes, known)) / sum(each.example_bytes for each in known) if known else 1
        return 2.0 ** round(math.log2(ratio or 1))

    def _is_large(self, name: str, sizes: Sizes) -> bool:
        tensor = self._tensors[name]
        return (
            sizes.bytes(tensor) >= SMALLEST if sizes.knows(tensor) else tensor.torch_device.type == sizes.profile.type
        )


def offload_saved(joint: TraceCtx, plan: Plan, places: Mapping[str, TierName]) -> TraceCtx:
    """Copy out each offloaded storage that the backward pass reads, and bring it back before its first use there.

    h = silu(x)                  h = silu(x)
    ...                          ticket = wait(offload(h, disk))
    dw = mm(g, h)        ->      ...
                                 h_back = wait(reload(ticket, disk))
                                 dw = mm(g, h_back)

    `rematerialize` has already made the backward pass take its views anew.
    """
    names, tiers = Names(joint), {name: places[tier] for name, tier in plan.offloaded}
    read = {each.name for op in halves(joint)[1] for each in op.flat_proxy_args}
    tickets: dict[str, Value] = {}
    back: dict[str, Proxy] = {}

    def move(
        operator: Operator, source: Proxy, result: Proxy, tensor: Tensor, op: BoundSymbol
    ) -> Iterator[BoundSymbol]:
        payload = Payload((), origin_of(op).block, int(tensor.example_bytes * plan.growth))
        return awaited(operator, (source, tiers[tensor.name]), result, names, placed_like(op), payload)

    ops: list[BoundSymbol] = []
    for op in ops_of(joint):
        for each in op.flat_proxy_args if Tag.BACKWARD in op.tags else ():
            if each.name in tickets and each.name not in back:
                back[each.name] = each.renamed(names.like(f"{each.name}_back"))
                ops += move(copies.reload, tickets[each.name], back[each.name], each, op)
        ops.append(with_inputs(op, back) if Tag.BACKWARD in op.tags else op)
        for each in op.flat_proxy_outs:
            if each.name in tiers and each.name in read:
                tickets[each.name] = Value(names.like(f"{each.name}_ticket"), "ticket")
                ops += move(copies.offload, each, tickets[each.name], each, op)
    return rewritten(joint, ops)
