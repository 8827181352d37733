"""Float8 matmuls through the GPU's own kernels."""

import copy
import dataclasses

import pytest
import thunder
import torch
from torch import nn

from benchmarks.gpu_steps import Case, Training
from benchmarks.workloads import LLAMA_8B
from tests.models import batch, build
from tests.parity import assert_same_step, backward_on, jit, op_names
from tests.ranks import on_ranks
from tests.test_cuda import on_gpu
from tests.transforms.float8.reference import float8_pair
from tests.transforms.float8.test_layers import both, step_on
from tests.transforms.float8.test_models import OTHER_SCALES, SIZES, count
from tracefit import Float8Matmul, TracefitError, explain

pytestmark = pytest.mark.cuda


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr("tracefit.transforms.float8.choice._gains", lambda *_: True)


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.sweep)])
def test_a_layer_for_any_count_of_tokens(scaling, dtype, any_size):
    eager, jitted = float8_pair(nn.Linear(64, 96).to("cuda", dtype), scaling)
    for tokens in 21, 32, 1:
        assert_same_step(eager, jitted, step_on(torch.randn(tokens, 64, device="cuda", dtype=dtype)), share=5e-3)
        assert {"scaled_mm", "to_float8"} & {*op_names(thunder.last_backward_traces(jitted)[-1])} == {"scaled_mm"}


@pytest.mark.sweep
def test_experts(any_size):
    model = build("mixtral", **SIZES, router_jitter_noise=0.0, num_hidden_layers=1).to("cuda", torch.bfloat16)
    eager, jitted = copy.deepcopy(model), jit(model, Float8Matmul(skip="*.self_attn"))
    assert_same_step(eager, jitted, backward_on(on_gpu(batch("llama"))), share=OTHER_SCALES)
    assert (count("scaled_mm", jitted), count("scaled_mm", jitted, thunder.last_backward_traces)) == (2, 2)


def test_a_card_without_float8_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    with pytest.raises(TracefitError, match=r"compute capability 8\.9"):
        jit(nn.Linear(64, 64).cuda(), Float8Matmul())


@pytest.mark.hollow
@pytest.mark.sweep
@on_ranks(1, on_gpu=True)
def test_a_real_step_keeps_its_budget_as_predicted():
    torch.use_deterministic_algorithms(False)
    training = Training(Case(dataclasses.replace(LLAMA_8B, layers=2), "tracefit, float8", "12.5GiB"))
    for _ in range(2):
        training.step()
    assert (peak := torch.cuda.max_memory_allocated()) <= 12.5 * 2**30
    assert explain(training.model).peak_bytes == pytest.approx(peak, rel=0.02)
    assert "In float8 (rowwise): 14 matmuls" in str(explain(training.model))
