"""Steps of the benchmark's models on a GPU. The phantom runs them hollow, and its allocator is torch's own."""

import dataclasses

import pytest
import torch

import tracefit
from benchmarks.gpu_steps import Case, Training
from benchmarks.workloads import LLAMA_1B, LLAMA_8B
from tests import phantom
from tests.parity import jit, suggested_budget
from tests.phantom.work import Work
from tests.ranks import on_ranks
from tests.test_cuda import ADAMW, only, padded
from tracefit.transforms.budget import parse_bytes

pytestmark = [pytest.mark.cuda, pytest.mark.hollow]


def peak_of(step):
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        step()
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize(
    "case",
    [
        Case(LLAMA_1B, "tracefit", "10.7GiB"),
        pytest.param(Case(LLAMA_8B, "tracefit", "24GiB", lora=True), marks=pytest.mark.sweep),
    ],
    ids=["1B", "8B LoRA"],
)
@on_ranks(1, on_gpu=True)
def test_a_step_fills_its_budget_as_predicted_and_waits_only_for_its_labels(case):
    torch.use_deterministic_algorithms(False)
    training, budget = Training(case), parse_bytes(case.budget)
    assert 0.95 * budget <= (peak := peak_of(training.step)) <= budget
    assert tracefit.explain(training.model).peak_bytes == pytest.approx(peak, rel=0.01)
    if phantom.IS_ACTIVE:
        with Work() as work:
            training.step()
        assert work.syncs == 2  # The other is for the loss's value.


@pytest.mark.parametrize("kernel", ["EFFICIENT", pytest.param("CUDNN", marks=pytest.mark.sweep)])
@on_ranks(1, on_gpu=True)
def test_a_padded_batch_keeps_the_least_budget(kernel):
    """It needs tiles and groups of heads, whose kernels copy their operands."""
    torch.use_deterministic_algorithms(False)
    workload = dataclasses.replace(LLAMA_1B, layers=2, vocabulary=8192)
    model = workload.model().to("cuda", torch.bfloat16)
    ids = torch.randint(workload.vocabulary, workload.batch_shape)
    inputs = {name: each.cuda() for name, each in padded({"input_ids": ids, "labels": ids}).items()}

    def jitted_for(budget):
        return jit(model, tracefit.ChunkedLoss(), tracefit.Fit(budget, optimizer=ADAMW))

    def step():
        jitted(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    with only(f"{kernel}_ATTENTION"):
        with pytest.raises(tracefit.TracefitError, match="No plan fits") as refusal:
            jitted_for(1)(**inputs)
        optimizer = ADAMW((jitted := jitted_for(budget := suggested_budget(refusal))).parameters())
        del refusal
        assert 0.9 * budget <= peak_of(step) <= budget
    assert "Groups of heads" in str(tracefit.explain(jitted))


@pytest.mark.phantom
@pytest.mark.sweep
@on_ranks(1, on_gpu=True)
def test_the_phantom_has_an_h100s_peak_and_about_its_time():
    """A real H100 took 356 ms for this eager step, and its allocator's peak was 57.238 GiB."""
    torch.use_deterministic_algorithms(False)
    result = Training(Case(LLAMA_1B, "eager")).measure()
    assert result["peak_gib"] == pytest.approx(57.238, abs=0.01) and result["kernels_ms"] == pytest.approx(
        356, rel=0.05
    )


class Heads(torch.nn.Module):
    """The heads of a 1B student and an 8B teacher, and a divergence between their logits."""

    def __init__(self):
        super().__init__()
        self.own, self.taught = (torch.nn.Linear(x, 128256, False, "cuda", torch.bfloat16) for x in (2048, 4096))

    def forward(self, hidden, teachers):
        own, taught = ((x.float() / 2).log_softmax(-1) for x in (self.own(hidden), self.taught(teachers).detach()))
        return torch.nn.functional.kl_div(own, taught, reduction="batchmean", log_target=True)


@pytest.mark.sweep
@on_ranks(1, on_gpu=True)
def test_distilling_holds_no_logits():
    torch.use_deterministic_algorithms(False)
    (model := Heads()).taught.requires_grad_(False)
    jitted = jit(model, tracefit.ChunkedLoss(), tracefit.Fit())
    hidden, teachers = (torch.zeros(2**14, x, device="cuda", dtype=torch.bfloat16) for x in (2048, 4096))
    before = torch.cuda.memory_allocated() + model.own.weight.nbytes  # With the head's gradient.

    def step():
        model.zero_grad()
        jitted(hidden.detach().requires_grad_(), teachers).backward()

    assert peak_of(step) - before < 1.5 * 2**30
