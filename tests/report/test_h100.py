"""Dry runs for an H100: against the steps that eager PyTorch took on one, and within tight budgets."""

from dataclasses import replace

import pytest
import torch
import transformers

from benchmarks.gpu_steps import ADAMW, with_adapters
from benchmarks.workloads import LLAMA_1B, LLAMA_8B, LLAMA_135M, TINY
from tracefit import FSDP, ChunkedLoss, Fit, Float8Gather, plan

slow = pytest.mark.sweep


def estimate(workload, has_adapters=False, **options):
    """The peak in GiB, and the step in milliseconds."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(workload.config())
        model = (with_adapters(model, False) if has_adapters else model).bfloat16().train()
    ids = torch.zeros(workload.batch_shape, dtype=torch.long)
    report = plan(model, {"input_ids": ids, "labels": ids}, device="h100", optimizer=ADAMW, **options)
    return report.peak_bytes / 2**30, 1000 * report._data(False)["estimated_seconds"]["step"]


@pytest.mark.sweep
@pytest.mark.parametrize("workload, gib, ms", [(LLAMA_135M, 5.917, 102.1), (LLAMA_1B, 57.238, 355.5)])
def test_without_fusion_it_predicts_eagers_step(workload, gib, ms):
    """No kernel of the 135M model is among the recordings that the rules were fitted to."""
    assert estimate(workload, executors=["torch"]) == (pytest.approx(gib, rel=0.03), pytest.approx(ms, rel=0.15))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "workload, has_adapters, gib",
    [
        pytest.param(LLAMA_1B, False, 10.7, id="1B"),
        pytest.param(LLAMA_8B, False, 60.5, id="8B", marks=slow),
        pytest.param(LLAMA_8B, True, 20, id="8B LoRA", marks=slow),
    ],
)
def test_a_tight_budget_is_kept_for_less_than_a_second_forward_pass(workload, has_adapters, gib):
    """Both times are our own estimates. The forward pass is a third of a step, or half with frozen weights."""
    tight, ample = (estimate(workload, has_adapters, transforms=[ChunkedLoss(), Fit(f"{x}GiB")]) for x in (gib, 74))
    assert tight[0] <= gib < ample[0] and ample[1] < tight[1] < (1.5 if has_adapters else 1.33) * ample[1]


@slow
def test_updates_in_backward_need_no_memory_for_all_gradients():
    assert estimate(LLAMA_8B, transforms=[ChunkedLoss(), Fit("48.3GiB")], in_backward=True)[0] <= 48.3


@slow
def test_a_long_sequence_with_adapters_fits_a_small_card():
    transforms = [ChunkedLoss(), Fit("21GiB", offload_to="cpu")]
    assert estimate(replace(LLAMA_8B, batch_shape=(1, 2**16)), True, transforms=transforms, attach=True)[0] <= 21


@pytest.mark.sweep
def test_copies_that_computing_hides_take_the_place_of_recomputation():
    fits = Fit("8GiB"), Fit("8GiB", offload_to="cpu")
    recomputed, offloaded = (estimate(replace(LLAMA_1B, layers=8), transforms=[ChunkedLoss(), x]) for x in fits)
    assert offloaded[0] <= 8 and offloaded[1] < recomputed[1]


def test_a_custom_gather_is_tried_out_without_a_gpu():
    plain, narrow = (estimate(TINY, ranks=2, transforms=[FSDP(gather=x)]) for x in (None, Float8Gather()))
    assert narrow[0] == pytest.approx(plain[0], rel=0.05)
