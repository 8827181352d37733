"""Works around `torch.distributed`: gloo's no-op `abort`, mismatched group names, and private group internals."""

import contextlib
import hashlib
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import numpy
import torch
import torch.distributed as dist

from tracefit.compat.functional import without_callers_hooks
from tracefit.patching import replaced

_made: Counter[Any] = Counter()

# torch 2.13 renamed these, and warns about the old names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def await_release(tensors: Sequence[Any]) -> None:
    """Wait briefly until gloo's thread has dropped `tensors`, which would otherwise add to the peak memory.

    gloo reports a collective as done just before it drops them.
    """
    for _ in range(200):
        if all(tensor._use_count() == 1 for tensor in tensors):
            return
        time.sleep(1e-5)


def disconnect(groups: Sequence[Any]) -> None:
    """Close the connections of `groups`, so that no other rank keeps waiting in their collectives."""
    backends = {}
    for group in groups:
        with contextlib.suppress(RuntimeError, ValueError):  # It has been destroyed.
            backends[group] = [group._get_backend(device).name() for device in group._device_types]
    for group in (each for each, names in backends.items() if "gloo" in names):
        _disconnect_gloo(group)
    _abort_together([each for each, names in backends.items() if "nccl" in names])


def _disconnect_gloo(group: Any) -> None:
    """Close a gloo group's connections by letting a receive time out, since gloo's `abort` does nothing."""
    for peer in {*range(group.size())} - {group.rank()}:
        with contextlib.suppress(RuntimeError), without_callers_hooks():
            group.recv([torch.from_numpy(numpy.empty(1))], peer, 0xDEAD).wait(timedelta(milliseconds=1))


def _abort_together(groups: Sequence[Any]) -> None:
    """Abort NCCL groups concurrently.

    Each abort waits for the device, where a kernel of another group may be waiting for that group's abort.
    """
    with ThreadPoolExecutor(max(1, len(groups))) as threads:  # A group that has failed already may raise here.
        for group in groups:
            threads.submit(group.abort)


def takes_cpu_tensors(group: Any) -> bool:
    """Whether the process group has a backend for CPU tensors."""
    return any(device.type == "cpu" for device in group._device_types)


def add_cpu_backend(group: Any, gloo: Any) -> None:
    """Give `group` the CPU backend of `gloo`, a group of the same ranks, as "cpu:gloo,cuda:nccl" would have."""
    cpu = torch.device("cpu")
    group._register_backend(cpu, dist.ProcessGroup.BackendType.GLOO, gloo._get_backend(cpu))


def timeout_of(group: Any) -> timedelta:
    """Return the longest timeout among the backends of a process group."""
    return max(group._get_backend(device).options._timeout for device in group._device_types)


def new_group_of_members(members: list[int], backend: str | None, timeout: timedelta) -> Any:
    """Create a process group in which only `members` take part, under a name that all of them agree on.

    torch names such a group by the number of groups that a rank already has, so ranks that differ in that never
    connect.
    """
    _made[key := (*members, backend)] += 1
    name = hashlib.sha1(f"tracefit {key} {_made[key]}".encode(), usedforsecurity=False).hexdigest()
    with replaced(dist.distributed_c10d, "_process_group_name", lambda *args, **kwargs: name):
        return dist.new_group(members, timeout, backend, use_local_synchronization=True)
