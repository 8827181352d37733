"""The base class of the backends that turn a region into one op, and the time and memory that a fused op takes."""

import abc
from collections.abc import Hashable, Iterable, Sequence

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors.costs import peak_bytes
from tracefit.executors.rules.base import (
    Fusion,
    Sizes,
    Time,
    Trait,
    has,
    kernel_time,
    rules_of,
    stored_bytes,
    tensors_of,
)
from tracefit.executors.symbols import Operator
from tracefit.ir import Region, Tag, Tensor, Value, must_run, tag_of
from tracefit.trees import leaves_in

_LAUNCHES = 1.5  # The host's cost of each of a region's kernels, in launches.
_MOST_PARTS = 8  # The most inputs of a concatenation. When it is fused, each element tries them all.
_EFFICIENCY = 0.9  # A fused kernel's bandwidth as a share of a plain copy's.


class Fuser(abc.ABC):
    """A backend that compiles regions of ops into kernels: Inductor, or Thunder's executors.

    Regions that differ only in their names share a kernel, so a model's repeated blocks are compiled once.
    """

    least_ops = 2
    keeps_in_registers = False  # Then a region holds only its inputs and results, and can write one over the other.

    def __init__(self) -> None:
        self._operators: dict[Hashable, Operator] = {}

    def takes(self, op: BoundSymbol) -> bool:
        """Whether `op` may be part of a fused region."""
        fusion, results = rules_of(op).fusion, op.flat_proxy_outs
        if fusion is None or (fusion is Fusion.VIEW) != (Tag.VIEW in op.tags) or must_run(op) or Tag.EXACT in op.tags:
            return False
        if len(op.flat_proxy_args) > _MOST_PARTS and fusion is Fusion.MOVING:
            return False
        if leaves_in(torch.Tensor, (op.args, op.kwargs)):
            return False
        takes_float8 = fusion is Fusion.VIEW or has(op, Trait.SCALE | Trait.SCALED_CAST)
        return all(_can_hold(each, results[0].torch_device, takes_float8) for each in (*op.flat_proxy_args, *results))

    def bind(self, region: Region, tags: Iterable[object]) -> BoundSymbol:
        """The one op that runs `region`. It has these tags, and the region itself as a further tag."""
        if region.signature not in self._operators:
            self._operators[region.signature] = self._define(region, len(self._operators))
        args = *region.symbols, *region.inputs
        return self._operators[region.signature].bind(args, tuple(region.outputs), {*tags, region})

    def prepare(self, traces: Iterable[tuple[Sequence[BoundSymbol], Sizes]]) -> bool:
        """Compile the regions among these ops in parallel. Return whether one needs more bytes than was assumed."""
        return False

    @abc.abstractmethod
    def _define(self, region: Region, number: int) -> Operator: ...


def _can_hold(value: Tensor | Value, device: torch.device, takes_float8: bool) -> bool:
    """Whether a region on `device` can take or return this value.

    A size that depends on data is refused, because it has no example to compile for.
    """
    if not isinstance(value, Tensor):
        size = value.expression
        return size is not None and bool(size.is_integer) and all(x.name.startswith("s") for x in size.free_symbols)
    dtype = value.torch_dtype
    is_plain = not dtype.is_complex and (takes_float8 or dtype.itemsize > 1 or not dtype.is_floating_point)
    return is_plain and value.torch_device == device and 0 not in value.shape


def region_of(op: BoundSymbol) -> Region:
    """The region that a fused op runs."""
    region = tag_of(op, Region)
    assert region is not None
    return region


def fused_time(op: BoundSymbol, sizes: Sizes) -> Time:
    """The estimated time of a fused op, from the bytes that it reads and writes.

    Each input is read once. A sum down the columns takes two more kernels, and reads the two largest inputs again.
    """
    region, size = region_of(op), stored_bytes(sizes)
    down_columns = any(rules_of(each).fusion is Fusion.REDUCING and _keeps_last(each) for each in region.ops)
    read = sorted(map(size, region.inputs))
    moved = sum(read) + sum(map(size, region.outputs)) + down_columns * sum(read[-2:])
    kernels = len({sizes.elements(each) for each in region.outputs} if not down_columns else range(3))
    return kernel_time(sizes.profile, moved / _EFFICIENCY, launches=_LAUNCHES * kernels)


def _keeps_last(op: BoundSymbol) -> bool:
    return op.output.ndim > 0 and op.output.sizes[-1] == tensors_of(op)[0].sizes[-1] != 1


def unfused_bytes(region: Region, sizes: Sizes) -> int:
    """The bytes that a region's ops need, beside its newly allocated results, when they run one by one."""
    return peak_bytes(region.ops, region.outputs, sizes) - new_bytes(region, sizes)


def new_bytes(region: Region, sizes: Sizes) -> int:
    """The bytes of the region's results, apart from those that are written over an input."""
    return sum(sizes.bytes(each) for at, each in enumerate(region.outputs) if at not in dict(region.overwrites))
