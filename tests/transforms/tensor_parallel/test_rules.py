"""Random programs between split weights, against eager."""

import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.models import Apply
from tests.parity import assert_same_step, backward_on, split_pair
from tests.ranks import on_ranks
from tracefit.ir import Tensor
from tracefit.transforms.spmd.placement import Shard, reshaped
from tracefit.transforms.tensor_parallel import plan


class Choices:
    """The same choices in each call, without the state that a trace would have to guard."""

    def __init__(self, seed):
        self._state = seed * 7919 + 1

    def randrange(self, count):
        self._state = (self._state * 6364136223846793005 + 1442695040888963407) % 2**64
        return (self._state >> 33) % int(count)

    def choice(self, items):
        return items[self.randrange(len(items))]

    def order(self, count):
        return sorted(range(count), key=lambda _: self.randrange(99))


def factored(count, choose):
    sizes = []
    while count > 1 and len(sizes) < 3:
        sizes.append(choose.choice([each for each in range(1, count + 1) if count % each == 0]))
        count //= sizes[-1]
    return [*sizes, count]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=4), st.integers(1, 4), st.integers(1, 4), st.randoms())
def test_a_reshape_keeps_each_elements_owner(owners, outer, inner, choose):
    owners = numpy.tile(numpy.repeat(owners, inner), outer)
    old = 2, len(owners), 3
    shard, new = Shard.of(1, owners), tuple(factored(math.prod(old), choose))
    assert shard.owners(len(owners)).tolist() == owners.tolist()
    found = reshaped(shard, *(Tensor("t", each, each, torch.float32, torch.device("cpu")) for each in (old, new)))
    if found and found[0] == shard:
        expected = numpy.broadcast_to(owners[:, None], old).reshape(new)
        assert (numpy.moveaxis(expected, found[1].dim, -1) == found[1].owners(new[found[1].dim])).all()


def attend(x, choose):
    if x.dim() != 4:
        return x
    keys = x[:, :: choose.choice([each for each in (1, 2, 3, x.size(1)) if x.size(1) % each == 0])]
    return F.scaled_dot_product_attention(x, keys.sin(), keys.cos(), enable_gqa=True)


def written(x, dim):
    x = x.clone()
    x.narrow(dim, 0, 1).mul_(2)
    return x


# Each takes a tensor, one of its dimensions, a source of choices, and the model.
STEPS = [
    *[lambda x, dim, choose, _: x.reshape(factored(x.numel(), choose))] * 2,
    *[lambda x, dim, choose, _: x.unflatten(dim, [factored(x.size(dim), choose)[0], -1])] * 3,
    lambda x, dim, choose, _: x.permute(choose.order(x.dim())),
    lambda x, dim, choose, _: x.movedim(dim, -1)[..., choose.randrange(x.size(dim)) // 2 :: 1 + choose.randrange(3)],
    lambda x, dim, choose, _: torch.cat([part.sin() for part in x.chunk(1 + choose.randrange(3), dim)][::-1], dim),
    lambda x, dim, choose, _: torch.cat([x, torch.ones(x.shape)], dim),
    lambda x, dim, choose, _: math.prod(x.unbind(dim)[:3]).unsqueeze(0),
    lambda x, dim, choose, _: torch.stack([x, x.cos()], dim).squeeze(),
    lambda x, dim, choose, _: x * x.sum(dim, keepdim=True).tanh() + x.mean(dim).unsqueeze(dim),
    lambda x, dim, choose, _: x.sum(dim)[None].add(x.sum(dim)).sub(1),
    lambda x, dim, choose, _: x.softmax(dim) + x.cumsum(dim) + x.flip(dim).amax(dim, True),
    lambda x, dim, choose, _: x.repeat_interleave(2, dim) if x.numel() < 500 else x,
    lambda x, dim, choose, _: F.dropout(x, 0.3) + torch.rand_like(x) + torch.ones_like(x),
    lambda x, dim, choose, _: F.pad(x, (1, 0)).masked_fill(torch.arange(x.size(-1) + 1) == 1, 0.5),
    lambda x, dim, choose, _: x @ x.mT.tanh() if x.dim() > 1 and x.size(-2) < 30 else x,
    lambda x, dim, choose, _: x.index_select(dim, torch.tensor([0, x.size(dim) - 1, 0])) + x[[0]].sum(),
    lambda x, dim, choose, model: F.layer_norm(x, x.shape[-1:], model.scale.repeat(x.size(-1))[: x.size(-1)], eps=1),
    lambda x, dim, choose, model: x * model.scale[0] + model.scale[1],
    *[lambda x, dim, choose, _: attend(x, choose)] * 2,
    lambda x, dim, choose, _: written(x, dim),
]


def program(seed):
    def forward(self, x):
        choose = Choices(seed)
        values = [self.up(x)]
        for _ in range(6):
            x = torch.atleast_1d(values[-1] if choose.randrange(7) else choose.choice(values))
            values.append(choose.choice(STEPS)(x, choose.randrange(x.dim()), choose, self))
        return sum(each.sin().mean() for each in values[::2]) + self.down(values[0] * values[-1].mean()).sum() / 9

    torch.manual_seed(seed)
    return Apply(forward, up=nn.Linear(4, 24), down=nn.Linear(24, 4), scale=nn.Parameter(torch.randn(2))).double()


def check_programs(seeds):
    plan._is_about_heads = lambda stop: False  # Here every split is wanted. The rank is thrown away.
    for seed in seeds:
        inputs = [torch.randn(size, 3, 4, generator=torch.manual_seed(size)).double() for size in (2, 4)]
        eager, jitted = split_pair(program(seed), inputs[0], plan={"up": "column"})
        for x in inputs[: 1 + (seed % 4 == 0)]:
            try:
                assert_same_step(eager, jitted, backward_on(x))
            except Exception as error:
                error.add_note(f"In the program of seed {seed}.")
                raise


@on_ranks(2)
def test_random_programs_on_two_ranks():
    check_programs(range(12))


@pytest.mark.sweep
@on_ranks(3)
def test_random_programs_on_three_ranks():
    check_programs(range(12, 50))
