import copy
import functools
import os
import subprocess
import sys
from pathlib import Path

import datasets
import peft
import pytest
import thunder
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from tests.integrations.runs import (
    ARGUMENTS,
    assert_runs_alike,
    assert_same_weights,
    causal,
    texts,
    tokenizer,
    wait_for_all,
)
from tests.parity import assert_same, jit, mostly_in_the_sweep
from tests.ranks import on_ranks
from tracefit import (
    FSDP,
    ChunkedLoss,
    ContextParallel,
    Fit,
    Rematerialize,
    TensorParallel,
    TracefitError,
    explain,
)


def data(count=15):
    return datasets.Dataset.from_dict({**tokenizer()(texts(count), return_token_type_ids=False), "note": texts(count)})


def trainer_for(folder, model, name="run", *, options=(), **arguments):
    words = tokenizer()
    return Trainer(
        model,
        TrainingArguments(str(folder / name), **ARGUMENTS | arguments),
        transformers.DataCollatorForLanguageModeling(words, mlm=False),
        data(),
        data(5),
        words,
        **dict(options),
    )


def adapted(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def accuracy(predicted):
    return {
        "accuracy": (predicted.predictions.argmax(-1) == predicted.label_ids).mean(),
        "logits": predicted.predictions.mean(),
    }


def check_training_evaluation_and_prediction(folder, *transforms):
    make = functools.partial(trainer_for, folder, eval_strategy="steps", eval_steps=2)
    eager, ours = assert_runs_alike(causal(), make, *transforms)
    assert any("eval_loss" in each for each in ours.state.log_history)
    for trainer in (eager, ours):
        trainer.compute_metrics = accuracy
    assert_same(*(trainer.predict(data(5)).predictions for trainer in (ours, eager)), atol=1e-4)
    assert ours.evaluate()["eval_accuracy"] == eager.evaluate()["eval_accuracy"]
    return ours


def test_on_one_rank(tmp_path):
    check_training_evaluation_and_prediction(tmp_path, ChunkedLoss(), Fit("20MiB"))


@on_ranks(2, start_group=False)
def test_on_shards(tmp_path):
    ours = check_training_evaluation_and_prediction(tmp_path, FSDP(), ChunkedLoss(), Fit("20MiB"))
    assert ours.model_wrapped is ours.model


@on_ranks(2)
def test_whole_weights_are_left_to_ddp(tmp_path):
    _, ours = assert_runs_alike(causal(), functools.partial(trainer_for, tmp_path), ChunkedLoss(), Fit("20MiB"))
    assert isinstance(ours.model_wrapped, nn.parallel.DistributedDataParallel)


@pytest.mark.sweep
@pytest.mark.parametrize("axis", [TensorParallel, ContextParallel])
def test_ranks_that_take_one_batch_are_like_one(axis, tmp_path):
    trainer = trainer_for(tmp_path, causal())
    trainer.train()
    torch.save((trainer.model.state_dict(), trainer.predict(data(5))), tmp_path / "alone.pt")
    test_split = on_ranks(2)(check_split)
    test_split(folder=tmp_path, axis=axis)


def check_split(folder, axis):
    weights, expected = torch.load(folder / "alone.pt", weights_only=False)
    trainer = trainer_for(folder, jit(causal(), axis(), ChunkedLoss()), save_strategy="steps", save_steps=2)
    trainer.train()
    trainer = trainer_for(folder, jit(causal(seed=1), axis(), ChunkedLoss()))
    trainer.train(str(folder / "run/checkpoint-2"))
    (eager := causal()).load_state_dict(weights)
    assert_same_weights(trainer.model, eager)
    found = trainer.predict(data(5))
    assert_same(
        (found.predictions, found.metrics["test_loss"]),
        (expected.predictions, expected.metrics["test_loss"]),
        atol=1e-4,
    )


def noisy(rows):
    batch = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)(rows)
    return {**batch, "input_ids": batch["input_ids"].where(torch.rand(batch["input_ids"].shape) < 0.5, 1)}


@pytest.mark.sweep
@on_ranks(2)
def test_ranks_that_take_one_batch_get_the_same_one_from_a_random_collator(tmp_path):
    trainer = trainer_for(tmp_path, jit(causal(), ContextParallel()), dataloader_num_workers=1)
    trainer.data_collator, ids = noisy, [None, None]
    torch.distributed.all_gather_object(ids, next(iter(trainer.get_train_dataloader()))["input_ids"])
    assert torch.equal(*ids) and (ids[0] == 1).any()
    arguments = TrainingArguments(str(tmp_path), **ARGUMENTS)
    arguments.train_sampling_strategy = "batch_rebalance"
    with pytest.raises(TracefitError, match=r"`train_sampling_strategy`.*batch_rebalance"):
        Trainer(trainer.model, arguments)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:ChunkedLoss found no loss")
@pytest.mark.parametrize(
    "arguments", [{"label_smoothing_factor": 0.1}, {"neftune_noise_alpha": 5, "gradient_checkpointing": True}]
)
def test_settings_that_change_the_step(arguments, tmp_path):
    assert_runs_alike(causal(), functools.partial(trainer_for, tmp_path, **arguments), ChunkedLoss())


def test_mixed_precision(tmp_path):
    trainers = [trainer_for(tmp_path, x, bf16=True) for x in (causal(), jit(causal(), ChunkedLoss(), Fit("20MiB")))]
    losses = [each.train().training_loss for each in trainers]
    assert losses[1] == pytest.approx(losses[0], rel=2e-3)
    assert "bfloat16" in str(thunder.last_traces(trainers[1].model)[-1])


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(61, 8), nn.Linear(8, 1)

    def forward(self, input_ids, labels=None):
        return {"loss": (self.head(self.table(input_ids))[..., 0] - labels / 100).square().mean()}


@on_ranks(2)
def test_a_plain_module_that_takes_no_count_of_items(tmp_path):
    def make(model, name):
        trainer = trainer_for(tmp_path, model, name, save_strategy="steps", save_steps=2)
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: {x: y for x, y in collate(rows).items() if x != "attention_mask"}
        return trainer

    eager, _ = assert_runs_alike(Regression(), make, FSDP())
    resumed = make(jit(Regression(), FSDP()), "again")
    resumed.train(str(tmp_path / "jitted/checkpoint-2"))
    assert_same_weights(resumed.model, eager.model)


MODELS = {
    "tied": lambda: causal("qwen2"),
    "experts": lambda: causal("mixtral", router_jitter_noise=0.0),
    "lora": lambda: adapted(causal()),
}


class Killed(transformers.TrainerCallback):
    def on_save(self, *_, **__):
        raise KeyboardInterrupt


def check_saving_and_resuming(folder, kind, *transforms):
    make = functools.partial(trainer_for, folder, save_strategy="steps", save_steps=2)
    eager = make(MODELS[kind](), "eager")
    eager.train()
    eager.save_model(str(folder / "eager/final"))
    with pytest.raises(KeyboardInterrupt):
        make(jit(MODELS[kind](), *transforms), options={"callbacks": [Killed()]}).train()
    wait_for_all()
    for checkpoint in (True, str(folder / "eager/checkpoint-2")):
        resumed = make(jit(MODELS[kind](), *transforms))
        resumed.train(checkpoint)
        assert_same_weights(resumed.model, eager.model)
    resumed.save_model(str(final := folder / "run/final"))
    wait_for_all()
    assert sorted(os.listdir(final)) == sorted(os.listdir(folder / "eager/final"))
    opened = (
        peft.PeftModel.from_pretrained(causal(), final)
        if kind == "lora"
        else AutoModelForCausalLM.from_pretrained(final)
    )
    assert_same_weights(resumed.model, opened)


@pytest.mark.parametrize("kind", mostly_in_the_sweep(["tied", "lora", "experts"], "lora"))
def test_saving_and_resuming(kind, tmp_path):
    check_saving_and_resuming(tmp_path, kind, ChunkedLoss())


@pytest.mark.parametrize("kind", ["tied", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("lora", "experts"))])
@on_ranks(2)
def test_saving_and_resuming_on_shards(kind, tmp_path):
    check_saving_and_resuming(tmp_path, kind, FSDP(), ChunkedLoss())


@pytest.mark.parametrize("kind", ["tied", "lora"])
@pytest.mark.sweep
@on_ranks(2)
def test_the_best_model_comes_back_at_the_end(kind, tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    steps = {
        "eval_strategy": "steps",
        "save_strategy": "steps",
        "eval_steps": 1,
        "save_steps": 1,
        "save_total_limit": 1,
    }
    _, ours = assert_runs_alike(MODELS[kind](), functools.partial(trainer_for, tmp_path, **best, **steps), FSDP())
    assert ours.state.best_global_step < 3


@pytest.mark.sweep
def test_the_best_experts_come_back_on_one_rank(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    steps = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    (trainer := trainer_for(tmp_path, jit(MODELS["experts"]()), **best, **steps)).train()
    assert trainer.state.best_global_step < 3
    assert_same_weights(trainer.model, AutoModelForCausalLM.from_pretrained(trainer.state.best_model_checkpoint))


@pytest.mark.sweep
def test_the_first_model_of_a_process_may_come_from_model_init(tmp_path):
    code = (
        "import sys, pathlib; from tests.integrations.test_trainer import *\n"
        "options = {'model_init': lambda: jit(causal(), Fit('1GiB'))}\n"
        "(trainer := trainer_for(pathlib.Path(sys.argv[1]), None, options=options, max_steps=1)).train()\n"
        "assert trainer.model._forward_fn.residence.attached"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, cwd=Path(__file__).parents[2])


def test_fit_counts_the_trainers_optimizer(tmp_path):
    peaks = []
    for optim in ("sgd", "adamw_torch_fused"):
        trainer = trainer_for(tmp_path, model=jit(causal(), ChunkedLoss(), Fit("20MiB")), optim=optim, max_steps=1)
        trainer.train()
        peaks.append(explain(trainer.model).peak_bytes)
    assert peaks[1] - peaks[0] == pytest.approx(2 * sum(each.nbytes for each in causal().parameters()), rel=0.05)


def test_a_model_from_model_init_is_planned_too(tmp_path):
    trainer = trainer_for(tmp_path, None, options={"model_init": lambda: jit(causal(), Fit(1))})
    with pytest.raises(TracefitError, match="optimizer"):
        trainer.train()


@pytest.mark.parametrize("name", ["fsdp", "deepspeed", "torch_compile", "use_liger_kernel"])
def test_settings_that_contradict_ours_are_refused_by_name(name, tmp_path):
    arguments = TrainingArguments(str(tmp_path), **ARGUMENTS)
    setattr(arguments, name, True)
    with pytest.raises(TracefitError, match=f"`{name}`"):
        Trainer(jit(causal(), Rematerialize()), arguments)


class ByLocalMaximum(torch.optim.SGD):
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            each.data -= each.grad / getattr(each.grad, "_local_tensor", each.grad).abs().max() ** 4


@on_ranks(2)
def test_what_cannot_work_on_shards_is_refused_on_every_rank(tmp_path):
    jitted = jit(causal(), FSDP())
    with pytest.raises(TracefitError, match="save_on_each_node"):
        trainer_for(tmp_path, jitted, save_on_each_node=True)
    with pytest.raises(TracefitError, match="outside the sharded model"):
        trainer_for(tmp_path, nn.Sequential(copy.deepcopy(jitted), nn.Linear(2, 2)))
    with pytest.raises(TracefitError, match="ByLocalMaximum does not work on shards"):
        trainer_for(tmp_path, jitted, options={"optimizer_cls_and_kwargs": (ByLocalMaximum, {})}).train()
    assert thunder.cache_misses(jitted) == 0


def test_the_original_in_its_place_is_announced(tmp_path):
    jitted = jit(model := causal(), Fit(1))
    with pytest.warns(UserWarning, match="original of a jitted model"):
        trainer_for(tmp_path, model)
    assert thunder.cache_misses(jitted) == 0
