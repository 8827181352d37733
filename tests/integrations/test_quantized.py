import copy
import functools
import importlib
import json

import peft
import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from benchmarks.meter import allocator_peak
from tests.integrations.runs import assert_same_weights, causal, wait_for_all
from tests.integrations.test_trainer import trainer_for
from tests.models import batch
from tests.parity import (
    assert_same,
    assert_trains_alike,
    gradients,
    held_share,
    jit,
    mostly_in_the_sweep,
    on_every_rank,
    suggested_budget,
)
from tests.ranks import on_ranks
from tracefit import FSDP, ChunkedLoss, Fit, TracefitError, explain, export, full_state_dict, load, save
from tracefit.integrations.quantized import flattened
from tracefit.report.cli import main

SIZES = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}


def in_4_bits(folder, sizes=SIZES, **options):
    causal(**sizes).save_pretrained(folder / "base")
    wait_for_all()
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    return AutoModelForCausalLM.from_pretrained(folder / "base", quantization_config=config, device_map="cpu").train()


def with_adapters(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


def batch_for(step, rank):
    return batch("llama", 2 * step + rank)


@pytest.mark.parametrize(
    "options",
    mostly_in_the_sweep(
        [{"bnb_4bit_use_double_quant": True}, {"bnb_4bit_quant_storage": torch.bfloat16}],
        {"bnb_4bit_use_double_quant": True},
    ),
)
@on_ranks(2)
def test_qlora_on_shards(options, tmp_path):
    eager, model = (with_adapters(in_4_bits(tmp_path, **options)) for _ in range(2))
    jitted = jit(model, FSDP(param_dtype=torch.float32), ChunkedLoss(), Fit("20MiB"))
    on_every_rank(eager, batch_for)
    jitted(**batch_for(0, dist.get_rank())).loss.backward()
    assert_same(gradients(jitted), gradients(eager))
    assert held_share(jitted) == pytest.approx(0.5, abs=0.01)

    save(tmp_path / "saved", jitted)
    load(tmp_path / "saved", jitted)
    export(tmp_path / "adapter", jitted)
    opened = peft.PeftModel.from_pretrained(in_4_bits(tmp_path, **options), tmp_path / "adapter").train()
    with torch.no_grad():
        assert_same(jitted.eval()(**batch("llama")).loss, opened(**batch("llama")).loss)
    with pytest.raises(TracefitError, match="quantized"):
        export(tmp_path / "merged", jitted, merge=True)


def test_fit_counts_the_weights_that_are_unpacked(tmp_path):
    model = with_adapters(
        in_4_bits(tmp_path, SIZES | {"hidden_size": 256, "intermediate_size": 2048, "use_cache": False})
    )
    with pytest.raises(TracefitError, match="No plan fits") as refusal:
        jit(model, Fit(1))(**batch("llama"))
    jitted = jit(model, Fit(budget := suggested_budget(refusal)))
    jitted(**batch("llama")).loss.backward()
    jitted.zero_grad()
    held = sum(each.nbytes for each in model.state_dict().values())
    assert 0.8 * budget < held + allocator_peak(lambda: jitted(**batch("llama")).loss.backward()) <= budget


def adamw_of(library):
    return importlib.import_module(f"{library}.optim").AdamW8bit


@pytest.mark.parametrize("name", ["bitsandbytes", pytest.param("torchao", marks=pytest.mark.sweep)])
@on_ranks(2, timeout=280)
def test_an_8_bit_optimizer_on_shards(name, tmp_path):
    """With the same gradients, since quantizing is not continuous."""
    make, eager = functools.partial(adamw_of(name), lr=0.01), torch.nn.Linear(64, 128 if name == "torchao" else 64)
    dist.broadcast(eager.weight.data, 0), dist.broadcast(eager.bias.data, 0)
    models = [eager, *(jit(copy.deepcopy(eager), FSDP()) for _ in range(2))]
    optimizers = [make(each.parameters()) for each in models]
    for step in range(3):
        if step == 2:
            save(tmp_path, models[1], optimizers[1])
            optimizers[2] = make(models[2].parameters())
            load(tmp_path, models[2], optimizers[2])
        for model, optimizer in zip(models, optimizers, strict=True):
            chance = torch.Generator().manual_seed(step)
            (
                model(torch.randn(1, 64, generator=chance)) * torch.randn(eager.out_features, generator=chance)
            ).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same(full_state_dict(models[1]), eager.state_dict())
    assert_same(full_state_dict(models[2]), full_state_dict(models[1]), atol=0, rtol=0)
    with pytest.raises(TracefitError, match="Resume on 2 ranks"):
        load(tmp_path, eager, optimizers[0])


@pytest.mark.sweep
@on_ranks(2)
def test_the_trainer_with_both(tmp_path):
    make = functools.partial(trainer_for, tmp_path, optim="adamw_bnb_8bit", save_strategy="steps", save_steps=2)
    eager, ours, resumed = (with_adapters(in_4_bits(tmp_path)) for _ in range(3))
    make(eager, "eager").train()
    make(ours := jit(ours, FSDP(), ChunkedLoss(), Fit("20MiB"))).train()
    make(resumed := jit(resumed, FSDP(), ChunkedLoss()), "again").train(str(tmp_path / "run/checkpoint-2"))
    assert_same_weights(ours, eager)
    assert_same_weights(resumed, eager)


@pytest.mark.parametrize("optimizer", ["adamw-8bit", pytest.param("adamw-8bit-torchao", marks=pytest.mark.sweep)])
def test_the_dry_run_agrees_with_a_real_one(optimizer, tmp_path, capsys):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 256, "use_cache": False}
    model, make = (
        in_4_bits(tmp_path, sizes, bnb_4bit_use_double_quant=True),
        adamw_of("torchao" if "ao" in optimizer else "bitsandbytes"),
    )
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    jitted, ids = jit(model, ChunkedLoss(), Fit("50MiB", optimizer=make)), batch("llama", length=64)["input_ids"]
    jitted(input_ids=ids, labels=ids).loss.backward()
    (stepper := make([each for each in jitted.parameters() if each.requires_grad])).step()
    options = f"--qlora 16 --optimizer {optimizer} --batch 2 --seq 64 --budget 50MiB --device cpu --json"
    assert main(["plan", str(tmp_path / "base"), *options.split()]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert planned["peak_bytes"] == pytest.approx(explain(jitted).peak_bytes, rel=0.01)
    state = {
        x.data_ptr(): x.nbytes
        for x in tree_leaves([[*map(flattened, x.values())] for x in stepper.state.values()])
        if torch.is_tensor(x)
    }
    assert jitted._forward_fn.last.call.resident.optimizer_state == pytest.approx(sum(state.values()), rel=0.15)


def in_8_bits(folder):
    causal(**SIZES).save_pretrained(folder / "base")
    config = BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=2.0)
    return AutoModelForCausalLM.from_pretrained(folder / "base", quantization_config=config, device_map="cpu").train()


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.sweep
def test_lora_on_8_bits(tmp_path):
    eager, model = (with_adapters(in_8_bits(tmp_path)) for _ in range(2))
    jitted = jit(model, Fit("64MiB"))
    with pytest.warns(UserWarning, match="Linear8bitLt.*eagerly"):
        assert_trains_alike(eager, jitted, [batch("llama", seed) for seed in range(2)])
