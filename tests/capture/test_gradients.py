"""Every way of asking for gradients gives eager's."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.meter import Peak, live_bytes
from tests.models import batch, block, build, mlp
from tests.parity import assert_same, assert_same_step, assert_trains_alike, backward_on, jit, pair, rows
from tracefit import TracefitError


def test_backward_from_any_outputs():
    eager, jitted = pair(build("llama"))
    inputs = batch("llama") | {"output_hidden_states": True}
    losses = [
        lambda out: out.logits.square().mean(),
        lambda out: out.loss * 3 + out.logits[:, -1].logsumexp(-1).sum(),
        lambda out: out.hidden_states[1].sum(),
        lambda out: out.past_key_values.layers[0].keys.square().sum(),
    ]
    for loss in losses:
        assert_same_step(eager, jitted, lambda model, loss=loss: loss(model(**inputs)).backward())


def test_autograd_grad_and_gradients_of_inputs():
    def gradients_of(model):
        x = rows(width=8).requires_grad_()
        found = torch.autograd.grad(model(x * 2).sum(), [x, model.get_parameter("1.0.weight")])
        assert all(parameter.grad is None for parameter in model.parameters())
        return found

    eager, jitted = pair(mlp())
    assert_same(gradients_of(jitted), gradients_of(eager))


def test_parameter_hooks():
    def run(model):
        seen = []
        weight = model.get_parameter("0.0.weight")
        with (
            weight.register_hook(lambda gradient: gradient * 2),
            weight.register_post_accumulate_grad_hook(seen.append),
        ):
            backward_on(rows(width=8))(model)
        return len(seen)

    eager, jitted = pair(mlp())
    assert_same_step(eager, jitted, run)
    assert_same_step(eager, jitted, run)


def test_a_hook_on_an_activation():
    def forward(self, x):
        hidden = self.linear(x)
        hidden.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return hidden.exp()

    assert_trains_alike(*pair(block(forward)), [rows(0), rows(1)])


def test_two_forwards_and_one_backward():
    def run(model):
        (model(**batch("gpt2", 0)).loss + 2 * model(**batch("gpt2", 1)).loss).backward()

    assert_same_step(*pair(build("gpt2")), run)


def test_two_backwards_need_retain_graph():
    def run(model):
        loss = model(rows()).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()

    assert_same_step(*pair(block(lambda self, x: self.dropout(self.linear(x)).exp(), dropout=nn.Dropout())), run)


def test_create_graph_is_refused():
    x = rows(width=8).requires_grad_()
    with pytest.raises(TracefitError, match="create_graph"):
        torch.autograd.grad(jit(mlp())(x).sum(), x, create_graph=True)


def test_a_gradient_penalty_inside_forward():
    def forward(self, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.linear(x).tanh().sum(), x, create_graph=True)
        return slope.square()

    assert_trains_alike(*pair(block(forward)), [rows(0), rows(1)])


def test_a_weight_changed_before_backward_is_noticed():
    jitted = jit(mlp())
    result = jitted(rows(width=8))
    with torch.no_grad():
        jitted.get_parameter("1.2.weight").mul_(2)
    with pytest.raises(RuntimeError, match="modified"):
        result.sum().backward()


def test_a_dropped_result_leaves_nothing():
    jitted = jit(build("llama"))
    inputs = batch("llama")
    jitted(**inputs)
    with Peak() as peak:
        gc.disable()
        try:
            jitted(**inputs)
        finally:
            gc.enable()
        assert peak.bytes > peak.now == peak.start


def test_dropped_models_free_their_tensors():
    before = live_bytes()
    model = build("llama")
    jitted = jit(model)
    for length in (5, 6):
        backward_on(batch("llama", length=length))(jitted)
    tensors = [weakref.ref(each) for each in (*model.parameters(), *model.buffers())]
    del model, jitted
    assert live_bytes() == before
    assert all(tensor() is None for tensor in tensors)


class Quantize(torch.autograd.Function):
    """Its backward is not its derivative, and it has a second result."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return (x * scale).round(), x.sign()

    @staticmethod
    def backward(ctx, gradient, of_sign):
        (x,) = ctx.saved_tensors
        return gradient * ctx.scale * (x.abs() < 1) + of_sign + 1, None


@pytest.mark.parametrize("used", [0, 1, 2])
def test_a_custom_function(used):
    model = block(lambda self, x: (*Quantize.apply(self.linear(x), 4.0), self.other(x)), other=nn.Linear(4, 4))
    assert_same_step(*pair(model), lambda model: model(rows())[used].sum().backward())


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_model_that_checkpoints_itself(reentrant):
    def forward(self, x):
        for _ in range(2):
            x = checkpoint(self.inner, self.linear(x), use_reentrant=reentrant)
        return x

    inner = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
    assert_trains_alike(*pair(block(forward, inner=inner)), [rows(0), rows(1)])


@pytest.mark.parametrize("reentrant", [True, False])
def test_transformers_own_checkpointing(reentrant):
    eager, model = build("gpt2"), build("gpt2")
    for each in (eager, model):
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(eager, jit(model), [batch("gpt2", 0), batch("gpt2", 1)])


def test_no_grad_and_detach_inside_forward():
    def forward(self, x):
        with torch.no_grad():
            target = self.linear(x).relu()
        hidden = self.linear(x)
        return (hidden - target) * hidden.detach()

    assert_trains_alike(*pair(block(forward)), [rows(0), rows(1)])


def two_heads():
    def forward(self, x):
        hidden = self.linear(x).tanh()
        return hidden, self.head(hidden).square().sum(), self.other(x)

    return block(forward, head=nn.Linear(4, 4), other=nn.Linear(4, 4))


def backward_after(hidden, loss, prepare):
    prepare(hidden)
    (loss + hidden.sum()).backward()


ASKING = {
    "grad": lambda hidden, loss: torch.autograd.grad(loss, hidden)[0].sum(),
    "grad of a sum": lambda hidden, loss: torch.autograd.grad(loss + hidden.sum(), hidden)[0].sum(),
    "retain_grad": lambda hidden, loss: backward_after(hidden, loss, torch.Tensor.retain_grad),
    "a hook": lambda hidden, loss: backward_after(hidden, loss, lambda x: x.register_hook(torch.neg)),
    "a doubling hook": lambda hidden, loss: backward_after(hidden, loss, lambda x: x.register_hook(lambda g: g + g)),
    "a replacing hook": lambda hidden, loss: backward_after(hidden, loss, lambda x: x.register_hook(lambda _: rows())),
}


@pytest.mark.parametrize("how", ASKING)
def test_the_gradient_of_an_output_that_feeds_another_is_refused(how):
    with pytest.raises(TracefitError, match="stays inside the trace"):
        ASKING[how](*jit(two_heads())(rows())[:2])


def test_it_is_given_if_the_other_is_not_used():
    def run(model):
        hidden, _, other = model(rows())
        hidden.retain_grad()
        other.register_hook(lambda _: pytest.fail("This output has no gradient."))
        hidden.square().sum().backward()
        return hidden.grad

    assert_same_step(*pair(two_heads()), run)


def test_a_refused_question_leaves_no_gradient_behind():
    def run(model):
        hidden, loss, other = model(rows())
        torch.autograd.grad(loss, hidden, retain_graph=True)
        with pytest.warns(UserWarning, match="Anomaly"), torch.autograd.detect_anomaly():
            (loss * 2 + other.sum()).backward()

    assert_same_step(*pair(two_heads()), run)


def test_hooks_of_parameters_without_a_gradient_stay_silent():
    def run(model):
        seen = []
        for name, parameter in model.named_parameters():
            parameter.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: seen.append(name))
        for used in (1, 2, 1):
            model(rows())[used].sum().backward()
        return [seen.count(name) for name, _ in model.named_parameters()]

    assert_same_step(*pair(two_heads()), run)


@pytest.mark.parametrize("decompose", [torch.linalg.eigh, torch.linalg.svd])
def test_unused_results_of_a_decomposition_give_no_nan(decompose):
    model = block(lambda self, x: tuple(decompose(self.linear.weight)))
    nn.init.eye_(model.blocks[0].linear.weight)
    assert_same_step(
        *pair(model), lambda model: next(each for each in model(rows()) if each.dim() == 1).sum().backward()
    )


def test_a_gradient_that_is_passed_straight_on_stays_the_callers():
    def run(model):
        given = rows()
        for _ in range(3):
            model(rows()).backward(given)
        return given

    assert_same_step(*pair(block(lambda self, x: x + self.table, table=nn.Parameter(rows()))), run)
