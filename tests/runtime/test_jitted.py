import copy
import gc
import inspect
import weakref
from types import MethodType

import peft
import pytest
import thunder
import torch
import transformers
from torch import nn

from tests.models import WITHOUT_DROPOUT, batch, build, mlp
from tests.parity import assert_same, assert_same_step, assert_trains_alike, backward_on, jit, pair, rows
from tests.ranks import on_ranks
from tracefit import FSDP, Fit, TracefitError, export, full_state_dict, load, save


class Net(nn.Module):
    temperature = 1

    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(), nn.Linear(8, 2)

    def forward(self, x, *, scale=1):
        return scale * self.head(self.body(x)) / self.temperature

    def twice(self, x):
        return self(x) + self.forward(x)

    def note(self, value):
        vars(self)["temperature"] = value
        return self


def test_it_passes_for_the_original():
    model = build("llama")
    jitted = jit(model)
    assert isinstance(jitted, type(model)) and issubclass(type(jitted), type(model)) and jitted.__class__ is type(model)
    assert (type(jitted).__name__, repr(jitted)) == (type(model).__name__, repr(model))
    assert inspect.signature(jitted.forward) == inspect.signature(model.forward)
    assert [type(each).__name__ for each in jitted.modules()] == [type(each).__name__ for each in model.modules()]
    assert type(type(jitted)(model.config)) is type(model)
    assert len(jit(mlp())) == len(mlp())


def test_what_is_set_through_it_reaches_the_trace():
    eager, jitted = pair(Net())
    for change in (
        lambda model: [setattr(each, "temperature", 2) for each in model.modules() if isinstance(each, Net)],
        lambda model: model.note(3).note(4),
        lambda model: delattr(model, "temperature"),
    ):
        change(eager), change(jitted)
        assert_same_step(eager, jitted, backward_on(rows(width=8)))


def test_a_global_hook_runs_once():
    eager, jitted = pair(Net())
    with nn.modules.module.register_module_forward_hook(lambda module, args, result: 2 * result):
        assert_same(jitted(rows(width=8)), eager(rows(width=8)))


def by_closure(model):
    earlier = model.forward
    model.forward = lambda x: earlier(x).tanh()


def by_method(model):
    earlier = model.forward
    model.forward = MethodType(lambda self, x: earlier(x) + self.head(x), model)


def by_function(model):
    function = model.forward.__func__
    model.forward = MethodType(lambda self, x: function(self, x, scale=3), model)


@pytest.mark.parametrize("assign", [by_closure, by_method, by_function])
def test_a_forward_that_is_assigned_later_is_compiled(assign):
    eager, jitted = pair(Net())
    firsts, x = [model.forward for model in (eager, jitted)], rows(width=8)
    assert_trains_alike(eager, jitted, [x])
    assign(eager), assign(jitted)
    assert_trains_alike(eager, jitted, [x, x])
    assert thunder.cache_misses(jitted) == 2
    assert_same(firsts[1](x), firsts[0](x))
    eager.forward, jitted.forward = firsts
    assert_trains_alike(eager, jitted, [x])


@pytest.mark.parametrize("call", [lambda m, x: m.body(x), lambda m, x: m.body.forward(x), lambda m, x: m.twice(x)])
def test_other_ways_in_are_compiled(call):
    eager, jitted = pair(Net())
    assert_same_step(eager, jitted, lambda model: call(model, rows(width=8)).square().sum().backward())
    with pytest.raises(TracefitError, match="No plan fits"):
        call(kept := jit(Net(), Fit(1)), rows(width=8))
    assert thunder.cache_misses(kept) == 1


def test_generate_is_inside_the_budget():
    with pytest.raises(TracefitError, match="No plan fits"):
        jit(build("llama").eval(), Fit(1)).generate(batch("llama")["input_ids"], max_new_tokens=1)


def test_the_original_and_its_copies_stay_eager():
    model = build("llama", use_cache=False)
    model.gradient_checkpointing_enable()
    jitted = jit(model, Fit(1))
    model(**batch("llama")).loss.backward()
    copy.deepcopy(model).model(batch("llama")["input_ids"])
    assert thunder.cache_misses(jitted) == 0
    alive = weakref.ref(jitted._forward_fn)
    del jitted
    gc.collect()
    assert alive() is None and model.model(batch("llama")["input_ids"]).last_hidden_state.requires_grad


def test_a_model_with_slots_and_a_child_called_model():
    class Odd(nn.Module):
        __slots__ = ("factor",)

        def __init__(self):
            super().__init__()
            self._model, self.factor = mlp(), 2

        def forward(self, x):
            return self.factor * self.inner(x)

        def inner(self, x):
            return self._model(x)

    model = Odd()
    jitted, x = jit(model), rows(width=8)
    assert isinstance(jitted, Odd)
    assert_same((jitted(x), jitted.inner(x)), (model(x), model.inner(x)))


@on_ranks(2)
def test_a_backbone_and_save_pretrained_on_shards(tmp_path):
    eager, jitted = pair(build("qwen2", **WITHOUT_DROPOUT), FSDP())
    ids = batch("qwen2")["input_ids"]
    assert_same(jitted.model(ids).last_hidden_state, eager.model(ids).last_hidden_state)
    jitted.save_pretrained(tmp_path, safe_serialization=True)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), full_state_dict(jitted))
    jitted.save_pretrained(tmp_path / "own", variant="small")
    assert_same(type(eager).from_pretrained(tmp_path / "own", variant="small").state_dict(), eager.state_dict())


def check_merging_tied_adapters(folder, *transforms):
    config = peft.LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"], ensure_weight_tying=True)
    jitted = jit(peft.get_peft_model(build("qwen2", **WITHOUT_DROPOUT), copy.deepcopy(config)), *transforms)
    eager = peft.get_peft_model(build("qwen2", **WITHOUT_DROPOUT), copy.deepcopy(config))
    assert_trains_alike(eager, jitted, [batch("qwen2", seed) for seed in range(3)])
    save(folder / "saved", jitted)
    load(folder / "saved", jitted)
    assert_same(full_state_dict(jitted), eager.state_dict())
    export(folder, jitted, merge=True)
    opened, ids = transformers.AutoModelForCausalLM.from_pretrained(folder), batch("qwen2")["input_ids"]
    assert_same(opened(ids).logits, jitted(ids).logits, atol=1e-5)
    assert (opened(ids).logits - build("qwen2", **WITHOUT_DROPOUT)(ids).logits).abs().max() > 1e-3


def test_merging_tied_adapters(tmp_path):
    check_merging_tied_adapters(tmp_path)


@on_ranks(2)
def test_merging_tied_adapters_on_shards(tmp_path):
    check_merging_tied_adapters(tmp_path, FSDP())


def test_without_a_budget_a_submodule_that_is_refused_runs_eagerly_and_says_so():
    model, x = Net(), rows(width=8)
    jitted = jit(model)
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert_same(torch.vmap(jitted.head)(x), copy.deepcopy(model).head(x))


@on_ranks(2)
def test_adapters_that_read_the_weights_are_added_to_shards(tmp_path):
    for options in {"use_dora": True}, {"init_lora_weights": "pissa"}, {"trainable_token_indices": [3, 4]}:
        models = pair(peft.get_peft_model(build("llama", **WITHOUT_DROPOUT), peft.LoraConfig(r=2)), FSDP())
        for model in models:
            torch.manual_seed(0)
            model.add_adapter("late", peft.LoraConfig(r=2, target_modules=["up_proj"], **options))
            model.set_adapter("late")
        assert_same_step(*models, backward_on(batch("llama")), atol=1e-5)
    eager, jitted = pair(peft.get_peft_model(build("llama"), peft.LoraConfig(init_lora_weights=False)), FSDP())
    jitted.merge_and_unload().save_pretrained(tmp_path)
    assert_same(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), eager.merge_and_unload().state_dict()
    )
