"""tracefit's groups beside the user's, under any launcher, and across hosts."""

import os
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import tracefit
from tests.models import Apply, mlp
from tests.parity import assert_ranks_train_alike, assert_same, jit, rows
from tests.ranks import on_ranks
from tracefit import FSDP, TensorParallel, TracefitError
from tracefit.compat.collectives import timeout_of
from tracefit.executors import collectives
from tracefit.mesh.groups import local_device
from tracefit.runtime import checksums
from tracefit.runtime.jitted import runner_of


def wide(step, rank):
    return rows(step, rank, 8)


@on_ranks(2, start_group=False, timeout=40)
def test_beside_a_subgroup_and_with_the_users_timeout():
    dist.init_process_group("cpu:gloo", timeout=timedelta(hours=3))
    dist.new_group([0])
    line = runner_of(assert_ranks_train_alike(mlp(), wide)).layout.ranks.control
    assert line.group is not dist.group.WORLD and timeout_of(line.group) == timedelta(hours=3)
    dist.barrier(dist.new_group([0, 1]))


@on_ranks(2, start_group=False, timeout=40)
def test_an_interface_that_does_not_work_is_named():
    dist.init_process_group("cpu:gloo")
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with pytest.raises(TracefitError, match="GLOO_SOCKET_IFNAME"):
        jit(mlp(), FSDP())


@on_ranks(2, start_group=False)
def test_under_srun():
    os.environ.update(SLURM_PROCID=os.environ.pop("RANK"), SLURM_STEP_NUM_TASKS=os.environ.pop("WORLD_SIZE"))
    address = os.environ.pop("MASTER_ADDR")
    with pytest.raises(TracefitError, match="srun has started 2 tasks"):
        jit(mlp(), FSDP())
    os.environ["MASTER_ADDR"] = address
    assert next(jit(mlp(), FSDP()).parameters()).to_local().shape == (8, 8)


@pytest.mark.parametrize(
    ("environment", "count", "current", "expected"),
    [
        ({"LOCAL_RANK": "2"}, 4, 0, 2),
        ({"LOCAL_RANK": "2"}, 4, 3, 3),
        ({"SLURM_LOCALID": "1", "RANK": "6"}, 4, 0, 1),
        ({"SLURM_LOCALID": "3", "CUDA_VISIBLE_DEVICES": "3"}, 1, 0, 0),
        ({"RANK": "6"}, 4, 0, 2),
    ],
)
def test_each_rank_has_its_own_gpu_or_the_users(monkeypatch, environment, count, current, expected):
    monkeypatch.setattr(os, "environ", environment)
    for name, value in {"is_available": True, "device_count": count, "current_device": current}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    assert local_device() == torch.device("cuda", expected)


@on_ranks(2)
def test_an_axis_of_one_rank_has_no_collective():
    def refuse(*args, **kwargs):
        raise AssertionError("A collective on one rank.")

    collectives.has_native_collectives = lambda device, group: True
    collectives.all_gather_single = collectives.reduce_scatter_single = refuse
    assert_ranks_train_alike(mlp(), wide, FSDP(init_device_mesh("cpu", (2, 1))))


@torch.library.custom_op("tests::one_ulp_by_rank", mutates_args=())
def one_ulp_by_rank(x: torch.Tensor) -> torch.Tensor:
    return x.nextafter(x + dist.get_rank())


one_ulp_by_rank.register_fake(torch.empty_like)
one_ulp_by_rank.register_autograd(lambda ctx, gradient: one_ulp_by_rank(gradient))


def with_atomics():
    scale = nn.Parameter(torch.ones(8))
    return Apply(lambda self, x: one_ulp_by_rank(self.body(x) * one_ulp_by_rank(self.scale)), body=mlp(), scale=scale)


@on_ranks(2)
def test_replicas_stay_equal_under_kernels_that_are_not_deterministic():
    jitted = jit(with_atomics(), TensorParallel(example_inputs=(wide(0, 0),)))
    optimizer = torch.optim.AdamW(jitted.parameters(), lr=0.1)
    for step in range(6):
        jitted(wide(step, 0)).square().sum().backward()
        own = [x.grad.to_local() for x in jitted.parameters() if x.grad is not None and x.placements[0].is_replicate()]
        dist.all_gather_object(both := [None] * 2, own)
        assert_same(*both, rtol=0, atol=0)
        optimizer.step()
        optimizer.zero_grad()


@on_ranks(2)
def test_a_gpus_checksums_are_compared_later_and_never_awaited_at_once():
    checksums._is_on_host = lambda tensor: False
    jitted = jit(mlp(), TensorParallel(example_inputs=(wide(0, 0),)))
    for step in range(5):
        jitted(wide(step, dist.get_rank() * (step == 3)))
    with pytest.raises(TracefitError, match=r"in an earlier call, args.0. of the shape"):
        jitted(wide(5, 0))


@on_ranks(2)
def test_writes_to_shards_take_effect_or_are_refused():
    eager, jitted = mlp(), jit(mlp(), FSDP())
    with torch.no_grad():
        for write in (
            lambda x: x[0].zero_(),
            lambda x: nn.init.ones_(x.data[2:5].T),
            lambda x: x.narrow(0, 1, 2).mul_(2),
            lambda x: torch.narrow(x, 0, 5, 2).zero_(),
            lambda x: torch.chunk(x, 3)[1].fill_(1),
            lambda x: nn.functional.relu(x[2:6], inplace=True),
            lambda x: torch.split(x, 3)[1].fill_(1),
            lambda x: torch.ops.aten.select(x, 0, 1).zero_(),
        ):
            with pytest.raises(TracefitError, match="a write to it would be lost"):
                write(jitted[0][0].weight)
        for model in (eager, jitted):
            count = sum(each.numel() for each in model.parameters())
            nn.utils.vector_to_parameters(torch.arange(count) / count, model.parameters())
            model[0][0].weight[9] = 7
            model[0][0].weight[:, 1].zero_()
        assert_same(jitted[0][0].weight[9].full_tensor(), eager[0][0].weight[9])
    assert_same(tracefit.full_state_dict(jitted), eager.state_dict())


HOST = """
import sys, time, datetime, torch, torch.distributed as dist, thunder, tracefit
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
thunder.jit(model, transforms=[tracefit.Rematerialize()])(torch.ones(4, 256))  # For the imports that a compile needs.
store, rank, ranks = next(dist.rendezvous("env://"))
store.set(str(rank), "ready")
store.wait(["0", "1"])
dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=datetime.timedelta(seconds=6))
model = thunder.jit(model, transforms=[tracefit.FSDP()])
try:
    for step in range(10**6):
        model(torch.ones(4, 256)).sum().backward()
        if step == 5:
            print("training", flush=True)
except tracefit.TracefitError as error:
    print(error, flush=True)
"""


@pytest.fixture
def hosts():
    names = [f"tracefit{os.getpid()}-{rank}" for rank in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add eth0 netns {names[0]} type veth peer name eth0 netns {names[1]}")
    for rank, name in enumerate(names):
        commands += [
            f"-n {name} addr add 10.7.0.{rank + 1}/24 dev eth0",
            *(f"-n {name} link set {x} up" for x in ("eth0", "lo")),
        ]
    try:
        if any(subprocess.run(f"ip {each}", shell=True, capture_output=True).returncode for each in commands):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        yield names
    finally:
        subprocess.run("; ".join(f"ip netns del {name}" for name in names), shell=True, capture_output=True)


@pytest.mark.sweep
def test_two_hosts_of_which_one_is_cut_off(hosts):
    common = {"MASTER_ADDR": "10.7.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "eth0"}
    common |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    processes = [
        subprocess.Popen(
            ["ip", "netns", "exec", name, sys.executable, "-c", HOST],
            env=os.environ | common | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, name in enumerate(hosts)
    ]
    try:
        assert [each.stdout.readline() for each in processes] == ["training\n"] * 2
        time.sleep(0.1)
        subprocess.run(["ip", "-n", hosts[1], "link", "set", "eth0", "down"], check=True)
        assert all("lost contact" in each.stdout.readline() for each in processes)
    finally:
        for each in processes:
            each.kill()
            each.communicate()


@on_ranks(2)
def test_replicas_that_nothing_averages_may_compute_and_not_train():
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("rest", "own"))
    x = torch.ones(2, 8)
    for transform in FSDP(mesh["own"]), tracefit.TensorParallel(mesh["own"], example_inputs=(x,)):
        assert_same(result := jit(mlp(), transform)(x), mlp()(x))
        with pytest.raises(TracefitError, match=r"on 1 of its parent mesh's 2 ranks.*drift apart.*from_group"):
            result.sum().backward()
    jit(mlp(), FSDP(DeviceMesh.from_group(mesh["own"].get_group(), "cpu")))(x).sum().backward()
