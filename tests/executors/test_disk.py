"""What goes wrong with files ends in an error that names the path, and leaves nothing behind."""

import fcntl
import gc
import os
import resource
import shutil
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.meter import live_bytes
from tests.executors.slow_host import slow_host_tier
from tests.models import Apply, mlp
from tests.parity import assert_same_step, backward_on, jit, pair
from tests.ranks import on_ranks
from tracefit import FSDP, Offload, TracefitError
from tracefit.executors.offload.disk import DiskTier
from tracefit.executors.offload.pool import Pool

X = torch.randn(512, 32, generator=torch.Generator().manual_seed(0))


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_files_live_from_forward_to_backward(tmp_path):
    jitted = jit(mlp(2, 32), Offload(to=tmp_path / "made if" / "missing"))
    loss = jitted(X).sum()
    assert len(files_in(tmp_path)) == 5
    loss.backward(retain_graph=True)
    assert len(files_in(tmp_path)) == 5
    loss.backward()
    jitted(X)
    assert not files_in(tmp_path)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    del jitted, loss
    gc.collect()
    assert not list((tmp_path / "made if" / "missing").iterdir())


def test_twenty_steps_with_an_exception_among_them(tmp_path):
    model = Apply(lambda self, x, ids: self.blocks(x) * self.table(ids), blocks=mlp(2, 32), table=nn.Embedding(2, 32))
    eager, jitted = pair(model, Offload(to=tmp_path))
    before, kept = live_bytes(), []
    for step in range(20):
        if step == 7:
            with pytest.raises(IndexError) as error:
                jitted(X, torch.tensor([2]))
            kept.append(error)
        else:
            assert_same_step(eager, jitted, lambda model: model(X, torch.tensor([1])).sum().backward())
        assert not files_in(tmp_path)
    eager.zero_grad()
    jitted.zero_grad()
    assert live_bytes() - before < 1000


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[1000] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "No such file": lambda path: shutil.rmtree(path.parents[1]),
    "bytes too early": lambda path: os.truncate(path, 100),
    "has changed": flip_a_bit,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file(message, tmp_path):
    eager, jitted = pair(mlp(2, 32), Offload(to=tmp_path / "tier"))
    loss = jitted(X).sum()
    DAMAGE[message](files_in(tmp_path)[0])
    with pytest.raises(TracefitError, match=f"cannot read {tmp_path}.*{message}"):
        loss.backward()
    assert not files_in(tmp_path)
    assert all(each.grad is None for each in jitted.parameters())
    assert_same_step(eager, jitted, backward_on(X))


@on_ranks(2)
def test_a_full_disk_on_one_rank(tmp_path):
    eager, jitted = pair(mlp(2, 32), FSDP(), Offload(to=tmp_path))
    model, limits = mlp(2, 256), resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank():
        resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, limits[1]))
    with pytest.raises(TracefitError, match=f"cannot write {tmp_path}.*File too large"):
        jitted(X)
    with pytest.raises(TracefitError, match=f"cannot write {tmp_path}.*File too large"):
        jit(model, FSDP(), Offload(to=tmp_path / "weights", parameters=True))
    assert all(type(each) is nn.Parameter for each in model.parameters())
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_step(eager, jitted, backward_on(X))


@on_ranks(1)
def test_a_killed_jobs_files_go_and_a_living_jobs_stay(tmp_path):
    (tmp_path / "tracefit-offload-notes").mkdir()
    if (child := os.fork()) == 0:
        torch.set_num_threads(1)  # Makes torch's thread pool anew, for which autograd's threads would race.
        _kept = jit(mlp(2, 32), Offload(to=tmp_path))(X)
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert files_in(tmp_path)
    eager, first = pair(mlp(2, 32), Offload(to=tmp_path))
    assert not files_in(tmp_path)

    def run(model):
        result = model(X)
        backward_on(-X)(jit(mlp(2, 32), Offload(to=tmp_path)))
        result.sum().backward()

    assert_same_step(eager, first, run)
    assert (tmp_path / "tracefit-offload-notes").exists()


@on_ranks(1)
def test_a_forked_process_can_call_the_model(tmp_path):
    eager, jitted = pair(mlp(2, 32), Offload(to=tmp_path, parameters=True))
    assert_same_step(eager, jitted, backward_on(X))
    if (child := os.fork()) == 0:
        try:
            signal.alarm(20)
            _kept = jitted(-X)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_same_step(eager, jitted, backward_on(X))


def test_no_file_of_weights_is_left_to_damage(tmp_path):
    eager, jitted = pair(mlp(2, 32), Offload(to=tmp_path, parameters=True))
    assert not files_in(tmp_path)
    assert_same_step(eager, jitted, backward_on(X))


def test_a_folder_that_cannot_be_made_again(tmp_path):
    eager, jitted = pair(mlp(2, 32), Offload(to=tmp_path / "tier"))
    loss = jitted(X).sum()
    shutil.rmtree(tmp_path / "tier")
    (tmp_path / "tier").touch()
    with pytest.raises(TracefitError, match=f"cannot read {tmp_path}"):
        loss.backward()
    (tmp_path / "tier").unlink()
    with pytest.raises(TracefitError, match=f"cannot write {tmp_path}"):
        jitted(X)
    assert_same_step(eager, jitted, backward_on(X))


def test_anothers_lock_on_the_folder_holds_nothing_up(tmp_path):
    fcntl.flock(descriptor := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
    jit(mlp(), Offload(to=tmp_path))
    os.close(descriptor)


def test_a_file_is_not_a_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TracefitError, match=f"cannot write to {tmp_path}"):
        jit(mlp(), Offload(to=tmp_path / "file"))


def test_a_read_waits_for_the_host_tiers_copy_from_the_same_block(tmp_path):
    host = slow_host_tier("host", None, None, Pool(512))
    disk = DiskTier("disk", host.copier, host.pool, tmp_path)
    ones, back = torch.ones(512, dtype=torch.uint8), torch.empty(512, dtype=torch.uint8)
    file, block = disk.start_out(2 * ones)(), host.pool.take(512).copy_(ones)
    host.copier._queue(time.sleep, 0.1)
    finish = host.start_in(back, block)
    del block
    disk.start_in(host.pool.take(512), file)()
    finish()
    assert torch.equal(back, ones)
