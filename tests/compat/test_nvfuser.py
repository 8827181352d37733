"""`make test-nvfuser` runs these. The phantom compiles and launches nvFuser's kernels, and computes no values."""

import copy
import gc

import pytest
import thunder
import torch

from tests import phantom
from tests.models import batch
from tests.parity import assert_same_step, backward_on, suggested_budget
from tests.test_cuda import ADAMW, on_gpu, wide_llama
from tracefit import ChunkedLoss, Fit, TracefitError

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.hollow,
    pytest.mark.skipif(thunder.nvfuser_executor is None, reason="needs nvFuser"),
]


def with_nvfuser(model, budget):
    return thunder.jit(model, transforms=[ChunkedLoss(), Fit(budget, optimizer=ADAMW)], executors=["nvfuser"])


def regions(jitted):
    traces = thunder.last_traces(jitted)[-1], thunder.last_backward_traces(jitted)[-1]
    return [sum(op.sym.name.startswith("nvFusion") for op in each.bound_symbols) for each in traces]


def train(jitted, optimizer, length):
    jitted(**on_gpu(batch("llama", length=length, size=16))).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("spare", [0, 2**29])
def test_it_keeps_its_budget_and_says_what_changing_lengths_cost(spare):
    """The least budget needs tiles, whose sizes are not fixed either."""
    gc.collect()
    model = wide_llama(torch.bfloat16, num_hidden_layers=2)
    with pytest.raises(TracefitError, match="No plan fits") as refusal:
        train(with_nvfuser(model, 1), None, 512)
    budget = suggested_budget(refusal) + spare
    optimizer = ADAMW((jitted := with_nvfuser(model, budget)).parameters())
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        train(jitted, optimizer, 512)
    assert min(regions(jitted)) >= 6 if spare else any(regions(jitted))
    with pytest.warns(UserWarning, match="nvfuser takes only tensors of fixed sizes"):
        for length in (300, 481, 77):
            train(jitted, optimizer, length)
    assert thunder.cache_misses(jitted) == 2
    assert 0.6 * budget < torch.cuda.max_memory_allocated() <= budget


@pytest.mark.skipif(phantom.IS_ACTIVE, reason="needs the values of nvFuser's kernels")
def test_it_matches_eager():
    eager = wide_llama(torch.float32, num_hidden_layers=2)
    jitted = with_nvfuser(copy.deepcopy(eager), "4GiB")
    assert_same_step(eager, jitted, backward_on(on_gpu(batch("llama", length=64))), atol=1e-5)
    assert all(regions(jitted))
