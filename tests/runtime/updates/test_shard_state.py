"""A shard is never taken for the whole, or for another rank's, by any route to a file and back."""

import copy
import functools

import accelerate
import bitsandbytes
import pytest
import torch
import torch.distributed as dist

from tests.parity import assert_same, jit, loss_of
from tests.ranks import on_ranks
from tests.runtime.updates.loops import ADAMW, Loop, deep, vectors
from tracefit import FSDP, TracefitError, attach, full_state_dict, load, save

OTHERS = r"(shard|state is) for the coordinate \[0\].*has the coordinate \[1\].*tracefit\.save"


def trained(make=ADAMW):
    eager, jitted = deep(2), jit(deep(2), FSDP())
    pairs = (eager, make(eager.parameters())), (jitted, make(jitted.parameters()))
    for each in pairs:
        Loop().step(*each, is_eager=each[0] is eager)
    return pairs


def through_file(state, path, saving_rank):
    if dist.get_rank() == saving_rank:
        torch.save(state, path)
    dist.barrier()
    return torch.load(path, weights_only=False)


@pytest.mark.parametrize("way", ["plain", "in backward", "8 bits"])
@on_ranks(2)
def test_the_first_ranks_state_is_refused_on_all_before_any_weight_changes(way, tmp_path):
    make = functools.partial(bitsandbytes.optim.AdamW8bit, min_8bit_size=256) if way == "8 bits" else ADAMW
    _, (jitted, optimizer) = trained(make)
    if way == "in backward":
        attach(jitted, optimizer, in_backward=True)
    own = through_file(optimizer.state_dict(), tmp_path / f"own{dist.get_rank()}", dist.get_rank())
    before = full_state_dict(jitted)
    optimizer.load_state_dict(through_file(optimizer.state_dict(), tmp_path / "first", 0))
    with pytest.raises(TracefitError, match=OTHERS):
        save(tmp_path / "run", jitted, optimizer)
    with pytest.raises(TracefitError, match=OTHERS):
        Loop().step(jitted, optimizer)
    assert_same(full_state_dict(jitted), before, rtol=0, atol=0)
    optimizer.zero_grad()
    optimizer.load_state_dict(own)
    Loop().step(jitted, optimizer)
    save(tmp_path / "run", jitted, optimizer)
    load(tmp_path / "run", jitted, optimizer)
    Loop().step(jitted, optimizer)


@pytest.mark.parametrize("source", ["own", "whole"])
@on_ranks(2)
def test_a_file_for_each_rank_and_a_whole_state_resume(source, tmp_path):
    eager, (jitted, optimizer) = trained()
    states = (each.state_dict() for each in ((jitted, optimizer) if source == "own" else eager))
    weights, state = through_file([*states], tmp_path / str(dist.get_rank()), dist.get_rank())
    (resumed := jit(deep(2), FSDP())).load_state_dict(weights)
    (optimizer := ADAMW(resumed.parameters())).load_state_dict(state)
    Loop().assert_alike(eager, (resumed, optimizer))


@on_ranks(2)
def test_the_first_ranks_weights_are_refused(tmp_path):
    _, (jitted, _) = trained()
    before, saved = full_state_dict(jitted), through_file(jitted.state_dict(), tmp_path / "first", 0)
    with pytest.raises(TracefitError, match=OTHERS):
        jitted.load_state_dict(saved)
    weight, shard = jitted[0][0].weight.detach(), saved["0.0.weight"]
    writes = (
        lambda x: x.full_tensor(),
        weight.copy_,
        lambda x: weight.lerp_(x, 0.5),
        lambda x: setattr(jitted[0][0].weight, "data", x),
    )
    for write in writes * 2 if dist.get_rank() else ():
        with pytest.raises(RuntimeError, match=OTHERS):  # torch may wrap it.
            write(shard)
    assert_same(full_state_dict(jitted), before, rtol=0, atol=0)


class Average:
    def __init__(self, model):
        self.weights = [each.detach().clone() for each in model.parameters()]

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


@on_ranks(2)
def test_accelerates_state(tmp_path):
    (eager, (jitted, optimizer)), accelerator = trained(), accelerate.Accelerator(cpu=True)
    optimizer = accelerator.prepare(optimizer)
    accelerator.register_for_checkpointing(average := Average(jitted))
    accelerator.save_state(tmp_path)
    dist.barrier()
    expected = eager[1].state_dict()["state"]
    assert_same(torch.load(tmp_path / "optimizer.bin")["state"], expected)
    weights = copy.deepcopy(jitted.state_dict())
    loss_of(jitted, vectors(7)).backward()
    optimizer.step()
    optimizer.zero_grad()
    jitted.load_state_dict(weights)
    accelerator.load_state(tmp_path)
    assert_same(average.weights, [*eager[0].parameters()])
    Loop().assert_alike(eager, (jitted, optimizer.optimizer))
