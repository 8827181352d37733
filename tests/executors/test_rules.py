"""The ops' rules against an H100's kernels.

`h100_kernels.jsonl` has each distinct aten call in eager steps of twelve models under torch 2.11. A tensor is
[dtype, sizes, strides]. `scratch` is the most bytes that the call had allocated beyond its results, and `us` the least
time between two events around it.
"""

import dataclasses
import itertools
import json
import operator
from pathlib import Path

import numpy
import pytest
import torch

from tracefit.executors.aten import operator_for
from tracefit.executors.attention import as_attention
from tracefit.executors.costs import scratch_bytes, time_of
from tracefit.executors.rules.base import Sizes
from tracefit.executors.rules.device import NAMED
from tracefit.ir import Tensor

ROWS = [json.loads(line) for line in (Path(__file__).parent / "h100_kernels.jsonl").read_text().splitlines()]
H100 = Sizes({}, NAMED["h100"])
LONG = [row for row in ROWS if row["us"] > 1000]
HOST_US = 100  # About what the host adds to a recorded time. It is up to 400.
RATES = {"flops": 67e12, "half_flops": 989e12, "memory_bandwidth": 3.35e12}  # The maker's, where a fit starts.


def op_for(row):
    numbers = itertools.count()

    def value(each):
        if isinstance(each, str):
            return getattr(torch, each.removeprefix("torch.")) if each.startswith("torch.") else each
        if not isinstance(each, list):
            return each
        if len(each) == 3 and isinstance(each[0], str):
            dtype, sizes, strides = each
            return Tensor(f"t{next(numbers)}", sizes, sizes, getattr(torch, dtype), torch.device("cuda", 0), strides)
        return list(map(value, each))

    options = {name: value(each) for name, each in row["kwargs"].items()}
    overload = operator.attrgetter(row["op"])(torch.ops)
    return as_attention(operator_for(overload).bind(value(row["args"]), value(row["results"]), kwargs=options))


def test_no_kernel_took_more_bytes_than_its_rule_gives():
    assert [row for row in ROWS if row["scratch"] > scratch_bytes(op_for(row), H100)] == []


def test_the_rules_for_large_buffers_are_not_far_too_high():
    large = [row for row in ROWS if row["scratch"] > 2**26 and "convolution" not in row["op"]]
    assert len(large) > 10
    assert [row for row in large if scratch_bytes(op_for(row), H100) > 2.1 * row["scratch"]] == []


def microseconds(row, profile=H100.profile):
    return 1e6 * time_of(op_for(row), Sizes({}, profile)).device


def fitted(rows):
    """A profile whose rates come from these rows alone, by least squares on the logarithms of their times."""

    def profile(logs):
        return dataclasses.replace(H100.profile, **dict(zip(RATES, numpy.exp(logs), strict=True)))

    def errors(logs):
        return numpy.log([(microseconds(row, profile(logs)) + HOST_US) / row["us"] for row in rows])

    logs = numpy.log([*RATES.values()])
    for _ in range(4):  # Gauss-Newton. The errors are nearly linear in the logarithms.
        slopes = numpy.stack([errors(logs + step) - errors(logs) for step in 0.01 * numpy.eye(len(logs))], 1) / 0.01
        logs = logs - numpy.linalg.lstsq(slopes, errors(logs), rcond=None)[0]
    return profile(logs)


@pytest.mark.parametrize("model", dict.fromkeys(row["model"] for row in LONG))
def test_rates_that_are_fitted_without_a_model_predict_its_kernels(model):
    held_out, profile = [x for x in LONG if x["model"] == model], fitted([x for x in LONG if x["model"] != model])
    predicted = [microseconds(row, profile) + HOST_US for row in held_out]
    assert sum(predicted) == pytest.approx(sum(row["us"] for row in held_out), rel=0.15)
    assert numpy.median([abs(x / row["us"] - 1) for x, row in zip(predicted, held_out, strict=True)]) < 0.15
    for rate in RATES:  # So the rates that are shipped owe little to any one model.
        assert getattr(H100.profile, rate) == pytest.approx(getattr(profile, rate), rel=0.15)


def test_no_long_kernel_is_much_slower_than_its_rule_says():
    assert len(LONG) > 50
    assert [(row, microseconds(row)) for row in LONG if not 0.7 * row["us"] - 400 < microseconds(row)] == []


def test_no_kernel_is_much_faster_than_its_rule_says():
    assert [(row, microseconds(row)) for row in ROWS if microseconds(row) > 1.4 * row["us"] + 50] == []
