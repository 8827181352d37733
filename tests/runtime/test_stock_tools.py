"""torch's own tools on a sharded model."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as stock

from tests.models import batch, build, odd_shapes
from tests.parity import assert_same, backward_on, jit, on_every_rank, pair, rows
from tests.ranks import on_ranks
from tracefit import FSDP, full_state_dict


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
@on_ranks(2)
def test_optimizers_with_a_scheduler_and_clipping(kind):
    for options in ({}, {"foreach": True}, {"fused": True}):
        eager, jitted = pair(odd_shapes(), FSDP())
        for model in (eager, jitted):
            trained = [each for each in model.parameters() if each.numel()]
            momentum = {"momentum": 0.9} if kind == "SGD" else {}
            optimizer = getattr(torch.optim, kind)(trained, lr=0.1, weight_decay=0.1, **options, **momentum)
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
            for step in range(3):
                on_every_rank(eager, rows, step) if model is eager else backward_on(rows(step, dist.get_rank()))(model)
                torch.nn.utils.clip_grad_norm_(trained, 0.05, foreach=options.get("foreach"))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        assert_same(full_state_dict(jitted), eager.state_dict())


@on_ranks(2)
def test_the_state_dict_calls_of_distributed_checkpoint(tmp_path):
    def made(seed):
        model = jit(build("qwen2", seed, num_hidden_layers=1).eval(), FSDP())
        return model, torch.optim.AdamW(model.parameters())

    def train(model, optimizer):
        backward_on(batch("qwen2", dist.get_rank()))(model)
        optimizer.step()
        optimizer.zero_grad()

    first, second, third = map(made, range(3))
    train(*first)
    dcp.save(dict(zip(("model", "optimizer"), stock.get_state_dict(*first), strict=True)), checkpoint_id=tmp_path)
    state = dict(zip(("model", "optimizer"), stock.get_state_dict(*second), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    stock.set_state_dict(*second, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    weights, moments = stock.get_state_dict(
        *first, options=stock.StateDictOptions(full_state_dict=True, cpu_offload=True)
    )
    expected = full_state_dict(first[0])
    assert_same(weights, {} if dist.get_rank() else expected)
    options = stock.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    stock.set_model_state_dict(third[0], weights, options=options)
    stock.set_optimizer_state_dict(*third, copy.deepcopy(moments), options=options)

    for each in (first, second, third):
        train(*each)
        assert_same(full_state_dict(each[0]), full_state_dict(first[0]), rtol=0, atol=0)
