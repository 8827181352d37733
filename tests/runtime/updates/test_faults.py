"""A tier that is too small is refused before the step, and one that fills says whether the weights are whole."""

import copy
import errno
import shutil
import types

import pytest
import torch.distributed as dist

from tests.executors.slow_host import slow_host_tier
from tests.parity import assert_same, jit, loss_of
from tests.ranks import on_ranks
from tests.runtime.updates.loops import ADAMW, Loop, attached, deep, vectors
from tests.runtime.updates.test_attach import TIGHT, WEIGHTS
from tracefit import FSDP, Fit, TracefitError, attach, load, save
from tracefit.executors.offload import files
from tracefit.executors.offload.disk import DiskTier
from tracefit.runtime import tiers


def fill_disk_after(patch, writes):
    usual, left = files._write, iter(range(writes))

    def write(*args):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        usual(*args)

    patch.setattr(files, "_write", write)


def fail_after_reserving(patch, writes):
    """As a disk does that breaks, or that copies on write."""
    patch.setattr(DiskTier, "reserve", lambda *_: None)
    fill_disk_after(patch, writes)


def test_a_disk_that_is_too_small_is_refused_and_nothing_has_moved(tmp_path, monkeypatch):
    eager, ours = attached(deep(), Fit(TIGHT, offload_to=tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=WEIGHTS))
        fill_disk_after(patch, 0)
        with pytest.raises(TracefitError, match=f"of space in {tmp_path}(?s:.*)optimizer state"):
            ours[0](vectors(0))
    Loop().assert_alike(eager, ours)


def test_a_host_that_is_too_small_is_refused(monkeypatch):
    monkeypatch.setattr(tiers, "open_tier", slow_host_tier)
    _, (jitted, _) = attached(deep(), Fit(TIGHT, offload_to="cpu"))
    monkeypatch.setattr(tiers, "free_bytes", lambda: WEIGHTS)  # A dataset has been loaded since.
    with pytest.raises(TracefitError, match=r"of host memory(?s:.*)Offload to a folder"):
        jitted(vectors(0))


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_step_that_breaks_off_blocks_all_but_resuming(in_backward, tmp_path, monkeypatch):
    eager, ours = attached(deep(), Fit(TIGHT, offload_to=tmp_path), in_backward=in_backward)
    save(tmp_path / "start", *ours)
    ours[0](vectors(0))
    with monkeypatch.context() as patch:
        loss = loss_of(ours[0], vectors(0))
        loss.backward() if not in_backward else None
        fail_after_reserving(patch, 10)
        with pytest.raises(TracefitError, match=r"No space left(?s:.*)with \d+ of 32 weights updated.*no longer whole"):
            loss.backward() if in_backward else ours[1].step()
    for attempt in ours[1].step, ours[1].state_dict, lambda: ours[0](vectors(0)), lambda: save(tmp_path / "x", ours[0]):
        ours[1].load_state_dict(eager[1].state_dict())  # That mends no weight.
        with pytest.raises(TracefitError, match="no longer whole"):
            attempt()
    load(tmp_path / "start", *ours)
    ours[1].zero_grad()
    Loop().assert_alike(eager, ours)


def test_two_optimizers_give_one_verdict(tmp_path, monkeypatch):
    weights = [*(jitted := jit(deep(), Fit(TIGHT, offload_to=tmp_path))).parameters()]
    optimizers = [attach(jitted, ADAMW(each), in_backward=True) for each in (weights[:8], weights[8:])]
    loss = loss_of(jitted, vectors(0))
    fail_after_reserving(monkeypatch, 6)
    with pytest.raises(TracefitError, match="no longer whole") as told:
        loss.backward()
    assert "still whole" not in str(told.value) and optimizers[1].state


def test_a_step_that_has_changed_nothing_can_be_made_again(tmp_path, monkeypatch):
    eager, ours = attached(deep(), Fit(TIGHT, offload_to=tmp_path))
    Loop().assert_alike(eager, ours, [0])
    for model, _ in (eager, ours):
        loss_of(model, vectors(1)).backward()
    for each in ours[0].parameters():
        each.grad = each.grad.clone()  # The step must put these on the tier.
    before = copy.deepcopy(eager[0].state_dict())
    with monkeypatch.context() as patch:
        fill_disk_after(patch, 3)
        with pytest.raises(TracefitError) as kept:  # As in a handler that tries again.
            ours[1].step()
    assert "the weights are still whole" in str(kept.value)
    assert_same(ours[0].state_dict(), before)
    for _, optimizer in (eager, ours):
        optimizer.step()
    assert_same(ours[0].state_dict(), eager[0].state_dict())


@on_ranks(2)
def test_all_ranks_learn_of_one_ranks_full_disk(tmp_path):
    _, (jitted, optimizer) = attached(deep(), FSDP(), Fit(TIGHT, offload_to=tmp_path))
    loss_of(jitted, vectors(0)).backward()
    if dist.get_rank():
        fill_disk_after(pytest.MonkeyPatch(), 4)
    with pytest.raises(TracefitError, match=r"No space left(?s:.*)still whole"):
        optimizer.step()
    assert not optimizer.state


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("writes", [0, 20])
def test_a_disk_that_is_full_at_the_first_update_changes_no_weight(in_backward, writes, tmp_path, monkeypatch):
    eager, (jitted, optimizer) = attached(deep(), Fit(TIGHT, offload_to=tmp_path), in_backward=in_backward)
    loss = loss_of(jitted, vectors(0))
    if not in_backward:
        loss.backward()
    with monkeypatch.context() as patch, pytest.raises(TracefitError, match=r"No space left(?s:.*)are still whole"):
        fill_disk_after(patch, writes)
        loss.backward() if in_backward else optimizer.step()
    assert_same(jitted.state_dict(), eager[0].state_dict(), rtol=0, atol=0)
    optimizer.zero_grad()
    Loop().assert_alike(eager, (jitted, optimizer))
