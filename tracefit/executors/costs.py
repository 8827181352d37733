"""Estimates of the memory and the time that ops take, from their rules."""

import itertools
from collections.abc import Iterable, Sequence

from thunder.core.symbol import BoundSymbol

from tracefit.executors import buckets
from tracefit.executors.offload.tier import TierName
from tracefit.executors.rules.base import Sizes, Time, rules_of
from tracefit.executors.rules.device import Device
from tracefit.executors.rules.elementwise import VIEW
from tracefit.ir import Region, Scratch, Tag, Tensor, is_view, tag_of

_MOVE_LAUNCHES = 5  # To start a collective or a copy, and as many to await it.


def time_of(op: BoundSymbol, sizes: Sizes) -> Time:
    """The op's estimated time on the device and on the host.

    A collective or a copy counts only for the host, which starts it.
    """
    if Tag.ASYNC in op.tags or Tag.WAIT in op.tags:
        return Time(0, _MOVE_LAUNCHES / sizes.profile.launches)
    return (VIEW if is_view(op) else rules_of(op)).time(op, sizes)


def scratch_bytes(op: BoundSymbol, sizes: Sizes) -> int:
    """The number of bytes that the op allocates beside its results, and frees before it returns."""
    if known := tag_of(op, Scratch):
        return known.bytes
    return 0 if is_view(op) else rules_of(op).scratch(op, sizes)


def peak_bytes(ops: Sequence[BoundSymbol], results: Iterable[Tensor], sizes: Sizes) -> int:
    """The most bytes that these ops have allocated at once, if only the `results` outlive their last use."""
    storage: dict[str, str] = {}
    made, last, changes = [], dict[str | None, int](), [0] * (len(ops) + 1)
    for at, op in enumerate(ops):
        last |= {storage.get(each.name): at for each in op.flat_proxy_args}
        written = {x: region.inputs[y] for x, y in region.overwrites} if (region := tag_of(op, Region)) else {}
        for index, each in enumerate(op.flat_proxy_outs):
            source = op.args[0] if Tag.VIEW in op.tags else written.get(index)
            storage[each.name] = each.name if source is None else storage.get(source.name, "")
            made += [(each.name, sizes.bytes(each), at)] * (source is None)
        made.append(("", scratch_bytes(op, sizes), at))
    last |= {storage[each.name]: len(ops) - 1 for each in results}
    for name, size, at in made:
        changes[at] += size
        changes[(last.get(name, at) if name else at) + 1] -= size
    return max(itertools.accumulate(changes))


def rate_of(tier: TierName | None, profile: Device) -> float:
    """The bandwidth of copies to or from a tier, in bytes per second. Without a tier it is the disk's."""
    return profile.disk_bandwidth if tier is None or tier.is_disk else profile.host_bandwidth


def copy_seconds(size: int, tier: TierName | None, profile: Device, busy: float) -> tuple[float, float]:
    """The seconds that a copy of `size` bytes to a tier and back costs the host, and those that it costs the link.

    The host is `busy` for this share of the step.
    """
    return busy * 4 * _MOVE_LAUNCHES / profile.launches, 2 * size / rate_of(tier, profile)


def computes(op: BoundSymbol) -> bool:
    """Whether the op does arithmetic, unlike a view, a side effect, or a step in moving a tensor."""
    if op.sym in (buckets.pack_shards.symbol, buckets.unpack_weights.symbol) or Tag.TRANSIENT in op.tags:
        return False
    return Tag.OVERWRITES in op.tags or not op.tags & {Tag.VIEW, Tag.ASYNC, Tag.WAIT, Tag.EFFECT}
