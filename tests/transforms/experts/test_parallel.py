"""Expert parallelism on real ranks, against eager on each rank's batch."""

import copy

import pytest
import thunder
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from transformers.modeling_outputs import CausalLMOutput

import tracefit
from tests.models import batch, build
from tests.parity import (
    assert_ranks_train_alike,
    assert_same,
    assert_same_step,
    backward_on,
    gradients,
    jit,
    loss_of,
    mostly_in_the_sweep,
    on_every_rank,
    op_names,
    pair,
    suggested_budget,
)
from tests.planner.test_fit import measured
from tests.ranks import on_ranks
from tests.transforms.experts.models import MIXTURES, adapted, config_of, mixture, rounded_pair
from tracefit import (
    FSDP,
    ChunkedLoss,
    ContextParallel,
    ExpertParallel,
    Fit,
    Materialize,
    Quantize,
    Rematerialize,
    TensorParallel,
    TracefitError,
    explain,
    full_state_dict,
)
from tracefit.executors import grouped
from tracefit.report.modules import gathered as gathered_weights


def uneven(step, rank):
    return batch("llama", 10 * step + rank, 9 + 6 * rank)


def moves_tokens(jitted, layers=2):
    forward, backward = (op_names(x(jitted)[-1]) for x in (thunder.last_traces, thunder.last_backward_traces))
    return forward.count("expert_mm") == 2 * layers == backward.count("expert_mm")


@pytest.mark.parametrize("name", mostly_in_the_sweep(MIXTURES, "gpt_oss"))
@on_ranks(2)
def test_beside_fsdp(name):
    jitted = assert_ranks_train_alike(mixture(name), uneven, ExpertParallel(), FSDP(), ChunkedLoss(), Fit("1GiB"))
    assert moves_tokens(jitted) and "Expert parallel over 2 ranks" in str(explain(jitted))
    gathered = gathered_weights(explain(jitted)._facts.timeline)[0]
    assert any("q_proj" in each for each in gathered) and not any(each.endswith("down_proj") for each in gathered)


@pytest.mark.parametrize("name", mostly_in_the_sweep(MIXTURES, "mixtral"))
@on_ranks(4, timeout=280)
def test_alone_on_four_ranks(name):
    jitted = assert_ranks_train_alike(mixture(name, num_hidden_layers=1), uneven, ExpertParallel(), Rematerialize())
    sharded = [each.dim() for each in jitted.parameters() if each.placements[0].is_shard()]
    assert sharded == [3, 3] and moves_tokens(jitted, 1)


class Routed(nn.Module):
    """Experts in plain PyTorch, to which the caller routes the rows."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(16, 16)
        self.up, self.down = nn.Parameter(torch.randn(4, 16, 32) / 4), nn.Parameter(torch.randn(4, 16, 32) / 4)

    def forward(self, x, chosen):
        ends, order = (chosen[:, None] <= torch.arange(4)).sum(0).int(), chosen.argsort()
        hidden = torch._grouped_mm(self.first(x)[order], self.up, ends).tanh()
        return CausalLMOutput(torch._grouped_mm(hidden, self.down.mT, ends).square().mean())


ROUTINGS = [(0, 4), (0, 1), (3, 4), (1, 3)]


def routed(step, rank):
    generator, count = torch.Generator().manual_seed(10 * step + rank), 300 - 297 * (rank == 1 and step == 3)
    chosen = torch.randint(*ROUTINGS[step], [count], generator=generator)
    return {"x": torch.randn(count, 16, generator=generator), "chosen": chosen}


@on_ranks(2)
def test_any_routing_matches_and_keeps_the_smallest_budget():
    with pytest.raises(TracefitError) as refusal:
        jit(Routed(), ExpertParallel(), Fit(1))(**routed(0, dist.get_rank()))
    budget = suggested_budget(refusal)
    assert_ranks_train_alike(Routed(), routed, ExpertParallel(), FSDP(), steps=4)

    for step in range(3):
        inputs, transforms = routed(step, dist.get_rank()), (ExpertParallel(), Fit(budget))
        peak, jitted = measured(Routed, inputs, *transforms, optimizer=torch.optim.SGD)
        assert peak <= budget and moves_tokens(jitted, 1)


@on_ranks(2)
def test_accumulation_under_no_sync():
    eager, jitted = pair(Routed(), ExpertParallel(), FSDP())
    with jitted.no_sync():
        loss_of(jitted, routed(0, dist.get_rank())).backward()
    loss_of(jitted, routed(1, dist.get_rank())).backward()
    for step in range(2):
        on_every_rank(eager, routed, step)
    assert_same(gradients(jitted), gradients(eager))


@pytest.mark.parametrize("failing_call", [0, 30])
@on_ranks(2)
def test_an_error_on_one_rank_reaches_the_other_and_the_next_step_is_right(failing_call):
    (eager, jitted), usual, calls = pair(Routed(), ExpertParallel(), FSDP()), grouped.multiply, iter(range(999))

    def failing(*args):
        if dist.get_rank() == 1 and next(calls) == failing_call:
            raise MemoryError("no room")
        return usual(*args)

    grouped.multiply = failing
    with pytest.raises((MemoryError, TracefitError), match="no room"):
        loss_of(jitted, routed(0, dist.get_rank())).backward()
    jitted.zero_grad()
    loss_of(jitted, routed(1, dist.get_rank())).backward()
    on_every_rank(eager, routed, 1)
    assert_same(gradients(jitted), gradients(eager))


@on_ranks(2)
def test_quantized_experts_with_adapters():
    transforms = Quantize(), ExpertParallel(), FSDP(), ChunkedLoss(), Fit("1GiB")
    eager, jitted = rounded_pair(adapted(mixture()), *transforms)
    assert_ranks_train_alike(eager, uneven, jitted=jitted)
    assert moves_tokens(jitted)


@on_ranks(4, timeout=280)
def test_with_replicas_and_a_resume_on_another_layout(tmp_path):
    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep")), Routed()
    jitted = assert_ranks_train_alike(model, routed, FSDP(mesh), ExpertParallel(mesh["ep"]))
    tracefit.save(tmp_path, jitted)
    tracefit.load(tmp_path, other := jit(Routed(), ExpertParallel()))
    assert_same(full_state_dict(other), full_state_dict(jitted), atol=0, rtol=0)
    with pytest.raises(TracefitError, match="They must be the same"):
        jit(Routed(), FSDP(), ExpertParallel(mesh["ep"]))


@pytest.mark.sweep
@on_ranks(2)
def test_from_the_meta_device(tmp_path):
    model = mixture()
    model.save_pretrained(tmp_path)
    dist.barrier()
    with tracefit.meta_init():
        blank = type(model)(config_of("qwen3_moe"))
    assert_ranks_train_alike(model, uneven, jitted=jit(blank, ExpertParallel(), Materialize(tmp_path)))


@pytest.mark.sweep
@on_ranks(2)
def test_beside_context_parallelism():
    eager, jitted = pair(mixture(), ExpertParallel(), ContextParallel(), FSDP())
    assert_same_step(eager, jitted, backward_on(batch("llama")))
    assert moves_tokens(jitted)


@pytest.mark.sweep
@on_ranks(4, timeout=280)
def test_beside_tensor_parallelism():
    mesh, eager = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "tp")), mixture(num_hidden_layers=1)
    jitted = jit(copy.deepcopy(eager), ExpertParallel(mesh["ep"]), TensorParallel(mesh["tp"]))
    loss_of(jitted, uneven(0, mesh["ep"].get_local_rank())).backward()
    for rank in range(2):
        (loss_of(eager, uneven(0, rank)) / 2).backward()
    assert_same(gradients(jitted), gradients(eager))


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
@on_ranks(2)
def test_a_model_without_grouped_matmuls_is_refused():
    with pytest.raises(TracefitError, match="stacked in one tensor"):
        jit(build("llama"), ExpertParallel())
    model = mixture(num_hidden_layers=1)
    model.set_experts_implementation("batched_mm")
    with pytest.raises(TracefitError, match='experts_implementation="grouped_mm"'):
        jit(model, ExpertParallel())(**batch("llama"))
