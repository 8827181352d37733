"""A `DeviceMesh` without processes for dry runs, which torch can build only through private arguments."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh


class SimulatedGroup:
    """A placeholder for a process group, as seen by its first rank, with only the methods that the passes call."""

    def __init__(self, size: int) -> None:
        self._size = size

    def size(self) -> int:
        """Return the number of ranks in the simulated group."""
        return self._size

    def rank(self) -> int:
        """Return 0, since a dry run simulates the first rank."""
        return 0


class SimulatedMesh(DeviceMesh):
    """A dry run's mesh, as its first rank sees it."""

    def __init__(self, device_type: str, sizes: Mapping[str, int]) -> None:
        ranks = torch.arange(math.prod(sizes.values()), device="cpu").view(*sizes.values())
        super().__init__(device_type, ranks, mesh_dim_names=tuple(sizes), _init_backend=False, _rank=0)
        self._groups = [*map(SimulatedGroup, sizes.values())]

    def get_group(self, mesh_dim: Any = None) -> Any:
        return self._groups[mesh_dim or 0]

    def get_coordinate(self) -> Any:
        return (0,) * self.ndim
