"""The memory and the work of an optimizer, found by running it on a scale model of the parameters."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from tracefit.compat import dtensor
from tracefit.compat.functional import without_callers_hooks
from tracefit.errors import TracefitError
from tracefit.executors.meter import Meter, is_matmul
from tracefit.executors.updates import OptimizerCost
from tracefit.integrations import quantized

MakeOptimizer = Callable[..., Any]  # Gives an optimizer for the parameters, or several.
_LARGEST_KEPT = 8  # A scale model keeps sizes up to this.
_OPERAND_LAUNCHES = 0.1
_LOW_BIT_LAUNCHES = 5  # For each parameter.


class Shard(NamedTuple):
    """This rank's part of a parameter: its shape and dtype, and the shape of the whole."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    whole: tuple[int, ...]

    @staticmethod
    def of(parameter: torch.Tensor) -> "Shard":
        """The shard that this rank has of a parameter, which may be all of it."""
        return Shard(tuple(dtensor.local(parameter).shape), parameter.dtype, tuple(parameter.shape))


@functools.lru_cache(maxsize=512)
def optimizer_cost(make: MakeOptimizer, shards: Sequence[Shard], device_type: str) -> OptimizerCost:
    """Measure the cost of an optimizer's step for these shards, by running it on small CPU tensors and scaling up.

    An optimizer that multiplies matrices, as Muon does, needs whole temporaries even on shards.
    """
    if not shards:
        return OptimizerCost()
    cost, multiplies = _measured(make, shards, device_type)
    if multiplies and any(each.shape != each.whole for each in shards):
        whole, _ = _measured(make, [each._replace(shape=each.whole) for each in shards], device_type)
        return cost._replace(scratch=whole.scratch)
    return cost


def _optimizers(make: MakeOptimizer, parameters: Sequence[torch.Tensor]) -> list[torch.optim.Optimizer]:
    """What `make` builds, which may be several optimizers. Beside Muon, which takes only matrices, AdamW is counted."""
    if getattr(make, "func", make) is torch.optim.Muon:
        parts = (
            (make, [x for x in parameters if x.dim() == 2]),
            (torch.optim.AdamW, [x for x in parameters if x.dim() != 2]),
        )
        return [kind(own) for kind, own in parts if own]
    made = make(parameters)
    return [*made.values()] if isinstance(made, dict) else [*made] if isinstance(made, list | tuple) else [made]


def _divided_by_size(
    make: MakeOptimizer, wholes: Sequence[tuple[int, ...]], parameters: Sequence[torch.Tensor]
) -> list[torch.optim.Optimizer] | None:
    """Optimizers of the scale model's `parameters`, if `make` divides them into groups, which it may do by size.

    It is shown meta tensors of the real shapes, and the scale model then takes their places.
    """
    if isinstance(kind := getattr(make, "func", make), type) and issubclass(kind, torch.optim.Optimizer):
        return None
    metas = [
        torch.empty(shape, dtype=each.dtype, device="meta", requires_grad=True)
        for shape, each in zip(wholes, parameters, strict=True)
    ]
    optimizers, small = _optimizers(make, metas), dict(zip(map(id, metas), parameters, strict=True))
    groups = [group for each in optimizers for group in each.param_groups]
    if len(groups) < 2 or any(each.state for each in optimizers):
        return None
    for group in groups:
        group["params"][:] = (small[id(each)] for each in group["params"])
    return optimizers


def _measured(make: MakeOptimizer, shards: Sequence[Shard], device_type: str) -> tuple[OptimizerCost, bool]:
    """The cost for these shards, and whether the step multiplies matrices.

    In the scale model each size is a small prime, in the same order. So a temporary's shape tells what it stands for.
    """
    tensors = [(each.shape, each.dtype) for each in shards]
    sizes = sorted({size for shape, _ in tensors for size in shape if size > _LARGEST_KEPT})
    primes = itertools.islice(sympy.primerange(_LARGEST_KEPT, 10**6), len(sizes))
    small = {size: size for size in range(_LARGEST_KEPT + 1)} | dict(zip(sizes, primes, strict=True))
    full, shapes = {own: size for size, own in small.items()}, [[small[x] for x in shape] for shape, _ in tensors]
    counts = {math.prod(own): math.prod(shape) for own, (shape, _) in zip(shapes, tensors, strict=True)}
    scale = sum(math.prod(shape) for shape, _ in tensors) / max(1, sum(map(math.prod, shapes)))

    def full_size(tensor: torch.Tensor) -> int:
        is_known = full.keys() >= {*tensor.shape}
        count = math.prod(full[x] for x in tensor.shape) if is_known else counts.get(tensor.numel())
        size = tensor.itemsize * (math.ceil(tensor.numel() * scale) if count is None else count)
        return size if device_type == "cpu" else -(-size // 512) * 512

    try:
        with without_callers_hooks(), torch.inference_mode(False), torch.device("cpu"), torch.random.fork_rng([]):
            parameters = [torch.ones(own, dtype=dtype) for own, (_, dtype) in zip(shapes, tensors, strict=True)]
            for parameter in parameters:
                parameter.requires_grad_().grad = torch.ones_like(parameter)
            divided = _divided_by_size(make, [each.whole for each in shards], parameters)
            with Meter(full_size, device_type == "cpu") as meter:
                optimizers = divided or _optimizers(make, parameters)
                if quantized.is_low_bit(optimizers[0]):
                    flat = [(math.prod(shape), len(shape), dtype) for shape, dtype in tensors]
                    state, scratch = quantized.cost_of(optimizers[0], flat, device_type == "cpu")
                    moved = 2 * state + 3 * sum(count * dtype.itemsize for count, _, dtype in flat)
                    return OptimizerCost(state, scratch, moved, _LOW_BIT_LAUNCHES * len(flat)), False
                for group in (group for each in optimizers for group in each.param_groups):
                    if device_type != "cpu" and group.get("foreach", False) is None and not group.get("fused"):
                        group["foreach"] = True  # torch's default on a GPU.
                for _ in range(2):
                    meter.moved = meter.ops = meter.operands = 0
                    for each in optimizers:
                        each.step()
            multiplies = any(map(is_matmul, meter.overloads))
            launches = meter.ops + _OPERAND_LAUNCHES * meter.operands
            return OptimizerCost(meter.now, meter.peak - meter.now, meter.moved, launches), multiplies
    except Exception as error:  # It is the user's code.
        raise TracefitError(
            f"Planning cannot try out the optimizer ({type(error).__name__}: {error}). Pass a class, or a function of "
            "the parameters such as functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)."
        ) from error
