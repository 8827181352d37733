"""Loops over tiles of tokens and groups of heads. Most tests force them, with tiles of any size."""

import dataclasses
import functools

import pytest
import thunder
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.models import ARCHITECTURES, CLASSIFIER, WITHOUT_DROPOUT, batch, block, build
from tests.parity import (
    assert_as_close_to_float32,
    assert_ranks_train_alike,
    assert_same_step,
    backward_on,
    jit,
    pair,
    split_pair,
)
from tests.planner.test_fit import measured
from tests.ranks import on_ranks
from tests.runtime.updates.loops import Loop, attached
from tracefit import FSDP, ChunkedLoss, Fit, Offload, Rematerialize, explain
from tracefit.ir import loops_in, ops_of, origin_of
from tracefit.planner.options import Options

TEXT = [name for name, (kind, _) in ARCHITECTURES.items() if kind is not CLASSIFIER and name != "whisper"]
QUICK = ("llama", "gpt2", "mixtral", "t5")
FORCED = Rematerialize(), Fit("1GiB")


def force(patch, tiles=8, head_groups=0):
    usual = Options.plan
    loops = {"tiles": tiles, "head_groups": head_groups}
    patch.setattr(Options, "plan", lambda *args: dataclasses.replace(usual(*args), **loops))


@pytest.fixture
def forced(monkeypatch):
    force(monkeypatch)


def loops(jitted):
    traces = thunder.last_traces(jitted), thunder.last_backward_traces(jitted)
    return [[*loops_in(ops_of(each[-1]))] for each in traces]


def multiplies(loop):
    return any("mm" in op.sym.name for op in loop.ops)


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.sweep) for x in TEXT])
def test_every_text_model_has_tiles_in_both_passes_and_eagers_draws(name, forced):
    eager, jitted = pair(build(name), *FORCED)
    assert_same_step(eager, jitted, backward_on(batch(name, length=23, size=3)), atol=1e-5)
    assert all(any(map(multiplies, each)) for each in loops(jitted))


def wide(**changes):
    sizes = {"hidden_size": 32, "intermediate_size": 1024, "use_cache": False}
    return build("llama", **WITHOUT_DROPOUT | sizes | changes)


@pytest.mark.sweep
def test_the_planner_tiles_only_where_the_budget_needs_it():
    """One feed-forward tensor has 4 MiB."""
    inputs, transforms = batch("llama", length=256, size=4), (ChunkedLoss(), Fit("7MiB", optimizer=torch.optim.AdamW))
    peak, jitted = measured(wide, inputs, *transforms)
    assert peak <= 7 * 2**20 and explain(jitted).peak_bytes == pytest.approx(peak, rel=0.05)
    assert all(loops(jitted)) and "tiles" in str(explain(jitted))
    eager, jitted = pair(wide(), *transforms)
    assert_same_step(eager, jitted, backward_on(inputs))
    assert_same_step(eager, jitted, backward_on(batch("llama", length=16, size=4)))
    assert not any(loops(jitted))


def test_lengths_that_change_and_padding(forced):
    eager, jitted = pair(wide(num_hidden_layers=1), ChunkedLoss(), *FORCED)
    for length in (9, 70, 3, 131):
        inputs = batch("llama", length, length, 2)
        mask = torch.arange(length) < torch.tensor([[length], [length // 2]])
        assert_same_step(eager, jitted, backward_on(inputs | {"attention_mask": mask.long()}))
    assert all(loops(jitted)) and thunder.cache_misses(jitted) == 2


STEPS = {
    "gelu": F.gelu,
    "norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "dropout": lambda x: F.dropout(x, 0.3),
    "softmax of features": lambda x: x.softmax(-1),
    "softmax of tokens": lambda x: x.softmax(1),
    "centred over tokens": lambda x: x - x.mean(1, keepdim=True),
    "centred over the batch": lambda x: x - x.mean(0),
    "scaled by its largest": lambda x: x / x.abs().max(),
    "scan": lambda x: x.cumsum(1),
    "shift": lambda x: F.pad(x, (0, 0, 1, -1)),
    "flip": lambda x: x + x.flip(1),
    "roll": lambda x: x * x.roll(1, 0),
    "positions": lambda x: x + torch.arange(x.size(1))[:, None] / 9,
    "first token": lambda x: x * x[:, :1],
    "halves": lambda x: torch.cat(x.chunk(2, -1)[::-1], -1),
    "heads": lambda x: x.unflatten(-1, (4, -1)).transpose(1, 2).tanh().transpose(1, 2).flatten(2),
    "reinterpreted": lambda x: x.transpose(0, 1).reshape(x.shape),
    "pairs of tokens": lambda x: (x @ x.mT).softmax(-1) @ x,
    "lower triangle": lambda x: x.tril(3),
}


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([*STEPS]), min_size=1, max_size=4),
    st.integers(2, 9),
    st.integers(1, 3),
    st.integers(2, 70),
)
def test_ops_that_mix_tokens_get_whole_tensors(names, tiles, size, length):
    def forward(self, x):
        return self.down(functools.reduce(lambda y, name: STEPS[name](y), names, self.up(self.linear(x)).sin()).sin())

    with pytest.MonkeyPatch.context() as patch:
        force(patch, tiles)
        eager, jitted = pair(block(forward, up=nn.Linear(4, 32), down=nn.Linear(32, 4)), *FORCED)
        assert_same_step(eager, jitted, backward_on(torch.randn(size, length, 4)), atol=1e-4)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_attention_runs_a_group_of_heads_at_a_time(kv_heads, monkeypatch):
    force(monkeypatch, 0, 2)
    eager, jitted = pair(wide(num_key_value_heads=kv_heads), Fit("1GiB"))
    assert_same_step(eager, jitted, backward_on(batch("llama", length=17)))
    assert [origin_of(loop.ops[0]).module.rpartition(".")[2] for loop in loops(jitted)[1]] == ["self_attn"] * 2
    views = [op.output for loop in loops(jitted)[1] for op in ops_of(loop.body) if op.sym.name == "view_tile"]
    assert views and all(len(each.shape) == 4 for each in views)  # CUDA's kernel would misread strided statistics.


def test_a_weights_gradient_is_summed_in_float32(monkeypatch):
    force(monkeypatch, 64)
    assert_as_close_to_float32(wide(), lambda each: jit(each, *FORCED), batch("llama", length=64, size=8))


def test_with_adapters_offload_and_updates_in_backward(forced, tmp_path):
    from tests.integrations.test_trainer import adapted

    eager, ours = attached(adapted(wide(intermediate_size=256)), Offload(to=tmp_path), *FORCED, in_backward=True)
    Loop(lambda seed: batch("llama", seed, length=64, size=8)).assert_alike(eager, ours)
    assert any("lora" in origin_of(op).module for loop in loops(ours[0])[1] for op in loop.ops)


@pytest.mark.sweep
def test_tiles_are_fused(forced):
    eager = wide(num_hidden_layers=1)
    jitted = thunder.jit(wide(num_hidden_layers=1), transforms=[*FORCED], executors=["torchcompile"])
    assert_same_step(eager, jitted, backward_on(batch("llama", length=37)))
    assert all(any(op.sym.is_fusion for x in each for op in x.body.bound_symbols) for each in loops(jitted))


@on_ranks(2)
def test_ranks_with_different_counts_of_tiles():
    force(pytest.MonkeyPatch(), 8 * torch.distributed.get_rank())
    inputs = lambda step, rank: batch("llama", 2 * step + rank, length=20 + rank)  # noqa: E731
    jitted = assert_ranks_train_alike(build("llama"), inputs, FSDP(), *FORCED)
    assert all(loops(jitted)) == bool(torch.distributed.get_rank())


@on_ranks(2)
def test_under_tensor_parallelism():
    force(pytest.MonkeyPatch())
    eager, jitted = split_pair(wide(), inputs := batch("llama", length=20), *FORCED)
    assert_same_step(eager, jitted, backward_on(inputs))
    assert all(loops(jitted))
