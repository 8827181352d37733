"""Thunder's front end, for the transforms that need its traces."""

import copy

import pytest
import thunder
import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder.core.proxies import variableify
from thunder.core.trace import from_trace, tracectx
from thunder.core.transform_common import Transform
from thunder.dev_utils.debug_transform import DebugTransform
from thunder.extend import OperatorExecutor
from thunder.transforms import ConstantFolding
from thunder.transforms.prune_prologue_checks import PrunePrologueChecks
from torch import nn

from tests.models import batch, block, build, mlp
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
from tracefit import FSDP, ChunkedLoss, Fit, Rematerialize, TracefitError, explain

INTERPRETING_SECONDS = 900  # Thunder's interpreter takes minutes for a real architecture.


class Watch(Transform):
    def transform_traces_pre_prologue(self, prologue, computation, epilogue, **options):
        self.seen = op_names(computation)
        return prologue, computation, epilogue


class HalveLinears(Transform):
    def transform_traces_pre_prologue(self, prologue, computation, epilogue, **options):
        new, swapped = from_trace(computation), {}
        with tracectx(new):
            for op in computation.bound_symbols:
                op = op.from_bsym_swap_proxies(swapped, skip_output=True)
                if op.sym is ltorch.linear:
                    swapped[variableify(op.output)] = ltorch.mul(ltorch.linear(*op.args, **op.kwargs), 0.5)
                else:
                    new.add_bound_symbol(op)
        return prologue, new, epilogue


def halved(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda module, args, result: 0.5 * result)
    return model


def recomputed_modules(jitted):
    return {
        line.split(" in ")[-1]
        for line in str(thunder.last_backward_traces(jitted)[-1]).splitlines()
        if line.endswith(", recomputed")
    }


@pytest.mark.sweep
@pytest.mark.timeout(INTERPRETING_SECONDS)
def test_a_transform_rewrites_a_llama_beside_rematerialize():
    model = build("llama")
    eager, jitted = halved(model), jit(model, HalveLinears(), Rematerialize("model.layers.1"), ChunkedLoss())
    assert_trains_alike(eager, jitted, [batch("llama", seed) for seed in range(2)])
    assert thunder.cache_misses(jitted) == 1
    assert op_names(thunder.last_traces(jitted)[0]).count("linear") == 15
    assert {each.split(".mlp")[0].split(",")[0][:14] for each in recomputed_modules(jitted)} == {"model.layers.1"}
    assert "Thunder's interpreter, for HalveLinears" in str(explain(jitted))


@pytest.mark.sweep
@pytest.mark.timeout(INTERPRETING_SECONDS)
@on_ranks(2, timeout=INTERPRETING_SECONDS)
def test_a_transform_rewrites_a_llama_beside_fsdp():
    model = build("llama")
    reference, jitted = halved(model), jit(model, FSDP(), HalveLinears())
    assert_ranks_train_alike(reference, lambda step, rank: batch("llama", 2 * step + rank), jitted=jitted)
    assert sum(each.to_local().numel() for each in jitted.parameters()) < 0.6 * reference.num_parameters()


@pytest.mark.parametrize("name", ["gpt2", "resnet"])
@pytest.mark.sweep
@pytest.mark.timeout(INTERPRETING_SECONDS)
def test_other_architectures_match_eager(name):
    assert_trains_alike(*pair(build(name), Watch(), Fit("1GiB")), [batch(name, seed) for seed in range(2)])


def test_thunders_own_transforms_work_beside_ours():
    calls = []
    debug = DebugTransform(post_callback=lambda op, *args, **kwargs: calls.append(op.sym.name) or "")
    model = block(lambda self, x: self.linear(x) * (torch.tensor([1.0, 2, 3, 4]) + 1).sqrt())
    eager, jitted = pair(model, ConstantFolding(), Rematerialize(), PrunePrologueChecks(), debug)
    for _ in range(2):
        calls.clear()
        assert_same_step(eager, jitted, backward_on(rows()))
        assert {"aten_addmm", "aten_mm"} <= set(calls) and "aten_sqrt" not in calls


def test_a_transform_of_final_traces_needs_no_interpreter():
    eager, jitted = pair(mlp(), DebugTransform(pre_callback=lambda *args, **kwargs: ""), Rematerialize())
    assert_same_step(eager, jitted, backward_on(rows(width=8)))
    assert "direct capture" in str(explain(jitted))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient, None


def without_grad(self, x):
    with torch.no_grad():
        scale = self.linear(x).abs()
        with torch.enable_grad():
            shift = self.linear(x)
    return self.linear(x) * scale + shift


def in_place(self, x):
    result = self.linear(x) * 2
    result[:, :2] = 0
    result[1].add_(self.linear.bias)
    return result


def keeping_state(self, x):
    self.total += x.sum()
    self.last = result = self.linear(x)
    self.recent.append(torch.stack(self.recent).mean(0) + x)
    del self.recent[0]
    return result * self.total * self.recent[0]


CODE = {
    "dtypes": lambda self, x: self.linear(x) * (2 + (x.dtype == torch.float32) + 2 * (x.long().dtype in {torch.long})),
    "devices": lambda self, x: self.linear(x) * (2 + (x.device == torch.device("cpu")) + 2 * (x.device.type == "cpu")),
    "classes": lambda self, x: self.linear(x) * (2 + isinstance(self.linear.bias, nn.Parameter) + x.shape.numel()),
    "detach": lambda self, x: self.linear(x) * self.linear(x).detach() * self.linear.bias.data,
    "function": lambda self, x: Reversed.apply(self.linear(x), 3),
    "dropout": lambda self, x: F.dropout(self.linear(x), 0.3) * torch.rand_like(x) + torch.randn(3, 4),
    "no_grad": without_grad,
    "in place": in_place,
    "state": keeping_state,
}


@pytest.mark.parametrize("name", CODE)
def test_code_means_what_it_does_in_eager(name):
    eager, jitted = pair(
        block(CODE[name], total=nn.Buffer(torch.zeros(())), recent=[rows(), rows(1)]), Watch(), Fit("1GiB")
    )
    assert_trains_alike(eager, jitted, [rows(step) for step in range(3)])
    assert_same(*(getattr(each.blocks[0], "last", None) for each in (jitted, eager)))


def test_a_new_op_under_no_grad_has_no_gradient():
    model = block(without_grad)
    assert_same_step(halved(model), jit(model, HalveLinears(), Rematerialize()), backward_on(rows()))


def inferring(self, x):
    with torch.inference_mode():
        return self.linear(x)


def casting(self, x):
    with torch.autocast("cpu"):
        return self.linear(x)


def seeding(self, x):
    try:
        torch.default_generator.manual_seed(0)
    except Exception:
        return x
    return self.linear(x)


REFUSED = {
    "register_hook": lambda self, x: self.linear(x).register_hook(torch.neg),
    "`unsqueeze_` changes a tensor's shape": lambda self, x: self.linear(x).unsqueeze_(0),
    "`nonzero` depends on": lambda self, x: x.nonzero(),
    "nn.Parameter": lambda self, x: nn.Linear(4, 4)(x),
    "inference mode": inferring,
    "autocast": casting,
    "manual_seed": seeding,
    "NotImplementedError": lambda self, x: self.linear(x) if x.sum() > 0 else x,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_the_interpreter_cannot_follow_is_refused(cause):
    jitted = jit(block(REFUSED[cause]), Watch(), Rematerialize())
    with pytest.raises(TracefitError, match=f"(?s){cause}.*Without Watch"):
        jitted(rows())
    assert all(type(each) is nn.Parameter for each in jitted.parameters())


def test_a_gradient_rule_of_thunders_is_refused():
    executor = OperatorExecutor("straight_through")
    rounded = executor.register_operator("rounded", meta=lambda x: thunder.TensorProxy(like=x), fn=torch.round)
    executor.register_implementation(rounded, rounded, grad_transform=lambda x: x)
    with pytest.raises(TracefitError, match="rounded has a gradient rule"):
        jit(lambda x: rounded(x), Fit("1GiB"))(rows().requires_grad_())


class Replace(Transform):
    def transform_module(self, model):
        model._overrides_parameters["0.0.bias"] = torch.zeros(16)


@pytest.mark.parametrize("order", [1, -1])
def test_weights_that_only_thunder_knows_are_refused(order):
    with pytest.raises(TracefitError, match=r"replaces 0\.0\.bias"):
        jit(mlp(), *[Replace(), Rematerialize()][::order])(rows(width=8))
