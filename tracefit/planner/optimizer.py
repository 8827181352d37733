"""The memory and the work of an optimizer, found by running it on a scale model of the parameters."""

import functools
from collections.abc import Callable, Sequence

import torch

from tracefit.compat.functional import without_callers_hooks
from tracefit.errors import TracefitError
from tracefit.executors.meter import Meter
from tracefit.executors.updates import OptimizerCost
from tracefit.integrations import quantized

MakeOptimizer = Callable[..., torch.optim.Optimizer]
Shard = tuple[int, int, torch.dtype]  # Its elements, dimensions and dtype.
_ELEMENTS = 2**16
_OPERAND_LAUNCHES = 0.1
_LOW_BIT_LAUNCHES = 5  # For each parameter.


@functools.lru_cache(maxsize=512)
def optimizer_cost(make: MakeOptimizer, shards: Sequence[Shard], device_type: str) -> OptimizerCost:
    """Measure the cost of an optimizer's step for these shards, by running it on small CPU tensors and scaling up."""
    if not shards:
        return OptimizerCost()
    scale = max(1, -(-sum(count for count, _, _ in shards) // _ELEMENTS))
    small = {count: index + 2 + count // scale for index, count in enumerate(sorted({each[0] for each in shards}))}
    full = {size: count for count, size in small.items()}  # A tensor's size tells which parameter it is like.

    def full_size(tensor: torch.Tensor) -> int:
        size = tensor.itemsize * full.get(tensor.numel(), tensor.numel() * scale if tensor.dim() else 1)
        return size if device_type == "cpu" else -(-size // 512) * 512

    try:
        with without_callers_hooks(), torch.inference_mode(False), torch.device("cpu"), torch.random.fork_rng([]):
            parameters = [torch.ones(small[count], *[1] * (dims - 1), dtype=dtype) for count, dims, dtype in shards]
            for parameter in parameters:
                parameter.requires_grad_().grad = torch.ones_like(parameter)
            with Meter(full_size) as meter:
                if quantized.is_low_bit(optimizer := make(parameters)):
                    state, scratch = quantized.cost_of(optimizer, shards, device_type == "cpu")
                    moved = 2 * state + 3 * sum(count * dtype.itemsize for count, _, dtype in shards)
                    return OptimizerCost(state, scratch, moved, _LOW_BIT_LAUNCHES * len(shards))
                for group in optimizer.param_groups:  # On a GPU, torch defaults to foreach.
                    if device_type != "cpu" and group.get("foreach", False) is None and not group.get("fused"):
                        group["foreach"] = True
                optimizer.step()
                meter.moved = meter.ops = meter.operands = 0
                optimizer.step()
            launches = meter.ops + _OPERAND_LAUNCHES * meter.operands
            return OptimizerCost(meter.now, meter.peak - meter.now, meter.moved, launches)
    except Exception as error:  # It is the user's code.
        raise TracefitError(
            f"Planning cannot try out the optimizer ({type(error).__name__}: {error}). Pass a class, or a function of "
            "the parameters such as functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)."
        ) from error
