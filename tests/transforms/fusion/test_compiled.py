"""Fused regions and the fused loss, as Inductor's code for the CPU."""

import copy
import re
import subprocess
import sys
import types

import pytest
import thunder
import torch
from torch import nn

from benchmarks.meter import allocator_peak, live_bytes
from tests.models import ARCHITECTURES, WITHOUT_DROPOUT, Apply, batch, build
from tests.parity import (
    assert_as_close_to_float32,
    assert_same,
    assert_same_step,
    assert_trains_alike,
    backward_on,
    mostly_in_the_sweep,
    suggested_budget,
)
from tests.ranks import on_ranks
from tests.transforms.test_chunked_loss import LOSSES, examples, flat, headed, scaled_backward
from tracefit import ChunkedLoss, Fit, TensorParallel, TracefitError, explain
from tracefit.executors.loss.chunks import Chunking

pytestmark = [pytest.mark.filterwarnings("error:Inductor cannot compile"), pytest.mark.timeout(900)]


def fused(model, *transforms):
    return thunder.jit(model, transforms=[ChunkedLoss(), *transforms], executors=["torchcompile"])


def smallest_fit(model, inputs):
    """Its budget. The first refusal compiles nothing, so only a second one counts the kernels' real buffers."""
    with pytest.raises(TracefitError, match="No plan fits") as refusal:
        fused(copy.deepcopy(model), Fit(1))(**inputs)
    budget = suggested_budget(refusal)
    try:
        fused(copy.deepcopy(model), Fit(budget))(**inputs)
    except TracefitError:
        corrected = suggested_budget(pytest.ExceptionInfo.from_current())
        assert budget < corrected <= 1.25 * budget
        return corrected
    return budget


def assert_within(budget, jitted, inputs):
    jitted.zero_grad()
    held = {each.untyped_storage() for each in (*jitted.parameters(), *jitted.buffers(), *inputs.values())}
    before, peak = live_bytes(), allocator_peak(lambda: jitted(**inputs).loss.backward())
    jitted.zero_grad()
    assert live_bytes() <= before
    assert peak + sum(each.nbytes() for each in held) <= budget


@pytest.mark.parametrize("name", mostly_in_the_sweep(ARCHITECTURES))
def test_the_smallest_plan_matches_eager_within_its_budget(name):
    eager, inputs = build(name), batch(name, length=48, size=8)
    budget = smallest_fit(eager, inputs)
    jitted = fused(copy.deepcopy(eager), Fit(budget))
    assert_same_step(eager, jitted, backward_on(inputs), atol=1e-5)
    assert_within(budget, jitted, inputs)
    assert "Given to torchcompile" in str(explain(jitted))


@pytest.mark.parametrize("name", mostly_in_the_sweep(ARCHITECTURES))
def test_bfloat16_is_as_close_to_float32_as_eager_within_the_budget(name):
    model, inputs, jitted = build(name, **WITHOUT_DROPOUT), batch(name, length=48, size=8), []
    narrow = {key: x.bfloat16() if x.is_floating_point() else x for key, x in inputs.items()}
    budget = smallest_fit(copy.deepcopy(model).bfloat16(), narrow)
    assert_as_close_to_float32(model, lambda each: jitted.append(fused(each, Fit(budget))) or jitted[0], inputs)
    assert_within(budget, jitted[0], narrow)


@pytest.mark.parametrize("name", mostly_in_the_sweep(["llama", "gpt2", "t5", "mixtral"]))
def test_changing_lengths(name):
    eager = build(name)
    jitted = fused(copy.deepcopy(eager), Fit("1GiB"))
    assert_trains_alike(eager, jitted, [batch(name, length=length) for length in (10, 7, 12, 33)])
    assert thunder.cache_misses(jitted) == 2


def added_to_zeros(self, x):
    total = torch.zeros(2, 4, 8) + self.table
    return self.c((total + self.b(total)).tanh()) * self.a(x)


def copied_before_a_write(self, x):
    a, b = self.a(x), self.b(x)
    new, old = (a + b).tanh(), a.clone()
    return self.c(new) + self.d(old)


def copied_twice(self, x):
    hidden = (self.a(x) * 2).sin()
    one, other = hidden.clone(), hidden.clone()
    return self.d((one + self.b(one)).tanh().detach()) * self.c(other.detach()) + hidden.mean().detach()


@pytest.mark.sweep
@pytest.mark.parametrize("forward", [added_to_zeros, copied_before_a_write, copied_twice])
def test_a_result_that_inductor_finds_to_be_a_copy_has_its_own_memory(forward):
    layers = {name: nn.Linear(8, 8) for name in "abcd"}
    eager, x = Apply(forward, table=nn.Parameter(torch.randn(2, 4, 8)), **layers), torch.randn(2, 4, 8)
    jitted = thunder.jit(copy.deepcopy(eager), transforms=[Fit("1GiB")], executors=["torchcompile"])
    with torch.no_grad():
        assert_same(jitted(x), eager(x))
    assert_trains_alike(eager, jitted, [x, x])


@pytest.mark.sweep
@pytest.mark.parametrize("name", LOSSES)
def test_kinds_of_loss(name):
    eager = headed(LOSSES[name])
    assert_same_step(eager, fused(copy.deepcopy(eager)), scaled_backward(*examples()), atol=1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("by_columns", [False, True])
def test_each_way_to_sum_the_heads_gradient(by_columns, is_fused, monkeypatch):
    monkeypatch.setattr("tracefit.planner.options.chunkings_for", lambda *_: [Chunking(24, by_columns)])

    def forward(self, x, y):
        return types.SimpleNamespace(loss=flat(self.head(x).float(), y, label_smoothing=0.1))

    def jit_of(model):
        executors = ["torchcompile" if is_fused else "torch"]
        return thunder.jit(model, transforms=[ChunkedLoss(), Fit("1GiB")], executors=executors)

    inputs = {"x": torch.randn(4, 25, 32), "y": torch.randint(500, (4, 25))}
    assert_as_close_to_float32(Apply(forward, head=nn.Linear(32, 500)), jit_of, inputs)


@pytest.mark.sweep
@on_ranks(2, timeout=600)
def test_a_loss_whose_classes_are_split_among_ranks():
    eager = build("gemma2")
    jitted = fused(copy.deepcopy(eager), TensorParallel(), Fit("1GiB"))
    assert_trains_alike(eager, jitted, [batch("gemma2", seed) for seed in range(2)])
    assert re.search("Loss: .* fused", str(explain(jitted)))


@pytest.mark.sweep
def test_a_llama_block_launches_no_more_kernels_than_with_torch_compile():
    model = build("llama", attention_dropout=0, attention_bias=False, use_cache=False)
    block, x = model.model.layers[0], torch.randn(2, 10, 32, requires_grad=True)
    options = {"position_embeddings": model.model.rotary_emb(x, torch.arange(10)[None])}

    def calls(function):
        """Of compiled kernels, and of aten's own that compute."""
        function(x, **options)
        with torch.profiler.profile() as profile:
            function(x, **options)
        names = [each.name for each in profile.events()]
        return sum(
            bool(re.match(r"(graph_\d+_)?cpp_fused|aten::(mm|addmm|_scaled|copy_|mul|add|cat)", x)) for x in names
        )

    with torch._inductor.config.patch({"cpp.enable_kernel_profile": True}):
        ours = calls(thunder.jit(copy.deepcopy(block), transforms=[Fit("1GiB")], executors=["torchcompile"]))
        theirs = calls(torch.compile(block))
    assert 8 < ours <= theirs


def test_without_a_compiler_it_warns_once_and_runs_unfused(tmp_path):
    program = """
import thunder, torch, tracefit, warnings
warnings.simplefilter("always")
for _ in range(2):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.SiLU(), torch.nn.Tanh())
    jitted = thunder.jit(model, transforms=[tracefit.Fit("1GiB")], executors=["torchcompile"])
    torch.testing.assert_close(jitted(torch.ones(3, 4)), model[2](model[1](model[0](torch.ones(3, 4)))))
    assert "TorchCompile" not in str(thunder.last_traces(jitted)[-1])
"""
    environment = {"CXX": str(tmp_path / "missing"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Nothing is fused on cpu") == 1
