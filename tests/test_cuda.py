import copy
import os

import pytest
import thunder
import torch
import torch.distributed as dist

from tests.models import batch, build, construct
from tests.parity import (
    assert_ranks_train_alike,
    assert_same,
    assert_same_step,
    assert_trains_alike,
    backward_on,
    jit,
    op_names,
    pair,
)
from tests.ranks import on_ranks
from tracefit import (
    FSDP,
    ChunkedLoss,
    Fit,
    Materialize,
    Offload,
    Rematerialize,
    TensorParallel,
    TracefitError,
    explain,
    full_state_dict,
    meta_init,
)


def on_gpu(inputs):
    return {name: tensor.cuda() for name, tensor in inputs.items()}


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "resnet"])
def test_rematerialized_training_matches_eager(name):
    batches = [on_gpu(batch(name, seed, length=10 + seed)) for seed in range(2)]
    assert_trains_alike(*pair(build(name).cuda()), batches)


@pytest.mark.cuda
def test_materialize_defaults_to_the_gpu(tmp_path):
    eager = build("llama")
    eager.save_pretrained(tmp_path)
    with meta_init():
        model = construct("llama")
    jitted = jit(model, Materialize(tmp_path))
    assert all(each.is_cuda for each in (*jitted.parameters(), *jitted.buffers()))
    assert_same(full_state_dict(jitted), eager.state_dict())


def check_sharded_training():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model = build("llama").cuda()
    assert_ranks_train_alike(model, lambda step, rank: on_gpu(batch("llama", 2 * step + rank)), FSDP(), Rematerialize())


@pytest.mark.cuda
@on_ranks(1, start_group=False)
def test_nccl_on_one_rank():
    check_sharded_training()


@pytest.mark.cuda(2)
@on_ranks(2, start_group=False)
def test_nccl_on_two_ranks():
    check_sharded_training()


@pytest.mark.cuda
def test_fit_stays_within_its_budget():
    with pytest.raises(TracefitError, match="usable"):
        jit(build("llama").cuda(), Fit("100TiB"))
    inputs, model = (
        on_gpu(batch("llama", length=512, size=16)),
        build("llama", num_hidden_layers=8, attention_dropout=0, use_cache=False),
    )
    eager, roomy = pair(model.cuda(), ChunkedLoss(), Fit("2GiB"))
    assert_trains_alike(eager, roomy, [inputs])
    budget = 0.6 * explain(roomy).peak_bytes
    jitted = jit(copy.deepcopy(eager), ChunkedLoss(), Fit(budget))
    jitted.zero_grad()
    others = torch.cuda.memory_allocated() - sum(each.nbytes for each in jitted.parameters())
    torch.cuda.reset_peak_memory_stats()
    jitted(**inputs).loss.backward()
    assert torch.cuda.max_memory_allocated() - others <= budget
    assert "reserved" in str(explain(jitted))


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"pinned_limit": 0}, {"parameters": True}])
@pytest.mark.parametrize("on_disk", [False, True])
def test_offload_matches_eager(on_disk, options, tmp_path):
    eager = build("llama").cuda()
    jitted = jit(copy.deepcopy(eager), Rematerialize("*.mlp"), Offload(to=tmp_path if on_disk else None, **options))
    for seed in range(3):
        assert_same_step(eager, jitted, backward_on(on_gpu(batch("llama", seed, 64, 32))), check_device=False)
    assert "reload" in op_names(thunder.last_backward_traces(jitted)[-1])


@pytest.mark.cuda(2)
@pytest.mark.parametrize("name", ["llama", "gpt2"])
@on_ranks(2, start_group=False)
def test_tensor_parallel_training_and_generate(name):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    eager, jitted = pair(build(name).cuda(), TensorParallel(), ChunkedLoss())
    assert_trains_alike(eager, jitted, [on_gpu(batch(name, seed, length=10 + seed)) for seed in range(2)])
    ids = batch(name)["input_ids"].cuda()
    assert torch.equal(*(model.eval().generate(ids, max_new_tokens=5) for model in (eager, jitted)))
