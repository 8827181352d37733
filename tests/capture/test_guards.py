"""A trace is reused only while it is right."""

import contextlib
import contextvars
import gc
import os
import sys
import threading
import types
import weakref

import pytest
import thunder
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.models import batch, block, build, mlp
from tests.parity import assert_same, assert_same_step, backward_on, jit, pair, rows

SCALE = ATTRIBUTE = IMPORTED = 1.0
VARIABLE = contextvars.ContextVar("scale")


def configurable():
    def forward(self, x):
        x = self.norm(self.dropout(self.linear(x)))
        for factor in self.factors:
            x = x * factor
        return self.activation(x * self.scale * self.options.scale * self.table["scale"]) + (1 if self.shift else 0)

    options = types.SimpleNamespace(scale=1.0)
    members = {"scale": 2.0, "shift": False, "factors": [1], "table": {"scale": 1}, "options": options}
    return block(forward, dropout=nn.Dropout(), norm=nn.BatchNorm1d(4), activation=torch.tanh, **members)


CHANGES = {
    "eval on one submodule": lambda module: module.dropout.eval(),
    "eval on a batch norm": lambda module: module.norm.eval(),
    "a number": lambda module: setattr(module, "scale", 3.0),
    "a library module's number": lambda module: setattr(module.dropout, "p", 0.2),
    "a flag": lambda module: setattr(module, "shift", True),
    "a list": lambda module: module.factors.append(2),
    "a dict": lambda module: module.table.update(scale=2),
    "a config": lambda module: setattr(module.options, "scale", 0.5),
    "a function": lambda module: setattr(module, "activation", torch.sin),
    "a submodule": lambda module: setattr(module, "dropout", nn.ReLU()),
    "requires_grad": lambda module: module.linear.weight.requires_grad_(False),
    "a removed bias": lambda module: setattr(module.linear, "bias", None),
    "a forward hook": lambda module: module.linear.register_forward_hook(lambda _, args, result: result.exp()),
    "a backward hook": lambda module: module.norm.register_full_backward_hook(lambda _, to, __: (to[0] * 3,)),
    "a replaced forward": lambda module: setattr(module.dropout, "forward", torch.square),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_recompiles(change):
    eager, jitted = pair(configurable())
    assert_same_step(eager, jitted, backward_on(rows()))
    for model in (eager, jitted):
        CHANGES[change](model.blocks[0])
    for step in range(2):
        assert_same_step(eager, jitted, backward_on(rows(step)))
    assert (thunder.cache_misses(jitted), thunder.cache_hits(jitted)) == (2, 1)


def test_new_values_and_unread_attributes_cost_no_compile():
    eager, jitted = pair(configurable())
    for step in range(3):
        for model in (eager, jitted):
            model.steps_done = step
            model.blocks[0].linear.weight = nn.Parameter(torch.full((4, 4), step + 1.0).tril())
            model.blocks[0].norm.running_mean = torch.full((4,), float(step))
        assert_same_step(eager, jitted, backward_on(rows(step)))
    assert thunder.cache_misses(jitted) == 1


def test_train_and_eval_through_the_jitted_model():
    eager, jitted = pair(configurable())
    for training in (True, False, True, False):
        for model in (eager, jitted):
            assert model.train(training) is model
            assert model.training is training
        assert_same_step(eager, jitted, backward_on(rows()))
    assert thunder.cache_misses(jitted) == 2


def test_globals_and_closures(monkeypatch):
    def forward(self, x):
        return self.linear(x) * SCALE + offset

    offset = 0
    eager, jitted = pair(block(forward))
    assert_same_step(eager, jitted, backward_on(rows()))
    offset = 1
    assert_same_step(eager, jitted, backward_on(rows()))
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert_same_step(eager, jitted, backward_on(rows()))


def test_grad_mode_and_autocast():
    eager, jitted = pair(mlp())
    modes = [contextlib.nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
    for mode in modes * 2:
        with mode():
            expected, actual = eager(rows(width=8)), jitted(rows(width=8))
        assert_same(actual, expected)
        assert actual.requires_grad == expected.requires_grad


def test_a_cast_of_the_model():
    eager, jitted = pair(mlp())
    assert_same_step(eager, jitted, backward_on(rows(width=8)))
    assert_same_step(eager.double(), jitted.double(), backward_on(rows(width=8).double()))


def test_the_same_tensor_twice_and_then_two():
    eager, jitted = pair(block(lambda self, x, y: self.linear(x) * (2 if x is y else 3) + y))
    x, y = rows(0), rows(1)
    for args in ((x, x), (x, y), (y, y)):
        assert_same(jitted(*args), eager(*args))


def test_arguments_that_compare_equal_but_differ():
    eager, jitted = pair(block(lambda self, x, value: 1 / (x * value)))
    for value in (1, 1.0, True, 0.0, -0.0):
        assert_same(jitted(torch.ones(2, dtype=torch.int32), value), eager(torch.ones(2, dtype=torch.int32), value))


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_a_full_mask_and_then_a_padded_one(name):
    eager, jitted = pair(build(name))
    full = torch.ones(2, 10, dtype=torch.long)
    right, left = full.clone(), full.clone()
    right[0, 6:] = left[1, :3] = 0
    for mask in (full, right, left, full):
        assert_same_step(eager, jitted, backward_on(batch(name) | {"attention_mask": mask}))
    assert thunder.cache_misses(jitted) == 2


def test_packed_sequences():
    eager, jitted = pair(build("llama", use_cache=False))
    for lengths in ([10], [4, 6], [7, 1, 2], [10]):
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        assert_same_step(eager, jitted, backward_on(batch("llama", size=1) | {"position_ids": positions}))


@pytest.mark.parametrize("use_cache", [True, False])
def test_lengths_on_both_sides_of_a_sliding_window(use_cache):
    eager, jitted = pair(build("mistral", use_cache=use_cache, num_hidden_layers=1))
    for size, length in [(2, 3), (2, 4), (2, 5), (2, 6), (2, 7), (2, 12), (2, 3), (1, 9), (2, 1)]:
        ids = batch("mistral", length=length, size=size)["input_ids"]
        assert_same_step(eager, jitted, lambda model, ids=ids: model(ids).logits.square().mean().backward())


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_twenty_lengths_cost_at_most_three_compiles(name):
    eager, jitted = pair(build(name))
    for length in range(22, 2, -1):
        assert_same_step(eager, jitted, backward_on(batch(name, length=length)))
    assert thunder.cache_misses(jitted) <= 3


def sized(self, x):
    y = self.linear(x)[:, : x.size(1) // 2 + 1] / x.size(1) ** 0.5
    return y.flatten(0, 1).cumsum(0) if len(x) % 2 else y.mean(0) + torch.arange(y.size(1))[:, None]


def test_any_sequence_of_sizes_and_layouts():
    eager, jitted = pair(block(sized))

    @given(st.integers(1, 4), st.integers(1, 9), st.sampled_from(["dense", "transposed", "sliced"]))
    def check(size, length, layout):
        x = torch.randn(size, length, 4)
        x = {"dense": x, "transposed": x.mT.contiguous().mT, "sliced": x.repeat(1, 1, 2)[..., 1::2]}[layout]
        assert_same_step(eager, jitted, lambda model: model(x).square().mean().backward())

    with pytest.warns(UserWarning, match="compiles"):
        check()


def test_frequent_compiles_name_their_cause():
    jitted = jit(block(lambda self, x, scale: self.linear(x) * scale))
    with pytest.warns(UserWarning, match="a change in scale"):
        for scale in range(8):
            jitted(rows(), scale=scale)


class Base(nn.Module):
    scale = 1.0

    def helper(self):
        return SCALE


class Indirect(Base):
    """It reads a number by each of several detours."""

    def __init__(self):
        super().__init__()
        self.layers = mlp()
        self.settings, self.local, self.variable = sys.modules[__name__], threading.local(), VARIABLE
        self.optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        self.local.scale = 1.0

    def forward(self, x):
        from tests.capture.test_guards import IMPORTED

        numbers = [type(self).scale, super().helper(), self.settings.ATTRIBUTE, IMPORTED, self.local.scale]
        numbers += [self.variable.get(1.0), self.optimizer.param_groups[0]["lr"], float(os.getenv("TEST_SCALE", 1))]
        return self.layers(x) * sum(numbers)


def test_numbers_that_are_read_by_a_detour(monkeypatch):
    model = Indirect()
    jitted = jit(model)
    changes = [
        *(lambda name=name: monkeypatch.setitem(globals(), name, 2.0) for name in ("SCALE", "ATTRIBUTE", "IMPORTED")),
        lambda: monkeypatch.setattr(Base, "scale", 2.0),
        lambda: monkeypatch.setenv("TEST_SCALE", "2"),
        lambda: setattr(model.local, "scale", 2.0),
        lambda: VARIABLE.set(2.0),
        lambda: model.optimizer.param_groups[0].update(lr=2.0),
    ]
    with pytest.warns(UserWarning, match="8 compiles"):
        for change in (lambda: None, *changes, lambda: None):
            change()
            assert_same(jitted(rows(width=8)), model(rows(width=8)))
    assert thunder.cache_hits(jitted) == 1


def test_a_symbolic_size_behaves_as_an_int():
    def forward(self, x):
        return self.linear(x) / (x.size(0) if isinstance(x.size(0), int) else 1) * {"4": 2}.get(f"{x.size(0)}", 1)

    eager, jitted = pair(block(forward))
    for length in (2, 3, 4, 5):
        assert_same(jitted(torch.ones(length, 4)), eager(torch.ones(length, 4)))


@pytest.mark.parametrize("copy", [torch.Tensor.contiguous, lambda x: x.reshape(-1).view(x.shape), lambda x: x])
def test_a_write_reaches_the_callers_tensor_only_if_it_would_in_eager(copy):
    def run(model):
        wide, narrow = rows(width=5), rows()
        for x in (narrow, wide[:, 1:], narrow):
            model(x).sum().backward()
        return wide, narrow

    assert_same_step(*pair(block(lambda self, x: self.linear(copy(x).mul_(2).clone()))), run)


def test_an_attribute_that_comes_and_goes_needs_two_compiles():
    eager, jitted = pair(block(lambda self, x: self.linear(x) * (self.scales or [1])[0], scales=None))
    for scales in ([2], None, [2], None, [2]):
        eager.blocks[0].scales = jitted.blocks[0].scales = scales
        assert_same_step(eager, jitted, backward_on(rows()))
    assert thunder.cache_misses(jitted) == 2


def test_a_guard_keeps_no_module_alive():
    jitted = jit(block(lambda self, x: self.linear(x)))
    for _ in range(2):
        backward_on(rows())(jitted)
    weight = weakref.ref(jitted.blocks[0].linear.weight)
    jitted.blocks[0].linear = nn.Linear(4, 4)
    gc.collect()
    assert weight() is None
