"""Dry runs against the steps that `make bench-gpu` measured on an H100, which are in docs/gpu.json."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks.gpu import WORKLOADS
from benchmarks.gpu_steps import ADAMW, with_adapters
from tracefit import ChunkedLoss, Fit, plan

STEPS = json.loads((Path(__file__).parents[2] / "docs" / "gpu.json").read_text())["steps"]


def cases(way):
    return [
        pytest.param(row, id=f"{row['workload']} {row['budget'] or ''}", marks=[pytest.mark.sweep] * is_slow)
        for row in STEPS
        if row["way"] == way
        for is_slow in ["1B" not in row["workload"]]
    ]


def assert_predicts(row, **options):
    workload, has_adapters, *_ = WORKLOADS[row["workload"]]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(workload.config())
        model = (with_adapters(model) if has_adapters else model).bfloat16().train()
    ids = torch.zeros(workload.batch_shape, dtype=torch.long)
    report = plan(model, {"input_ids": ids, "labels": ids}, device="h100", optimizer=ADAMW, **options)
    assert report.peak_bytes / 2**30 == pytest.approx(row["peak_gib"], rel=0.03)
    assert 1000 * report._data(False)["estimated_seconds"]["step"] == pytest.approx(row["step_ms"], rel=0.15)


@pytest.mark.parametrize("row", cases("tracefit"))
def test_it_predicts_a_fitted_step(row):
    assert_predicts(row, transforms=[ChunkedLoss(), Fit(row["budget"])])


@pytest.mark.parametrize("row", cases("eager"))
def test_without_fusion_it_predicts_eagers_step(row):
    assert_predicts(row, executors=["torch"])
