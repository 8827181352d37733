"""What an op takes in bytes and in time, from a fixed profile of the device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.errors import TracefitError
from tracefit.executors import buckets, rng
from tracefit.executors.aten import kind_of, pure_op
from tracefit.executors.loss import chunked_loss
from tracefit.executors.offload.tier import Tier
from tracefit.executors.split_loss import split_loss
from tracefit.ir import Size, Tag, Tensor

aten = torch.ops.aten


class Sizes:
    """A trace's sizes in one call. Only tensors on `device` have bytes."""

    def __init__(self, symbols: Mapping[str, int], device: torch.device) -> None:
        self.device = device
        self._symbols = symbols
        self._values: dict[Size, int] = {}

    def shape(self, tensor: Tensor) -> list[int]:
        return [size if isinstance(size, int) else self._value(size) for size in tensor.sizes]

    def bytes(self, value: Any) -> int:
        if not isinstance(value, Tensor) or value.torch_device.type != self.device.type:
            return 0
        size = math.prod(self.shape(value)) * value.torch_dtype.itemsize
        return size if self.device.type == "cpu" else -(-size // 512) * 512  # As CUDA's allocator rounds.

    def _value(self, size: Any) -> int:
        if size not in self._values:
            if any(each.name not in self._symbols for each in size.free_symbols):
                raise TracefitError(
                    "The model makes a tensor whose size depends on data and has no known bound, so its peak cannot be "
                    "predicted. Bound that size with torch._check, or use Rematerialize without Fit."
                )
            self._values[size] = max(0, int(size.subs({each: self._symbols[each.name] for each in size.free_symbols})))
        return self._values[size]


@dataclass(frozen=True)
class Profile:
    """Rates for each second, of which only the ratios matter to a plan, and the sizes that suit the network."""

    flops: float
    half_flops: float
    bytes: float
    draws: float
    ops: float
    host: float  # Bytes copied to or from the host's memory.
    disk: float
    bucket: int  # The most bytes of small tensors that share a collective.
    window: int  # The bytes of gathers, and of reductions, to keep in flight.
    copy_window: int  # The same for copies to and from a tier.


# For one core, and for a data-centre GPU on PCIe 4 with an NVMe disk.
_CPU = Profile(
    flops=4e10,
    half_flops=4e10,
    bytes=1e10,
    draws=1e8,
    ops=1e5,
    host=1e10,
    disk=2e9,
    bucket=2**19,
    window=2**22,
    copy_window=2**23,
)
_GPU = Profile(
    flops=4e13,
    half_flops=4e14,
    bytes=2e12,
    draws=1e11,
    ops=1e5,
    host=2.5e10,
    disk=3e9,
    bucket=2**24,
    window=2**28,
    copy_window=2**29,
)
PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1, aten._grouped_mm: 0}  # Its left factor's place.


def profile_of(device: torch.device) -> Profile:
    return _CPU if device.type == "cpu" else _GPU


def _flops(op: BoundSymbol, sizes: Sizes) -> float:
    kind = kind_of(op)
    if op.sym in (chunked_loss.symbol, split_loss.symbol):  # The projection, and both its gradients.
        return 6 * math.prod(sizes.shape(op.args[1])) * sizes.shape(op.args[2])[1]
    results = math.prod(sizes.shape(op.flat_proxy_outs[0]))
    if kind in PRODUCTS and isinstance(left := op.args[PRODUCTS[kind]], Tensor):
        return 2 * results * sizes.shape(left)[-1]
    if kind is aten.convolution and isinstance(op.args[1], Tensor):
        return 2 * results * math.prod(sizes.shape(op.args[1])[1:])
    if "scaled_dot_product" in op.sym.name:
        return 4 * results * sizes.shape(op.args[1])[-2]
    is_known = kind is None or (op.sym.name.startswith("aten_") and "rnn" not in op.sym.name)
    return results * (1 if is_known else 2000)


def seconds(op: BoundSymbol, sizes: Sizes, profile: Profile | None = None) -> float:
    op, profile = pure_op(op), profile or profile_of(sizes.device)
    if not op.flat_proxy_outs or not isinstance(result := op.flat_proxy_outs[0], Tensor):
        return 1 / profile.ops
    written = sum(map(sizes.bytes, op.flat_proxy_outs))
    moved = written + sum(min(sizes.bytes(each), 4 * written) for each in op.flat_proxy_args)
    rate = profile.half_flops if result.torch_dtype.itemsize < 4 else profile.flops
    drawing = math.prod(sizes.shape(result)) / profile.draws if rng.draws(op) else 0
    return 1 / profile.ops + _flops(op, sizes) / rate + moved / profile.bytes + drawing


def copy_seconds(size: int, tier: Tier | None, device: torch.device) -> float:
    """There and back, as if none of it were hidden behind computation."""
    profile = profile_of(device)
    return 2 * (10 / profile.ops + size / (profile.disk if tier is None or tier.is_disk else profile.host))


def computes(op: BoundSymbol) -> bool:
    """Unlike a view, or a step in moving a tensor."""
    if op.sym in (buckets.pack_shards.symbol, buckets.unpack_weights.symbol) or Tag.TRANSIENT in op.tags:
        return False
    return Tag.OVERWRITES in op.tags or not op.tags & {Tag.VIEW, Tag.ASYNC, Tag.WAIT, Tag.EFFECT}
