"""The check of races finds each kind, and is silent once the accesses are ordered."""

import pytest
import torch
import torch.distributed as dist

from tests.models import batch, build
from tests.parity import backward_on, jit
from tests.phantom.races import take_races, watching_the_host
from tests.ranks import on_ranks
from tracefit import Offload

pytestmark = [pytest.mark.cuda, pytest.mark.phantom, pytest.mark.parametrize("is_ordered", [False, True])]


def assert_races(is_ordered, *words):
    found = take_races()
    assert not found if is_ordered else any(all(word in each for word in words) for each in found), found


@pytest.fixture(autouse=True)
def _settled():
    yield
    torch.cuda.synchronize()


@pytest.mark.parametrize("read", [torch.neg, torch.Tensor.cpu, torch.compile(lambda x: x.sin() + 1)])
def test_a_read_on_another_stream(read, is_ordered):
    read(torch.zeros(8, device="cuda"))
    x, side = torch.ones(8, device="cuda"), torch.cuda.Stream()
    if is_ordered:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        read(x)
    assert_races(is_ordered, "on a side stream reads what fill_")


def test_a_block_that_the_allocator_hands_out_again(is_ordered):
    x, side = torch.ones(2**18, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if is_ordered:
        x.record_stream(side)
    del x
    torch.zeros(2**18, device="cuda")
    assert_races(is_ordered, "writes what sum on a side stream may still be reading")


def test_the_host_reads_what_is_still_arriving(is_ordered):
    with watching_the_host():
        arriving = torch.ones(8, device="cuda").to("cpu", non_blocking=True)
        if is_ordered:
            torch.cuda.current_stream().record_event().synchronize()
        arriving.sum()
    assert_races(is_ordered, "on the host reads what a copy")


@on_ranks(1, on_gpu=True)
def test_a_collective_that_is_not_awaited(is_ordered):
    dist.init_process_group("nccl")
    work = dist.all_reduce(x := torch.ones(8, device="cuda"), async_op=True)
    if is_ordered:
        work.wait()
    x.neg()
    assert_races(is_ordered, "reads what all_reduce")


def test_offload_without_its_waits(is_ordered, monkeypatch):
    if not is_ordered:
        monkeypatch.setattr("tracefit.executors.offload.copier._CudaEvent.wait", lambda _: None)
    inputs = {name: each.cuda() for name, each in batch("llama", 0, 64, 32).items()}
    backward_on(inputs)(jit(build("llama").cuda(), Offload()))
    assert_races(is_ordered, "a copy on a side stream")
