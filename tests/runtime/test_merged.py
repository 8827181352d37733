"""Ranks that use different parameters in one step agree on one sequence of collectives, and match eager."""

import random

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import tracefit
from tests.models import Apply
from tests.parity import assert_ranks_train_alike, assert_same, gradients, jit, loss_of, on_every_rank, rows
from tests.ranks import on_ranks
from tests.vision import llava, llava_batch
from tracefit import FSDP, Fit, Float8Gather, Rematerialize, TracefitError
from tracefit.ir import Part
from tracefit.runtime.merged import Transfer, merge


def along_route(self, x, route):
    x = self.linear(x) * self.scale
    for index in route:
        x = self.blocks[index](x).tanh()
    return x


def routed():
    torch.manual_seed(0)
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 4)) for _ in range(4))
    return Apply(along_route, blocks=blocks, scale=nn.Parameter(torch.tensor(1.5)))


def any_route(step, rank):
    draw = random.Random(10 * step + rank)
    return {"x": rows(step, rank), "route": draw.choices(range(4), k=draw.randint(0, 3))}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from("abcd"), max_size=6), min_size=1, max_size=4))
def test_the_merged_sequence_has_each_ranks_in_its_order(routes):
    sequences = [tuple(Transfer("all_gather", "ranks", (Part(x, (1,), torch.float32),)) for x in own) for own in routes]
    merged = merge(sequences, has_replicas=False)
    assert len(merged) <= sum(map(len, set(sequences)))
    for own in sequences:
        rest = iter(merged)
        assert all(each in rest for each in own)


@on_ranks(2)
def test_one_rank_has_no_image():
    def batch_for(step, rank):
        return llava_batch(rank == step, 2 * step + rank)

    assert_ranks_train_alike(llava(), batch_for, FSDP(), Fit("64MiB"))


@on_ranks(3)
def test_any_routes_on_three_ranks():
    assert_ranks_train_alike(routed(), any_route, FSDP(), Rematerialize(), steps=5)
    assert_ranks_train_alike(routed(), any_route, FSDP(reshard_after_forward=False), Fit("1MiB"), steps=3)


@on_ranks(4)
def test_any_routes_with_replicas():
    assert_ranks_train_alike(routed(), any_route, FSDP(init_device_mesh("cpu", (2, 2))), steps=4)


@on_ranks(2)
def test_accumulation_and_custom_gathers():
    rank, eager = dist.get_rank(), routed()
    jitted = jit(routed(), FSDP())
    with jitted.no_sync():
        for step in range(2):
            loss_of(jitted, any_route(step, rank)).backward()
    loss_of(jitted, any_route(2, rank)).backward()
    for step in range(3):
        on_every_rank(eager, any_route, step)
    assert_same(gradients(jitted), gradients(eager))

    jitted = jit(routed(), FSDP(gather=Float8Gather(), param_dtype=torch.bfloat16))
    alike = [jitted(rows(), route) for route in ([0, 1], [2])]
    assert_same(jitted(rows(), ([0, 1], [2])[rank]), alike[rank], rtol=0, atol=0)


@on_ranks(2)
def test_updates_in_backward():
    rank, eager, jitted = dist.get_rank(), routed(), jit(routed(), FSDP(), Fit("1MiB"))
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.1) for each in (eager, jitted)]
    tracefit.attach(jitted, optimizers[1], in_backward=True)

    def skipping(step, rank):
        return {"x": rows(step, rank), "route": [0, 1, 2] if rank == step else [0, 2]}

    for step in range(2):
        on_every_rank(eager, skipping, step)
        loss_of(jitted, skipping(step, rank)).backward()
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert_same(tracefit.full_state_dict(jitted), eager.state_dict(), atol=1e-4)
    with pytest.raises(TracefitError, match="would update them too early"):
        jitted(rows(), [rank, 1 - rank]).sum().backward()


@on_ranks(2)
def test_what_cannot_be_agreed_is_refused_on_all_ranks():
    rank, jitted = dist.get_rank(), jit(model := routed(), FSDP())
    with pytest.raises(TracefitError, match=r"torch\.autograd\.grad"):
        torch.autograd.grad(jitted(rows(), [rank]).sum(), model.linear.weight)
    model.blocks[0].requires_grad_(bool(rank))
    with pytest.raises(TracefitError, match="frozen on this one"):
        jitted(rows(), [0]).sum().backward()
