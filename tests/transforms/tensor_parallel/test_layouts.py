"""Loading, saving and training across layouts, and on two axes."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tracefit
from tests.materialize.loading import assert_equal, count_reads, loaded
from tests.models import CAUSAL, batch, build, construct
from tests.parity import assert_near, assert_same, backward_on, gradients, jit, loss_of
from tests.ranks import on_ranks
from tracefit import FSDP, ChunkedLoss, Fit, Float8Gather, TensorParallel, TracefitError, full_state_dict


@pytest.mark.parametrize("name", ["llama", "gpt2", "phi3", "mixtral"])
@on_ranks(2)
def test_each_rank_reads_its_own_slices_and_export_restores_the_order(name, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    eager = build(name, **sizes)
    eager.save_pretrained(tmp_path / "source")  # The first rank writes.
    dist.barrier()
    read = count_reads()
    jitted = loaded(lambda: construct(name, **sizes), tmp_path / "source", TensorParallel())
    assert sum(read) == sum(each.to_local().nbytes for each in jitted.parameters())
    assert_same(jitted.eval()(**batch(name)).logits, eager.eval()(**batch(name)).logits)
    tracefit.export(tmp_path / "exported", jitted)
    assert_equal(CAUSAL.from_pretrained(tmp_path / "exported").state_dict(), eager.state_dict())


@on_ranks(3)
def test_initialised_into_splits_it_equals_eager():
    jitted = loaded(lambda: build("gpt2"), None, TensorParallel())
    assert_equal(full_state_dict(jitted), build("gpt2").state_dict())
    jitted.load_state_dict(other := build("gpt2", seed=1).state_dict())
    assert_equal(full_state_dict(copy.deepcopy(jitted)), other)


def two_axes(**options):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return FSDP(mesh["dp"], **options), TensorParallel(mesh["tp"])


@pytest.mark.sweep
@on_ranks(4, timeout=240)
def test_a_run_resumes_under_each_other_layout(tmp_path):
    def step(model, optimizer, seed):
        backward_on(batch("gpt2", seed))(model.eval())
        optimizer.step()
        optimizer.zero_grad()

    eager = build("gpt2", num_hidden_layers=1)
    reference = torch.optim.AdamW(eager.parameters(), eps=1e-3)
    for seed, transforms in enumerate([[FSDP()], [TensorParallel()], two_axes(), [FSDP()]]):
        jitted = jit(build("gpt2", seed, num_hidden_layers=1), *transforms)
        optimizer = torch.optim.AdamW(jitted.parameters(), eps=1e-3)
        if seed:
            tracefit.load(tmp_path, jitted, optimizer)
        step(jitted, optimizer, seed)
        step(eager, reference, seed)
        assert_same(full_state_dict(jitted), eager.state_dict())
        tracefit.save(tmp_path, jitted, optimizer)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["llama", "gpt2"])
@on_ranks(4, timeout=240)
def test_two_by_two_matches_eager_with_clipping(name):
    def batch_for(step, replica):
        return batch(name, 2 * step + replica, length=10 + 3 * replica)

    eager, own = build(name, num_hidden_layers=1).eval(), dist.get_rank() // 2
    others = [ChunkedLoss(), Fit("300KiB")] if name == "llama" else []
    jitted = jit(copy.deepcopy(eager), *two_axes(), *others)
    assert sum(each.to_local().numel() for each in jitted.parameters()) < 0.3 * eager.num_parameters()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9, foreach=True) for each in (eager, jitted)]
    for step, order in enumerate([2, torch.inf]):
        for micro in (step, step + 2):
            sum(loss_of(eager, batch_for(micro, replica)) / 2 for replica in range(2)).backward()
        with jitted.no_sync():
            backward_on(batch_for(step, own))(jitted)
        backward_on(batch_for(step + 2, own))(jitted)
        norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 0.05, order) for each in (eager, jitted)]
        assert_same((norms[1].full_tensor(), gradients(jitted)), (norms[0], gradients(eager)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(full_state_dict(jitted), eager.state_dict())
    with pytest.raises(TracefitError, match=r"rank 2 has input_ids.*rank 3 has"):
        jitted(**batch_for(0, dist.get_rank() == 3) if own else batch_for(0, 0))


@on_ranks(4)
def test_two_axes_with_mixed_precision_and_a_custom_gather():
    """float8 changes each gradient by a few hundredths. A sum over the wrong ranks would halve or double it."""
    eager = build("llama", num_hidden_layers=1, attention_bias=False).eval()
    jitted = jit(copy.deepcopy(eager), *two_axes(param_dtype=torch.bfloat16, gather=Float8Gather()))
    sum(loss_of(eager, batch("llama", replica)) / 2 for replica in range(2)).backward()
    backward_on(batch("llama", dist.get_rank() // 2))(jitted)
    assert_near(gradients(jitted), gradients(eager), 0.12)
