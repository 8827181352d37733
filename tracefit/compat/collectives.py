"""torch.distributed's collectives."""

import contextlib
import hashlib
import time
from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy
import torch
import torch.distributed as dist

from tracefit.compat.functional import replaced, without_callers_hooks

_made: Counter[Any] = Counter()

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
    with contextlib.suppress(RuntimeError, ValueError), without_callers_hooks():  # The group has been destroyed.
        for peer in range(group.size()) if "gloo" in dist.get_backend_config(group) else ():
            if peer != group.rank():
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.from_numpy(numpy.empty(1))], peer, 0xDEAD).wait(timedelta(milliseconds=1))
    with contextlib.suppress(RuntimeError, ValueError):
        if "nccl" in dist.get_backend_config(group):
            group.abort()


def timeout_of(group: Any) -> timedelta:
    return max(group._get_backend(device).options._timeout for device in group._device_types)


def new_group_of_members(members: list[int], backend: str | None, timeout: timedelta) -> Any:
    """torch names such a group by how many a rank already has. If that differs between them, they never meet."""
    _made[key := (*members, backend)] += 1
    name = hashlib.sha1(f"tracefit {key} {_made[key]}".encode(), usedforsecurity=False).hexdigest()
    with replaced(dist.distributed_c10d, "_process_group_name", lambda *args, **kwargs: name):
        return dist.new_group(members, timeout, backend, use_local_synchronization=True)
