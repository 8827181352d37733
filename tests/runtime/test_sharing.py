import warnings

import pytest
import torch

from benchmarks.meter import allocator_peak
from tests.models import WITHOUT_DROPOUT, batch, build
from tests.parity import assert_same_step, jit, pair, suggested_budget
from tracefit import ChunkedLoss, Fit, TracefitError

INPUTS = batch("llama", length=128, size=8)


def model():
    return build("llama", num_hidden_layers=6, use_cache=False, **WITHOUT_DROPOUT)


def smallest():
    with pytest.raises(TracefitError) as refusal:
        jit(model(), ChunkedLoss(), Fit(1))(**INPUTS)
    return suggested_budget(refusal)


def two_passes(model):
    model.zero_grad()
    (model(**INPUTS).loss + model(**INPUTS).loss).backward()


def with_a_reference_pass(model):
    model.zero_grad()
    loss = model(**INPUTS).loss
    with torch.no_grad():
        reference = model(**INPUTS).loss
    (loss - reference).backward()


def said_in(step):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        step()
    return [str(each.message) for each in said]


@pytest.mark.sweep
@pytest.mark.parametrize("step", [two_passes, with_a_reference_pass])
def test_a_second_forward_pass_is_planned_for_or_announced(step):
    eager, jitted = pair(model(), ChunkedLoss(), Fit(budget := 2 * smallest()))
    weights = sum(each.nbytes for each in eager.parameters())
    first = said_in(lambda: assert_same_step(eager, jitted, step))
    assert ["From now on" in each for each in first] == [True]
    assert not said_in(lambda: step(jitted))
    jitted.zero_grad()
    assert weights + allocator_peak(lambda: step(jitted)) <= budget


@pytest.mark.sweep
def test_it_is_said_once_if_no_plan_has_room():
    jitted = jit(model(), ChunkedLoss(), Fit(smallest()))
    said = said_in(lambda: [two_passes(jitted) for _ in range(3)])
    assert ["No smaller plan" in each for each in said] == [False, True]


def test_a_loss_that_is_kept_after_its_backward_pass_holds_nothing():
    jitted, losses = jit(model(), ChunkedLoss(), Fit(smallest())), []

    def step():
        jitted.zero_grad()
        losses.append(jitted(**INPUTS).loss)
        losses[-1].backward()

    assert not said_in(lambda: [step(), step()])
