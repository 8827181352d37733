"""Importing tracefit changes no other library, and using it changes none for the models that are not jitted."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from benchmarks.meter import live_bytes
from tests.models import construct, mlp
from tests.parity import jit

SCRIPT = """
import sys
import accelerate, peft, torch, thunder, transformers
from transformers import AutoConfig, LlamaForCausalLM, Trainer

def members():
    found = {}
    for name, module in [*sys.modules.items()]:
        if name.partition(".")[0] in ("torch", "transformers", "peft", "accelerate"):
            for key, value in [*vars(module).items()]:
                if callable(value):
                    found[name, key] = value
                if issubclass(type(value), type) and value.__module__ == name:
                    own = {x: y for x, y in vars(value).items() if callable(y) or hasattr(y, "__get__")}
                    found |= {(name, key, x): own[x] for x in own} | {(name, key, "members"): sorted(own)}
    return found

def changed():
    now = members()
    others = (key for key, old in before.items() if now.get(key) is not old)
    return sorted(key for key in others if key[-1] != "members" or now[key] != before[key])

before, hooks = members(), sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
import tracefit
assert not changed() and not hooks, changed()
with tracefit.meta_init():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
assert not changed(), changed()
jitted = thunder.jit(model, transforms=[tracefit.Materialize(device="cpu"), tracefit.Fit("1MiB")])
jitted(torch.ones(2, 4)).sum().backward()
assert {key[1] for key in changed()} == {"Trainer", "Accelerator"}, changed()
"""


def test_no_class_or_function_of_another_library_changes():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:.*copying from a non-meta")
def test_loading_is_torchs_own_and_keeps_no_copy():
    jit(mlp())
    scripted, state = torch.jit._script.script(nn.Linear(4, 4)), nn.Linear(4, 4).state_dict()
    scripted.load_state_dict(state)
    assert torch.equal(scripted.weight, state["weight"])
    with torch.device("meta"):
        model = nn.Linear(256, 256)
    before = live_bytes()
    model.load_state_dict(nn.Linear(256, 256).state_dict())
    assert live_bytes() == before


def test_new_tokens_get_the_mean_of_the_others():
    model = construct("llama")
    model.get_input_embeddings().weight.data += 5
    assert model.resize_token_embeddings(100).weight[97:].mean() > 4
