"""Executors. Most tests keep torch.compile from compiling, which leaves the regions and their symbols to check."""

import copy

import pytest
import thunder
import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from thunder.extend import OperatorExecutor

from benchmarks.meter import allocator_peak, live_bytes
from tests.models import batch, block, build, mlp
from tests.parity import (
    assert_ranks_train_alike,
    assert_same_step,
    assert_trains_alike,
    backward_on,
    mostly_in_the_sweep,
    op_names,
    rows,
)
from tests.ranks import on_ranks
from tracefit import FSDP, Fit, Rematerialize, TracefitError, explain
from tracefit.executors.collectives import is_collective
from tracefit.ir import Region, Tag, tag_of, unfused
from tracefit.transforms.fusion.inductor import Inductor


def fused(model, *transforms, executors=("torchcompile",)):
    return thunder.jit(model, transforms=list(transforms or [Rematerialize()]), executors=executors)


def final_traces(jitted):
    return thunder.last_traces(jitted)[-1], thunder.last_backward_traces(jitted)[-1]


def regions(trace):
    return [op for op in trace.bound_symbols if op.sym.is_fusion]


def uncompiled():
    return torch.compiler.set_stance("force_eager")


def test_compiled_regions_match_eager_within_the_budget():
    def make():
        layers = [block(lambda self, x: x + F.silu(self.linear(x)) * x.sin() * 0.5) for _ in range(6)]
        return torch.nn.Sequential(*layers)

    x, budget = torch.randn(2**15, 4), 7 * 2**20
    eager, others = make(), live_bytes() - x.nbytes
    jitted = fused(make(), Fit(budget))
    assert_same_step(eager, jitted, backward_on(x), atol=1e-5)
    peak = live_bytes() - others + allocator_peak(lambda: jitted(x).sum().backward())
    assert peak <= budget < allocator_peak(lambda: eager(x).sum().backward())
    forward, backward = final_traces(jitted)
    assert len({op.sym.name for op in regions(forward)}) < len(regions(forward))
    assert "TorchCompile" in str(forward) and "TorchCompile" in str(backward)
    assert "Given to torchcompile" in str(explain(jitted))


@pytest.mark.parametrize("name", mostly_in_the_sweep(["llama", "gpt2", "t5", "mixtral"], "llama"))
def test_regions_hold_for_every_length(name):
    model = build(name)
    eager, jitted = copy.deepcopy(model), fused(model, Fit("1GiB"))
    with uncompiled():
        assert_trains_alike(eager, jitted, [batch(name, length=length) for length in (10, 7, 12)])
    assert all(map(regions, final_traces(jitted)))


STEPS = [
    *(torch.tanh, torch.sigmoid, F.relu, F.silu, F.gelu, torch.erf, torch.abs, torch.cos),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: x.softmax(0) - x.log_softmax(-1),
    lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1).rsqrt(),
    lambda x: torch.cat([-x[:, 1:], x[:, :1]], 1),
    lambda x: F.pad(x[:, ::2], (1, 1)),
    lambda x: torch.where(x > 0.1, x, 2 * x).masked_fill(x < -0.4, 1),
    lambda x: x.t().contiguous().t() / 3,
    lambda x: torch.sub(x, x.sum(0), alpha=0.5),
    lambda x: x.unsqueeze(1).expand(-1, 2, -1).reshape(-1, 8).double().exp().view(-1, 2, 4).sum(1).float().log(),
    lambda x: F.dropout(x, 0.2),
]


@given(st.lists(st.sampled_from(STEPS), min_size=2, max_size=5), st.booleans())
def test_any_run_of_ops_matches_eager(steps, is_fitted):
    def forward(self, x):
        values = [self.linear(x)]
        for step in steps:
            values.append(step(values[-1]))
        return values[-1] * values[len(steps) // 2]

    eager, jitted = block(forward), fused(block(forward), Fit("1GiB") if is_fitted else Rematerialize())
    with uncompiled():
        for count in (3, 5, 6):
            assert_same_step(eager, jitted, backward_on(torch.randn(count, 4)), atol=1e-5)


def test_fusion_keeps_what_is_saved_and_recomputed():
    models = fused(build("llama")), fused(build("llama"), executors=None)
    with uncompiled():
        for each in models:
            backward_on(batch("llama"))(each)
    with_regions, without = (final_traces(each) for each in models)
    assert not regions(without[0]) and any(Tag.RECOMPUTED in op.tags for op in regions(with_regions[1]))
    assert str(with_regions[0].bound_symbols[-1]) == str(without[0].bound_symbols[-1])
    again = [
        {op.output.name for op in unfused(trace.bound_symbols) if Tag.RECOMPUTED in op.tags and "mul" in op.sym.name}
        for trace in (with_regions[1], without[1])
    ]
    assert again[0] == again[1]


def test_a_choice_that_is_made_twice_is_not_fused():
    def route(self, x):
        scores = self.linear(x).tanh() * 2
        return (x.gather(1, scores.topk(2).indices) * scores[:, :2]).sin().exp()

    jitted = fused(block(route))
    with uncompiled():
        backward_on(rows())(jitted)
    for trace in final_traces(jitted):
        assert "aten_tanh" in op_names(trace) and regions(trace)


@pytest.mark.sweep
@on_ranks(2)
def test_fusion_leaves_the_collectives_in_place():
    def batch_for(step, rank):
        return batch("llama", 2 * step + rank)

    def stays(op):
        return op.flat_proxy_outs and not Inductor().takes(op)

    with uncompiled():
        jitted = assert_ranks_train_alike(build("llama"), batch_for, jitted=fused(build("llama"), FSDP()))
    for traces in (thunder.last_traces(jitted), thunder.last_backward_traces(jitted)):
        before, after = (
            [
                each.name
                for op in trace.bound_symbols
                if not op.sym.is_fusion and stays(op)
                for each in op.flat_proxy_outs
            ]
            for trace in traces[-3:-1]
        )
        assert regions(traces[-2]) and any(map(is_collective, traces[-2].bound_symbols)) and before == after


def executor_for(symbol, function):
    executor = OperatorExecutor(f"own_{symbol.name}")
    operator = executor.register_operator(f"own_{symbol.name}", like=symbol, fn=function)
    executor.register_implementation(symbol, operator, checker=lambda *args, **kwargs: True)
    return executor


def test_an_executor_of_the_users_runs_its_op():
    calls = []
    executor = executor_for(ltorch.gelu, lambda x, **options: calls.append(x.shape) or F.gelu(x, **options))
    jitted = fused(mlp(), Fit("1GiB"), executors=[executor])
    assert_same_step(mlp(), jitted, backward_on(rows(width=8)))
    assert calls == [(3, 16)] * 2 and sum(bool(tag_of(op, Region)) for op in final_traces(jitted)[0].bound_symbols) == 2


def test_an_executor_that_would_do_nothing_is_refused():
    with pytest.raises(TracefitError, match=r"own_linear is for .*linear"):
        fused(mlp(), executors=[executor_for(ltorch.linear, F.linear)])


@pytest.mark.parametrize(
    ("executor", "advice"),
    [("torch_compile", '"torchcompile"'), ("nvfuser", "pip install nvfuser"), (None, "nvFuser")],
)
def test_a_missing_executor_is_named(executor, advice):
    if thunder.nvfuser_executor is not None and executor != "torch_compile":
        pytest.skip("nvFuser is installed")
    with pytest.raises(TracefitError, match=advice):
        fused(mlp(), executors=[executor])
