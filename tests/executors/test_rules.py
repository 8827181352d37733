"""The ops' rules against an H100's kernels.

`h100_kernels.jsonl` has each distinct aten call in eager steps of twelve models under torch 2.11. A tensor is
[dtype, sizes, strides]. `scratch` is the most bytes that the call had allocated beyond its results, and `us` the least
time between two events around it.
"""

import itertools
import json
import operator
from pathlib import Path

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


def microseconds(row):
    return 1e6 * time_of(op_for(row), H100).device


def test_long_kernels_take_about_their_rules_time():
    """A recorded time also has the host's, which is up to 0.4 ms."""
    long = [row for row in ROWS if row["us"] > 1000]
    assert len(long) > 50
    assert [(row, microseconds(row)) for row in long if not 0.7 * row["us"] - 400 < microseconds(row)] == []
    assert sum(map(microseconds, long)) == pytest.approx(sum(row["us"] for row in long), rel=0.1)


def test_no_kernel_is_much_faster_than_its_rule_says():
    assert [(row, microseconds(row)) for row in ROWS if microseconds(row) > 1.4 * row["us"] + 50] == []
