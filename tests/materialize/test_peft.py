import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.materialize.loading import assert_equal, loaded, on_meta
from tests.models import batch, build, construct
from tests.parity import assert_ranks_train_alike, assert_same, assert_trains_alike, jit, mostly_in_the_sweep, pair
from tests.ranks import on_ranks
from tracefit import FSDP, Fit, Materialize, TracefitError, export, full_state_dict, load, save

OPTIONS = {
    "plain": {},
    "dora": {"use_dora": True},
    "a head trained in full": {"modules_to_save": ["lm_head"], "init_lora_weights": "gaussian"},
    "the tied embedding": {"target_modules": ["embed_tokens", "q_proj"]},
}


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "up_proj"]} | options))


@pytest.fixture
def base(tmp_path):
    build("qwen2", seed=7).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize("name", OPTIONS)
def test_lora_on_meta_loads_its_base(name, base):
    expected = adapted(build("qwen2", seed=7), **OPTIONS[name])
    jitted = loaded(lambda: adapted(construct("qwen2"), **OPTIONS[name]), base)
    assert_equal(full_state_dict(jitted), expected.state_dict())
    assert [each.requires_grad for each in jitted.parameters()] == [
        each.requires_grad for each in expected.parameters()
    ]


def test_adapters_that_were_added_outside_meta_init(base):
    jitted = jit(adapted(on_meta(construct, "qwen2")), Materialize(base, device="cpu"))
    layer = jitted.base_model.model.model.layers[0].mlp.up_proj
    assert 0.9 < layer.lora_A.default.weight.abs().max() * 32**0.5 <= 1
    assert_same(jitted.eval()(**batch("qwen2")).logits, build("qwen2", seed=7).eval()(**batch("qwen2")).logits)


@pytest.mark.parametrize("init", ["orthogonal", "pissa"])
def test_initialisations_that_need_real_weights_are_refused(init, base):
    with pytest.raises(TracefitError, match=init):
        loaded(lambda: adapted(construct("qwen2"), init_lora_weights=init), base)


@pytest.mark.parametrize("name", mostly_in_the_sweep(OPTIONS, "plain"))
@on_ranks(2)
def test_the_adapter_the_merged_model_and_a_checkpoint(name, base, tmp_path):
    def make():
        return adapted(construct("qwen2"), **OPTIONS[name])

    jitted = loaded(make, base, FSDP())
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, jitted.parameters()):
            parameter.to_local().add_(torch.randn_like(parameter.to_local()), alpha=0.1)
    state = full_state_dict(jitted)
    export(tmp_path / "adapter", jitted)
    export(tmp_path / "merged", jitted, merge=True)
    save(tmp_path / "checkpoint", jitted)
    assert_equal(full_state_dict(jitted), state)

    opened = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter")
    assert_equal(opened.state_dict(), state)
    assert not (tmp_path / "adapter" / "model.safetensors").exists()
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_same(merged(**batch("qwen2")).logits, opened(**batch("qwen2")).logits, atol=1e-5)

    assert_equal(full_state_dict(loaded(make, tmp_path / "checkpoint", FSDP())), state)
    load(tmp_path / "checkpoint", fresh := loaded(make, base))
    assert_equal(full_state_dict(fresh), state)


def test_trained_adapters_are_never_silently_replaced(base, tmp_path):
    trained = adapted(build("qwen2"), init_lora_weights=False)
    torch.save(trained.state_dict(), tmp_path / "all.pt")
    with pytest.raises(TracefitError, match=r"lacks .*o_proj\.lora_A"):
        loaded(lambda: adapted(construct("qwen2"), target_modules=["q_proj", "up_proj", "o_proj"]), tmp_path / "all.pt")


def test_an_adapter_and_a_model_do_not_share_a_folder(base, tmp_path):
    jitted = loaded(lambda: adapted(construct("qwen2")), base)
    with pytest.raises(TracefitError, match="already holds a model"):
        export(base, jitted)
    export(tmp_path / "adapter", jitted)
    with pytest.raises(TracefitError, match="already holds an adapter"):
        export(tmp_path / "adapter", jitted, merge=True)


@pytest.mark.sweep
@on_ranks(2)
def test_adapters_on_stacked_experts_train_and_merge(tmp_path):
    def make():
        parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        return adapted(
            build("mixtral"), target_modules=["q_proj"], target_parameters=parameters, init_lora_weights=False
        )

    assert_trains_alike(*pair(make(), Fit("64MiB")), [batch("mixtral", seed) for seed in range(2)])
    jitted = assert_ranks_train_alike(make(), lambda step, rank: batch("mixtral", 2 * step + rank))
    export(tmp_path / "merged", jitted, merge=True)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    with torch.no_grad():
        assert_same(merged(**batch("mixtral")).logits, jitted.eval()(**batch("mixtral")).logits, atol=1e-5)
