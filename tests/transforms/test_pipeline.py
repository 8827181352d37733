import pytest
import thunder
import torch
from thunder.core.trace import TraceCtx

from tests.models import mlp
from tests.parity import jit, op_names, rows
from tests.ranks import on_ranks
from tracefit import FSDP, Rematerialize, TracefitError
from tracefit.executors.symbols import Named, Operator
from tracefit.ir import Random, Tag, Value, make_trace, origin_of
from tracefit.ir.verify import verify, verify_effects

x, y, z = (Value(name, "number") for name in "xyz")
op = Operator("some_op", abs).bind


@on_ranks(2)
def test_each_pass_leaves_its_trace_whatever_the_order_of_the_transforms():
    seen = []
    for transforms in ([FSDP(), Rematerialize()], [Rematerialize(), FSDP()]):
        jitted = jit(mlp(), *transforms)
        jitted(rows(width=8)).sum().backward()
        traces = [*thunder.last_traces(jitted), *thunder.last_backward_traces(jitted)]
        assert all(isinstance(trace, TraceCtx) and "def " in str(trace) for trace in traces)
        seen.append([op_names(trace) for trace in traces])
    assert seen[0] == seen[1]
    passes = " ".join(trace.get_provenance().pss for trace in traces)
    assert all(name in passes for name in ("capture", "gather_weights", "rematerialize", "split", "overlap"))


def test_ops_carry_their_module():
    jitted = jit(mlp())
    jitted(rows(width=8))
    ops = thunder.last_traces(jitted)[0].bound_symbols
    assert [origin_of(op).module for op in ops if "gelu" in op.sym.name] == ["0.1", "1.1", "1.1", "0.1"]
    assert "in 1.1" in str(thunder.last_backward_traces(jitted)[-1])


BROKEN = {
    "y is not defined": [op([y], z), op([x], y)],
    "y is defined twice": [op([x], y), op([x], y)],
    "stands for two things": [op([x, Named("constant")], y), op([x, Named("constant")], z)],
    "y is never awaited": [op([x], y, [Tag.ASYNC])],
    "y has not been awaited": [op([x], y, [Tag.ASYNC]), op([y], z)],
    "not in flight": [op([x], y, [Tag.ASYNC]), op([y], z, [Tag.WAIT]), op([y], None, [Tag.WAIT])],
    "repeats a side effect": [op([x], y, [Tag.RECOMPUTED, Random(torch.device("cpu"))])],
    "uses a result of the backward": [op([x], y, [Tag.BACKWARD]), op([y], z)],
}


@pytest.mark.parametrize("fault", BROKEN)
def test_the_verifier_names_the_pass_and_the_fault(fault):
    with pytest.raises(TracefitError, match=f"a bad pass.*{fault}"):
        verify(make_trace("f", "a bad pass", [x], BROKEN[fault], x))


@pytest.mark.parametrize("times", [0, 2])
def test_an_effect_must_survive_a_pass_once(times):
    before, after = (make_trace("f", "a pass", [x], [op([x], None, [Tag.EFFECT])] * count, x) for count in (1, times))
    with pytest.raises(TracefitError, match=f"runs {times} times"):
        verify_effects(before, after)
