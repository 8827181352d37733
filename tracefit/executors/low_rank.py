"""The op that adds a grouped matmul of few features to a tensor, as the second half of an adapter on experts does.

Such a matmul is bound by memory, so on a GPU one kernel does both, and the product is never stored.
"""

import importlib.util

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors import grouped
from tracefit.executors.rules import sharding
from tracefit.executors.rules.base import Rules, Sizes, Time, moved_bytes
from tracefit.executors.rules.matmul import matmul_time
from tracefit.executors.symbols import Operator

_MOST_RANK = 128
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def _is_fused(device_type: str, dtype: torch.dtype, rank: int) -> bool:
    return _HAS_TRITON and device_type == "cuda" and dtype.itemsize == 2 and rank <= _MOST_RANK


def _add_product(
    base: torch.Tensor, rows: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor, *, alpha: float
) -> torch.Tensor:
    if not (_is_fused(base.device.type, base.dtype, rows.size(1)) and base.numel()):
        product = grouped.multiply(rows, stack, ends)
        return torch.add(base, product, alpha=alpha, out=product)
    from tracefit.executors.low_rank_kernel import add_product

    return add_product(base.contiguous(), rows.contiguous(), stack.contiguous(), ends.contiguous(), alpha)


def _time(op: BoundSymbol, sizes: Sizes) -> Time:
    rank, dtype = op.args[1].shape[1], op.output.torch_dtype
    moved = moved_bytes(op, sizes) + 2 * sizes.bytes(op.output) * (not _is_fused(sizes.profile.type, dtype, rank))
    return matmul_time(sizes.profile, 2 * sizes.elements(op.output) * rank, moved, dtype)


def _scratch(op: BoundSymbol, sizes: Sizes) -> int:
    (rows, _), (groups, rank, width) = sizes.shape(op.output), sizes.shape(op.args[2])
    copies = sum(sizes.bytes(each) for each in op.args[:3] if not each.is_contiguous())
    return copies + grouped.scratch_for(rows, (groups, rank, width), op.output.torch_dtype, sizes)


grouped_addmm = Operator(
    "grouped_addmm",
    _add_product,
    rules=Rules(_time, _scratch, sharding=sharding.matmul("mk,_kn,e->mn"), has_workspace=True),
)
