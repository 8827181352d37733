"""What an op's rules are made of, and the rules of an op that only reads its inputs and writes its results."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import Any, NamedTuple

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.errors import TracefitError
from tracefit.executors.rules.device import Device
from tracefit.ir import Size, Tensor


class Sizes:
    """The values of a trace's symbolic sizes in one call, and the profile of the device that it runs on.

    Only tensors on that device count as having bytes.
    """

    def __init__(self, symbols: Mapping[str, int], profile: Device) -> None:
        self.symbols, self.profile, self.is_cpu = symbols, profile, profile.type == "cpu"
        self.rounded = profile.rounded
        self._values: dict[Size, int] = {}
        self._extended: dict[tuple[str, int], Sizes] = {}

    def beside(self, symbol: str, value: int) -> "Sizes":
        """These sizes with one more symbol, such as a tile's length."""
        if (symbol, value) not in self._extended:
            self._extended[symbol, value] = Sizes({**self.symbols, symbol: value}, self.profile)
        return self._extended[symbol, value]

    def shape(self, tensor: Tensor) -> list[int]:
        """The tensor's sizes in this call, as numbers."""
        return [*map(self.value, tensor.sizes)]

    def elements(self, tensor: Tensor) -> int:
        """The tensor's number of elements in this call."""
        return math.prod(self.shape(tensor))

    def bytes(self, value: Any) -> int:
        """The bytes that the allocator takes for a tensor in this call. Other values and devices count for 0."""
        if not isinstance(value, Tensor) or value.torch_device.type != self.profile.type:
            return 0
        return self.rounded(self.elements(value) * value.torch_dtype.itemsize)

    def knows(self, tensor: Tensor) -> bool:
        """Whether all of the tensor's sizes have values. One that depends on data, and has no bound, has none."""
        return all(each.name in self.symbols for size in tensor.sizes for each in getattr(size, "free_symbols", ()))

    def value(self, size: Any) -> int:
        """The number that a size has in this call. It raises if the size depends on data and has no bound."""
        if isinstance(size, int):
            return size
        if size not in self._values:
            if any(each.name not in self.symbols for each in size.free_symbols):
                raise TracefitError(
                    "The model makes a tensor whose size depends on data and has no known bound, so its peak cannot be "
                    "predicted. Bound that size with torch._check, or use Rematerialize without Fit."
                )
            self._values[size] = max(0, int(size.subs({each: self.symbols[each.name] for each in size.free_symbols})))
        return self._values[size]


class Time(NamedTuple):
    """The seconds that an op keeps the device busy, and those that the host takes to start it.

    On a CPU the host is the device, so a kernel's whole time counts as `device`.
    """

    device: float
    host: float

    @property
    def seconds(self) -> float:
        """The wall time, which is the longer of the two, since the device and the host work at once."""
        return max(self)

    def then(self, other: "Time", times: float = 1) -> "Time":
        """This time plus `times` runs of `other`."""
        return Time(self.device + times * other.device, self.host + times * other.host)


def kernel_time(profile: Device, moved: float, computing: float = 0, launches: float = 1) -> Time:
    """The time of a kernel that reads and writes `moved` bytes, and computes for `computing` seconds.

    A GPU does both at once, and a CPU one after the other.
    """
    host, moving = launches / profile.launches, moved / profile.memory_bandwidth
    if profile.type == "cpu":
        return Time(host + moving + computing, 0)
    return Time(profile.latency + max(moving, computing), host)


def rate_for(dtype: torch.dtype, profile: Device) -> float:
    """The device's matmul rate for this dtype, in FLOP/s."""
    return {1: profile.float8_flops or profile.half_flops, 2: profile.half_flops}.get(dtype.itemsize, profile.flops)


def tensors_of(op: BoundSymbol) -> list[Tensor]:
    """The op's tensor inputs, in the order of its flattened arguments."""
    return [each for each in op.flat_proxy_args if isinstance(each, Tensor)]


def moved_bytes(op: BoundSymbol, sizes: Sizes) -> int:
    """The number of bytes that the op moves if it reads each input once and writes each result once."""
    return sum(map(stored_bytes(sizes), (*op.flat_proxy_args, *op.flat_proxy_outs)))


def stored_bytes(sizes: Sizes) -> Callable[[Any], int]:
    """A function that gives a value's bytes without its broadcast dimensions, since those are read only once."""

    def count(value: Any) -> int:
        if not (size := sizes.bytes(value)) or 0 not in value.strides:
            return size
        return size // math.prod(x for x, stride in zip(sizes.shape(value), value.strides, strict=True) if not stride)

    return count


def plain_time(op: BoundSymbol, sizes: Sizes) -> Time:
    """The default time rule: one kernel that is bound by memory bandwidth."""
    return kernel_time(sizes.profile, moved_bytes(op, sizes))


def no_bytes(op: BoundSymbol, sizes: Sizes) -> int:
    """The default scratch rule: the kernel allocates nothing beside its results."""
    return 0


def two_temporaries(op: BoundSymbol, sizes: Sizes) -> int:
    """The scratch rule for a kernel that nobody has measured: twice the bytes of the op's largest tensor."""
    tensors = tensors_of(op)
    return 2 * max(map(sizes.bytes, (*tensors, *op.flat_proxy_outs))) if tensors else 0


def declared_bytes(op: BoundSymbol, result: Tensor, sizes: Sizes) -> int:
    """The default rule for a result's bytes: as many as its sizes in the trace say."""
    return sizes.bytes(result)


class Footprint(NamedTuple):
    """The memory of an asynchronous op from its start until it is awaited.

    It has the bytes of the `result`, the bytes of the buffers `beside` it, and whether the op keeps its input alive.
    """

    result: int | None  # None if the result is the input itself.
    beside: int = 0
    holds_input: bool = False


class Fusion(Enum):
    """The kind of a fusible op, by which elements of its inputs each element of its result depends on."""

    VIEW = "gives other indices to the same elements"
    ELEMENTWISE = "computes each element from those at the same place"
    MOVING = "copies elements to other places"
    ROWWISE = "computes each element from its row"
    REDUCING = "sums over dimensions"


class Trait(Flag):
    """What passes need to know of an op beside its costs."""

    RESHAPE = auto()  # It gives its input's elements, in their order.
    SIZED = auto()  # Its second argument has the result's sizes.
    METADATA_ONLY = auto()  # It reads only the sizes, strides and dtype of its first argument.
    STRIDED = auto()  # It reads memory by strides and offsets.
    ATTENTION = auto()
    DISCONTINUOUS = auto()  # A tiny change of its input can change its result by much.
    INERT_INTEGERS = auto()  # Its integer results do not depend on its inputs.
    FRESH = auto()  # Its result has a storage of its own in any case.
    LINEAR = auto()  # Its result is zero if its first argument is.
    BILINEAR = auto()  # Its result is zero if either argument is.
    SUM = auto()  # Its result is zero if both arguments are.
    TAKES_NONE = auto()  # It accepts None in the place of a gradient that is absent.
    UNTILED = auto()  # Tiles would only slow it down: it has its own loop, or each tile would make a whole table.
    SCALE = auto()  # It is saved, never recomputed: a cast and its matmul must see the very same scale.
    SCALED_CAST = auto()  # It copies its first argument into float8. The others are scales.


Factors = tuple[Hashable, ...]


class ShardingRule(NamedTuple):
    """Which dimensions of an op's tensors go together. Each dimension has a factor, like the letters of an einsum.

    The op can run on any shard of a factor, taken from each operand that has it. A result that lacks the factor is
    then a partial sum. A dimension whose factor is None cannot be sharded. The one rule serves tensor parallelism,
    context parallelism and tiles.
    """

    operands: Sequence[Factors]
    results: Sequence[Factors | None]  # None for one that is the same on every shard.
    is_matmul: bool = False
    addends: int = 0  # This many of the first operands are added to the result, as a bias is.


@dataclass(frozen=True)
class Rules:
    """What passes and the planner know of an op: its time, its memory, how it fuses, and how it is sharded.

    `scratch` gives the bytes that its kernel allocates and frees before it returns. Without a `fusion` an op is never
    fused, and without a `sharding` rule it runs on whole tensors.
    """

    time: Callable[[BoundSymbol, Sizes], Time] = plain_time
    scratch: Callable[[BoundSymbol, Sizes], int] = no_bytes
    result_bytes: Callable[[BoundSymbol, Tensor, Sizes], int] = declared_bytes
    fusion: Fusion | None = None
    sharding: Callable[[BoundSymbol], ShardingRule | None] | None = None
    traits: Trait = Trait(0)  # noqa: RUF009
    has_workspace: bool = False  # It calls a matmul library, such as cuBLAS, which keeps a workspace.
    footprint: Callable[[BoundSymbol, Sizes, int], Footprint] | None = None  # Of an async op, given its input's bytes.
    trips: int = 1  # How many times a collective's tensor travels around the ring of ranks.

    def but(self, trait: Trait | None = None, **changes: Any) -> "Rules":
        """A copy of these rules with one more trait, or with other values for some fields."""
        return dataclasses.replace(self, traits=self.traits | (trait or self.traits), **changes)

    def through(self, original: Callable[[BoundSymbol], BoundSymbol]) -> "Rules":
        """The cost rules for an op that runs the kernel of `original(op)`. They have no fusion, sharding or traits."""
        time, scratch = (lambda op, sizes: self.time(original(op), sizes)), lambda op, x: self.scratch(original(op), x)
        return Rules(time, scratch, self.result_bytes, has_workspace=self.has_workspace)


_PLAIN = Rules()


def rules_of(op: BoundSymbol) -> Rules:
    """The rules of the op's symbol, or the default rules if it has none, as Thunder's own symbols do not."""
    return getattr(op.sym, "rules", _PLAIN)


def has(op: BoundSymbol, traits: Trait) -> bool:
    """Whether the op has any of these traits."""
    return bool(rules_of(op).traits & traits)


def overload_of(op: BoundSymbol) -> Any:
    """The torch overload that the op runs, such as `aten.add.Tensor`, or None if it is not one of torch's."""
    return getattr(op.sym, "overload", None)


def kind_of(op: BoundSymbol) -> Any:
    """The op's overload packet, such as `aten.add` for any overload of that, or None if it is not one of torch's."""
    return getattr(overload_of(op), "overloadpacket", None)


def name_of(op: BoundSymbol) -> str:
    """The op's short name for a message, such as "add"."""
    return str(getattr(kind_of(op), "__name__", op.sym.name))


def arguments_of(op: BoundSymbol) -> dict[str, Any]:
    """The arguments of an aten op by their names, defaults included."""
    defaults = {each.name: each.default_value for each in overload_of(op)._schema.arguments}
    return defaults | dict(zip(defaults, op.args, strict=False)) | op.kwargs
