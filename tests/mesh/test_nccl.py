"""What NCCL's groups take of a GPU, and how they are closed."""

import threading
import types

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.models import batch, build
from tests.parity import backward_on, jit
from tests.ranks import on_ranks
from tracefit import FSDP, Fit, TensorParallel
from tracefit.compat import collectives
from tracefit.compat.jitted import runner_of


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
    mesh = init_device_mesh("cuda", (2,))
    transforms = [FSDP(mesh), Fit()]
    budgets, free = [], []
    for own in transforms, [TensorParallel(dist.DeviceMesh.from_group(dist.new_group([0, 1]), "cuda")), Fit()]:
        budgets.append(runner_of(jitted := jit(build("llama").cuda(), *own)).compiler.budget)
        free.append(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved())
    backward_on({name: each.cuda() for name, each in batch("llama").items()})(jitted)
    assert free[0] - free[1] > 2**26  # The second model's group has its buffers before its first step.
    assert budgets[0] - budgets[1] >= 0.9 * (free[0] - free[1])
