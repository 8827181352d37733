"""`explain` advises where a plan fits badly, and following the advice removes it."""

import functools
import re

import pytest
import torch

import tracefit
from tests.models import WITHOUT_DROPOUT, construct
from tracefit import FSDP, ChunkedLoss, Fit, Rematerialize

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 16}
FUSED = functools.partial(torch.optim.AdamW, fused=True)
GOOD = {"length": 4096, "transforms": [ChunkedLoss()], "optimizer": FUSED, "device": "h100"}


def report(length, use_cache=False, vocabulary=32000, layers=2, **options):
    with torch.device("meta"):
        sizes = SIZES | WITHOUT_DROPOUT | {"vocab_size": vocabulary, "num_hidden_layers": layers}
        model = construct("llama", **sizes).bfloat16()
    ids = torch.zeros(2, length, dtype=torch.long)
    return str(tracefit.plan(model, {"input_ids": ids, "labels": ids, "use_cache": use_cache}, **options))


def test_a_good_plan_gets_none():
    assert "Advice" not in report(**GOOD)


@pytest.mark.parametrize(
    "advice, changes",
    [
        ("ChunkedLoss\\(\\) computes the loss without", {"transforms": [FSDP()]}),
        ("Fit\\(budget\\), in the place of", {"transforms": [ChunkedLoss(), Rematerialize()], "vocabulary": 1000}),
        ("of the step. Try a larger budget", {"transforms": [ChunkedLoss(), Fit("1.7GiB")], "vocabulary": 1000}),
        ("pass fused=True", {"optimizer": functools.partial(torch.optim.AdamW, foreach=True), "length": 64}),
        ("waits for the host", {"length": 8}),
        ("or fewer ranks", {"length": 8, "ranks": 8, "transforms": [ChunkedLoss(), FSDP()], "device": "rtx4090"}),
        (
            "Pass use_cache=False",
            {"use_cache": True, "length": 16384, "layers": 4, "transforms": [ChunkedLoss(), Rematerialize()]},
        ),
    ],
    ids=["logits", "by hand", "tight", "optimizer", "host", "network", "cache"],
)
def test_a_bad_plan_gets_its_remedy(advice, changes):
    assert re.search(advice, report(**GOOD | changes).partition("Advice:")[2])
