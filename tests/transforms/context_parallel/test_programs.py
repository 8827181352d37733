"""Random programs over a sequence, against eager, and what is refused."""

import functools

import pytest
import thunder
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.models import WITHOUT_DROPOUT, Apply, batch, build, mlp
from tests.parity import assert_same_step, backward_on, jit, op_names, pair, rows
from tests.ranks import on_ranks
from tests.transforms.context_parallel.test_models import whole_ops
from tests.transforms.tensor_parallel.test_rules import Choices
from tracefit import ContextParallel, Rematerialize, TracefitError
from tracefit.mesh.shards import even_range


@given(st.integers(0, 99), st.integers(1, 9))
def test_the_shards_cover_the_sequence(length, ranks):
    shards = [even_range(length, rank, ranks) for rank in range(ranks)]
    assert [at for each in shards for at in each] == [*range(length)]
    assert 0 <= len(shards[0]) - len(shards[-1]) <= 1


def attend(self, x, heads, key_heads, **options):
    query = self.linear(x).unflatten(-1, (heads, -1)).transpose(1, 2)
    keys = x.unflatten(-1, (heads, -1))[:, :, :key_heads].transpose(1, 2)
    result = F.scaled_dot_product_attention(query, keys.sin(), keys.cos(), enable_gqa=True, **options)
    return result.transpose(1, 2).flatten(2)


def window(x):
    places = torch.arange(x.size(1))
    return (places[:, None] - places).abs() < 3


def by_position(x):
    return torch.arange(x.size(1))[:, None]


# Each takes and gives [batch, tokens, 12].
STEPS = [
    lambda self, x: self.linear(x).tanh(),
    lambda self, x: self.norm(x) * self.scale,
    lambda self, x: attend(self, x, 6, 6, is_causal=True),
    lambda self, x: attend(self, x, 4, 1, is_causal=True),
    lambda self, x: attend(self, x, 6, 3, attn_mask=window(x)),
    lambda self, x: attend(self, x, 2, 1, attn_mask=window(x)),
    lambda self, x: attend(self, x, 2, 1),
    lambda self, x: (self.linear(x) @ x.mT / 4).masked_fill(~window(x), -9).softmax(-1) @ x,
    lambda self, x: self.conv(x.mT).mT,
    lambda self, x: x.cumsum(1) / 4,
    lambda self, x: x - x.mean(1, keepdim=True),
    lambda self, x: x + x.sum(1, keepdim=True).sin(),
    lambda self, x: x * (x.sum((0, 1)) + self.scale).cos(),
    lambda self, x: x - x.amax(1, keepdim=True),
    lambda self, x: x + x[:, -1:],
    lambda self, x: x + F.pad(x[:, :-1], (0, 0, 1, 0)),
    lambda self, x: F.pad(x, (0, 0, 2, 1))[:, 1:],
    lambda self, x: F.pad(x, (0, 0, 1, 0), value=1.0),
    lambda self, x: torch.cat([self.scale.expand(x.size(0), 1, 12), x], 1),
    lambda self, x: torch.cat([x[:, ::2], x[:, 1::2]], 1),
    lambda self, x: x.flip(1) + x.roll(1, 1),
    lambda self, x: x + self.table[: x.size(1)],
    lambda self, x: x + F.embedding(by_position(x)[:, 0] % 5, self.table),
    lambda self, x: x * (by_position(x) / x.size(1)),
    lambda self, x: F.dropout(x, 0.3),
    lambda self, x: torch.native_dropout(x, 0.3, True)[0],
    lambda self, x: self.linear(x.transpose(0, 1)).transpose(0, 1),
    lambda self, x: x.mT.reshape(x.shape),
    lambda self, x: x.gather(2, (x > 0).long()) + x.sum(0),
    lambda self, x: x + x.new_zeros(x.shape).scatter(2, (x[..., :1] > 0).long(), x[..., 1:2]),
    lambda self, x: x + x.contiguous().as_strided((x.size(1), 12), (6, 1)),
    lambda self, x: F.linear(x, self.linear.weight * self.scale),
    lambda self, x: self.batch_norm(x.mT).mT,
    lambda self, x: x * F.cross_entropy(x.mT, (x[..., 0] > 0) * by_position(x)[:, 0] % 3, ignore_index=1),
    lambda self, x: x + F.cross_entropy(x.flatten(0, 1), (x[..., 0] > 0).long().flatten(), reduction="none").sum() / 99,
]


def program(self, x, seed):
    choose, earlier = Choices(seed), [self.linear(x)]
    for _ in range(5):
        new = choose.choice(STEPS)(self, earlier[-1])
        other = choose.choice(earlier)
        earlier.append(new + other if other.size(1) == new.size(1) and choose.randrange(3) == 0 else new)
    return earlier[-1]


def check_programs(seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        members = {"norm": nn.LayerNorm(12), "conv": nn.Conv1d(12, 12, 3, padding=1), "batch_norm": nn.BatchNorm1d(12)}
        members |= {"scale": nn.Parameter(torch.randn(12)), "table": nn.Parameter(torch.randn(40, 12))}
        block = Apply(functools.partial(program, seed=seed), **members, linear=nn.Linear(12, 12))
        eager, jitted = pair(nn.Sequential(block).double(), ContextParallel(), *[Rematerialize()] * (seed % 3 == 0))
        for length in [(12,), (7,), (4,), (8, 13, 2)][seed % 4]:
            x = torch.randn(1 + seed % 5 // 2, length, 12, dtype=torch.float64)

            def run(model, x=x):
                result = model(given := x.clone().requires_grad_())
                (result.sin() * by_position(result)).sum().backward()
                return result, given.grad

            try:
                assert_same_step(eager, jitted, run)
            except Exception as error:
                error.add_note(f"The seed is {seed}, and the length {length}.")
                raise


@on_ranks(3)
def test_random_programs():
    check_programs(range(8))


@pytest.mark.sweep
@pytest.mark.parametrize("first", range(100, 400, 50))
@on_ranks(3, timeout=600)
def test_more_random_programs(first):
    check_programs(range(first, first + 50))


@on_ranks(2)
def test_an_op_that_mixes_tokens_is_named_and_the_sequence_may_come_first():
    def forward(self, x):
        return self.linear(self.scan(self.linear(x).tanh()))

    torch.manual_seed(0)
    eager, jitted = pair(Apply(forward, scan=Apply(lambda self, x: x.cumsum(0))), ContextParallel())
    assert_same_step(eager, jitted, backward_on(torch.randn(6, 8, 4)))
    assert "cumsum in scan" in whole_ops(jitted)
    assert next(x for x in thunder.last_traces(jitted)[-1].bound_symbols if "tanh" in x.sym.name).output.shape[0] == 3


@on_ranks(2)
def test_shifted_logits_are_not_gathered_for_the_loss():
    def forward(self, ids):
        return F.cross_entropy(self.inner(ids, use_cache=False).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    eager, jitted = pair(Apply(forward, inner=build("llama", **WITHOUT_DROPOUT)), ContextParallel())
    assert_same_step(eager, jitted, backward_on(batch("llama")["input_ids"]))
    names = op_names(thunder.last_traces(jitted)[-1])
    assert "shift_shards" in names and "all_gather_shards" not in names


@on_ranks(2)
def test_refusals():
    with pytest.raises(TracefitError, match=r"no sequence to split in args\[0\] of the shape \[3, 8\].* addmm in 0.0"):
        jit(mlp(), ContextParallel())(rows(width=8))
    with pytest.raises(TracefitError, match=r"no sequence to split in .*pixel_values"):
        jit(build("resnet"), ContextParallel())(**batch("resnet"))
    pooled = Apply(lambda self, x: self.linear(self.conv(x).mean(2, keepdim=True).mT), conv=nn.Conv1d(4, 4, 3))
    with pytest.raises(TracefitError, match="no sequence to split"):
        jit(pooled, ContextParallel())(torch.ones(2, 4, 16))
    with pytest.raises(TracefitError, match="the shifts 1"):
        jit(Apply(lambda self, x: self.linear(x).roll(1 + dist.get_rank(), 1)), ContextParallel())(torch.ones(2, 6, 4))
    eager, jitted = pair(build("llama", num_hidden_layers=1), ContextParallel())
    for inputs in (batch("llama", dist.get_rank()), batch("llama", length=10 + dist.get_rank())):
        with pytest.raises(TracefitError, match=r"input_ids.*same batch"):
            jitted(**inputs)
    with pytest.raises(TracefitError, match="a gradient for output"):
        (jitted(**batch("llama")).loss * (1 + dist.get_rank())).backward()
    assert_same_step(eager, jitted, backward_on(batch("llama")))
    with pytest.raises(TracefitError, match="more than one ContextParallel"):
        jit(mlp(), ContextParallel(), ContextParallel())
