"""What an op takes in bytes and in time, by its own rules."""

from thunder.core.symbol import BoundSymbol

from tracefit.executors import buckets
from tracefit.executors.offload.tier import TierName
from tracefit.executors.rules.base import Sizes, Time, rules_of
from tracefit.executors.rules.device import Device
from tracefit.executors.rules.elementwise import VIEW
from tracefit.ir import Scratch, Tag, is_view, tag_of

_MOVE_LAUNCHES = 5  # To start a collective or a copy, and as many to await it.


def time_of(op: BoundSymbol, sizes: Sizes) -> Time:
    """A collective or a copy counts only for the host, which starts it."""
    if Tag.ASYNC in op.tags or Tag.WAIT in op.tags:
        return Time(0, _MOVE_LAUNCHES / sizes.profile.launches)
    return (VIEW if is_view(op) else rules_of(op)).time(op, sizes)


def scratch_bytes(op: BoundSymbol, sizes: Sizes) -> int:
    if known := tag_of(op, Scratch):
        return known.bytes
    return 0 if is_view(op) else rules_of(op).scratch(op, sizes)


def copy_seconds(size: int, tier: TierName | None, profile: Device) -> float:
    """There and back, as if none of it were hidden behind computation."""
    rate = profile.disk_bandwidth if tier is None or tier.is_disk else profile.host_bandwidth
    return 2 * (2 * _MOVE_LAUNCHES / profile.launches + size / rate)


def computes(op: BoundSymbol) -> bool:
    """Unlike a view, or a step in moving a tensor."""
    if op.sym in (buckets.pack_shards.symbol, buckets.unpack_weights.symbol) or Tag.TRANSIENT in op.tags:
        return False
    return Tag.OVERWRITES in op.tags or not op.tags & {Tag.VIEW, Tag.ASYNC, Tag.WAIT, Tag.EFFECT}
