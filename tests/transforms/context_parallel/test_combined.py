"""Context parallelism with the other transforms, and its memory."""

import copy
import traceback

import peft
import pytest
import thunder
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tracefit
from benchmarks.meter import Peak, live_bytes
from tests.mesh.faults import AtOp
from tests.models import WITHOUT_DROPOUT, batch, build, construct
from tests.parity import (
    assert_same,
    assert_same_step,
    assert_trains_alike,
    backward_on,
    gradients,
    jit,
    op_names,
    pair,
    suggested_budget,
)
from tests.ranks import on_ranks
from tests.transforms.context_parallel.test_models import TEXT, packed, padded
from tracefit import (
    FSDP,
    ChunkedLoss,
    ContextParallel,
    Fit,
    Materialize,
    Offload,
    Rematerialize,
    TensorParallel,
    TracefitError,
    explain,
    full_state_dict,
)


def llama(**changes):
    return build("llama", **WITHOUT_DROPOUT | changes)


def smallest(model, inputs, *transforms, **options):
    with pytest.raises(TracefitError, match="No plan fits") as refusal:
        backward_on(inputs)(jit(copy.deepcopy(model), *transforms, Fit(1, **options)))
    return suggested_budget(refusal)


@pytest.mark.sweep
@pytest.mark.parametrize("way", ["all ranks", "other dimension", "both dimensions"])
@on_ranks(4)
def test_two_by_two_with_fsdp(way):
    """The two teams have other lengths, and one has no mask."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
    with pytest.raises(TracefitError, match="on 2 of its parent mesh's 4 ranks"):
        jit(llama(), ContextParallel(mesh["cp"]))(**batch("llama")).loss.backward()
    shards = {"all ranks": None, "other dimension": mesh["dp"], "both dimensions": mesh}[way]
    eager, jitted = pair(llama(), FSDP(shards), ContextParallel(mesh["cp"]), ChunkedLoss(), Fit("1MiB"))
    batches = padded("llama"), batch("llama", 1, 24)
    for inputs in batches:
        (eager(**inputs).loss / 2).backward()
    with jitted.no_sync():
        (jitted(**batches[dist.get_rank() // 2]).loss / 4).backward()
    (jitted(**batches[dist.get_rank() // 2]).loss * 3 / 4).backward()
    assert_same(gradients(jitted), gradients(eager))
    assert len(jitted.lm_head.weight.to_local()) <= (25 if way == "all ranks" else 49)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
@on_ranks(4)
def test_with_tensor_parallelism(name):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "tp"))
    with pytest.raises(TracefitError, match="ContextParallel and TensorParallel overlap"):
        jit(llama(), ContextParallel(), TensorParallel())
    others = [ChunkedLoss(), FSDP(mesh["cp"])] * (name != "gpt2")
    model = build(name, **WITHOUT_DROPOUT | {"num_hidden_layers": 1})
    eager, jitted = pair(model, ContextParallel(mesh["cp"]), TensorParallel(mesh["tp"]), *others)
    assert_trains_alike(eager, jitted, [batch(name, length=11), packed(name, length=14)])
    assert "mix tokens" not in repr(explain(jitted)) or name == "mixtral"


@pytest.mark.sweep
@on_ranks(2, timeout=240)
def test_the_smallest_plan_has_tiles_and_holds_its_budget_where_ranks_plan_differently():
    model, inputs = llama(intermediate_size=1024, num_hidden_layers=3), batch("llama", length=1025, size=1)
    inputs, transforms = inputs | {"use_cache": False}, (FSDP(), ContextParallel(), ChunkedLoss())
    budget = smallest(model, inputs, *transforms)
    eager, jitted = pair(model, *transforms, Fit(budget * (1 + 19 * dist.get_rank())))
    assert_same_step(eager, jitted, backward_on(inputs))
    assert ("in_tiles" in op_names(thunder.last_backward_traces(jitted)[-1])) == (dist.get_rank() == 0)
    jitted.zero_grad()
    with Peak() as peak:
        backward_on(inputs)(jitted)
    assert peak.bytes - peak.start < explain(jitted).peak_bytes <= budget * (1 + 19 * dist.get_rank())


@pytest.mark.sweep
@pytest.mark.parametrize("name", TEXT)
@on_ranks(2, timeout=400)
def test_every_text_model_where_one_rank_recomputes_all_and_the_other_nothing(name):
    model, inputs = build(name, **WITHOUT_DROPOUT), padded(name, length=61)
    transforms = FSDP(), ContextParallel(), ChunkedLoss()
    budget = smallest(model, inputs, *transforms) * (1 + 19 * dist.get_rank())
    eager, jitted = pair(model, *transforms, Fit(budget))
    assert_same_step(eager, jitted, backward_on(inputs))
    jitted.zero_grad()
    with Peak() as peak:
        backward_on(inputs)(jitted)
    assert peak.bytes - peak.start + sum(each.to_local().nbytes for each in jitted.parameters()) <= budget


@pytest.mark.sweep
@pytest.mark.parametrize("way", ["offload", "adapters", "fused", "in backward"])
@on_ranks(2, timeout=400)
def test_with_other_ways_to_save_memory(way, tmp_path):
    model, options = llama(num_key_value_heads=1 + (way != "offload")), {}
    others = [Rematerialize("*.mlp"), Offload(to=tmp_path)] if way == "offload" else [ChunkedLoss(), Fit("6MiB")]
    if way == "adapters":
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    options = {"executors": ["torchcompile"]} if way == "fused" else {}
    eager, jitted = copy.deepcopy(model), thunder.jit(model, transforms=[ContextParallel(), *others], **options)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (eager, jitted)]
    if way == "in backward":
        tracefit.attach(jitted, optimizers[1], in_backward=True)
    for length in (601, 500, 3)[: 3 if way == "fused" else 1]:
        for each, optimizer in zip((eager, jitted), optimizers, strict=True):
            backward_on(batch("llama", length=length) | {"use_cache": False})(each)
            optimizer.step()
            optimizer.zero_grad()
    assert_same(full_state_dict(jitted), eager.state_dict())
    assert ("reload" in op_names(thunder.last_backward_traces(jitted)[-1])) == (way == "offload")


@on_ranks(2)
def test_checkpoints_and_generate(tmp_path):
    eager, jitted = pair(llama(), ContextParallel())
    assert_trains_alike(eager, jitted, [batch("llama")])
    optimizer = torch.optim.AdamW(jitted.parameters())
    optimizer.step()
    torch.optim.AdamW(eager.parameters()).step()
    tracefit.save(tmp_path / "run", jitted, optimizer)
    tracefit.export(tmp_path / "model", jitted)
    with tracefit.meta_init():
        blank = construct("llama")
    sharded = jit(blank, ContextParallel(), FSDP(), Materialize(tmp_path / "model"))
    tracefit.load(
        tmp_path / "run", again := jit(llama(seed=1), ContextParallel()), torch.optim.AdamW(again.parameters())
    )
    tracefit.load(tmp_path / "run", sharded, torch.optim.AdamW(sharded.parameters()))
    for each in (again, sharded):
        assert_same(full_state_dict(each), full_state_dict(jitted), atol=0, rtol=0)
    eager.load_state_dict(full_state_dict(jitted))
    ids = batch("llama")["input_ids"]
    assert torch.equal(*(each.eval().generate(ids, max_new_tokens=3) for each in (eager, sharded)))


@on_ranks(2)
def test_an_error_on_one_rank_reaches_the_other_and_the_next_call_works():
    eager, jitted = pair(llama(num_hidden_layers=1), FSDP(), ContextParallel())
    for length in (9, 11):
        backward_on(batch("llama", length=length))(jitted)
    for count in (120, 400):

        def tick(ticks=iter(range(999)), count=count):  # noqa: B008
            is_sending = any(each.f_code.co_name == "exchange" for each, _ in traceback.walk_stack(None))
            if not is_sending and next(ticks, None) == count and dist.get_rank():
                raise torch.OutOfMemoryError("injected")

        with pytest.raises((TracefitError, torch.OutOfMemoryError), match="injected"), AtOp(tick):
            backward_on(batch("llama", length=13))(jitted)
    assert_same_step(eager, jitted, backward_on(batch("llama", length=13)))


@pytest.mark.sweep
@on_ranks(2, timeout=240)
def test_a_rank_of_two_needs_little_over_half():
    inputs, peaks = batch("llama", length=4096, size=1) | {"use_cache": False}, []
    for transform in (Materialize(), ContextParallel()):
        others = live_bytes()
        jitted = jit(llama(num_hidden_layers=4, hidden_size=64, intermediate_size=192, vocab_size=2048), transform)
        with Peak() as peak:
            backward_on(inputs)(jitted)
        peaks.append(peak.bytes - others)
    assert peaks[1] <= 0.6 * peaks[0]
    assert 0.9 * explain(jitted).peak_bytes < peaks[1] <= explain(jitted).peak_bytes
    names = op_names(thunder.last_traces(jitted)[-1])
    assert names.count("all_to_all") == 4 * 4
    assert "aten_mul_Tensor" in names[(first := names.index("all_to_all")) : names.index("wait", first)]
