import copy
import functools
import re
import types

import pytest
import thunder
import torch

import tracefit
from benchmarks.meter import allocator_peak
from tests.executors.slow_host import slow_host_tier
from tests.models import Apply, batch, block, build, mlp, odd_shapes
from tests.parity import (
    assert_ranks_train_alike,
    assert_same,
    assert_same_step,
    assert_trains_alike,
    backward_on,
    gradients,
    jit,
    op_names,
    pair,
    rows,
)
from tests.planner.test_fit import measured, smallest_budget
from tests.ranks import on_ranks
from tests.transforms.traffic import last_traces
from tracefit import FSDP, ChunkedLoss, Fit, Float8Gather, Materialize, Offload, Rematerialize, TracefitError, explain
from tracefit.executors.offload.copier import Copier
from tracefit.runtime import tiers

X = torch.randn(4096, 4, generator=torch.Generator().manual_seed(0))  # 64 KiB


@pytest.fixture(params=["disk", "host"])
def to(request, tmp_path, monkeypatch):
    if request.param == "host":
        monkeypatch.setattr(tiers, "open_tier", slow_host_tier)
    return tmp_path


def moved(jitted):
    return op_names(thunder.last_traces(jitted)[-1]).count("offload")


def views(self, x):
    y = self.linear(x)
    return y[:, :2].sin().sum() + y.T[1:, ::2].cos().sum() + y[5].expand(3, 4).square().sum()


def permuted(self, x):
    y = self.linear(x).view(64, 64, 4).permute(2, 0, 1) * 2
    return y.sin().sum() + (y.as_strided((7, 3), (5, 2), 1) ** 2).sum()


@pytest.mark.parametrize("function", [views, permuted])
def test_a_storage_moves_once_and_its_views_come_back(function, to):
    eager, jitted = pair(block(function), Offload(to=to))
    assert_same_step(eager, jitted, backward_on(X), rtol=0, atol=0)
    assert moved(jitted) == op_names(last_traces(jitted)[1]).count("reload") == 1


def test_tensors_that_take_one_address_in_turn(to):
    def forward(self, x):
        return functools.reduce(lambda y, _: self.linear(y).tanh(), range(40), x)

    eager, jitted = pair(block(forward), Offload(to=to))

    def two_calls(model):
        (model(X).sum() * model(-X).sum()).backward()

    assert_same_step(eager, jitted, two_calls, rtol=1e-3)
    assert moved(jitted) == 40


def test_recomputes_read_views_of_what_was_reloaded(to):
    inputs, model = batch("llama", length=64, size=8), build("llama", use_cache=False)
    eager, jitted = pair(model, Rematerialize(), Offload(to=to))
    assert_trains_alike(eager, jitted, [inputs, inputs])
    assert moved(jitted) == 3  # Each block's input, and the last one's output.
    assert "3 saved tensors of 192.0 KiB" in str(explain(jitted))


def test_small_tensors_and_other_modules_stay(tmp_path):
    eager, jitted = pair(mlp(3, 4), Offload("1", to=tmp_path))
    for length, count in ((4096, 4), (2048, 2), (2047, 0), (5000, 4)):
        assert_same_step(eager, jitted, backward_on(torch.randn(length, 4)))
        assert moved(jitted) == count
    assert thunder.cache_misses(jitted) == 2
    with pytest.raises(TracefitError, match="different places"):
        jit(mlp(), Offload(to=tmp_path / "a"), Offload("1", to=tmp_path / "b"))


def test_a_model_that_has_moved_to_another_device_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tiers, "copier_for", lambda device: Copier(torch.device("cuda", 1)))
    with pytest.raises(TracefitError, match=r"was on cuda:1 at thunder.jit, and now saves a tensor on cpu"):
        jit(mlp(2, 4), Offload(to=tmp_path))(X)


@pytest.mark.parametrize("place", ["cuda", "cuda:1", "cpu:0", "CPU"])
def test_a_device_is_not_taken_for_a_folder(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TracefitError, match=f"cannot be offloaded to '{place}'"):
        jit(mlp(), Offload(to=place))
    jit(mlp(), Offload(to=f"./{place}"))


def test_past_the_pinned_limit_copies_are_pageable(monkeypatch):
    monkeypatch.setattr(tiers, "open_tier", slow_host_tier)
    eager, jitted = pair(mlp(4, 4), Offload(pinned_limit="300KiB"))
    assert_same_step(eager, jitted, backward_on(X))
    assert re.search("Pinned: 256.0 KiB of at most 300.0 KiB.*went to pageable", str(explain(jitted)))


def test_the_peak_falls_and_is_predicted(tmp_path):
    def make():
        return Apply(lambda self, x: types.SimpleNamespace(loss=self.blocks(x).square().mean()), blocks=mlp(12, 4))

    peak, jitted = measured(make, {"x": X}, Offload(to=tmp_path), optimizer=torch.optim.SGD)
    assert peak <= explain(jitted).peak_bytes <= 1.03 * peak
    assert peak < 0.3 * allocator_peak(lambda: make()(X).loss.backward())


def test_fit_offloads_what_recomputation_cannot_save(tmp_path):
    def make():
        return Apply(lambda self, x: types.SimpleNamespace(loss=self.blocks(x).square().mean()), blocks=mlp(32, 4))

    def predicted(*transforms):
        backward_on(inputs)(jitted := jit(make(), *transforms))
        return float(re.search(r"an estimated (\S+) ms", str(explain(jitted)))[1])

    inputs = {"x": X}
    without = smallest_budget(make(), inputs)
    budget = smallest_budget(make(), inputs, offload_to=tmp_path)
    assert budget < 0.7 * without
    peak, jitted = measured(make, inputs, Fit(budget, offload_to=tmp_path), optimizer=torch.optim.SGD)
    assert peak <= budget
    eager = make()
    eager.load_state_dict(jitted.state_dict())
    assert_same_step(eager, jitted, backward_on(inputs))
    for roomy in (without, 2 * without):
        assert predicted(Fit(roomy, offload_to=tmp_path)) <= predicted(Fit(roomy))
    assert smallest_budget(make(), inputs, Offload(to=tmp_path)) < 0.7 * without


def test_a_frozen_model_runs_with_a_fraction_of_its_weights(tmp_path):
    with tracefit.meta_init():
        model = mlp(24, 128).requires_grad_(False)
    jitted, x = jit(model, Materialize(), Offload(to=tmp_path, parameters=True)), rows(width=128)
    weights = sum(each.nbytes for each in model.parameters())
    assert_same(jitted(x), mlp(24, 128)(x))
    assert allocator_peak(lambda: jitted(x)) <= explain(jitted).peak_bytes < weights / 8
    with open("/proc/self/smaps") as maps:
        resident = re.findall(rf"{tmp_path}.*\n(?:.*\n)*?Rss: +(\d+)", maps.read())
    assert resident
    assert sum(map(int, resident)) == 0


def test_offloaded_weights_train_with_stock_optimizers(to):
    eager, jitted = pair(odd_shapes(), Offload("*", to=to, parameters=True))
    assert_trains_alike(eager, jitted, [rows(0), rows(1)])
    assert all("fetch" in op_names(trace) for trace in last_traces(jitted))


@pytest.mark.parametrize(("shape", "strides"), [((4, 4), (1, 4)), ((2, 4, 2, 2), (16, 1, 8, 4)), ((1,), (5,))])
def test_offloaded_weights_keep_their_strides(shape, strides, to):
    def forward(self, x):
        return self.linear(x) * (self.weight.as_strided((4,), (1,)) if len(shape) > 1 else self.weight)

    weight = torch.nn.Parameter(torch.empty_strided(shape, strides).normal_())
    eager, jitted = pair(block(forward, weight=weight), Offload(to=to, parameters=True))
    assert jitted.blocks[0].weight.stride() == strides
    assert_trains_alike(eager, jitted, [rows(0), rows(1)])


def test_offloaded_weights_can_be_saved_loaded_and_copied(tmp_path):
    eager, jitted = pair(
        build("gpt2", num_hidden_layers=1), Offload(to=tmp_path, parameters=True), ChunkedLoss(), Fit("1MiB")
    )
    tracefit.save(tmp_path / "saved", jitted)
    twin = copy.deepcopy(jitted)
    optimizer = torch.optim.AdamW(jitted.parameters(), fused=True)
    backward_on(batch("gpt2"))(jitted)
    optimizer.step()
    tracefit.load(tmp_path / "saved", jitted)
    for model in (jitted, twin):
        assert_same_step(eager, model, backward_on(batch("gpt2")))


@on_ranks(2)
def test_offloaded_shards(tmp_path):
    offload = Offload("*", to=tmp_path, parameters=True)
    assert_ranks_train_alike(odd_shapes(), rows, FSDP(), offload)
    fsdp = FSDP(param_dtype=torch.bfloat16, gather=Float8Gather())
    models = [jit(mlp(3, 16), fsdp, *others) for others in ([], [offload, Fit("1MiB")])]
    for model in models:
        with model.no_sync():
            backward_on(rows(width=16))(model)
        backward_on(rows(1, width=16))(model)
    assert_same(*map(gradients, models))


def test_offload_to_never_costs_a_plan_that_fits_without_it(tmp_path):
    def predicted(**options):
        backward_on(inputs)(jitted := jit(make(), Fit(budget, **options)))
        return float(re.search(r"an estimated (\S+) ms", str(explain(jitted)))[1])

    make = functools.partial(build, "llama", use_cache=False, num_hidden_layers=3)
    inputs, budget = batch("llama", length=64, size=16), 6_679_428  # Room for copies in flight would cost recomputes.
    assert predicted(offload_to=tmp_path) <= predicted()


def test_bytes_in_flight_stay_bounded_after_a_capture_on_a_small_batch(tmp_path):
    model = block(lambda self, x: functools.reduce(lambda y, _: self.linear(y).tanh(), range(30), x).sum())
    jitted, large = jit(model, Offload(to=tmp_path)), torch.randn(2**18, 4)
    for x in (torch.randn(8, 4), torch.randn(9, 4), large):
        jitted(x).backward()
    assert explain(jitted).peak_bytes < 8 * large.nbytes


def test_the_weights_of_a_model_without_blocks(tmp_path):
    eager, jitted = pair(torch.nn.Linear(4, 4), Offload(to=tmp_path, parameters=True))
    assert_trains_alike(eager, jitted, [rows()])
    assert "fetch" in op_names(thunder.last_traces(jitted)[-1])
