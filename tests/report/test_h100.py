"""Dry runs against steps that eager PyTorch and its peers took on an H100."""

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
        model = (with_adapters(model) if has_adapters else model).bfloat16().train()
    ids = torch.zeros(workload.batch_shape, dtype=torch.long)
    report = plan(model, {"input_ids": ids, "labels": ids}, device="h100", optimizer=ADAMW, **options)
    return report.peak_bytes / 2**30, 1000 * report._data(False)["estimated_seconds"]["step"]


@pytest.mark.parametrize("workload, gib, ms", [(LLAMA_135M, 5.917, 102.1), (LLAMA_1B, 57.238, 355.5)])
def test_without_fusion_it_predicts_eagers_step(workload, gib, ms):
    assert estimate(workload, executors=["torch"]) == (pytest.approx(gib, rel=0.03), pytest.approx(ms, rel=0.15))


@pytest.mark.parametrize(
    "workload, has_adapters, gib, ms",
    [
        pytest.param(LLAMA_1B, False, 26.3, 0.95 * 271.4, id="1B, Liger"),
        pytest.param(LLAMA_1B, False, 10.7, 0.95 * 319.2, id="1B, checkpointed Liger"),
        pytest.param(LLAMA_8B, False, 60.5, 0.90 * 965.4, id="8B, checkpointed Liger", marks=slow),
        pytest.param(LLAMA_8B, False, 70, 0.85 * 965.4, id="8B, roomy", marks=slow),
        pytest.param(LLAMA_8B, True, 49.8, 0.97 * 659.3, id="8B LoRA, Liger", marks=slow),
        pytest.param(LLAMA_135M, False, 3.2, 63.2, id="135M, torch.compile", marks=slow),
    ],
)
def test_a_plan_at_a_peers_peak_has_less_work(workload, has_adapters, gib, ms):
    peak, step = estimate(workload, has_adapters, transforms=[ChunkedLoss(), Fit(f"{gib}GiB")])
    assert peak <= gib and step <= ms


@slow
def test_updates_in_backward_at_the_hand_tuned_peak():
    peak, step = estimate(LLAMA_8B, transforms=[ChunkedLoss(), Fit("48.3GiB")], in_backward=True)
    assert peak <= 48.3 and step <= 966


@slow
def test_a_long_sequence_with_adapters_below_the_hand_tuned_peak():
    transforms = [ChunkedLoss(), Fit("21GiB", offload_to="cpu")]
    peak, step = estimate(replace(LLAMA_8B, batch_shape=(1, 2**16)), True, transforms=transforms, attach=True)
    assert peak <= 21 and step <= 17035


def test_copies_that_computing_hides_take_the_place_of_recomputation():
    fits = Fit("8GiB"), Fit("8GiB", offload_to="cpu")
    recomputed, offloaded = (estimate(replace(LLAMA_1B, layers=8), transforms=[ChunkedLoss(), x]) for x in fits)
    assert offloaded[0] <= 8 and offloaded[1] < recomputed[1]


def test_a_custom_gather_is_tried_out_without_a_gpu():
    plain, narrow = (estimate(TINY, ranks=2, transforms=[FSDP(gather=x)]) for x in (None, Float8Gather()))
    assert narrow[0] == pytest.approx(plain[0], rel=0.05)
