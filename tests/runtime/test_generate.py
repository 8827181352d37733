import itertools
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import thunder
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LogitsProcessorList
from transformers.generation import stopping_criteria

from tests.materialize.loading import loaded
from tests.models import Apply, batch, build
from tests.parity import mostly_in_the_sweep, pair, rows
from tests.ranks import on_ranks
from tracefit import FSDP, Offload, TensorParallel, TracefitError

TOKENS = {"max_new_tokens": 9, "min_new_tokens": 9}


def talkative(name, **changes):
    """With large weights, so that the tokens depend on the whole context."""
    return build(name, initializer_range=0.5, **changes).eval()


def assert_same_tokens(eager, jitted, *args, **options):
    assert jitted.generate(*args, **options).tolist() == eager.generate(*args, **options).tolist()


@pytest.mark.parametrize("name", mostly_in_the_sweep(["llama", "gpt2", "gemma2", "falcon", "bart"], "llama"))
@on_ranks(2)
def test_greedy_tokens_are_eagers_with_no_compile_for_each(name):
    eager, jitted = pair(talkative(name), TensorParallel())
    assert_same_tokens(eager, jitted, batch(name, length=3)["input_ids"], **TOKENS)
    assert thunder.cache_misses(jitted) <= 4


@on_ranks(2)
def test_the_cache_is_split_by_head_through_padding_and_beams():
    eager, jitted = pair(talkative("llama", num_hidden_layers=1), TensorParallel())
    ids = batch("llama", length=4)["input_ids"]
    options = TOKENS | {"attention_mask": torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])}
    assert_same_tokens(eager, jitted, ids, num_beams=2, **options)
    keys = jitted.generate(ids, return_dict_in_generate=True, **options).past_key_values.layers[0].keys
    assert (keys.placements, keys.shape, keys.to_local().shape) == ((Shard(1),), (2, 2, 12, 8), (2, 1, 12, 8))


@pytest.mark.parametrize(("name", "cache"), [("llama", "dynamic"), ("mistral", "static")])
@on_ranks(2)
def test_a_sliding_windows_cache_drops_what_eagers_does(name, cache):
    """Llama's mask knows no window, so only the cache keeps attention inside it."""
    eager, jitted = pair(talkative(name, num_hidden_layers=1, sliding_window=5), TensorParallel())
    options = TOKENS | {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (each.generate(batch(name, length=3)["input_ids"], **options) for each in (jitted, eager))
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)
    layers = (each.past_key_values.layers[0] for each in (actual, expected))
    assert len({(type(each), each.keys.shape, int(each.get_seq_length())) for each in layers}) == 1
    assert thunder.cache_misses(jitted) <= 4


@on_ranks(2)
def test_ranks_sample_the_first_ones_tokens():
    eager, jitted = pair(build("llama", num_hidden_layers=1).eval(), TensorParallel())
    ids, tokens = batch("llama")["input_ids"], []
    for model, seed in ((eager, 0), (jitted, dist.get_rank())):
        torch.manual_seed(seed)
        tokens.append(model.generate(ids, do_sample=True, **TOKENS).tolist())
    assert tokens[0] == tokens[1]


@on_ranks(2)
def test_a_time_limit_stops_all_ranks_at_one_token():
    eager, jitted = pair(talkative("llama", num_hidden_layers=1), TensorParallel())
    ids, seconds = batch("llama")["input_ids"], itertools.count(step=1 + dist.get_rank())
    stopping_criteria.time = SimpleNamespace(time=seconds.__next__)  # The rank is thrown away.
    for beams in (1, 2):
        tokens = jitted.generate(ids, max_time=5, num_beams=beams, **TOKENS)
        assert tokens.tolist() == eager.generate(ids, max_new_tokens=3, min_new_tokens=3, num_beams=beams).tolist()


@on_ranks(2)
def test_under_fsdp_a_rank_may_finish_early_or_fail():
    def failing(ids, scores):
        return scores[0, 1000] if rank else scores

    eager, jitted = pair(talkative("llama", num_hidden_layers=1), FSDP())
    rank = dist.get_rank()
    ids = batch("llama", rank, length=3 + rank)["input_ids"]
    assert_same_tokens(eager, jitted, ids, max_new_tokens=1 + 8 * rank)
    with pytest.raises((TracefitError, IndexError)[rank], match="index 1000"):
        jitted.generate(ids, logits_processor=LogitsProcessorList([failing]), **TOKENS)
    assert_same_tokens(eager, jitted, ids, **TOKENS)


@on_ranks(4)
def test_on_two_axes():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    eager, jitted = pair(talkative("llama", num_hidden_layers=1), FSDP(mesh["dp"]), TensorParallel(mesh["tp"]))
    own = dist.get_rank() // 2
    assert_same_tokens(eager, jitted, batch("llama", own)["input_ids"], max_new_tokens=3 + 3 * own)


class Repeater(Apply):
    def generate(self, x, steps):
        for _ in range(steps):
            x = self(self.linear(x))
        return x


@on_ranks(2)
def test_a_models_own_generate_cannot_hang(tmp_path):
    torch.manual_seed(0)
    eager, jitted = pair(Repeater(lambda self, x: self.linear(x)), FSDP(), Offload("", to=tmp_path, parameters=True))
    torch.testing.assert_close(jitted.generate(rows(), 2), eager.generate(rows(), 2))
    with pytest.raises(TracefitError, match="the end of generate"):
        jitted.generate(rows(), 1 + dist.get_rank())


@pytest.mark.sweep
@pytest.mark.download
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@on_ranks(3, timeout=280)
def test_a_hub_model_on_three_ranks(name):
    config = AutoConfig.from_pretrained(name)
    jitted = loaded(lambda: AutoModelForCausalLM.from_config(config, dtype=torch.float32), name, TensorParallel())
    inputs = AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    assert_same_tokens(
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), jitted.eval(), **inputs, **TOKENS
    )
    assert thunder.cache_misses(jitted) == 2


@pytest.mark.download
@pytest.mark.sweep
def test_the_example():
    name, prompt = "distilbert/distilgpt2", "Once upon a time"
    script = Path(__file__).parents[2] / "examples" / "generate.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", script, "--model", name, "--prompt", prompt, "--tokens", "8"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = AutoModelForCausalLM.from_pretrained(name).generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=8
    )
    printed = [line for line in result.stdout.splitlines() if line and "peer ranks" not in line]  # Old gloo prints too.
    assert printed == [tokenizer.decode(tokens[0])], result.stderr
