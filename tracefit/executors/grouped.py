"""The ops that let a grouped matmul run on a range of its rows."""

import torch

from tracefit.executors.symbols import Operator
from tracefit.ir import Tag


def _zero_empty_groups(term: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Zero, in place, the result of each group that has no rows.

    Most groups have no row in the range, and some GPUs' grouped kernels leave the sum over no rows unwritten.
    """
    is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
    return term.masked_fill_(is_empty.view(-1, *[1] * (term.ndim - 1)), 0)


ends_within = Operator("ends_within_rows", lambda ends, start, rows: (ends - start).clamp_(0, rows))
zero_empty_groups = Operator("zero_empty_groups", _zero_empty_groups, [Tag.VIEW, Tag.OVERWRITES])
