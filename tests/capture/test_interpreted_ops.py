"""Torch's ops mean the same in Thunder's interpreter, whatever its symbols would do."""

import pytest
import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder.core.trace import from_trace
from thunder.core.transform_common import Transform
from thunder.transforms import ConstantFolding
from transformers.modeling_outputs import BaseModelOutput

from tests.capture.test_interpreted import Watch
from tests.models import block
from tests.parity import assert_same, assert_same_step, backward_on, jit, pair, rows
from tracefit import Fit, Rematerialize, TracefitError


def unused_draw(x, state):
    torch.rand(3)
    return x * torch.rand(4)


def nested_no_grad(x, state):
    with torch.no_grad():
        with torch.no_grad():
            inner = x * 2
        outer = x * inner * (2 + torch.is_grad_enabled())
    return outer * x


def writes(x, state):
    state.diagonal().fill_(1)
    torch.mul(state, state, out=state)
    state[0].normal_()
    return (x * state).clamp_(min=0).sigmoid_()


def profiled(x, state):
    with torch.autograd.profiler.record_function("step"):
        return x * 2


class Box:
    value = 1

    @property
    def double(self):
        return 2 * self.value


def rereading(x, state):
    box = Box()
    seen = [box.value, box.double]
    object.__setattr__(box, "value", 3)
    seen += [box.value, box.double]
    vars(box)["value"] = 5
    seen += [box.value, box.double]
    del box.value
    return x.sum() * torch.tensor([*seen, box.value])


def model_output(x, state):
    output = BaseModelOutput(last_hidden_state=x)
    output["hidden_states"] = (x * 2,)
    return x if output.hidden_states is None else output.hidden_states[0]


CODE = {
    "attributes read again": rereading,
    "model output": model_output,
    "unused draw": unused_draw,
    "draws": lambda x, state: x * state.exponential_() * torch.randperm(4) + torch.normal(state, 1.0),
    "nested no_grad": nested_no_grad,
    "writes": writes,
    "special function": lambda x, state: torch.special.log_ndtr(x) + torch.special.i0e(x),
    "promoted dtype": lambda x, state: x.to(torch.promote_types(x.dtype, torch.float64)),
    "gradient at zero": lambda x, state: F.normalize(x * 0),
    "named results": lambda x, state: x.max(1).values + x.topk(2).indices[:, 0] + isinstance(x.split(3), tuple),
    "class": lambda x, state: x * (2 + (type(x * 2) is torch.Tensor) + 2 * (x.__class__ is torch.Tensor)),
    "identity": lambda x, state: x * (2 + (x.float() is x)),
    "arguments": lambda x, state: x.std(1, False) + x.sum(axis=1) + x.round(decimals=1).sum(()),
    "ignored class": lambda x, state: F.cross_entropy(x, torch.tensor([2, 0, -1]), ignore_index=-1),
    "no symbol": lambda x, state: torch.ops.aten.sin(x) * torch.linspace(0, 1, 4) * x.itemsize,
    "constructors": lambda x, state: x * torch.Tensor([1, 2, 3, 4]) * torch.LongTensor([2]),
    "star": lambda x, state: torch.add(*(each * 2 for each in (x, state))),
    "profiled": profiled,
    "requires_grad": lambda x, state: (
        x * (1 + (x * 2).requires_grad + 2 * (x.detach() * 2).requires_grad + 4 * (state * 2).requires_grad)
    ),
}


@pytest.mark.parametrize("name", CODE)
def test_an_op_matches_eager(name):
    seen = []
    for function in (CODE[name], jit(CODE[name], Watch(), Fit("1GiB"))):
        torch.manual_seed(0)
        x, state = rows().requires_grad_(), rows(1)
        result = function(x, state)
        result.sum().backward()
        seen.append((result, x.grad, state, torch.get_rng_state()))
    assert_same(seen[1], seen[0])


def test_a_wrong_answer_about_requires_grad_is_refused():
    def function(x):
        total = torch.zeros(3, 4)
        view = total[0]
        total.add_(x)
        return x * view.requires_grad

    with pytest.raises(TracefitError, match="requires_grad"):
        jit(function, Watch(), Fit("1GiB"))(rows().requires_grad_())


def test_an_op_that_fails_late_is_shown_on_its_line():
    with pytest.raises(TracefitError, match=r"test_interpreted_ops.py.*x\.t\(\)\.view"):
        jit(lambda x: x.t().view(-1), Watch(), Fit("1GiB"))(rows())


def test_an_op_without_a_symbol_is_not_folded():
    def forward(self, x):
        return self.linear(x) * torch.normal(torch.tensor([0.0, 0, 0, 0]), 1.0) * torch.randperm(4)

    eager, jitted = pair(block(forward), ConstantFolding(), Rematerialize())
    for seed in range(2):
        assert_same_step(eager, jitted, backward_on(rows()), seed)


class Edit(Transform):
    """Puts `edit(op)` in the place of each GELU."""

    def __init__(self, edit):
        self.edit = edit

    def transform_traces_pre_prologue(self, prologue, computation, epilogue, **options):
        new = from_trace(computation)
        for op in computation.bound_symbols:
            new.bound_symbols += self.edit(op) if op.sym is ltorch.gelu else [op]
        return prologue, new, epilogue


@pytest.mark.parametrize(
    ("change", "activation"),
    [
        ({"sym": ltorch.relu, "kwargs": {}, "subsymbols": []}, F.relu),
        ({"kwargs": {"approximate": "none"}}, F.gelu),
    ],
)
def test_an_edited_op_does_what_it_now_says(change, activation):
    model = block(lambda self, x: F.gelu(self.linear(x) * 3, approximate="tanh"))
    jitted = jit(model, Edit(lambda op: [op.from_bsym(**change)]), Rematerialize())
    assert_same_step(block(lambda self, x: activation(self.linear(x) * 3)), jitted, backward_on(rows()), rtol=1e-6)


def test_a_transform_that_loses_a_result_is_named():
    jitted = jit(block(lambda self, x: F.gelu(self.linear(x)) * 2), Edit(lambda op: []), Rematerialize())
    with pytest.raises(TracefitError, match="After Edit, mul reads"):
        jitted(rows())
