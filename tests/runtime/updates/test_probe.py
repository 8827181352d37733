"""Optimizers of users' own, which may or may not run in pieces."""

import functools

import pytest
import torch

from tests.models import mlp
from tests.parity import jit, loss_of
from tests.runtime.updates.loops import ADAMW, Loop, attached, deep, vectors
from tests.runtime.updates.test_attach import TIGHT
from tracefit import Fit, TracefitError, attach


class Clipping(torch.optim.AdamW):
    def __init__(self, parameters, most=None, clip=None):
        super().__init__(parameters)
        self._limit, self._clip = most, clip

    def step(self, closure=None):
        if self._limit or self._clip:
            (self._clip or torch.nn.utils.clip_grad_norm_)(self.param_groups[0]["params"], self._limit or 1)
        super().step()


class Counting(torch.optim.SGD):
    """Only a late step would show it."""

    def step(self, closure=None):
        group = self.param_groups[0]
        group["count"] = group.get("count", 0) + 1
        group["lr"] /= 1 + (group["count"] == 1000)
        super().step()


class Listed(torch.optim.Optimizer):
    def __init__(self, parameters, lr=0.01):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure=None):
        for each in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            (mean,) = self.state[each].setdefault("moments", [torch.zeros_like(each)])
            each.data.sub_(mean.lerp_(each.grad, 0.1), alpha=self.param_groups[0]["lr"])


def before_its_warm_up(parameters):
    (optimizer := Clipping(parameters, most=1)).defaults["lr"] = optimizer.param_groups[0]["lr"] = 0
    return optimizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (torch.optim.LBFGS, "cannot try out LBFGS"),
        (functools.partial(Clipping, most=1), "gives other numbers"),
        (before_its_warm_up, "gives other numbers"),
        (functools.partial(Clipping, clip=torch.nn.utils.clip_grad_norm_), "_clip cannot be made again"),
        (functools.partial(Counting, lr=0), "changes its count"),
    ],
)
def test_one_that_needs_all_weights_at_once_is_refused(make, message):
    jitted = jit(mlp(), Fit("1GiB"))
    with pytest.raises(TracefitError, match=message):
        attach(jitted, make(jitted.parameters()))


def test_a_subclasses_hooks_run_once():
    ADAMW([torch.zeros(1)])  # From now on, the base class's step runs them too.
    calls, (_, ours) = [], attached(deep(), Fit("1GiB"), make=Clipping)
    ours[1].register_step_post_hook(lambda *_: calls.append(1))
    Loop().step(*ours)
    assert calls == [1]


def test_state_in_a_list_stays_and_counts(tmp_path):
    Loop().assert_alike(*attached(deep(), Fit(4 * TIGHT, offload_to=tmp_path), make=Listed))
    _, (jitted, _) = attached(deep(), Fit(TIGHT, offload_to=tmp_path), make=Listed)
    with pytest.raises(TracefitError, match="No plan fits"):
        loss_of(jitted, vectors(0))


@pytest.mark.parametrize("name", ["AdamW8bit", "Adam8bit", "AdamW32bit", "Lion8bit"])
def test_bitsandbytes(name):
    import bitsandbytes

    Loop().assert_alike(*attached(deep(2), Fit("1GiB"), make=getattr(bitsandbytes.optim, name)))
