"""A fault on one rank, or a signal to all, leaves no rank waiting and no checkpoint mixed."""

import contextlib
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import tracefit
from benchmarks.meter import Peak
from tests.mesh.faults import probe
from tests.models import Apply, mlp
from tests.parity import (
    assert_ranks_train_alike,
    assert_same,
    gradients,
    jit,
    mostly_in_the_sweep,
    on_every_rank,
    pair,
    rows,
)
from tests.ranks import on_ranks
from tracefit import FSDP, Fit, TracefitError, signals
from tracefit.runtime.jitted import runner_of


@pytest.mark.parametrize("seed", mostly_in_the_sweep([1, 2, 9, 11, 18, 29, 106], 1, 2))
def test_a_random_fault(seed, tmp_path):
    probe(seed, tmp_path)


class Card(TorchDispatchMode):
    """Any op fails while more than so many bytes are alive."""

    def __init__(self, peak, limit):
        super().__init__()
        self.peak, self.limit = peak, limit

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if self.peak.now - self.peak.start > self.limit:
            raise torch.OutOfMemoryError("The card is full.")
        return result


@on_ranks(2, timeout=40)
def test_after_one_rank_runs_out_of_memory_a_smaller_batch_works():
    rank, (eager, jitted) = dist.get_rank(), pair(mlp(8, 64), FSDP())
    for size in (5, 4, 3):
        jitted(torch.ones(size, 64)).sum().backward()
    jitted.zero_grad()
    with Peak() as peak, Card(peak, 2**21):
        with pytest.raises((TracefitError, torch.OutOfMemoryError)[rank], match="The card is full") as kept:
            jitted(torch.ones(1024 if rank else 4, 64))
        jitted(rows(0, rank, 64)).square().mean().backward()
    on_every_rank(eager, lambda step, other: rows(step, other, 64))
    assert_same(gradients(jitted), gradients(eager))
    assert kept.value


@on_ranks(2, timeout=40)
def test_a_rank_that_cannot_even_send_zeros_closes_the_groups():
    class Broken(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise torch.OutOfMemoryError("Nothing works.")

    jitted = jit(mlp(), FSDP())
    jitted(x := rows(width=8))
    if dist.get_rank():
        with pytest.raises(torch.OutOfMemoryError, match="has closed its process groups"), Broken():
            jitted(x)
    else:
        with pytest.raises(TracefitError, match="lost contact"):
            jitted(x)


@pytest.mark.parametrize("warm_steps", [1, 4])
@on_ranks(2, timeout=40)
def test_a_handler_saves_though_the_signal_finds_the_ranks_in_different_places(warm_steps, tmp_path):
    rank, jitted, saves = dist.get_rank(), jit(mlp(), FSDP()), []
    optimizer = torch.optim.AdamW(jitted.parameters())
    signal.signal(signal.SIGINT, lambda *_: saves.append(tracefit.save(tmp_path, jitted, optimizer)))
    dist.all_gather_object(processes := [None] * 2, os.getpid())
    for step in range(warm_steps + 1):
        loss = jitted(rows(step, rank, 8)).sum()
        if step == warm_steps:
            expected = tracefit.full_state_dict(jitted)
            if rank == 0:
                time.sleep(0.3)  # The other one is in its backward pass by now.
                for process in processes[::-1]:
                    os.kill(process, signal.SIGINT)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert len(saves) == 1
    tracefit.load(tmp_path, jitted, optimizer)
    assert_same(tracefit.full_state_dict(jitted), expected, rtol=0, atol=0)


@on_ranks(2, timeout=40)
def test_ranks_before_and_after_an_optimizers_step_cannot_save(tmp_path):
    jitted = jit(mlp(), FSDP())
    jitted(rows(width=8)).sum().backward()
    if dist.get_rank():
        torch.optim.SGD(jitted.parameters()).step()
    with pytest.raises(TracefitError, match=r"after 0 steps of an optimizer.*after 1 steps"):
        tracefit.save(tmp_path, jitted)


@pytest.mark.parametrize("transforms", [[], [Fit("1MiB")]], ids=["plain", "fitted"])
@on_ranks(2)
def test_a_warm_step_waits_for_one_round_in_each_pass(transforms):
    jitted = jit(mlp(), FSDP(), *transforms)
    control, counts = runner_of(jitted).layout.ranks.control, []
    for step in range(8):
        before = control.rounds
        loss = jitted(torch.ones(2 + step + dist.get_rank(), 8)).sum()
        counts.append((control.rounds - before, loss.backward() or control.rounds - before))
    assert counts[3:] == [(1, 2)] * 5


@on_ranks(3)
def test_a_rank_that_departs_from_a_long_routine():
    def forward(self, x, has_head):
        return self.head(self.linear(x)) if has_head else self.linear(x)

    torch.manual_seed(0)
    model = Apply(forward, head=torch.nn.Linear(4, 4))
    assert_ranks_train_alike(
        model, lambda step, rank: {"x": rows(step, rank), "has_head": (step, rank) == (4, 1)}, steps=6
    )


@on_ranks(2)
def test_a_rank_whose_loss_departs_from_a_long_routine():
    def loss_of(model, step, rank):
        one, other = model(rows(step, rank))
        return one.sum() + (other.square().sum() if (step, rank) == (4, 1) else 0)

    torch.manual_seed(0)
    eager, jitted = pair(Apply(lambda self, x: (self.linear(x), self.head(x)), head=torch.nn.Linear(4, 4)), FSDP())
    for step in range(6):
        loss_of(jitted, step, dist.get_rank()).backward()
        (sum(loss_of(eager, step, rank) for rank in range(2)) / 2).backward()
        assert_same(gradients(jitted), gradients(eager))
        eager.zero_grad(), jitted.zero_grad()


@on_ranks(2)
def test_a_rank_that_saves_in_the_place_of_a_routine_step(tmp_path):
    jitted = jit(mlp(), FSDP())
    for _ in range(4):
        jitted(rows(width=8)).sum().backward()
    with pytest.raises(TracefitError, match=r"a forward pass of Sequential.*a call of save"):
        tracefit.save(tmp_path, jitted) if dist.get_rank() else jitted(rows(width=8))
    assert jitted(rows(width=8)).shape == (3, 8)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@on_ranks(2)
def test_two_signals_in_an_optimizers_step_save_no_half_of_it(number, tmp_path):
    class Interrupted(torch.optim.SGD):
        def step(self):
            for at, each in enumerate(self.param_groups[0]["params"]):
                each.data.zero_()
                for _ in range(2 * (at == 1)):
                    signal.raise_signal(number)

    jitted = jit(mlp(), FSDP())
    tracefit.save(tmp_path, jitted)
    signal.signal(number, lambda *_: tracefit.save(tmp_path, jitted))
    with pytest.raises(TracefitError, match="second Ctrl-C") if number == signal.SIGINT else contextlib.nullcontext():
        Interrupted(jitted.parameters()).step()
    tracefit.load(tmp_path, jitted)
    assert {bool(each.any()) for each in tracefit.full_state_dict(jitted).values()} == {number == signal.SIGINT}
    tracefit.save(tmp_path, jitted)


def test_a_handler_that_the_program_calls_itself_is_handling_no_signal():
    def handler(*_):
        seen.append(signals.is_handling())

    seen, before = [], signal.signal(signal.SIGUSR1, handler)
    handler()
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)
    assert seen == [False, True]


@on_ranks(2)
def test_a_load_makes_up_for_a_step_that_one_rank_has_missed(tmp_path):
    optimizer = torch.optim.SGD((jitted := jit(mlp(), FSDP())).parameters())
    tracefit.save(tmp_path, jitted)
    jitted(rows(width=8)).sum().backward()
    if dist.get_rank():
        optimizer.step()
    with pytest.raises(TracefitError, match="shards after 0 steps"):
        tracefit.save(tmp_path, jitted)
    tracefit.load(tmp_path, jitted)
    tracefit.save(tmp_path, jitted)
