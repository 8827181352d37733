"""Checkpoints that are stored in MXFP4 or float8, against transformers' own dequantization."""

import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tracefit
from tests.models import batch
from tests.parity import assert_ranks_train_alike, assert_same, assert_same_step, backward_on, jit
from tests.ranks import on_ranks
from tests.transforms.experts.models import adapted, mixture
from tracefit import FSDP, ExpertParallel, Materialize, TracefitError, full_state_dict


def as_mxfp4(name, weight):
    if weight.dim() < 3:
        return {name: weight}, weight
    shape = len(weight), weight.size(2), weight.size(1) // 32
    blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
    scales = torch.randint(119, 123, shape, dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


def as_float8(name, weight):
    if not name.endswith("proj.weight"):
        return {name: weight}, weight
    codes = (100 * torch.randn(weight.shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (1 + torch.rand(weight.size(0) // 8, weight.size(1) // 8)) / 1000
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return {name: codes, f"{name}_scale_inv": scales}, values


FORMATS = {
    "mxfp4": ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4"}),
    "float8": ("qwen3_moe", as_float8, {"quant_method": "fp8", "weight_block_size": [8, 8]}),
}


def written(format, folder):
    """Save a quantized checkpoint in `folder`, and return the model with its dequantized values."""
    name, convert, settings = FORMATS[format]
    with mock.patch.object(dist, "barrier"):  # Only the first rank writes.
        mixture(name, hidden_size=64).save_pretrained(folder)
    file = folder / "model.safetensors"
    converted = {key: convert(key, each.clone()) for key, each in load_file(file).items()}
    save_file({key: values.contiguous() for key, (_, values) in converted.items()}, file)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    model.load_state_dict({key: each.clone() for key, each in model.state_dict().items()}, assign=True)
    file.unlink()
    save_file({key: each for stored, _ in converted.values() for key, each in stored.items()}, file)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return model


def blank(folder, with_adapters):
    with tracefit.meta_init():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        return adapted(model) if with_adapters else model


def packed_dims(model):
    return {each.dim() for each in model.parameters() if each.dtype is torch.uint8}


@pytest.mark.parametrize("format", FORMATS)
def test_trained_weights_are_widened(format, tmp_path):
    eager = written(format, tmp_path)
    jitted = jit(blank(tmp_path, False), Materialize(tmp_path))
    assert_same(full_state_dict(jitted), eager.state_dict(), atol=0, rtol=0)
    assert packed_dims(jitted) == set()


@pytest.mark.parametrize("format", FORMATS)
def test_frozen_weights_stay_packed(format, tmp_path):
    eager = adapted(written(format, tmp_path))
    jitted = jit(blank(tmp_path, True), Materialize(tmp_path))
    assert packed_dims(jitted) == ({3} if format == "mxfp4" else {2, 3})
    ours = full_state_dict(jitted)
    eager.load_state_dict({key: each for key, each in ours.items() if "lora_" in key}, strict=False)
    assert_same(ours, eager.state_dict(), atol=0, rtol=0)
    assert_same_step(eager, jitted, backward_on(batch("llama")), atol=1e-5)

    jitted.load_state_dict(ours)
    with pytest.raises(TracefitError, match=f"stored in {format}, so it cannot take other values"):
        jitted.load_state_dict({key: 2 * each for key, each in ours.items()})
    jitted.load_state_dict(ours)
    tracefit.export(tmp_path / "merged", jitted, merge=True)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_same(merged(**batch("llama")).logits, eager(**batch("llama")).logits, atol=1e-5)


@pytest.mark.parametrize("format", ["mxfp4", pytest.param("float8", marks=pytest.mark.sweep)])
@on_ranks(2)
def test_each_rank_reads_its_packed_shard(format, tmp_path):
    held, folder = [None if dist.get_rank() else written(format, tmp_path / "source").state_dict()], tmp_path / "source"
    dist.broadcast_object_list(held)
    (eager := mixture(FORMATS[format][0], hidden_size=64)).load_state_dict(held[0])
    eager = adapted(eager)
    jitted = jit(blank(folder, True), FSDP(), ExpertParallel(), Materialize(folder))
    eager.load_state_dict({key: x for key, x in full_state_dict(jitted).items() if "lora_" in key}, strict=False)
    assert_ranks_train_alike(eager, lambda step, rank: batch("llama", 2 * step + rank), jitted=jitted)
    tracefit.save(tmp_path / "run", jitted)
    again = jit(blank(folder, True), Materialize(tmp_path / "run"))
    assert_same(full_state_dict(again), full_state_dict(jitted), atol=0, rtol=0)


def test_a_last_block_that_is_short_and_scales_that_do_not_fit(tmp_path):
    codes, scales = torch.randn(130, 200).to(torch.float8_e4m3fn), torch.rand(2, 2)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"weight_block_size": [128, 128]}}))

    def loaded(scales):
        save_file({"weight": codes, "weight_scale_inv": scales}, tmp_path / "model.safetensors")
        model = torch.nn.Linear(200, 130, bias=False, device="meta").requires_grad_(False)
        return full_state_dict(jit(model, Materialize(tmp_path)))["weight"]

    expected = codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:130, :200]
    assert torch.equal(loaded(scales), expected)
    with pytest.raises(TracefitError, match="does not go with that of weight_scale_inv"):
        loaded(torch.rand(3, 7))


def test_a_model_that_was_widened_is_not_saved_as_quantized(tmp_path):
    eager = written("mxfp4", tmp_path / "start")
    jit(blank(tmp_path / "start", False), Materialize(tmp_path / "start")).save_pretrained(tmp_path / "tuned")
    assert "quantization_config" not in (tmp_path / "tuned" / "config.json").read_text()
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").state_dict(), eager.state_dict())
