"""Under `Fit`, rows whose label is ignored skip the head."""

import pytest
import thunder
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.models import WITHOUT_DROPOUT, batch, build
from tests.parity import assert_as_close_to_float32, assert_same_step, backward_on, jit, pair
from tests.transforms.test_chunked_loss import CLASSES, LOSSES, examples, headed, scaled_backward
from tracefit import ChunkedLoss, Fit, explain
from tracefit.executors.loss.chunks import Chunking


@pytest.mark.parametrize("name", LOSSES)
def test_kinds_of_loss(name):
    assert_same_step(*pair(headed(LOSSES[name]), ChunkedLoss(), Fit("1GiB")), scaled_backward(*examples()), atol=1e-3)


_models = []


@given(st.integers(0, 99), st.sampled_from([0, 0.05, 0.5, 0.95, 1]))
def test_any_rows_are_ignored_without_a_compile(seed, share):
    _models[:] = _models or pair(headed(LOSSES["shifted"]), ChunkedLoss(), Fit("1GiB"))
    torch.manual_seed(seed)
    labels = torch.randint(CLASSES, (3, 50)).where(torch.rand(3, 50) >= share, -100)
    assert_same_step(*_models, scaled_backward(torch.randn(3, 50, 4), labels), atol=1e-3, equal_nan=True)
    assert thunder.cache_misses(_models[1]) == 1


def prompted(share, length=128):
    inputs = batch("llama", length=length)
    return inputs | {"labels": inputs["labels"].where(torch.arange(length) >= share * length, -100)}


def test_the_heads_work_follows_the_labels():
    jitted, flops = jit(build("llama", vocab_size=8000, **WITHOUT_DROPOUT), ChunkedLoss(), Fit("1GiB")), []
    backward_on(prompted(0))(jitted)
    for share in (0, 0.75):
        with torch.profiler.profile(with_flops=True) as profile:
            backward_on(prompted(share))(jitted)
        flops.append(sum(each.flops for each in profile.events()))
    assert flops[1] < 0.35 * flops[0] and "skip the head" in str(explain(jitted))


@pytest.mark.parametrize("share", [0.3, 0.95])
def test_with_a_second_pass_over_the_vocabulary(share, monkeypatch):
    monkeypatch.setattr("tracefit.planner.options.chunkings_for", lambda *_: [Chunking(32, by_columns=True)])
    model = build("llama", vocab_size=1000, **WITHOUT_DROPOUT)
    jitted = assert_as_close_to_float32(model, lambda each: jit(each, ChunkedLoss(), Fit("1GiB")), prompted(share))
    assert "A second pass" in str(explain(jitted))
