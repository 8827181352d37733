"""torch.distributed's collectives."""

import contextlib
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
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


def disconnect(group: Any) -> None:
    """gloo's `abort` does nothing, but a receive that times out closes all of the group's connections."""
    with contextlib.suppress(RuntimeError, ValueError):  # The group has been destroyed.
        for peer in range(group.size()) if "gloo" in dist.get_backend_config(group) else ():
            if peer != group.rank():
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, 0xDEAD).wait(timedelta(milliseconds=1))
