import gc

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.executors.slow_host import RoundingAllocator
from tracefit.executors.offload.host import default_limit
from tracefit.executors.offload.pool import Pool, pinned_pool

MIB, CPU = 2**20, torch.device("cpu")


def test_eight_tensors_just_over_a_mebibyte_stay_within_twelve():
    pool = Pool(12 * MIB, allocator := RoundingAllocator())
    for _ in range(3):
        blocks = [pool.take(MIB + 4) for _ in range(8)]
        assert allocator.reserved == pool.reserved <= 12 * MIB
        assert pool.pageable == 0
        del blocks
    blocks = [pool.take(MIB + 4) for _ in range(14)]
    assert (allocator.reserved, pool.pageable, len(blocks)) == (12 * MIB, 4 * (MIB + 4), 14)


@given(st.integers(0, 40_000), st.lists(st.integers(-8, 9000), max_size=40))
def test_blocks_never_overlap_and_all_come_back(limit, actions):
    pool, blocks = Pool(limit, allocator := RoundingAllocator()), {}
    for number, action in enumerate(actions):
        if action % 3 == 0 and blocks:
            del blocks[list(blocks)[action % len(blocks)]]
        else:
            blocks[number] = pool.take(abs(action)).fill_(number)
        assert all(torch.all(block == value) for value, block in blocks.items())
        assert allocator.reserved <= limit
    blocks.clear()
    pool._collect()
    assert pool._gaps == [(index, 0, len(slab)) for index, slab in enumerate(pool._slabs)]


def test_the_default_limit_follows_the_container_and_its_ranks(tmp_path, monkeypatch):
    files = {
        "proc/self/cgroup": "0::/job/task\n4:memory:/old\n1:cpu:/\n",
        "sys/fs/cgroup/job/task/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": f"{800 * MIB}\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{2**63 - 4096}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert default_limit(tmp_path) == 100 * MIB
    (tmp_path / "sys/fs/cgroup/memory/memory.limit_in_bytes").write_text(str(80 * MIB))
    assert default_limit(tmp_path) == 10 * MIB


def test_the_limit_is_the_least_that_a_living_model_of_the_process_has_named():
    gc.collect()
    small, large, silent = (torch.nn.Identity() for _ in range(3))
    pool = pinned_pool(large, 8 * MIB, CPU)
    assert pinned_pool(small, 2 * MIB, CPU) is pinned_pool(silent, None, CPU) is pool and pool.limit == 2 * MIB
    del small
    assert pinned_pool(silent, None, CPU).limit == 8 * MIB


def test_two_devices_share_the_limit_and_no_blocks(monkeypatch):
    monkeypatch.setattr("tracefit.executors.offload.pool._pinned_pools", {})
    user, allocator = torch.nn.Identity(), RoundingAllocator()
    pools = [pinned_pool(user, 32 * MIB, torch.device("cuda", at)) for at in range(2)]
    for each in pools:
        each._allocate = allocator
        each.take(8 * MIB)
    assert allocator.reserved == 32 * MIB and pools[1].pageable == 8 * MIB
