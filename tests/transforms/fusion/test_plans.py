"""What the planner makes of fusion on a GPU, as dry runs show it."""

import re

import pytest
import torch

from tests.models import batch, construct
from tests.parity import suggested_budget
from tracefit import ChunkedLoss, Fit, TracefitError, meta_init, plan
from tracefit.executors.rules.base import kind_of
from tracefit.ir import Region, is_view, origin_of, tag_of

ROWS, HIDDEN, INNER, CLASSES = 8192, 512, 2048, 32768
SIZES = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": CLASSES, "num_hidden_layers": 3}


def planned(budget="70GiB", executors=None, name="qwen2", **changes):
    with meta_init():
        model = construct(name, **SIZES | {"attention_dropout": 0, "use_cache": False} | changes).bfloat16().train()
    inputs = batch(name, length=ROWS // 2)
    return plan(model, inputs, transforms=[ChunkedLoss(), Fit(budget)], device="h100", executors=executors)


@pytest.fixture(scope="module")
def roomy():
    return planned()


def test_norms_rotations_and_activations_save_only_their_inputs(roomy):
    saved = [each.tensor for each in roomy._facts.timeline.saved if each.bytes >= 2 * ROWS * HIDDEN]
    assert [each.torch_dtype for each in saved].count(torch.float32) == 1  # The head's gradient.
    assert sum(each.shape[-1] == INNER for each in saved) == 2 * 3
    unfused = planned(executors=["torch"])
    assert roomy._facts.timeline.saved_bytes < 0.6 * unfused._facts.timeline.saved_bytes
    assert "torchcompile" in str(roomy) and "fused" not in str(unfused)


def test_a_block_runs_nothing_but_products_attention_and_regions(roomy):
    timeline = roomy._facts.timeline
    for ops, most in ((timeline.forward_ops, 5), (timeline.backward_ops, 8)):
        own = [op for op in ops if "layers.1" in origin_of(op).module and not is_view(op)]
        assert 0 < sum(bool(tag_of(op, Region)) for op in own) <= most
        others = {op.sym.name for op in own if not tag_of(op, Region)}
        assert {x for x in others if not re.search("mm|attention|deliver|take|sum", x)} == set()


def test_a_tied_embeddings_gradient_is_added_in_place(roomy):
    ops = roomy._facts.timeline.backward_ops
    assert "add_embedding_gradient" in [op.sym.name for op in ops]
    assert torch.ops.aten.embedding_dense_backward not in map(kind_of, ops)


def test_the_loss_takes_what_the_budget_leaves(roomy):
    with pytest.raises(TracefitError, match="No plan fits") as refusal:
        planned(1, vocab_size=8 * CLASSES, num_hidden_layers=1)
    tight = planned(suggested_budget(refusal), vocab_size=8 * CLASSES, num_hidden_layers=1)
    rows = [int(re.search(r"in chunks of (\d+)", str(each))[1]) for each in (roomy, tight)]
    assert rows[0] > rows[1]
    assert "second pass" in str(tight) and "second pass" not in str(roomy)


def test_without_a_budget_it_takes_what_the_device_can_give():
    assert 74 * 2**30 < planned(None, num_hidden_layers=1)._facts.budget < 78 * 2**30
    with pytest.raises(TracefitError, match="On the CPU, name a budget"):
        plan(torch.nn.Linear(4, 4), (torch.ones(4),), transforms=[Fit()], device="cpu")


def test_a_refusal_names_the_cache_that_fills_the_budget():
    for use_cache in (True, False):
        with pytest.raises(TracefitError, match="No plan fits") as refusal:
            planned(1, use_cache=use_cache)
        assert ("use_cache=False" in str(refusal.value)) == use_cache
