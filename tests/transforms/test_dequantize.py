"""`Quantize` against eager on the rounded weights."""

import copy
import re
import weakref

import peft
import pytest
import thunder
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import tracefit
from tests.models import batch, build
from tests.parity import (
    assert_near,
    assert_ranks_train_alike,
    assert_same,
    assert_same_step,
    assert_trains_alike,
    backward_on,
    jit,
    mostly_in_the_sweep,
    op_names,
    suggested_budget,
)
from tests.planner.test_fit import measured
from tests.ranks import on_ranks
from tests.transforms.experts.models import MIXTURES, adapted, config_of, lora, mixture, rounded_pair
from tracefit import (
    FSDP,
    ChunkedLoss,
    Fit,
    Materialize,
    Offload,
    Quantize,
    Rematerialize,
    TensorParallel,
    TracefitError,
    explain,
    full_state_dict,
)
from tracefit.executors.quantized import formats, ops
from tracefit.transforms.matrices import matrices_of

EXACTLY = {"atol": 0, "rtol": 0}


def packed_names(model):
    names = (name for name, each in model.named_parameters() if each.dtype is torch.uint8)
    return {name.replace(".base_layer", "").removesuffix(".weight").split(".")[-1] for name in names}


@pytest.mark.parametrize("name", mostly_in_the_sweep(MIXTURES, "qwen3_moe", "gpt_oss"))
def test_a_mixture_matches_eager_on_the_rounded_weights(name):
    model = adapted(mixture(name))
    before = copy.deepcopy(model.state_dict())
    eager, jitted = rounded_pair(model, Quantize(), ChunkedLoss(), Fit("1GiB"))
    assert_near(eager.state_dict(), before, 0.12)
    shared = {"gate_proj", "up_proj"} if name == "qwen2_moe" else set()
    assert packed_names(jitted) == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_up_proj", "down_proj"} | shared
    assert_trains_alike(eager, jitted, [batch("llama", seed, 10 + seed) for seed in range(2)])
    assert "in nf4" in str(explain(jitted))


@pytest.mark.parametrize("name", mostly_in_the_sweep(["gpt2", "llama", "bert", "t5", "falcon"], "gpt2"))
def test_a_dense_model_in_int8_saves_no_dequantized_weight(name):
    model = peft.get_peft_model(build(name), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    before = copy.deepcopy(model.state_dict())
    eager, jitted = rounded_pair(model, Quantize("int8"))
    assert_near(eager.state_dict(), before, 0.01)
    assert_same_step(eager, jitted, backward_on(batch(name)))
    forward, backward = (each(jitted)[-1] for each in (thunder.last_traces, thunder.last_backward_traces))
    made = {op.output.name for op in forward.bound_symbols if op.sym.name == "dequantize"}
    assert made and made.isdisjoint(each.name for each in forward.bound_symbols[-1].flat_proxy_args)
    assert "dequantize" in op_names(backward)


def test_experts_are_unpacked_in_pieces_within_the_smallest_budget(monkeypatch):
    monkeypatch.setitem(ops._PIECE_BYTES, "cpu", 2**19)
    monkeypatch.setitem(formats._CHUNK_VALUES, "cpu", 2**14)
    sizes = {"hidden_size": 200, "moe_intermediate_size": 328, "num_experts": 16, "num_hidden_layers": 1}
    model, inputs = adapted(mixture(**sizes), on_experts=False), batch("llama")
    with pytest.raises(TracefitError) as refusal:
        jit(copy.deepcopy(model), Quantize(), ChunkedLoss(), Fit(1))(**inputs)
    stack, original = 16 * 200 * 2 * 328 * 4, copy.deepcopy(model)
    eager, jitted = rounded_pair(model, Quantize(), ChunkedLoss(), Fit(budget := suggested_budget(refusal)))
    assert_same_step(eager, jitted, backward_on(inputs), atol=1e-5)
    peak, _ = measured(
        lambda: copy.deepcopy(original), inputs, Quantize(), ChunkedLoss(), Fit(budget), optimizer=torch.optim.SGD
    )
    assert peak <= budget < stack


def test_the_originals_are_freed_and_skipped_modules_stay():
    model = adapted(mixture())
    stack = weakref.ref(
        model.get_submodule("base_model.model.model.layers.0.mlp.experts").get_param().untyped_storage()
    )
    jitted = jit(model, Quantize(skip="*.self_attn"))
    assert stack() is None and packed_names(jitted) == {"gate_up_proj", "down_proj"}
    assert_same(copy.deepcopy(jitted)(**batch("llama")).loss, model(**batch("llama")).loss)
    with pytest.raises(TracefitError, match="merge=True"):
        jitted.merge_and_unload()


def test_bad_requests_are_refused_and_change_nothing():
    with pytest.raises(TracefitError, match='"nf4" or "int8"'):
        Quantize("fp4")
    model = mixture()
    with pytest.raises(TracefitError, match=r"all trained.*get_peft_model"):
        jit(model, Quantize())
    with pytest.raises(TracefitError, match="Shorten `skip`"):
        jit(model.requires_grad_(False), Quantize(skip="model.layers.*"))
    assert packed_names(model) == set()


@on_ranks(2)
def test_shards_from_a_checkpoint_have_one_ranks_values(tmp_path):
    mixture().save_pretrained(folder := tmp_path / "source")
    dist.barrier()
    alone = full_state_dict(jit(mixture().requires_grad_(False), Quantize()))
    with tracefit.meta_init():
        model = adapted(AutoModelForCausalLM.from_config(config_of("qwen3_moe")))
    jitted = jit(model, FSDP(), Materialize(folder), Quantize(), ChunkedLoss(), Fit("1GiB"))
    (eager := adapted(mixture())).load_state_dict(full_state_dict(jitted))
    assert_same(copy.deepcopy(eager).unload().state_dict(), alone, **EXACTLY)
    assert_ranks_train_alike(eager, lambda step, rank: batch("llama", 2 * step + rank, 9 + rank), jitted=jitted)

    tracefit.save(tmp_path / "run", jitted)
    tracefit.export(tmp_path / "adapter", jitted)
    tracefit.export(tmp_path / "merged", jitted, merge=True)
    tracefit.load(tmp_path / "run", again := jit(adapted(mixture()), Quantize()))
    assert_same(full_state_dict(again), trained := full_state_dict(jitted), **EXACTLY)
    eager.load_state_dict(trained)
    (base := mixture()).load_state_dict(alone)
    opened = peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), type(base).from_pretrained(tmp_path / "merged")
    for each in opened:
        assert_same(each(**batch("llama")).logits, eager(**batch("llama")).logits, atol=1e-5)


def test_a_saved_run_opens_in_any_model(tmp_path):
    tracefit.save(tmp_path, jitted := jit(mixture().requires_grad_(False), Quantize("int8")))
    for is_trained in False, True:
        with tracefit.meta_init():
            model = AutoModelForCausalLM.from_config(config_of("qwen3_moe")).requires_grad_(is_trained)
        assert_same(full_state_dict(jit(model, Materialize(tmp_path))), full_state_dict(jitted), **EXACTLY)
        assert bool(packed_names(model)) != is_trained
    with pytest.raises(TracefitError, match=r"in int8 of torch\.float32, and the model in nf4"):
        tracefit.load(tmp_path, jit(mixture().requires_grad_(False), Quantize()))


def test_state_dicts_and_save_pretrained_go_by_the_values(tmp_path):
    jitted, other = (jit(mixture().requires_grad_(False), Quantize()) for _ in range(2))
    values = {name: -each for name, each in full_state_dict(jitted).items()}
    other.load_state_dict(values)
    assert_near(loaded := full_state_dict(other), values, 0.12)
    jitted.load_state_dict(other.state_dict())
    jitted.save_pretrained(tmp_path, state_dict=jitted.state_dict())
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), loaded, **EXACTLY)


def test_adapters_can_be_added_afterwards():
    jitted = jit(adapted(mixture(num_hidden_layers=1)), Quantize())
    jitted.add_adapter("other", lora(2))
    (eager := adapted(mixture(num_hidden_layers=1))).add_adapter("other", lora(2))
    eager.load_state_dict(full_state_dict(jitted))
    for each in eager, jitted:
        each.set_adapter("other")
    assert_same_step(eager, jitted, backward_on(batch("llama")))


def test_offloaded_weights_travel_packed(tmp_path):
    transforms = Quantize(), Offload(to=tmp_path, parameters=True), Rematerialize()
    eager, jitted = rounded_pair(adapted(mixture(num_hidden_layers=1)), *transforms)
    assert_same_step(eager, jitted, backward_on(batch("llama")))
    fetched = [op.args[0] for op in thunder.last_traces(jitted)[-1].bound_symbols if op.sym.name == "fetch"]
    assert [each.torch_dtype for each in fetched if each.ndim == 3] == [torch.uint8] * 2


def test_frozen_weights_beyond_the_budget_are_built_on_the_tier(tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 4, "num_experts": 32}
    with tracefit.meta_init():
        model = adapted(AutoModelForCausalLM.from_config(config_of("qwen3_moe", **sizes)), on_experts=False)
    jitted = jit(model, Materialize(), ChunkedLoss(), Fit("20MiB", offload_to=tmp_path))
    away = jitted._forward_fn.residence.off_device.weights
    assert any("layers.3" in each for each in away) and not any("layers.0" in each for each in away)
    (eager := adapted(mixture(**sizes), on_experts=False)).load_state_dict(full_state_dict(jitted))
    tracefit.attach(jitted, optimizer := torch.optim.SGD([each for each in jitted.parameters() if each.requires_grad]))
    assert_same_step(eager, jitted, backward_on(batch("llama")))
    optimizer.step()


@pytest.mark.parametrize("width", [32, pytest.param(128, marks=pytest.mark.sweep)])
@on_ranks(2)
def test_under_tensor_parallelism(width):
    model = adapted(mixture(num_hidden_layers=1, hidden_size=width, head_dim=width // 4, moe_intermediate_size=width))
    alone = full_state_dict(jit(copy.deepcopy(model), Quantize()))
    eager, jitted = rounded_pair(model, TensorParallel(), Quantize())
    assert_same(eager.state_dict(), alone, **EXACTLY)
    assert_same_step(eager, jitted, backward_on(batch("llama")), atol=1e-5)


def test_with_mixed_precision():
    model, inputs = adapted(mixture(num_hidden_layers=1, num_experts_per_tok=4)), batch("llama")
    eager, jitted = rounded_pair(copy.deepcopy(model), Quantize(), FSDP(param_dtype=torch.bfloat16))
    assert_same_step(eager, jitted, lambda model: backward_on(inputs)(model).float(), share=0.05)
    _, jitted = rounded_pair(model, Quantize())
    assert_same_step(eager, jitted, torch.autocast("cpu")(backward_on(inputs)), share=0.05)


@pytest.mark.parametrize("name", ["hunyuan_v1_moe", "afmoe", "jetmoe"])
def test_a_router_that_wraps_its_matrix_is_left_alone(name):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, head_dim=128, num_experts=16))
    chosen, routers = matrices_of(model), [x for x, _ in model.named_parameters() if re.search(r"\.(router|gate)\.", x)]
    assert chosen and routers and chosen.keys().isdisjoint(routers)


def test_what_would_break_packed_weights_is_refused():
    eager, jitted = rounded_pair(adapted(mixture()), Quantize())
    changes = {
        "Cast the model before": jitted.bfloat16,
        "without assign": lambda: jitted.load_state_dict(jitted.state_dict(), assign=True),
        "cannot be merged": jitted.merge_adapter,
        "cannot be trained": next(x for x in jitted.parameters() if x.dtype is torch.uint8).requires_grad_,
    }
    for message, change in changes.items():
        with pytest.raises(TracefitError, match=message):
            change()
    assert_same_step(eager, jitted.float(), backward_on(batch("llama")))
