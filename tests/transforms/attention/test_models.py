"""Packed and padded batches through real architectures, alone and with the other transforms."""

import pytest
import thunder
import torch
import torch.distributed as dist
import transformers

from tests.models import DECODER, WITHOUT_DROPOUT, batch, build
from tests.parity import (
    assert_ranks_train_alike,
    assert_same,
    assert_same_step,
    backward_on,
    mostly_in_the_sweep,
    pair,
    split_pair,
)
from tests.planner.test_fit import measured
from tests.ranks import on_ranks
from tests.transforms.attention.programs import drops_all_masks, remarks, tokens
from tests.transforms.test_tiles import TEXT, force, loops
from tracefit import FSDP, ChunkedLoss, ContextParallel, Fit, Offload, Rematerialize, explain
from tracefit.executors.rules.attention import SMALL_MASK

WITH_BIASES = "t5", "bloom"  # They add learned or sloping numbers to the scores.


def model_of(name, implementation=None, **changes):
    options = WITHOUT_DROPOUT | {"use_cache": False, "attn_implementation": implementation} | changes
    if name != "gpt_oss":
        return build(name, **options)
    sizes = {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 6}
    config = transformers.AutoConfig.for_model(name, **DECODER | sizes | options)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def batch_of(kind, seed=0, length=24, size=2):
    inputs, made = batch("llama", seed, length, size), tokens(seed, length, "none" if kind == "packed" else kind, size)
    if kind == "packed":
        return inputs | {
            "position_ids": made["positions"],
            "labels": inputs["labels"].where(made["positions"] > 0, -100),
        }
    return inputs | {"attention_mask": made["is_token"], "labels": inputs["labels"].where(made["is_token"] > 0, -100)}


def with_logits(inputs):
    def run(model):
        (result := model(**inputs)).loss.backward()
        return result.loss, result.logits

    return run


@pytest.mark.parametrize("implementation", [None, "eager"])
@pytest.mark.parametrize("name", mostly_in_the_sweep([*TEXT, "gpt_oss"], "mistral", "gemma2", "gpt_oss"))
def test_padding_anywhere_and_packing(name, implementation, monkeypatch):
    monkeypatch.setitem(SMALL_MASK, "cpu", 1)
    eager, jitted = pair(model_of(name, implementation), Fit("1GiB"))
    for seed, kind in enumerate(["right", "left", "holes", *["packed"] * (name not in ("t5", "bart", "bloom"))]):
        assert_same_step(eager, jitted, with_logits(batch_of(kind, seed)), atol=1e-5)
        assert name in WITH_BIASES or kind == "packed" or drops_all_masks(jitted), remarks(jitted)


def test_new_documents_and_lengths_need_no_compile():
    eager, jitted = pair(model_of("mistral"), ChunkedLoss(), Fit("1GiB"))
    for seed, length in enumerate([20, 31, 300, 77, 77]):
        assert_same_step(eager, jitted, backward_on(batch_of("packed", seed, length)))
    assert thunder.cache_misses(jitted) == 2
    assert {op.args[1].shape[1] for op in thunder.last_traces(jitted)[-1].bound_symbols if "visible" in op.kwargs} == {
        2
    }
    assert "causal, a window of 6, " in remarks(jitted)[0] and " documents" in remarks(jitted)[0]


@pytest.mark.parametrize("name", mostly_in_the_sweep(["llama", "gpt_oss"], "llama"))
def test_memory_is_linear_in_the_length(name):
    peaks = []
    for length in (512, 4096):
        inputs = batch_of("packed" if name == "llama" else "right", length=length, size=1 + (name != "llama"))
        peak, jitted = measured(lambda: model_of(name), inputs, ChunkedLoss(), Fit("1GiB", optimizer=torch.optim.AdamW))
        assert peak <= explain(jitted).peak_bytes
        peaks.append(peak)
    assert peaks[1] <= 8 * peaks[0]


@pytest.mark.parametrize("name", ["mistral", "gpt_oss"])
def test_with_recomputation_tiles_and_offload(name, monkeypatch, tmp_path):
    force(monkeypatch, 4, 2)
    eager, jitted = pair(model_of(name), Rematerialize(), Offload(to=tmp_path), ChunkedLoss(), Fit("1GiB"))
    assert_same_step(eager, jitted, backward_on(batch_of("both", length=300)))
    assert drops_all_masks(jitted) and any("visible" in loop.ops[0].kwargs for loop in loops(jitted)[1])


@pytest.mark.parametrize("name", ["mistral", "gpt_oss"])
def test_under_the_models_own_checkpoints(name):
    (model := model_of(name)).gradient_checkpointing_enable()
    assert_same_step(*pair(model, Fit("1GiB")), backward_on(batch_of("left")))


def test_generate_from_padded_prompts():
    eager, jitted = pair(model_of("gemma2", "eager").eval(), Fit("1GiB"))
    inputs = {name: each for name, each in batch_of("left", length=12).items() if name != "labels"}
    assert_same(
        *(model.generate(**inputs, max_new_tokens=3, do_sample=False, use_cache=True) for model in (jitted, eager))
    )


@on_ranks(2)
def test_sharded_ranks_with_different_kinds_of_batch():
    def batch_for(step, rank):
        return batch_of(("packed", "right")[rank], 2 * step + rank)

    assert drops_all_masks(assert_ranks_train_alike(model_of("llama"), batch_for, FSDP(), ChunkedLoss(), Fit("1GiB")))


@pytest.mark.parametrize("name", mostly_in_the_sweep(["mistral", "gpt_oss"], "gpt_oss"))
@on_ranks(2)
def test_under_tensor_parallelism(name):
    eager, jitted = split_pair(model_of(name), batch("llama"), ChunkedLoss(), Fit("1GiB"))
    assert_same_step(eager, jitted, backward_on(batch_of("both")))
    heads = {op.args[0].shape[1] for op in thunder.last_traces(jitted)[-1].bound_symbols if "visible" in op.kwargs}
    assert heads == {2} and "skip the head" in str(explain(jitted))


@pytest.mark.parametrize(
    "name, kind, heads, key_heads",
    [
        pytest.param("mistral", "packed", 4, 2, marks=pytest.mark.sweep),
        ("llama", "packed", 4, 1),
        pytest.param("gpt_oss", "left", 4, 1, marks=pytest.mark.sweep),
        ("gpt_oss", "left", 1, 1),
        pytest.param("llama", "packed", 1, 1, marks=pytest.mark.sweep),
    ],
)
@on_ranks(2)
def test_under_context_parallelism(name, kind, heads, key_heads):
    SMALL_MASK["cpu"] = 1 + dist.get_rank() * 2**16
    model = model_of(name, num_attention_heads=heads, num_key_value_heads=key_heads)
    eager, jitted = pair(model, ContextParallel(), ChunkedLoss(), Fit("1GiB"))
    for length in (41, 70):
        assert_same_step(eager, jitted, backward_on(batch_of(kind, length, length)))
    ops = [op for op in thunder.last_traces(jitted)[-1].bound_symbols if "visible" in op.kwargs]
    assert ["query_shard" in op.kwargs for op in ops] == [heads == 1] * 2
    assert heads == 1 or {op.args[0].shape[1] for op in ops} == {heads // 2}  # So each rank has half of all the work.
    assert "skip the head" in str(explain(jitted))
