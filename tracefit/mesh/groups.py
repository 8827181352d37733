"""Starting, making and closing process groups, and choosing each rank's device."""

import contextlib
import os
import weakref
from collections.abc import Collection, Iterable, Iterator

import torch
import torch.distributed as dist

from tracefit.compat import collectives
from tracefit.errors import TracefitError

_LOCAL_RANKS = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
_INTERFACE = (
    "If they are on several hosts, gloo may have picked an interface that the others cannot reach. Set "
    "GLOO_SOCKET_IFNAME, and NCCL_SOCKET_IFNAME, to one that they share; `ip addr` lists them."
)
_in_use: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


class LostContact(TracefitError):
    """The error for a rank that cannot reach the others. The groups have been closed, so no rank can go on."""


def use(groups: Iterable[dist.ProcessGroup]) -> None:
    """Register process groups as in use, so that `close_all` closes them."""
    _in_use.update(groups)


def close_all() -> None:
    """Disconnect every process group in use, since other ranks may be waiting for this one in any of them."""
    collectives.disconnect([*_in_use])
    _in_use.clear()


@contextlib.contextmanager
def lost_contact() -> Iterator[None]:
    """Wrap a call of a backend: if it raises a `RuntimeError`, close all groups and raise `LostContact`.

    Out-of-memory errors and tracefit's own errors pass through.
    """
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError | TracefitError):
            raise
        close_all()
        raise LostContact(
            f"Rank {dist.get_rank()} lost contact with another rank, which has died, is cut off, or has stopped "
            "calling the model. The cause is in that rank's output. If it has simply finished: every rank must take "
            f"part in saving or gathering shards, as in tracefit.full_state_dict(model). ({error})"
        ) from error


@contextlib.contextmanager
def closing_on_error(has_others: bool = True, kind: type[BaseException] = BaseException) -> Iterator[None]:
    """Close all groups if the block raises a `kind` of error, so that no other rank waits for this one.

    It wraps collectives that a rank which fails cannot finish. It does nothing unless the rank `has_others`.
    """
    try:
        yield
    except kind as error:
        if has_others and _in_use:
            close_all()
            error.add_note(
                f"Rank {dist.get_rank()} could not finish its collectives, and has closed its process groups so that "
                "no other rank waits for it. Start the job again."
            )
        raise


@contextlib.contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        close_all()
        raise LostContact(f"The ranks cannot connect to each other. {_INTERFACE} ({error})") from error


def new_group(members: Iterable[int], like: dist.ProcessGroup, backend: str | None = None) -> dist.ProcessGroup:
    """Make a process group of these global ranks. Only its members call this.

    The group has the longer of the timeouts of `like` and of the default group.
    """
    timeout = max(map(collectives.timeout_of, (like, dist.group.WORLD)))
    with _connecting():
        return collectives.new_group_of_members([*members], backend, timeout)


def take_cpu_tensors(group: dist.ProcessGroup) -> None:
    """Give a gloo backend to a group that was started with NCCL alone. All its members call this."""
    if not collectives.takes_cpu_tensors(group):
        collectives.add_cpu_backend(group, new_group(dist.get_process_group_ranks(group), group, "gloo"))


def connect(group: dist.ProcessGroup, device: torch.device) -> None:
    """Run each kind of collective once, since NCCL allocates its buffers for one only when it first runs."""
    whole = torch.zeros(group.size(), device=device)
    part, received = whole.new_zeros(1), torch.empty_like(whole)
    with _connecting():
        dist.all_reduce(whole, group=group)
        collectives.all_gather_single(whole, part, group=group)
        collectives.reduce_scatter_single(part, whole, group=group)
        dist.all_to_all_single(received, whole, group=group)
        torch.cuda.synchronize(device)


def is_launched() -> bool:
    """Whether this process is a rank of a distributed job: it has a process group, or a launcher's variables."""
    if not dist.is_available():
        return False
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", "1")) > 1:
        return True
    return _slurm_tasks() > 1 and "MASTER_ADDR" in os.environ


def has_unconnected_world(connected: Collection[dist.ProcessGroup]) -> bool:
    """Whether there are other ranks, and the default group, which DDP and trainers use, may still take memory."""
    return is_launched() and not (
        dist.is_initialized() and (dist.get_world_size() == 1 or dist.group.WORLD in connected)
    )


def _slurm_tasks() -> int:
    return 1 if "WORLD_SIZE" in os.environ else int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))


def check_tasks_are_ranks() -> None:
    """Raise if srun has started several tasks. It is called where they have not been set up as ranks."""
    if (count := _slurm_tasks()) > 1:
        raise TracefitError(
            f"srun has started {count} tasks, and each would hold and train a whole model of its own. To make ranks of "
            "them, set MASTER_ADDR and MASTER_PORT, or call torch.distributed.init_process_group first. If they are "
            "meant to train apart, leave out FSDP and the other transforms that take a mesh."
        )


def local_device() -> torch.device:
    """The device for this rank, which is the CPU if there is no GPU.

    Otherwise it is the GPU that the user has chosen, or else the one whose index is the local rank.
    """
    if not torch.cuda.is_available():
        return torch.device("cpu")
    bound = getattr(dist.group.WORLD, "bound_device_id", None) if dist.is_initialized() else None
    if (chosen := torch.cuda.current_device()) or bound is not None:
        return bound or torch.device("cuda", chosen)
    count = torch.cuda.device_count()
    if count == 1 and "CUDA_VISIBLE_DEVICES" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        return torch.device("cuda", 0)  # The launcher has given each rank its own.
    otherwise = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))
    index = next((int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ), otherwise % count)
    if index >= count:
        raise TracefitError(
            f"Local rank {index} has no GPU: this machine has {count}. "
            "Start fewer ranks, or hide the GPUs with CUDA_VISIBLE_DEVICES= to run on the CPU."
        )
    return torch.device("cuda", index)


def start_process_group(device: torch.device) -> None:
    """Make a GPU `device` current, and start the default process group unless that has been done.

    The rank and the world size come from the environment variables of torchrun or Slurm.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized():
        return
    backend = dist.get_default_backend_for_device(device)
    rank, count = (int(os.environ["SLURM_PROCID"]), tasks) if (tasks := _slurm_tasks()) > 1 else (-1, -1)
    try:
        with _connecting():
            dist.init_process_group(backend, rank=rank, world_size=count)
    except ValueError as error:
        raise TracefitError(
            f"Several ranks were launched, but no process group could be started: {error}. Launch them with torchrun."
        ) from error
