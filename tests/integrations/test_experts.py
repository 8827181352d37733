"""Quantized and expert-parallel models in the real trainers, with a resume."""

import copy
import functools
import subprocess
import sys
from pathlib import Path

import peft
import pytest
from transformers import AutoModelForCausalLM

from tests.integrations.runs import WORDS, assert_runs_alike, assert_same_weights, wait_for_all
from tests.integrations.test_trainer import trainer_for
from tests.parity import jit, mostly_in_the_sweep
from tests.ranks import on_ranks
from tests.transforms.experts.models import adapted, mixture, rounded_pair
from tracefit import FSDP, ChunkedLoss, ExpertParallel, Fit, Quantize

small = functools.partial(mixture, vocab_size=len(WORDS), num_hidden_layers=1, output_router_logits=False)


def attention_only():
    model = small().requires_grad_(False)
    model.model.layers[0].self_attn.requires_grad_()
    return model


def check_resuming(folder, make, *transforms):
    """Rounded weights round to themselves, so one eager model serves as the start of both runs."""
    start = rounded_pair(make(), Quantize())[0] if Quantize() in transforms else make()
    make_trainer = functools.partial(trainer_for, folder, save_strategy="steps", save_steps=2)
    eager, _ = assert_runs_alike(copy.deepcopy(start), make_trainer, *transforms)
    wait_for_all()
    resumed = make_trainer(jit(copy.deepcopy(start), *transforms), "resumed")
    resumed.train(str(folder / "jitted/checkpoint-2"))
    assert_same_weights(resumed.model, eager.model)
    resumed.save_model(str(final := folder / "final"))
    wait_for_all()
    is_adapter = isinstance(start, peft.PeftModel)
    opened = (
        peft.PeftModel.from_pretrained(start.unload(), final)
        if is_adapter
        else AutoModelForCausalLM.from_pretrained(final)
    )
    assert_same_weights(resumed.model, opened)


def with_adapters():
    return adapted(small())


@pytest.mark.parametrize("make", mostly_in_the_sweep([with_adapters, attention_only], with_adapters))
def test_quantized_on_one_rank(make, tmp_path):
    check_resuming(tmp_path, make, Quantize(), ChunkedLoss(), Fit("1GiB"))


@pytest.mark.sweep
@pytest.mark.parametrize("make", [with_adapters, attention_only])
@on_ranks(2, timeout=280)
def test_quantized_on_shards(make, tmp_path):
    check_resuming(tmp_path, make, Quantize(), FSDP(), ChunkedLoss())


@pytest.mark.sweep
@on_ranks(2, timeout=280)
def test_expert_parallel(tmp_path):
    check_resuming(tmp_path, small, ExpertParallel(), ChunkedLoss(), Fit("1GiB"))


@pytest.mark.sweep
@pytest.mark.download
@pytest.mark.parametrize(
    "launcher", [[], ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]]
)
def test_the_example(launcher, tmp_path):
    script = Path(__file__).parents[2] / "examples" / "experts.py"
    command = [sys.executable, *launcher, script, "--tiny", "--steps", "2", "--output", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "in nf4" in result.stdout and ("Expert parallel" in result.stdout) == bool(launcher)
    assert (tmp_path / "adapter_model.safetensors").is_file()
