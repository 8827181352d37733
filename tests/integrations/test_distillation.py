"""TRL's trainers that distil a teacher."""

import warnings

import datasets
import peft
import pytest
import thunder
import trl
from trl.experimental import gkd

from tests.integrations.runs import ARGUMENTS, assert_runs_alike, assert_same_weights, causal, texts, tokenizer
from tests.integrations.test_trl import LORA
from tests.parity import jit, mostly_in_the_sweep, op_names
from tests.ranks import on_ranks
from tracefit import FSDP, ChunkedLoss, Fit, Rematerialize, TensorParallel, TracefitError

STEPS = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}


def teacher():
    return causal("gemma2", seed=1, hidden_size=48, initializer_range=0.3, num_hidden_layers=1)


def student():
    return causal(num_hidden_layers=1)


def on_policy(folder, make_teacher=teacher, peft_config=None, **arguments):
    def make(model, name):
        sizes = STEPS | {"max_completion_length": 4, "temperature": 0.8}
        config = trl.DistillationConfig(str(folder / name), **ARGUMENTS | sizes | arguments)
        data = datasets.Dataset.from_dict({"prompt": texts(16)})
        options = {"train_dataset": data, "processing_class": tokenizer(), "peft_config": peft_config and peft_config()}
        return trl.DistillationTrainer(model, make_teacher(), config, **options)

    return make


def generalized(folder, **arguments):
    def make(model, name):
        config = gkd.GKDConfig(str(folder / name), **ARGUMENTS | STEPS | {"max_new_tokens": 3} | arguments)
        words = tokenizer()
        words.chat_template = "{% for each in messages %}{{ each.content }} {% endfor %}"
        chats = zip(texts(16), texts(16, 1), strict=True)
        chats = [[{"role": "user", "content": x}, {"role": "assistant", "content": y}] for x, y in chats]
        data = datasets.Dataset.from_dict({"messages": chats})
        return gkd.GKDTrainer(model, teacher(), config, None, data, data.take(4), words)

    return make


RUNS = {
    "reverse": on_policy,
    "forward, adapted": lambda x: on_policy(x, peft_config=lambda: peft.LoraConfig(**LORA), beta=0.0),
    "mixed": lambda x: on_policy(x, beta=0.3),
    "gkd": lambda x: generalized(x, lmbda=0.0, eval_strategy="steps", eval_steps=2),
    "gkd, generated": lambda x: generalized(x, lmbda=0.5, seq_kd=True, beta=0.0),
}


def check(folder, name, transforms):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ChunkedLoss|This step exceeds|Each new size")
        eager, trainer = assert_runs_alike(student(), RUNS[name](folder), *transforms())
    if name == "gkd":
        resumed = RUNS[name](folder)(jit(student(), *transforms()), "resumed")
        resumed.train(str(folder / "jitted/checkpoint-1"))
        assert_same_weights(resumed.model, eager.model)
    return trainer


@pytest.mark.parametrize("name", mostly_in_the_sweep(RUNS, "mixed"))
def test_on_one_rank(name, tmp_path):
    model = check(tmp_path, name, lambda: [ChunkedLoss(), Fit("30MiB")]).model
    assert "adapted" in name or "chunked_loss" in op_names(thunder.last_traces(model)[-1])


@pytest.mark.parametrize("name", mostly_in_the_sweep(RUNS))
@on_ranks(2, timeout=280)
def test_on_shards(name, tmp_path):
    trainer = check(tmp_path, name, lambda: [FSDP(), ChunkedLoss(), Fit("30MiB")])
    taught = trainer.teacher_model if "gkd" in name else trainer.teacher_models[None]
    assert all(2 * each.to_local().numel() <= each.numel() + 48 for each in taught.parameters())


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["reverse", "gkd"])
@on_ranks(2, timeout=280)
def test_under_ddp(name, tmp_path):
    check(tmp_path, name, lambda: [Rematerialize()])


@on_ranks(2, timeout=280)
def split(folder):
    trainer = RUNS["gkd"](folder)(jit(student(), TensorParallel(), ChunkedLoss()), "split")
    trainer.train()
    assert_same_weights(trainer.model, type(student()).from_pretrained(folder / "eager/checkpoint-2"))


@pytest.mark.sweep
def test_under_tensor_parallelism(tmp_path):
    RUNS["gkd"](tmp_path)(student(), "eager").train()
    split(folder=tmp_path)


def test_the_teacher_is_inside_the_budget(tmp_path):
    def large():
        return causal(seed=1, hidden_size=512, intermediate_size=1024)

    with pytest.raises(TracefitError, match="No plan fits"):
        on_policy(tmp_path, large)(jit(student(), Fit("5MiB")), "run").train()
