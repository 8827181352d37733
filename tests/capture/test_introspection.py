"""The model's code cannot tell a capture from eager, and what its backward pass reads cannot go stale."""

import contextvars
import threading

import numpy
import pytest
import thunder
import torch
import transformers
from torch import nn
from torch.distributions import Bernoulli, Distribution, Normal
from torch.utils.checkpoint import checkpoint

from tests.models import Apply, block
from tests.parity import assert_same, assert_same_step, backward_on, pair, rows
from tracefit import Fit, Materialize, TracefitError

SCALE, VARIABLE, LOCAL = 1.0, contextvars.ContextVar("scale"), threading.local()
METACLASSES = {type: 1}
QUESTIONS = {
    "tensor": lambda self, x: type(x) is torch.Tensor and type(x + 1) == torch.Tensor,  # noqa: E721
    "parameter": lambda self, x: type(self.linear.weight) is nn.Parameter,
    "size": lambda self, x: type(x.shape[0]) is int and type(x.shape[0] / 2) is float,
    "a method": lambda self, x: (x + 1).is_contiguous(),
    "__class__": lambda self, x: x.__class__ is torch.Tensor,
    "list": lambda self, x: type(torch.arange(x.shape[0]).tolist()) is list,
    "type itself": lambda self, x: isinstance(int, type) and type(int) is type and type("A", (), {})() is not None,
    "type as a key": lambda self, x: type(int) in METACLASSES and type("A", (), {}).__module__ == __name__,
    "transformers' compiler": lambda self, x: not transformers.utils.is_torchdynamo_compiling(),
    "compiler": lambda self, x: not (torch.compiler.is_compiling() or torch._dynamo.is_compiling()),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_gets_eagers_answer(name):
    eager, jitted = pair(Apply(lambda self, x: self.linear(x) * (2 if QUESTIONS[name](self, x) else 3)), Materialize())
    for count in (3, 4, 5):
        assert_same(jitted(x := torch.randn(count, 4)), 2 * eager.linear(x))
    assert "type" not in globals()


def test_inference_mode():
    eager, jitted = pair(Apply(lambda self, x: self.linear(x) + torch.is_inference_mode_enabled()), Materialize())
    for mode in (torch.inference_mode, torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(jitted(rows()), eager(rows()))


@pytest.mark.parametrize(
    "read",
    [
        lambda self: vars(self).get("later", 1),
        lambda self: self.__dict__.get("".join(["la", "ter"]), 1),
        lambda self: 1 + ("later" in dir(self)),
    ],
)
def test_an_attribute_that_is_looked_up_before_it_is_set(read):
    eager, jitted = pair(Apply(lambda self, x: self.linear(x) * read(self)), Materialize())
    assert_same(jitted(rows()), eager(rows()))
    for eager.later in (2, 3):
        jitted.later = eager.later
        assert_same(jitted(rows()), eager(rows()))


@pytest.mark.parametrize("mask_check", [True, False])
@pytest.mark.parametrize("is_root", [True, False])
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_zeroes_its_padding_where_eager_does(mask_check, is_root):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(4), mask_check=mask_check)
    model = encoder if is_root else Apply(lambda self, x, **mask: self.encoder(x, **mask).mean(1), encoder=encoder)
    eager, jitted = pair(model.eval(), Materialize())
    right = torch.arange(5) >= torch.tensor([[5], [3], [1]])
    for padding, mode in (right, torch.no_grad), (right.flip(1), torch.no_grad), (right, torch.enable_grad):
        with mode():
            x = torch.randn(3, 5, 4)
            assert_same(*(each(x, src_key_padding_mask=padding) for each in (jitted, eager)), atol=1e-5)


@pytest.mark.parametrize("transform", [Materialize(), Fit("1MiB")])
def test_a_distribution_checks_its_arguments_in_each_call(transform, monkeypatch):
    monkeypatch.setattr(Distribution, "_validate_args", True)  # Any use of torch.compile turns it off for good.

    def forward(self, x, scale, sample):
        return Normal(self.linear(x), scale).log_prob(x) + Bernoulli(logits=self.linear(x)).log_prob(sample)

    eager, jitted = pair(Apply(forward), transform)
    good = {"x": rows(), "scale": torch.ones(()), "sample": torch.ones(())}
    assert_same_step(eager, jitted, backward_on(good))
    for bad, what in ({"scale": -good["scale"]}, "parameter scale"), ({"sample": good["sample"] / 2}, "value argument"):
        for model in (eager, jitted):
            with pytest.raises(ValueError, match=f"Expected {what}"):
                model(**good | bad)
    assert thunder.cache_misses(jitted) == 1


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, owner):
        ctx.owner = owner
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.owner.settings["scale"], None


def hooked(read):
    def forward(self, x):
        self.made = {"scale": 1.0}
        (hidden := self.linear(x)).register_hook(lambda gradient: gradient * read(self))
        return hidden.tanh()

    return forward


IN_BACKWARD = {
    "attribute": (hooked(lambda self: self.scale), lambda own, x: setattr(own, "scale", x)),
    "new attribute": (hooked(lambda self: getattr(self, "later", 1.0)), lambda own, x: setattr(own, "later", x)),
    "global": (hooked(lambda self: SCALE), lambda own, x: globals().update(SCALE=x)),
    "buffer": (hooked(lambda self: self.factor), lambda own, x: setattr(own, "factor", torch.tensor(x))),
    "made in forward": (
        hooked(lambda self: self.made["scale"]),
        lambda own, x: vars(own).get("made", {}).update(scale=x),
    ),
    "by an index": (hooked(lambda self: self.held[0].scale), lambda own, x: setattr(own.held[0], "scale", x)),
    "computed name": (hooked(lambda self: getattr(self, "SCALE".lower())), lambda own, x: setattr(own, "scale", x)),
    "array": (hooked(lambda self: float(self.array[0])), lambda own, x: own.array.fill(x)),
    "context": (hooked(lambda self: VARIABLE.get()), lambda own, x: VARIABLE.set(x)),
    "thread's own": (hooked(lambda self: LOCAL.scale), lambda own, x: setattr(LOCAL, "scale", x)),
    "function": (lambda self, x: Scaled.apply(self.linear(x), self), lambda own, x: own.settings.update(scale=x)),
    "checkpoint": (
        lambda self, x: checkpoint(lambda x: (self.linear(x) * self.scale).tanh(), x, use_reentrant=False),
        lambda own, x: setattr(own, "scale", x),
    ),
}


@pytest.mark.parametrize("name", IN_BACKWARD)
def test_what_backward_reads_may_change_between_steps_and_not_within_one(name):
    forward, write = IN_BACKWARD[name]
    held = {"held": nn.ModuleList([nn.Identity()]), "array": numpy.ones(1)}
    eager, jitted = pair(
        block(forward, **held, scale=1.0, settings={"scale": 1.0}, factor=nn.Buffer(torch.ones(())), step=0)
    )

    def run(value, model):
        write(model.blocks[0], value)
        loss = model(rows()).sum()
        model.blocks[0].step += 1
        model.blocks[0].settings["last loss"] = loss.item()
        loss.backward()

    for value in (2.0, 3.0, 3.0):
        assert_same_step(eager, jitted, lambda model, value=value: run(value, model))
    loss, before = jitted(rows()).sum(), jitted.blocks[0].linear.weight.grad.clone()
    write(jitted.blocks[0], 5.0)
    with pytest.raises(TracefitError, match="in the backward pass, and that has changed since the forward pass"):
        loss.backward()
    assert torch.equal(jitted.blocks[0].linear.weight.grad, before)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * 7 if second is None else first * 2 + second * 3


def test_a_function_that_asks_for_none_never_gets_zeros():
    eager, jitted = pair(Apply(lambda self, x: Twice.apply(self.linear(x))), Materialize())
    assert_same_step(eager, jitted, lambda model: sum(model(rows())).sum().backward())
    with pytest.raises(TracefitError, match=r"only some results of Twice.*set_materialize_grads"):
        jitted(rows())[0].sum().backward()
    summed = Apply(lambda self, x: sum(Twice.apply(self.linear(x))))
    assert_same_step(*pair(summed, Materialize()), backward_on(rows()))
