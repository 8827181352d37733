"""Muon, whose step multiplies matrices: its memory, and its numbers on shards."""

import copy
import functools
from unittest import mock

import pytest
import torch

from tests.models import batch, build
from tests.parity import assert_near, backward_on, jit
from tests.planner.test_fit import measured
from tests.ranks import on_ranks
from tracefit import FSDP, Fit, explain, full_state_dict

SIZES = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 1, "attention_dropout": 0.0}


class Both(list):
    """Muon for the matrices and AdamW for the rest."""

    def __init__(self, parameters, muon=torch.optim.Muon):
        matrices, others = (
            [x for x in own if (x.dim() == 2) is kind] for own in [[*parameters]] for kind in (True, False)
        )
        super().__init__([muon(matrices, lr=0.02), torch.optim.AdamW(others, eps=1e-3)])

    def step(self):
        for each in self:
            each.step()

    def zero_grad(self):
        for each in self:
            each.zero_grad()


class NewtonSchulz(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            x = each.grad / each.grad.norm()
            for _ in range(3):
                x = 1.5 * x - 0.5 * (x @ x.T) @ x
            each.sub_(x, alpha=self.defaults["lr"])


class BySize(Both):
    def __init__(self, given):
        parameters = [*given]
        small = [each for each in parameters if each.dim() == 2 and each.numel() < 20000]
        self += torch.optim.Muon(small), torch.optim.AdamW([each for each in parameters if each not in {*small}])


OWN = functools.partial(Both, muon=NewtonSchulz)


@pytest.mark.parametrize(("named", "used"), [(torch.optim.Muon, Both), (Both, Both), (OWN, OWN), (BySize, BySize)])
def test_its_step_is_counted(named, used):
    peak, jitted = measured(
        lambda: build("llama", **SIZES), batch("llama", length=4), Fit("1GiB", optimizer=named), optimizer=used
    )
    assert 0.95 * peak <= explain(jitted).peak_bytes <= 1.15 * peak


def moves(model, is_exact):
    """How far four steps move the weights. If it `is_exact`, Muon does not round to bfloat16."""
    start, optimizer = copy.deepcopy(full_state_dict(model)), Both(model.parameters())
    for seed in range(4):
        backward_on(batch("llama", seed, length=48, size=4))(model)
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone if is_exact else torch.Tensor.bfloat16):
            optimizer.step()
        optimizer.zero_grad()
    return torch.cat([(each - start[name]).flatten() for name, each in full_state_dict(model).items()])


@pytest.mark.sweep
@on_ranks(2)
def test_on_shards_it_differs_only_by_its_own_rounding():
    def both(is_exact):
        return [moves(each(build("llama", **SIZES)), is_exact) for each in (lambda x: x, lambda x: jit(x, FSDP()))]

    (exact, exact_on_shards), (eager, on_shards) = both(True), both(False)
    assert_near(exact_on_shards, exact, 1e-4)
    assert (on_shards - exact).norm() <= 1.5 * (eager - exact).norm()
