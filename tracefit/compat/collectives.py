"""torch.distributed's collectives."""

import time
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

# torch 2.13 renamed these, and warns about the old names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def await_release(tensors: Sequence[Any]) -> None:
    """gloo's thread reports a collective done just before it lets go of the tensors. That would show in the peak."""
    for _ in range(200):
        if all(tensor._use_count() == 1 for tensor in tensors):
            return
        time.sleep(1e-5)
