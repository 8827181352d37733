"""A shorter trace gives the peaks of the whole one."""

import pytest
import torch

from tests.models import batch, build
from tracefit import FSDP, ChunkedLoss, Fit, plan
from tracefit.planner.fold import Folder


def deep_plan(budget, *transforms, use_cache=False, **options):
    with torch.device("meta"):
        model = build("llama", num_hidden_layers=14)
    inputs = batch("llama", length=256, size=8) | {"use_cache": use_cache}
    return plan(model, inputs, transforms=[*transforms, ChunkedLoss(), Fit(budget)], **options)


@pytest.mark.parametrize(
    ("budget", "transforms", "options"),
    [
        pytest.param("100MiB", [], {"use_cache": True}, marks=pytest.mark.sweep),
        pytest.param("36MiB", [FSDP()], {"ranks": 2}, marks=pytest.mark.sweep),
        ("150MiB", [], {"device": "h100"}),
    ],
)
def test_each_estimate_is_close(budget, transforms, options, monkeypatch):
    estimate, folded = Folder.estimate, []

    def compared(self, plan, call, whole, may_fold):
        short, exact = (estimate(self, plan, call, whole, each) for each in (may_fold, False))
        assert short.need == exact.need
        assert short.forward + short.backward == pytest.approx(exact.forward + exact.backward, abs=exact.need / 500)
        folded.append(len(short.timeline.live) < 0.8 * len(exact.timeline.live))
        return short

    monkeypatch.setattr(Folder, "estimate", compared)
    deep_plan(budget, *transforms, **options)
    assert len(folded) > 1 and folded[0]


def test_an_estimate_that_is_too_low_does_not_break_the_budget(monkeypatch):
    estimate = Folder.estimate

    def hopeful(self, plan, call, whole, may_fold):
        found = estimate(self, plan, call, whole, may_fold)
        return found._replace(need=1) if may_fold else found

    monkeypatch.setattr(Folder, "estimate", hopeful)
    assert 30 * 2**20 < deep_plan("40MiB").peak_bytes <= 40 * 2**20
