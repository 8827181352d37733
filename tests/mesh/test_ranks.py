"""Whatever goes wrong on one rank ends in an error on all of them."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from tests.models import Apply, mlp
from tests.parity import assert_same, gradients, jit, pair, rows
from tests.ranks import die, on_ranks
from tracefit import FSDP, Float8Gather, Rematerialize, TracefitError, full_state_dict
from tracefit.executors import collectives


def assert_refused_untouched(model, transforms, match):
    before = list(model.parameters())
    with pytest.raises(TracefitError, match=match):
        jit(model, *transforms)
    assert all(
        one is other and not isinstance(one, DTensor) for one, other in zip(model.parameters(), before, strict=True)
    )


@on_ranks(2)
def test_different_models():
    assert_refused_untouched(mlp(width=8 + dist.get_rank()), [FSDP()], r"rank 0 has 0\.0\.weight .*16, 8.*18, 9")
    assert_refused_untouched(mlp(blocks=2 + dist.get_rank()), [FSDP()], "rank 0 has nothing more")
    assert_refused_untouched(mlp().requires_grad_(dist.get_rank() == 0), [FSDP()], "frozen")


@on_ranks(2)
def test_different_transforms():
    rank = dist.get_rank()
    assert_refused_untouched(mlp(), [FSDP(), Rematerialize()][: 1 + rank], "Rematerialize")
    assert_refused_untouched(mlp(), [FSDP(), Rematerialize(str(rank))], "Rematerialize of")
    assert_refused_untouched(mlp(), [FSDP(reshard_after_forward=rank == 0)], "reshard_after_forward")
    assert_refused_untouched(mlp(), [FSDP(param_dtype=[None, torch.bfloat16][rank])], "param_dtype")
    assert_refused_untouched(mlp(), [FSDP(gather=Float8Gather(f"{rank}.*"))], "a custom gather for")


@on_ranks(2)
def test_a_bad_request_on_one_rank():
    assert_refused_untouched(mlp(), [FSDP(), Rematerialize(["0", "missing"][dist.get_rank()])], "matches 'missing'")


@on_ranks(2)
def test_backward_from_different_outputs():
    torch.manual_seed(0)
    eager, jitted = pair(Apply(lambda self, x: (self.linear(x), self.other(x)), other=nn.Linear(4, 4)), FSDP())
    jitted(rows())[dist.get_rank()].sum().backward()
    (sum(eager(rows())).sum() / 2).backward()
    assert_same(gradients(jitted), gradients(eager))


@on_ranks(2)
def test_one_rank_skips_backward():
    jitted = jit(mlp(), FSDP())
    result = jitted(rows(width=8))
    with pytest.raises(
        TracefitError, match="rank 0 has a backward pass of Sequential number 1, rank 1 has a forward pass"
    ):
        jitted(rows(width=8)) if dist.get_rank() else result.sum().backward()


@on_ranks(2)
def test_one_rank_asks_for_the_state_dict():
    jitted = jit(mlp(), FSDP())
    with pytest.raises(TracefitError, match="full_state_dict"):
        jitted(rows(width=8)) if dist.get_rank() else full_state_dict(jitted)


@on_ranks(2)
def test_a_call_that_one_rank_cannot_capture():
    with pytest.raises(TracefitError, match="Cannot capture"):
        jit(mlp(), FSDP())(rows(width=8 + dist.get_rank()))


@pytest.mark.parametrize("calls", [0, 1, 2])
@on_ranks(2)
def test_a_rank_that_dies(calls):
    def train():
        for _ in range(3):
            yield (result := jitted(rows(width=8)))
            yield result.sum().backward()

    jitted = jit(mlp(), FSDP())
    steps = train()
    for _ in range(calls):
        next(steps)
    dist.barrier()
    if dist.get_rank() == 1:
        die()
    with pytest.raises(TracefitError, match="lost contact"):
        next(steps)


@on_ranks(2)
def test_a_rank_whose_kernel_raises():
    torch.manual_seed(0)
    jitted = jit(nn.Sequential(nn.Embedding(6, 8), *mlp()), FSDP())
    expected = jitted(torch.tensor([1, 2]))
    with pytest.raises((TracefitError, IndexError)[dist.get_rank()], match="index out of range"):
        jitted(torch.tensor([1, 2 + 10 * dist.get_rank()]))
    assert torch.equal(jitted(torch.tensor([1, 2])), expected)


@on_ranks(2)
def test_different_models_of_one_structure():
    models = [jit(mlp(), FSDP()) for _ in range(2)]
    with pytest.raises(TracefitError, match=r"Sequential number 1.*Sequential number 2"):
        models[dist.get_rank()](rows(width=8))


@on_ranks(2)
def test_a_collective_inside_forward_is_refused():
    with pytest.raises(TracefitError, match="communicates with other ranks"):
        jit(Apply(lambda self, x: (dist.all_reduce(x), self.linear(x))), FSDP())(rows())


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@on_ranks(4, timeout=60)
def test_a_rank_that_dies_inside_a_trace_stops_those_that_wait_for_others(shape):
    jitted = jit(mlp(4), FSDP(init_device_mesh("cpu", shape)))
    result = jitted(rows(width=8))
    if dist.get_rank() == 3:
        collectives.await_release = lambda tensors: die()
    with pytest.raises(TracefitError, match="lost contact"):
        result.sum().backward()


@on_ranks(2)
def test_no_sync_on_one_rank_only():
    jitted = jit(mlp(), FSDP())
    with (
        pytest.raises(TracefitError, match="under no_sync"),
        jitted.no_sync() if dist.get_rank() else torch.enable_grad(),
    ):
        jitted(rows(width=8)).sum().backward()


@on_ranks(2, timeout=40)
def test_an_earlier_model_that_one_rank_has_collected_changes_nothing():
    earlier, (eager, jitted) = [jit(mlp(), FSDP())], pair(mlp(), FSDP())
    if dist.get_rank() == 0:
        earlier.clear()
        gc.collect()
    assert_same([each.full_tensor() for each in jitted.parameters()], [*eager.parameters()])


@on_ranks(2)
def test_gathers_of_different_tensors_are_not_joined():
    eager, jitted = pair(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), FSDP())
    for each in eager, jitted:
        each(torch.ones(2, 8)).square().sum().backward()
    one, bias, other, _ = jitted.parameters()
    for tensors in (one, other), (one.detach(), one.grad), (2 * one, 2 * bias):
        with pytest.raises(TracefitError, match="every rank must ask"):
            tensors[dist.get_rank()].full_tensor()
    assert one.grad.norm().item() == pytest.approx(eager[0].weight.grad.norm().item())
    assert float(one.detach().sum()) == pytest.approx(float(eager[0].weight.detach().sum()), abs=1e-6)
