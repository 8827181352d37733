"""Adapters on experts give eager's numbers without a merged stack or its gradient."""

import pytest
import thunder
import torch

from tests.models import batch
from tests.parity import assert_as_close_to_float32, assert_same_step, assert_trains_alike, backward_on, jit, pair
from tests.transforms.experts.models import adapted, lora, mixture
from tracefit import ChunkedLoss, Fit, Rematerialize
from tracefit.ir import Tag, ops_of


def made_stacks(jitted, passes=(thunder.last_traces, thunder.last_backward_traces)):
    """The ops of the last step that make a tensor of the size of a stack of experts."""
    least = min(each.numel() for name, each in jitted.named_parameters() if each.dim() == 3)
    ops = (op for traces in passes for op in ops_of(traces(jitted)[-1]))
    computing = (op for op in ops if Tag.VIEW not in op.tags and op.sym.name != "take")
    return [
        op.sym.name
        for op in computing
        for each in op.flat_proxy_outs
        if getattr(each, "ndim", 0) == 3 and each.shape[0] == 4 and each.numel >= least
    ]


@pytest.mark.parametrize("name, rank", [("qwen3_moe", 4), ("gpt_oss", 1)])
def test_they_match_eager_and_are_never_merged(name, rank):
    eager, jitted = pair(adapted(mixture(name), rank), ChunkedLoss(), Fit("1GiB"))
    assert_trains_alike(eager, jitted, [batch("llama", seed, 10 + seed) for seed in range(2)])
    assert made_stacks(jitted) == []


def test_two_active_adapters_are_not_merged_either():
    model = adapted(mixture("olmoe", num_hidden_layers=1))
    model.add_adapter("other", lora(2))
    model.base_model.set_adapter(["default", "other"])
    eager, jitted = pair(model, Rematerialize())
    assert_same_step(eager, jitted, backward_on(batch("llama")))
    assert made_stacks(jitted, [thunder.last_traces]) == []


def test_a_stack_that_is_trained_beside_its_adapter_gets_its_gradient():
    eager, jitted = pair(adapted(mixture(num_hidden_layers=1)).requires_grad_(), Rematerialize())
    assert_same_step(eager, jitted, backward_on(batch("llama")))
    assert len(made_stacks(jitted)) == 2


def test_bfloat16_is_no_further_from_float32_than_eager():
    model = adapted(mixture(num_hidden_layers=1, num_experts_per_tok=4), 8)
    jitted = assert_as_close_to_float32(model, lambda each: jit(each, Fit("1GiB")), batch("llama"))
    assert made_stacks(jitted) == [] and next(jitted.parameters()).dtype is torch.bfloat16
