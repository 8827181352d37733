import pytest
import thunder
import torch
from thunder.core.trace import TraceCtx

from tests.models import mlp
from tests.parity import jit, op_names, rows
from tests.ranks import on_ranks
from tracefit import FSDP, Rematerialize, TracefitError
from tracefit.errors import InternalError
from tracefit.executors.aten import operator_for
from tracefit.executors.symbols import Named, Operator
from tracefit.ir import Random, Tag, Tensor, Value, make_trace, origin_of
from tracefit.ir.verify import verify, verify_effects
from tracefit.transforms.check import verify_all

aten = torch.ops.aten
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


def tensor(name, *shape, dtype=torch.float32):
    return Tensor(name, shape, shape, dtype, torch.device("cpu"))


a, b = tensor("a", 2, 3), tensor("b", 3, 4)
MISFITS = {
    "sizes do not go together": operator_for(aten.mm.default).bind([a, b], tensor("c", 2, 5)),
    "dtype does not follow": operator_for(aten.mm.default).bind([a, b], tensor("c", 2, 4, dtype=torch.half)),
    "number of elements": operator_for(aten.view.default).bind([a, [7]], tensor("c", 7), [Tag.VIEW]),
    r"a is a cpu float32\[2, 3\], not a": operator_for(aten.neg.default).bind([tensor("a", 3, 2)], tensor("c", 3, 2)),
}


@pytest.mark.parametrize("fault", MISFITS)
def test_a_new_op_must_have_the_shapes_and_dtypes_of_its_rules(fault):
    before, after = (make_trace("f", "a bad pass", [a, b], ops, a) for ops in ([], [MISFITS[fault]]))
    with pytest.raises(InternalError, match=f"a bad pass.*{fault}.*please report"):
        verify_all([before, after])


def test_effects_keep_their_order():
    draws = [op([x], each, [Tag.EFFECT]) for each in (y, z)]
    with pytest.raises(InternalError, match="changed places"):
        verify_effects(*(make_trace("f", "a pass", [x], ops, x) for ops in (draws, draws[::-1])))


def test_a_pass_that_fails_asks_for_a_report(monkeypatch):
    monkeypatch.setattr("tracefit.transforms.prune.needed_for", lambda *_: {}["missing"])
    with pytest.raises(InternalError, match=r"prune_gradients raised KeyError.*please report"):
        jit(mlp())(rows(width=8))
