"""Code that cannot be traced runs eagerly as one op, with eager's results, and never in silence."""

import copy
import gc
import json
import random

import numpy
import pytest
import thunder
import torch
from torch import nn
from torch._subclasses.functional_tensor import FunctionalTensor

import tracefit
from tests.models import Apply, batch, block, build
from tests.parity import (
    assert_ranks_train_alike,
    assert_same,
    assert_same_step,
    assert_trains_alike,
    backward_on,
    jit,
    op_names,
    pair,
    rows,
)
from tests.ranks import on_ranks
from tracefit import FSDP, Fit, Offload, Rematerialize, TracefitError

pytestmark = pytest.mark.filterwarnings("ignore:.*eagerly, as one op")


def branch(self, x):
    hidden = self.linear(x)
    return hidden.tanh() if hidden.sum() > 0 else hidden.exp()


class Experts(nn.Module):
    def __init__(self, count=6):
        super().__init__()
        self.router, self.experts = nn.Linear(4, count), nn.ModuleList(nn.Linear(4, 4) for _ in range(count))

    def forward(self, x):
        (weight, choice), result = self.router(x).softmax(-1).max(-1), torch.zeros_like(x)
        for index in choice.unique().tolist():
            (taken,) = torch.where(choice == index)
            result.index_add_(0, taken, self.experts[index](x[taken]) * weight[taken, None])
        return result


def with_inner(inner):
    return block(lambda self, x: self.linear(self.inner(self.linear(x).sin())).cos(), inner=inner)


def experts():
    torch.manual_seed(0)
    return with_inner(Experts())


def eager_calls(jitted):
    return [op.args[0].title for op in thunder.last_traces(jitted)[-1].bound_symbols if op.sym.name == "opaque"]


def test_the_smallest_module_is_chosen_and_named_once(tmp_path):
    eager, jitted = pair(with_inner(nn.Sequential(nn.Linear(4, 4), Apply(branch))))
    with pytest.warns(
        UserWarning, match=r"blocks.0.inner.1 .Apply. runs eagerly.*test_opaque.py:\d+: `return hidden"
    ) as caught:
        assert_trains_alike(eager, jitted, [rows(0), -rows(0), torch.randn(5, 4), torch.randn(9, 4)])
    assert (len(caught), eager_calls(jitted), thunder.cache_misses(jitted)) == (1, ["blocks.0.inner.1"], 2)
    report = tracefit.explain(jitted)
    report.save(tmp_path / "report.json")
    assert "blocks.0.inner.1 (Apply) runs eagerly" in repr(report)
    assert [each["name"] for each in json.loads((tmp_path / "report.json").read_text())["eager_calls"]] == eager_calls(
        jitted
    )


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.from_numpy(numpy.cos(ctx.saved_tensors[0].numpy()))


def counting(self, x):
    self.calls += 1
    return branch(self, x) * self.calls


def writing(self, x):
    x.mul_(2)
    return self.norm(branch(self, x))


INNER = {
    "dropout": lambda: Apply(lambda self, x: nn.functional.dropout(branch(self, x), 0.5)),
    "writes to its input and buffers": lambda: Apply(writing, norm=nn.BatchNorm1d(4)),
    "a counter of its own": lambda: Apply(counting, calls=0),
    "numpy in a backward": lambda: Apply(lambda self, x: ThroughNumpy.apply(self.linear(x))),
    "returns its input": lambda: Apply(lambda self, x: x if self.linear(x).sum() > 0 else x * 2),
    "a checkpoint": lambda: Apply(
        lambda self, x: torch.utils.checkpoint.checkpoint(branch, self, x, use_reentrant=True)
    ),
    "experts": Experts,
}


@pytest.mark.parametrize("transform", [Rematerialize(), Fit("1MiB")], ids=["recomputed", "fitted"])
@pytest.mark.parametrize("name", INNER)
def test_it_matches_eager(name, transform):
    torch.manual_seed(0)
    eager, jitted = pair(with_inner(INNER[name]()), transform)
    assert_trains_alike(eager, jitted, [rows(0), -rows(0), torch.randn(5, 4), torch.randn(9, 4)])
    assert eager_calls(jitted)
    assert thunder.cache_misses(jitted) == 2


def test_what_it_saves_is_offloaded(tmp_path):
    eager, jitted = pair(with_inner(Apply(lambda self, x: branch(self, x).sin())), Offload(to=tmp_path))
    assert_trains_alike(eager, jitted, [torch.randn(4096, 4), -torch.rand(4096, 4)])
    ops = thunder.last_traces(jitted)[-1].bound_symbols
    assert any(op.sym.name == "offload" and op.args[0].torch_dtype is torch.uint8 for op in ops)


def test_a_capture_leaves_no_stand_in_behind():
    def count():
        gc.collect()
        return sum(type(each) is FunctionalTensor for each in gc.get_objects())

    jitted, before = jit(with_inner(Apply(branch))), count()
    for size in (3, 5):
        jitted(torch.ones(size, 4))
    assert count() <= before


def test_it_is_recomputed_whole():
    jitted = jit(with_inner(Apply(branch)))
    backward_on(rows())(jitted)
    assert "replay_opaque" in op_names(thunder.last_backward_traces(jitted)[-1])


def test_what_it_stores_reaches_the_code_around_it():
    def inner(self, x):
        self.penalty, self.largest = (result := branch(self, x)).square().mean(), result.detach().max()
        return result

    def outer(self, x):
        return self.inner(x) * self.inner.largest + self.inner.penalty

    assert_trains_alike(*pair(block(outer, inner=Apply(inner))), [rows(0), -rows(0), rows(1)])


def test_new_keys_in_every_call_are_refused_and_do_not_hang():
    def inner(self, x):
        self.linear.register_forward_hook(lambda *_: None)
        return branch(self, x)

    with pytest.raises(TracefitError, match="under new keys in every call"):
        jit(with_inner(Apply(inner)))(rows())


def test_it_sees_what_the_code_around_it_has_stored():
    def outer(self, x):
        self.inner.shift = self.linear(x)
        return self.inner(x)

    model = block(outer, inner=Apply(lambda self, x: branch(self, x + self.shift)))
    assert_trains_alike(*pair(model), [rows(0), -rows(0), rows(1)])


def test_a_module_that_takes_its_place_is_run():
    eager, jitted = pair(model := with_inner(Apply(branch)))
    assert_same_step(eager, jitted, backward_on(rows()))
    model.blocks[0].inner = Apply(branch)
    eager.blocks[0].inner = copy.deepcopy(model.blocks[0].inner)
    assert_same_step(eager, jitted, backward_on(rows()))


def shortening(self, x):
    return nn.functional.dropout(self.linear(x), 0.5)[: 1 if (x + 0 * self.linear(x)).max() > 50 else None]


def test_a_call_that_goes_otherwise_than_its_trials_is_captured_anew():
    eager, jitted = pair(block(lambda self, x: self.inner(x).sum(), inner=Apply(shortening)))
    for x, name in (rows(), "blocks.0.inner"), (rows() + 100, "blocks.0"):
        assert_same_step(eager, jitted, backward_on(x))
        assert eager_calls(jitted) == [name]


def test_it_is_refused_if_no_module_around_it_will_do():
    jitted = jit(nn.Sequential(Apply(shortening)))
    jitted(rows())
    with pytest.raises(TracefitError, match=r"depends on weights(.|\n)*in one call it gives the sizes \[1, 4\]"):
        jitted(rows() + 100)


def test_a_write_to_a_result_that_is_its_input():
    def outer(self, x):
        hidden = self.linear(x)
        self.inner(hidden).mul_(3)
        return hidden

    model = block(outer, inner=Apply(lambda self, x: x if x.sum() > -100 else x * 2))
    assert_trains_alike(*pair(model), [rows(0), rows(1)])


def is_rare(self, x):
    return (x + 0 * self.linear(x)).max() > 50


def test_what_it_stores_only_rarely_is_not_lost():
    def inner(self, x):
        if is_rare(self, x):
            self.scale = 0.01
        return self.linear(x)

    def outer(self, x):
        self.inner.scale = 1.0
        return self.inner(x) * self.inner.scale

    assert_trains_alike(*pair(block(outer, inner=Apply(inner))), [rows(0), rows(1) + 100, rows(2)])


def test_a_recompute_finds_the_state_of_its_forward_and_leaves_none():
    def inner(self, x):
        if is_rare(self, x):
            self.count += 1
            self.total.data.add_(1)
            x = x * random.random()
        return self.linear(x * self.scale).sin()

    def run(model):
        random.seed(0)
        own, losses = model.blocks[0].inner, []
        for own.scale, x in (1.0, rows(0)), (2.0, rows(1) + 100):
            losses.append(model(x).sum())
        sum(losses).backward()
        return own.count, own.scale, random.random()

    model = with_inner(Apply(inner, count=0))
    model.blocks[0].function = lambda self, x: self.inner(x).exp()
    model.blocks[0].inner.register_buffer("total", torch.zeros(()))
    assert_same_step(*pair(model), run, atol=1e-4)


def test_the_module_around_one_of_changing_sizes_is_chosen():
    def inner(self, x):
        return torch.from_numpy(numpy.flatnonzero(x.detach().numpy() > 0.3))

    def outer(self, x):
        return self.linear(x) * x.flatten()[self.inner(x)].sum()

    eager, jitted = pair(with_inner(Apply(outer, inner=Apply(inner))))
    assert_trains_alike(eager, jitted, [rows(0), rows(1)])
    assert eager_calls(jitted) == ["blocks.0.inner"]


@pytest.mark.parametrize("in_backward", [False, True])
def test_an_expert_without_tokens_is_not_stepped(in_backward):
    eager, jitted = pair(experts(), Fit("1MiB"))
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.1, weight_decay=0.5) for each in (eager, jitted)]
    tracefit.attach(jitted, optimizers[1], in_backward=in_backward)
    for step in range(3):
        for model, optimizer in zip((eager, jitted), optimizers, strict=True):
            backward_on(rows(step))(model)
            assert any(each.grad is None for each in model.blocks[0].inner.parameters())
            optimizer.step()
            optimizer.zero_grad()
    assert_same(jitted.state_dict(), eager.state_dict(), atol=1e-4)


@on_ranks(2)
def test_its_weights_are_gathered_and_its_gradients_reduced():
    assert_ranks_train_alike(experts(), rows, FSDP(), Fit("1MiB"))
    torch.manual_seed(0)
    model = block(lambda self, x: self.inner(x).sum(), inner=Apply(shortening))
    assert_ranks_train_alike(model, lambda step, rank: rows(step, rank) + 100 * step * rank)
    model = build("mixtral", experts_implementation="eager")
    assert_ranks_train_alike(model, lambda step, rank: batch("mixtral", 2 * step + rank), FSDP(), Rematerialize())


def test_layerdrop_matches_and_the_warning_names_the_setting():
    eager, jitted = pair(build("opt", layerdrop=0.5, use_cache=False), Fit("64MiB"))
    with pytest.warns(UserWarning, match="model.decoder .OPTDecoder. runs eagerly.*layerdrop=0"):
        assert_trains_alike(eager, jitted, [batch("opt", seed) for seed in range(4)])
