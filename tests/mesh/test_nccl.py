"""What NCCL's groups take of a GPU, and how they are closed."""

import threading
import types

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tests.models import mlp
from tests.parity import jit
from tests.ranks import on_ranks
from tracefit import FSDP, Fit
from tracefit.compat import collectives
from tracefit.runtime.jitted import runner_of


def test_groups_are_aborted_together():
    """Each abort returns only once all have begun, as NCCL's may."""
    all_begun, aborted = threading.Barrier(3, timeout=5), []

    class Group:
        _device_types = (torch.device("cuda"),)

        def _get_backend(self, device):
            return types.SimpleNamespace(name=lambda: "nccl")

        def abort(self):
            aborted.append(all_begun.wait())

    collectives.disconnect([Group() for _ in range(3)])
    assert len(aborted) == 3


@pytest.mark.cuda
@pytest.mark.hollow
@on_ranks(2, on_gpu=True)
def test_the_whole_devices_budget_leaves_out_what_each_group_takes():
    dist.init_process_group("nccl")
    budgets, free = [], []
    for group in dist.group.WORLD, dist.new_group([0, 1]):
        jitted = jit(mlp().cuda(), FSDP(DeviceMesh.from_group(group, "cuda")), Fit())
        budgets.append(runner_of(jitted).compiler.budget)
        free.append(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved())
    assert free[0] - free[1] > 2**26  # The second model's group has its buffers before its first step.
    assert budgets[0] - budgets[1] >= 0.9 * (free[0] - free[1])
