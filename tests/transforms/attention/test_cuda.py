"""The GPU's kernels for masks that are left out: flash attention on segments, and the efficient kernel on blocks."""

import contextlib

import pytest
import thunder
import torch

from tests import phantom
from tests.parity import (
    assert_as_close_to_float32,
    assert_near,
    assert_same_step,
    backward_on,
    gradients,
    jit,
    mostly_in_the_sweep,
    pair,
)
from tests.phantom.work import Work
from tests.test_cuda import ADAMW, on_gpu
from tests.transforms.attention.programs import ATTENTIONS, MASKS, attending, drops_all_masks, tokens
from tests.transforms.attention.test_models import batch_of, model_of
from tracefit import ChunkedLoss, Fit, explain
from tracefit.executors.attention import varlen
from tracefit.executors.rules.attention import SMALL_MASK

pytestmark = pytest.mark.cuda


def unfused(model, *transforms):
    return thunder.jit(model, transforms=[*transforms], executors=["torch"])


@pytest.fixture
def flash_calls(monkeypatch):
    calls, usual = [], varlen.Flash.backward
    monkeypatch.setattr(varlen.Flash, "backward", lambda *args: calls.append(1) or usual(*args))
    return calls


@pytest.mark.parametrize(
    "attention, names, paddings, is_flash",
    [
        ("fused", ["causal", "documents"], ["none"], True),
        ("fused", ["causal", "padded keys"], ["left", "right", "both", "all"], True),
        ("fused", ["padded keys", "padded both"], ["right"], True),
        ("fused", ["band", "chunks"], ["none"], True),
        ("fused", ["causal", "padded keys"], ["holes"], False),
        ("sinks", ["causal", "window", "padded keys"], ["none", "left"], True),
        ("sinks", ["causal", "padded keys"], ["both"], True),
        ("filled", ["causal", "padded keys"], ["left"], False),
        ("capped", ["causal", "documents"], ["none"], False),
    ],
)
def test_half_precision_is_close_to_float32(attention, names, paddings, is_flash, flash_calls, monkeypatch):
    monkeypatch.setitem(SMALL_MASK, "cuda", 1)
    wide, narrow = (attending(ATTENTIONS[attention], [MASKS[each] for each in names]).cuda().half() for _ in range(2))
    jitted, wide = unfused(narrow, Fit("1GiB")), wide.float()
    for seed, padding in enumerate(paddings):
        inputs, found = on_gpu(tokens(seed, 75, padding, size=3)), []
        for model, dtype in (jitted, torch.half), (wide, torch.float):
            model.zero_grad()
            (out := model(**inputs | {"x": inputs["x"].half().to(dtype)})).float().square().sum().backward()
            found.append((out.unbind(1), gradients(model)))
        assert_near(*found, 0.01)
    assert drops_all_masks(jitted) and len(flash_calls) == is_flash * len(paddings)


def test_float32_runs_in_blocks(monkeypatch):
    monkeypatch.setitem(SMALL_MASK, "cuda", 1)
    wide, other = (attending(ATTENTIONS["fused"], [MASKS["images"], MASKS["padded keys"]]).cuda() for _ in range(2))
    assert_same_step(wide, jitted := unfused(other, Fit("1GiB")), backward_on(on_gpu(tokens(0, 75, "both"))), atol=1e-5)
    assert drops_all_masks(jitted)


@pytest.mark.parametrize("name", mostly_in_the_sweep(["mistral", "gpt_oss", "gemma2"], "mistral"))
def test_a_packed_model_is_fused_around_it(name):
    model, inputs = model_of(name, "eager" if name == "gemma2" else None).cuda(), on_gpu(batch_of("packed", length=64))
    assert drops_all_masks(assert_as_close_to_float32(model, lambda x: jit(x, ChunkedLoss(), Fit("1GiB")), inputs))


@pytest.mark.parametrize("name", mostly_in_the_sweep(["mistral", "gpt2"], "mistral"))
def test_padding_is_dropped_with_eagers_dropout(name, flash_calls):
    eager, jitted = pair(model_of(name, resid_pdrop=0.1).cuda(), ChunkedLoss(), Fit("1GiB"))
    assert_same_step(eager, jitted, backward_on(on_gpu(batch_of("both", length=40, size=3))), atol=1e-5)
    assert "Padding is dropped" in str(explain(jitted))
    for kind, calls in ("holes", 0), ("both", 2):  # A hole that predicts the next token stays, as a query and no key.
        inputs = on_gpu(batch_of(kind, length=40, size=3))
        assert_as_close_to_float32(model_of(name).cuda(), lambda x: unfused(x, ChunkedLoss(), Fit("1GiB")), inputs)
        assert len(flash_calls) == calls


@pytest.mark.hollow
def test_any_batch_keeps_the_budget_and_waits_at_most_once():
    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4, "num_hidden_layers": 1}
    model, length = model_of("llama", **sizes, intermediate_size=64).cuda().bfloat16(), 4096
    jitted = unfused(model, ChunkedLoss(), Fit("1GiB", optimizer=ADAMW))
    packed = batch_of("packed", length=length)
    batches = [packed | {"position_ids": torch.arange(length).repeat(2, 1) % each} for each in (1, 9, 4000)]
    for inputs in map(on_gpu, [*batches, *(batch_of(each, length=length) for each in ("right", "both", "holes"))]):
        jitted(**inputs).loss.backward()
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        with Work() if phantom.IS_ACTIVE else contextlib.nullcontext() as work:
            jitted(**inputs).loss.backward()
        assert torch.cuda.max_memory_allocated() <= explain(jitted).peak_bytes
        assert work is None or work.syncs == 1
        model.zero_grad()
    assert thunder.cache_misses(jitted) == 2
