import copy
import functools
import random

import peft
import pytest
import thunder
import torch
import torch.distributed as dist

from tests.models import ARCHITECTURES, WITHOUT_DROPOUT, batch, build, construct, mlp
from tests.parity import (
    assert_as_close_to_float32,
    assert_ranks_train_alike,
    assert_same,
    assert_same_step,
    assert_trains_alike,
    backward_on,
    jit,
    mostly_in_the_sweep,
    op_names,
    pair,
    suggested_budget,
)
from tests.phantom.races import watching_the_host
from tests.ranks import on_ranks
from tests.runtime.updates import loops
from tests.transforms import test_tiles as tiles
from tests.transforms.test_log_probabilities import Policy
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
    meta_init,
)
from tracefit.executors.loss.chunks import Chunking

pytestmark = pytest.mark.cuda
ADAMW = functools.partial(torch.optim.AdamW, fused=True)


def on_gpu(inputs):
    return {name: tensor.cuda() for name, tensor in inputs.items()}


@pytest.mark.parametrize("name", mostly_in_the_sweep(["llama", "gpt2", "t5", "resnet"], "llama", "gpt2"))
def test_rematerialized_training_matches_eager(name):
    batches = [on_gpu(batch(name, seed, length=10 + seed)) for seed in range(2)]
    assert_trains_alike(*pair(build(name).cuda()), batches)


def test_materialize_defaults_to_the_gpu(tmp_path):
    eager = build("llama")
    eager.save_pretrained(tmp_path)
    with meta_init():
        model = construct("llama")
    jitted = jit(model, Materialize(tmp_path))
    assert all(each.is_cuda for each in (*jitted.parameters(), *jitted.buffers()))
    assert_same(full_state_dict(jitted), eager.state_dict())


def check_sharded_training(*transforms):
    dist.init_process_group("nccl")
    model = build("llama").cuda()
    assert_ranks_train_alike(model, lambda step, rank: on_gpu(batch("llama", 2 * step + rank)), FSDP(), *transforms)


@on_ranks(1, on_gpu=True)
def test_nccl_on_one_rank():
    check_sharded_training(Rematerialize())


@pytest.mark.parametrize("is_fused", [False, True])
@on_ranks(2, on_gpu=True)
def test_nccl_on_two_ranks(is_fused):
    check_sharded_training(*[ChunkedLoss(), Fit("1GiB")] if is_fused else [Rematerialize()])


def is_fused(jitted):
    return any(op.sym.is_fusion for op in thunder.last_traces(jitted)[-1].bound_symbols)


@pytest.mark.parametrize("name", mostly_in_the_sweep(ARCHITECTURES, "llama", "mixtral", "gpt2", "bert", "resnet"))
def test_fit_fuses_and_matches_eager(name):
    eager, jitted = pair(build(name).cuda(), ChunkedLoss(), Fit("1GiB"))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_same_step(eager, jitted, backward_on(on_gpu(batch(name))), atol=1e-5)
    assert is_fused(jitted)


@pytest.mark.parametrize("name", mostly_in_the_sweep(["llama", "gemma2", "gpt2", "bert"], "llama"))
def test_fused_bfloat16_is_as_close_to_float32_as_eager(name):
    model, inputs = build(name, **WITHOUT_DROPOUT).cuda(), on_gpu(batch(name, length=48, size=8))
    assert_as_close_to_float32(model, lambda each: jit(each, ChunkedLoss(), Fit("1GiB")), inputs)


def test_torch_as_the_executor_turns_fusion_off():
    eager = build("llama").cuda()
    jitted = thunder.jit(copy.deepcopy(eager), transforms=[ChunkedLoss(), Fit("1GiB")], executors=["torch"])
    assert_trains_alike(eager, jitted, [on_gpu(batch("llama"))])
    assert not is_fused(jitted) and "fused" not in str(explain(jitted))


def wide_llama(dtype, **changes):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4, "vocab_size": 32000}
    return build("llama", **sizes | changes, attention_dropout=0, use_cache=False).to("cuda", dtype)


@pytest.mark.hollow
@pytest.mark.parametrize("executors", mostly_in_the_sweep([None, ["torch"]], None))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(1, on_gpu=True)
def test_fit_stays_within_its_budget(dtype, executors):
    """In a process of its own, so that the libraries' workspaces and the first step count."""
    torch.use_deterministic_algorithms(False)
    with pytest.raises(TracefitError, match="usable"):
        jit(build("llama").cuda(), Fit("100TiB"))
    inputs, model = on_gpu(batch("llama", length=512, size=16)), wide_llama(dtype)
    with pytest.raises(TracefitError, match="No plan fits") as refusal:
        thunder.jit(model, transforms=[ChunkedLoss(), Fit(1, optimizer=ADAMW)], executors=executors)(**inputs)
    budget = suggested_budget(refusal)
    jitted = thunder.jit(model, transforms=[ChunkedLoss(), Fit(budget, optimizer=ADAMW)], executors=executors)
    optimizer = ADAMW(jitted.parameters())
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        jitted(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert 0.9 * budget <= torch.cuda.max_memory_allocated() <= budget
    assert "reserved" in str(explain(jitted))


@pytest.mark.hollow
@pytest.mark.sweep
@on_ranks(1, on_gpu=True)
def test_the_whole_device_holds_over_changing_lengths():
    """The optimizer is not named, and another tensor is there too."""
    torch.use_deterministic_algorithms(False)
    allowed, lengths = 3 * 2**29, random.Random(0)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    jitted = jit(wide_llama(torch.bfloat16, num_hidden_layers=8), ChunkedLoss(), Fit())
    optimizer, other = ADAMW(jitted.parameters()), torch.ones(2**25, device="cuda")
    for _ in range(30):
        jitted(**on_gpu(batch("llama", length=lengths.randrange(300, 1500), size=16))).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert torch.cuda.max_memory_allocated() > 0.7 * allowed > other.nbytes
    assert thunder.cache_misses(jitted) == 2


@pytest.mark.parametrize("by_columns", [False, True])
def test_each_way_to_sum_the_heads_gradient(by_columns, monkeypatch):
    monkeypatch.setattr("tracefit.planner.options.chunkings_for", lambda *_: [Chunking(128, by_columns)])
    model, inputs = build("qwen2", vocab_size=1000, **WITHOUT_DROPOUT).cuda(), batch("qwen2", length=60, size=8)
    assert_as_close_to_float32(model, lambda each: jit(each, ChunkedLoss(), Fit("1GiB")), on_gpu(inputs))


@pytest.mark.parametrize("options", [{}, {"pinned_limit": 0}, {"parameters": True}])
@pytest.mark.parametrize("on_disk", [False, True])
def test_offload_matches_eager(on_disk, options, tmp_path):
    eager = build("llama").cuda()
    jitted = jit(copy.deepcopy(eager), Rematerialize("*.mlp"), Offload(to=tmp_path if on_disk else None, **options))
    with watching_the_host():
        for seed in range(3):
            assert_same_step(eager, jitted, backward_on(on_gpu(batch("llama", seed, 64, 32))), check_device=False)
    assert "reload" in op_names(thunder.last_backward_traces(jitted)[-1])


@pytest.mark.parametrize("name", mostly_in_the_sweep(["llama", "gpt2"], "llama"))
@on_ranks(2, on_gpu=True)
def test_tensor_parallel_training_and_generate(name):
    eager, jitted = pair(build(name).cuda(), TensorParallel(), ChunkedLoss())
    assert_trains_alike(eager, jitted, [on_gpu(batch(name, seed, length=10 + seed)) for seed in range(2)])
    ids = batch(name)["input_ids"].cuda()
    assert torch.equal(*(model.eval().generate(ids, max_new_tokens=5) for model in (eager, jitted)))


@pytest.mark.parametrize("key_heads", [2, 1], ids=["heads", "gathered keys"])
@pytest.mark.parametrize(
    "kernel", mostly_in_the_sweep(["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"], "EFFICIENT_ATTENTION")
)
@on_ranks(2, on_gpu=True)
def test_context_parallel_attention(kernel, key_heads):
    """The efficient kernel takes no grouped heads."""
    heads = 2 * key_heads if kernel != "EFFICIENT_ATTENTION" else key_heads
    sizes = {"hidden_size": 64 * heads, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    model, inputs = build("llama", attention_dropout=0.0, **sizes).cuda(), on_gpu(batch("llama", length=301))
    with only(kernel):
        assert_as_close_to_float32(model, lambda x: jit(x, FSDP(), ContextParallel(), ChunkedLoss()), inputs)


def gpu_vectors(seed):
    return torch.randn(16, 1024, generator=torch.Generator().manual_seed(seed)).cuda()


def heavy():
    """Its 128 MiB of weights outweigh the libraries' workspaces."""
    return torch.nn.Sequential(*(loops.Residual(*each) for each in mlp(4, 1024))).cuda()


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("is_tight", mostly_in_the_sweep([False, True], True))
@pytest.mark.parametrize("on_disk", [False, True])
def test_an_attached_optimizer_matches_eager(on_disk, is_tight, in_backward, is_fused, tmp_path):
    """Even the roomy budget is too small for the state's 256 MiB, so something must move."""
    to, make = (
        tmp_path if on_disk else "cpu",
        functools.partial(loops.two_groups, make=functools.partial(loops.ADAMW, fused=is_fused)),
    )
    options = {"make": make, "in_backward": in_backward}
    least = loops.least_budget(heavy(), gpu_vectors(0), to=to, **options)
    eager, ours = loops.attached(heavy(), Fit(least + (2**25 if is_tight else 2**27), offload_to=to), **options)
    loop = loops.Loop(gpu_vectors) if in_backward else loops.Loop(gpu_vectors, micro_batches=2, clip=0.1)
    with watching_the_host():
        loop.assert_alike(eager, ours, atol=1e-4)
    assert any(loops.off_device(ours[0]))


@pytest.mark.parametrize("backend", mostly_in_the_sweep(["nccl", "cpu:gloo,cuda:nccl"], "nccl"))
@on_ranks(2, on_gpu=True)
def test_attached_shards_are_clipped_on_both_devices(backend):
    """transformers' `TrainingArguments` starts NCCL alone."""
    dist.init_process_group(backend)
    least = loops.least_budget(heavy(), gpu_vectors(0), FSDP(), to="cpu")
    eager, ours = loops.attached(heavy(), FSDP(), Fit(least + 2**26, offload_to="cpu"))
    with watching_the_host():
        loops.Loop(gpu_vectors, micro_batches=2, clip=0.1).assert_alike(eager, ours, atol=1e-4)
    assert loops.off_device(ours[0])[1]


@pytest.mark.parametrize("name", mostly_in_the_sweep(tiles.QUICK, "llama"))
def test_fused_tiles_and_groups_of_heads_match_eager(name, monkeypatch):
    tiles.force(monkeypatch, head_groups=2)
    eager, jitted = pair(build(name).cuda(), *tiles.FORCED)
    assert_same_step(eager, jitted, backward_on(on_gpu(batch(name, length=48, size=8))), atol=1e-5)
    assert all(tiles.loops(jitted))


def only(kernel):
    """The float32 reference may need the math kernel."""
    return torch.nn.attention.sdpa_kernel([getattr(torch.nn.attention.SDPBackend, each) for each in (kernel, "MATH")])


def padded(inputs):
    size, length = inputs["input_ids"].shape
    mask = torch.arange(length) < torch.linspace(length // 2, length, size)[:, None]
    return inputs | {"attention_mask": mask.long(), "labels": inputs["labels"].where(mask, -100)}


@pytest.mark.parametrize(
    ("kernel", "is_padded"),
    [("FLASH", False), ("EFFICIENT", True), ("EFFICIENT", False), ("CUDNN", True), ("CUDNN", False)],
)
def test_groups_of_heads_with_several_sequences(kernel, is_padded, monkeypatch):
    tiles.force(monkeypatch, 0, 2)
    model, inputs = tiles.wide(hidden_size=256, intermediate_size=64, num_key_value_heads=4), batch("llama", 0, 64, 2)
    with only(f"{kernel}_ATTENTION"):
        jitted = assert_as_close_to_float32(
            model.cuda(), lambda each: jit(each, Fit("1GiB")), on_gpu(padded(inputs) if is_padded else inputs)
        )
    assert [loop.ops[0].kwargs["kernel"] for loop in tiles.loops(jitted)[1]] == [kernel.lower()] * 2


def test_tiles_in_which_an_expert_has_no_token(monkeypatch):
    monkeypatch.setattr("tests.phantom.references.EMPTY_GROUP", torch.nan)
    tiles.force(monkeypatch)
    model = build("mixtral", **WITHOUT_DROPOUT, intermediate_size=256, num_hidden_layers=1).cuda()
    jitted = assert_as_close_to_float32(model, lambda x: jit(x, *tiles.FORCED), on_gpu(batch("mixtral", 0, 32, 4)))
    assert any("zero_empty_groups" in op_names(loop.body) for loop in tiles.loops(jitted)[1])


def test_fused_log_probabilities_match_eager():
    eager, jitted = pair(Policy(build("llama", vocab_size=4000).cuda()), ChunkedLoss(), Fit("1GiB"))
    assert_same_step(eager, jitted, backward_on(on_gpu(batch("llama", length=48, size=8))), atol=1e-5)
    assert "fused." in str(explain(jitted))


def test_a_first_adapter_on_offloaded_weights_is_refused():
    jitted = jit(build("llama").cuda(), Offload(parameters=True))
    with pytest.raises(TracefitError, match=r"first adapter before thunder\.jit"):
        jitted.add_adapter(peft.LoraConfig())
    assert not any("lora" in name for name, _ in jitted.named_parameters())
