"""One layer in float8, beside torchao's and beside an eager reference."""

import copy

import pytest
import thunder
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers.pytorch_utils import Conv1D

from tests.parity import assert_near, assert_same_step, jit, op_names
from tests.transforms.float8.reference import SCALINGS, Multiply, float8_pair
from tracefit import Float8Matmul, TracefitError, explain

both = pytest.mark.parametrize("scaling", SCALINGS)


def step_on(x, size=1.0):
    def run(model):
        result = model(given := x.clone().requires_grad_())
        result.backward(size * torch.randn_like(result))
        return result, given.grad

    return run


@pytest.mark.sweep
@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_equals_torchaos(scaling, dtype):
    from dataclasses import replace

    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model, config = nn.Sequential(nn.Linear(256, 384)).to(dtype), Float8LinearConfig.from_recipe_name(scaling)
    theirs = convert_to_float8_training(copy.deepcopy(model), config=replace(config, emulate=True))
    run = step_on(torch.randn(4, 48, 256, dtype=dtype))
    assert_same_step(theirs, jit(model, Float8Matmul(scaling)), run, share=1e-4 if dtype is torch.float32 else 1e-3)


@both
@pytest.mark.parametrize("kind", [nn.Linear, lambda features, results: Conv1D(results, features)])
def test_any_count_of_tokens_at_any_magnitude(scaling, kind):
    eager, jitted = float8_pair(nn.Sequential(kind(64, 96)), scaling)

    @settings(max_examples=12)
    @given(st.integers(1, 70), st.integers(-8, 12), st.integers(-9, 6))
    def check(tokens, one, other):
        assert_same_step(eager, jitted, step_on(torch.randn(tokens, 64) * 10.0**one, 10.0**other), share=1e-4)

    check()
    assert thunder.cache_misses(jitted) <= 3


@both
def test_it_is_not_the_plain_matmul(scaling):
    model = nn.Linear(64, 64, bias=False)
    exact, found = model(x := torch.randn(32, 64)), jit(copy.deepcopy(model), Float8Matmul(scaling))(x)
    assert 0.02 < (found - exact).norm() / exact.norm() < 0.05


@both
@pytest.mark.parametrize(
    "x", [torch.zeros(5, 64), torch.full((5, 64), 1e37), torch.zeros(0, 64)], ids=["zeros", "huge", "empty"]
)
@pytest.mark.parametrize("size", [0.0, 1e-30, 1.0])
def test_zeros_huge_values_and_no_tokens_give_no_nan(scaling, x, size):
    jitted = jit(nn.Linear(64, 64), Float8Matmul(scaling))
    found = *step_on(x, size)(jitted), jitted.weight.grad
    assert all(each.isfinite().all() for each in found) and found[0].shape == x.shape


@both
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_gradient_that_overflowed_is_not_hidden(scaling, value):
    jitted = jit(nn.Linear(64, 64), Float8Matmul(scaling))
    jitted(x := torch.randn(5, 64, requires_grad=True)).backward(
        torch.ones(5, 64).index_fill_(1, torch.tensor(3), value)
    )
    assert not jitted.weight.grad.isfinite().all() and not x.grad.isfinite().all()


class Bare(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.randn(96, 64)), function

    def forward(self, x):
        return self.function(x, self.weight)


@both
@pytest.mark.parametrize("is_by_columns", [False, True])
def test_a_weight_on_the_left(scaling, is_by_columns):
    eager, ours = Bare(lambda x, w: Multiply.apply(x, w, scaling).T.contiguous()), Bare(lambda x, w: w @ x.T)
    ours.load_state_dict(eager.state_dict())
    x = torch.randn(64, 21).T if is_by_columns else torch.randn(21, 64)
    assert_same_step(eager, jit(ours, Float8Matmul(scaling)), step_on(x), share=1e-4)


@both
def test_a_weight_with_two_uses_of_which_one_has_a_gradient(scaling):
    eager = Bare(lambda x, w: [Multiply.apply(each, w, scaling) for each in (x, x.sin())])
    ours = Bare(lambda x, w: [each @ w.T for each in (x, x.sin())])
    ours.load_state_dict(eager.state_dict())
    jitted, run = jit(ours, Float8Matmul(scaling)), step_on(torch.randn(9, 64))
    for at in range(2):
        assert_same_step(eager, jitted, lambda model, at=at: run(lambda x: model(x)[at]), share=1e-4)


def test_under_autocast():
    eager, jitted = float8_pair(nn.Linear(64, 96, bias=False), "rowwise")
    x, found = torch.randn(9, 64), []
    with torch.autocast("cpu"):
        found.append(jitted(x))
    assert_near(found[0], eager(x.bfloat16()), 1e-3)
    assert found[0].dtype is torch.bfloat16


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (nn.Linear(64, 1), "no matrix"),
        (nn.Linear(64, 4), "too small to gain"),
        (nn.Linear(64, 200), "on a rank are not multiples of 16"),
        (nn.Linear(64, 64).double(), "float64"),
        (Bare(lambda x, w: x @ w[:32].T), "no plain matmul"),
    ],
)
def test_what_stays_is_exact_and_named(model, reason):
    x = torch.randn(5, 64, dtype=model.weight.dtype)
    if reason == "no matrix":
        with pytest.raises(TracefitError, match=reason):
            jit(model, Float8Matmul())
        return
    with pytest.warns(UserWarning, match=f"no effect.*{reason}"):
        assert torch.equal(model(x), (jitted := jit(model, Float8Matmul()))(x))
    assert reason in str(explain(jitted)) and "scaled_mm" not in op_names(thunder.last_traces(jitted)[-1])


@pytest.mark.parametrize("scaling", ["row", None, ["rowwise"]])
def test_an_unknown_scaling(scaling):
    with pytest.raises(TracefitError, match='"rowwise" or "tensorwise"'):
        Float8Matmul(scaling)
