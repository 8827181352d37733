"""How much of the host's memory this process can count on."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

_RANKS_ON_HOST = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_TASKS_PER_NODE")


def ranks_on_host() -> int | None:
    """The number of ranks on this host, from the launcher's environment variables, or None if they do not say."""
    counts = (re.match(r"[1-9]\d*", os.environ.get(name, "")) for name in _RANKS_ON_HOST)
    return next((int(each[0]) for each in counts if each), None)


def default_limit(root: Path = Path("/")) -> int:
    """The bytes that a rank may pin by default: its share of a quarter of the host's or the container's memory.

    The limit is low because pinned pages cannot be reclaimed.
    """
    memory = min([psutil.virtual_memory().total, *_container_limits(root)])
    return memory // 4 // (ranks_on_host() or max(1, torch.cuda.device_count()))


def free_bytes() -> int:
    """This rank's share, in bytes, of the host's or the container's memory that is not in use now."""
    ranks, own = ranks_on_host() or 1, psutil.Process().memory_info().rss
    shares = (limit // ranks - own for limit in _container_limits(Path("/")))
    return max(0, min([psutil.virtual_memory().available // ranks, *shares]))


def _container_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and of its ancestors, in cgroup v1 or v2."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            base, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            for group in (own := Path(path.lstrip("/")), *own.parents):
                with contextlib.suppress(OSError, ValueError):  # It is not mounted here, or says "max".
                    yield int((root / "sys/fs/cgroup" / base / group / name).read_text())
