"""Users' passes on the joint trace."""

import copy

import pytest
import thunder
import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder.core import prims
from thunder.core.proxies import variableify
from thunder.core.trace import from_trace, tracectx
from torch import nn

from benchmarks.meter import allocator_peak, live_bytes
from tests.models import Apply, batch, block, build, mlp
from tests.parity import (
    assert_ranks_train_alike,
    assert_same,
    assert_same_step,
    assert_trains_alike,
    backward_on,
    jit,
    op_names,
    rows,
    suggested_budget,
)
from tests.ranks import on_ranks
from tracefit import FSDP, ChunkedLoss, Fit, Rematerialize, TracefitError, explain, plan
from tracefit.errors import InternalError


class After(thunder.Transform):
    """Later ops read `change(op)` in the place of the result of each op of this name."""

    def __init__(self, name, change):
        self.name, self.change = name, change

    def transform_joint_trace(self, trace):
        new, swapped = from_trace(trace), {}
        with tracectx(new):
            for op in trace.bound_symbols:
                new.add_bound_symbol(op := op.from_bsym_swap_proxies(swapped, skip_output=True))
                if op.sym.name == self.name:
                    swapped[variableify(op.output)] = self.change(op)
        return new


class Edit(thunder.Transform):
    def __init__(self, edit):
        self.edit = edit

    def transform_joint_trace(self, trace):
        trace.bound_symbols = self.edit(trace.bound_symbols)
        return trace


def with_hook(model, kind, hook):
    """`hook` changes the gradient of the input of each module of this kind."""

    def watch(module, args):
        (x := args[0].view_as(args[0])).register_hook(hook)
        return x

    for module in (model := copy.deepcopy(model)).modules():
        if kind in type(module).__name__:
            module.register_forward_pre_hook(watch)
    return model


def clipping(name="aten_silu_backward", bound=1e-5):
    return After(name, lambda op: ltorch.clamp(op.output, -bound, bound) * 2)


def clipped(model, kind="SiLU", bound=1e-5):
    return with_hook(model, kind, lambda x: x.clamp(-bound, bound) * 2)


def test_a_pass_on_a_llama_needs_no_interpreter_and_keeps_sizes_symbolic():
    model = build("llama")
    eager, jitted = clipped(model), jit(model, clipping(), Rematerialize(), ChunkedLoss())
    assert_trains_alike(eager, jitted, [batch("llama", length=length) for length in (6, 9, 14, 7)])
    assert thunder.cache_misses(jitted) == 2
    assert "direct capture" in str(explain(jitted))
    assert [each.get_provenance().pss for each in thunder.last_traces(jitted)[:2]] == ["tracefit's capture", "After"]
    assert "aten_clamp" in op_names(thunder.last_backward_traces(jitted)[-1])


@on_ranks(2)
def test_a_pass_sees_whole_weights_beside_fsdp():
    model = build("llama")
    reference, jitted = clipped(model), jit(model, FSDP(), clipping())
    assert_ranks_train_alike(reference, lambda step, rank: batch("llama", 2 * step + rank), jitted=jitted)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)], ids=["module", "function"])
def test_a_pass_works_without_another_transform(wrap):
    eager, jitted = clipped(model := mlp(), "GELU"), jit(wrap(model), clipping("aten_gelu_backward"))
    x = rows(width=8)
    assert_same_step(eager, model, lambda each: (jitted if each is model else each)(x).sum().backward())


@pytest.mark.parametrize("how", ["from_bsym", "in place", "call"])
def test_a_pass_changes_both_halves(how):
    def edit(ops):
        for op in ops:
            if "gelu" in op.sym.name and how == "in place":
                op.kwargs["approximate"] = "tanh"
        return [
            op.from_bsym(kwargs={"approximate": "tanh"}) if "gelu" in op.sym.name and how == "from_bsym" else op
            for op in ops
        ]

    calls = [
        After(name, lambda op: op.sym(*op.args, approximate="tanh")) for name in ("aten_gelu", "aten_gelu_backward")
    ]
    eager, model = (block(lambda self, x, a=a: F.gelu(self.linear(x) * 3, approximate=a)) for a in ("tanh", "none"))
    jitted = jit(model, *(calls if how == "call" else [Edit(edit)]), Rematerialize())
    assert_same_step(eager, jitted, backward_on(rows()), rtol=1e-6)


def test_what_a_pass_adds_counts_in_the_budget_and_in_a_dry_run():
    def wasteful():
        """It mixes the rows, so tiles cannot shrink it."""
        return After("aten_gelu", lambda op: ltorch.amax(ltorch.flip(ltorch.stack([op.output] * 16), [1]), 0))

    model, x, budgets = mlp(), torch.randn(4096, 8), []
    for passes in ([], [wasteful()]):
        with pytest.raises(TracefitError, match="No plan fits") as refusal:
            jit(copy.deepcopy(model), *passes, Fit(1))(x)
        budgets.append(suggested_budget(refusal))
    assert budgets[1] > 2 * budgets[0]
    predicted = plan(model, (x,), transforms=[wasteful(), Fit(budgets[1])]).peak_bytes
    jitted = jit(model, wasteful(), Fit(budgets[1]))
    jitted(x).sum().backward()
    assert explain(jitted).peak_bytes == predicted
    jitted.zero_grad()
    before = live_bytes()
    assert budgets[0] < allocator_peak(lambda: jitted(x).sum().backward()) <= budgets[1]
    assert live_bytes() >= before


@pytest.mark.parametrize("rows_of", [lambda x: x.shape[0], lambda x: x.size(0), lambda x: x.numel() // 16])
def test_a_pass_that_reads_a_varying_size_runs_again_for_each(rows_of):
    model = mlp()
    eager = with_hook(model, "GELU", lambda x: x * len(x))
    jitted = jit(model, After("aten_gelu_backward", lambda op: op.output * rows_of(op.output)))
    with pytest.warns(UserWarning, match="compiled anew.*After uses a tensor's shape"):
        for count in (3, 5, 7):
            assert_same_step(eager, jitted, backward_on(torch.randn(count, 8)))


def test_a_new_op_on_two_gradients_runs_if_either_is_there():
    class Mix(thunder.Transform):
        def transform_joint_trace(self, trace):
            one, other = next(op.output for op in trace.bound_symbols if op.sym.name == "take")
            return After("aten_tanh_backward", lambda op: op.output + (one + other)).transform_joint_trace(trace)

    jitted = jit(Apply(lambda self, x: (x.tanh(), x * 0)), Mix())
    x = rows().requires_grad_()
    assert_same(torch.autograd.grad(jitted(x)[0].sum(), x)[0], 2 - x.tanh() ** 2)


def test_a_gradient_from_another_output_reaches_the_ops_that_stay():
    class Mix(thunder.Transform):
        def transform_joint_trace(self, trace):
            other = next(op.output for op in trace.bound_symbols if op.sym.name == "take")[1]
            return After("aten_tanh_backward", lambda op: op.output + other).transform_joint_trace(trace)

    jitted = jit(Apply(lambda self, x: (self.linear(x).tanh(), x * 1), linear=nn.Linear(4, 4)), Mix())
    jitted(rows().requires_grad_())[1].sum().backward()
    assert_same(jitted.linear.bias.grad, torch.full([4], 3.0))


@torch.library.custom_op("tracefit_tests::tripled", mutates_args=())
def tripled(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


tripled.register_fake(torch.empty_like)
SCALES = torch.arange(16.0)
CHANGES = {
    "a function": (lambda x: F.normalize(x, dim=0),) * 2,
    "an aten op": (lambda x: torch.ops.aten.roll(x, [1], [1]),) * 2,
    "a constant": (lambda x: torch.mul(x, SCALES),) * 2,
    "a custom op": (lambda x: torch.ops.tracefit_tests.tripled(x),) * 2,
    "a symbol with parts": (lambda x: ltorch.nan_to_num(x) * 2, lambda x: x * 2),
}


@pytest.mark.filterwarnings("ignore:Each new size")
@pytest.mark.parametrize("name", CHANGES)
def test_kinds_of_new_op(name):
    model, (in_trace, in_eager) = mlp(), CHANGES[name]
    eager, jitted = (
        with_hook(model, "GELU", in_eager),
        jit(model, After("aten_gelu_backward", lambda op: in_trace(op.output))),
    )
    assert_trains_alike(eager, jitted, [torch.randn(count, 8) for count in (3, 5, 7)])
    assert thunder.cache_misses(jitted) == 2 or name == "a symbol with parts"


class Scale(thunder.Transform):
    """Multiplies the output at the end of the trace, and gives the weight itself as its gradient."""

    def __init__(self):
        self.factor, self.runs = 2, 0

    def transform_module(self, model):
        self.has_seen_the_model = True

    def transform_joint_trace(self, trace):
        new, results = from_trace(trace), trace.bound_symbols[-1].args[0]
        new.bound_symbols, self.runs = trace.bound_symbols[:-1], self.runs + 1
        with tracectx(new):
            gradients = tuple(
                None if x is None else arg for x, arg in zip(results["gradients"], trace.args, strict=False)
            )
            prims.python_return(results | {"outputs": (results["outputs"][0] * self.factor,), "gradients": gradients})
        return new


@pytest.mark.filterwarnings("error:Each new size")
def test_a_pass_on_the_results_with_a_setting_that_changes():
    eager, scale = nn.Linear(4, 4), Scale()
    jitted = jit(copy.deepcopy(eager), scale)
    for scale.factor, count in (2, 3), (2, 3), (3, 3), (4, 5), (4, 6):
        x = torch.randn(count, 4)
        assert_same(result := jitted(x), scale.factor * eager(x))
        result.sum().backward()
    assert scale.runs == 4
    assert_same((jitted.weight, jitted.weight.grad), (eager.weight, 5 * eager.weight))


def test_another_layout_for_an_op_that_reads_by_strides_is_refused():
    model = block(lambda self, x: F.gelu(self.linear(x)).as_strided((2, 2), (4, 1)))
    with pytest.raises(TracefitError, match="reads by strides"):
        jit(
            model,
            After("aten_gelu", lambda op: torch.t(torch.clone(op.output.t(), memory_format=torch.contiguous_format))),
        )(rows())


def without(name):
    return Edit(lambda ops: [op for op in ops if op.sym.name != name])


def swapped_draws(ops):
    first, second = (at for at, op in enumerate(ops) if op.sym.name == "aten_rand")
    ops[first], ops[second] = ops[second], ops[first]
    return ops


def other_dimension(ops):
    return [op.from_bsym(args=(op.args[0], [1], *op.args[2:])) if "sum" in op.sym.name else op for op in ops]


FAULTS = {
    "is not defined there": without("aten_gelu"),
    "aten_rand has a side effect and now runs 0 times": without("aten_rand"),
    "changed places": Edit(swapped_draws),
    "defined twice": Edit(lambda ops: [x for op in ops for x in [op] * (1 + (op.sym.name == "aten_gelu"))]),
    r"gives a cpu float64\[3, 4\], not a cpu float32": After("aten_gelu", lambda op: op.output.to(torch.float64)),
    r"gives a cpu float32\[3, 1\]": Edit(other_dimension),
    "at `aten_mul_Tensor`: RuntimeError": After("aten_gelu", lambda op: op.output[:2]),
    "do not write to their inputs": After("aten_gelu", lambda op: ltorch.add_(op.output, 1)),
    "results must keep": After("aten_add_Tensor", lambda op: op.output.sum()),
    "must return a trace": Edit(lambda ops: ops[:-1]),
    "raised ZeroDivisionError": Edit(lambda ops: 1 / 0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_pass_is_named_and_is_no_fault_of_tracefits(fault):
    def forward(self, x):
        one, other = torch.rand(3, 4), torch.rand(3, 4)
        return F.gelu(self.linear(x)) * one + other

    with pytest.raises(TracefitError, match=fault) as refusal:
        jit(Apply(forward, linear=nn.Linear(4, 4)), FAULTS[fault], Fit("1GiB"))(rows())
    assert f"{type(FAULTS[fault]).__name__}.transform_joint_trace" in str(refusal.value)
    assert not isinstance(refusal.value, InternalError) and "report" not in str(refusal.value)


def test_a_pass_runs_again_when_anything_that_it_names_has_changed():
    chosen = ["tanh"]

    class Approximate(thunder.Transform):
        def transform_joint_trace(self, trace):
            for at, op in enumerate(trace.bound_symbols):
                if op.sym.name == "aten_gelu":
                    trace.bound_symbols[at] = op.from_bsym(kwargs={"approximate": chosen[0]})
            return trace

    jitted = thunder.jit(torch.nn.GELU(), transforms=[Approximate()])
    for chosen[0] in ("tanh", "none", "none"):
        assert torch.equal(jitted(rows()), torch.nn.functional.gelu(rows(), approximate=chosen[0]))
    assert thunder.cache_misses(jitted) == 2
