"""Small models, data and arguments for the real trainers, and a run with tracefit beside one without."""

import copy
import random

import thunder
import torch.distributed as dist
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.models import WITHOUT_DROPOUT, build
from tests.parity import assert_same, jit
from tracefit import full_state_dict

WORDS = ["<pad>", "<unk>", "</s>", *(f"w{each}" for each in range(58))]
ARGUMENTS = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 3,
    "learning_rate": 0.01,
    "adam_epsilon": 1e-3,  # So that rounding in a tiny gradient does not become a whole step.
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "save_strategy": "no",
    "logging_steps": 1,
    "disable_tqdm": True,
    "report_to": [],
}


def causal(name="llama", **changes):
    return build(name, **WITHOUT_DROPOUT | {"vocab_size": len(WORDS), "eos_token_id": 2, "pad_token_id": 0} | changes)


def tokenizer():
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def texts(count=15, seed=0):
    chance = random.Random(seed)
    return ["".join(f" {word}" for word in chance.choices(WORDS[3:], k=chance.randrange(4, 12))) for _ in range(count)]


def assert_same_weights(jitted, eager, start=None):
    expected = eager.state_dict()
    assert_same(full_state_dict(jitted), expected, atol=2e-5, rtol=1e-4, check_device=False)
    assert start is None or any((start[name] - expected[name].cpu()).abs().max() > 1e-3 for name in start)


def logged(trainer):
    kept = ("loss", "grad_norm", "entropy", "accuracy", "logps", "logits", "reward", "kl")
    return [{x: entry[x] for x in entry if any(each in x for each in kept)} for entry in trainer.state.log_history]


def assert_runs_alike(model, trainer_for, *transforms):
    """`trainer_for(model, name)`. On several ranks, the run without tracefit is DDP's."""
    start = copy.deepcopy(model.state_dict())
    jitted, trainers = jit(copy.deepcopy(model), *transforms), []
    for each, name in (model, "eager"), (jitted, "jitted"):
        trainers.append(trainer_for(each, name))
        trainers[-1].train()
    assert_same_weights(trainers[1].model, trainers[0].model, start if trainers[0].model is model else None)
    assert_same(*map(logged, trainers), atol=1e-4, rtol=1e-4)
    assert thunder.cache_misses(jitted) > 0
    return trainers


def wait_for_all():
    if dist.is_initialized():
        dist.barrier()
