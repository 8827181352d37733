"""Under `Fit`, attention makes neither its mask nor its scores, and gives eager's results."""

import sys

import pytest
import thunder
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.parity import assert_same_step, backward_on, pair
from tests.transforms.attention.programs import (
    ATTENTIONS,
    MASKS,
    PADDINGS,
    attending,
    drops_all_masks,
    pairs,
    remarks,
    tokens,
)
from tests.transforms.test_chunked_loss import Reversed
from tracefit import Fit
from tracefit.executors.rules.attention import SMALL_MASK


def check(attention, masks, seed=0, padding="both", key_heads=2, lengths=(40,)):
    eager, jitted = pair(attending(attention, masks, key_heads), Fit("1GiB"))
    for length in lengths:
        assert_same_step(eager, jitted, backward_on(tokens(seed + length, length, padding)))
    return jitted


@pytest.fixture
def in_blocks(monkeypatch):
    monkeypatch.setitem(SMALL_MASK, "cpu", 1)


@pytest.mark.parametrize("name", MASKS)
def test_each_kind_of_mask(name, in_blocks):
    assert drops_all_masks(check(ATTENTIONS["fused"], [MASKS[name], MASKS["window"]]))


@pytest.mark.parametrize("name", ATTENTIONS)
def test_each_way_to_write_attention_at_lengths_that_change(name, in_blocks):
    masks = [MASKS[each] for each in ("causal", "documents", "padded keys")]
    jitted = check(ATTENTIONS[name], masks, lengths=(20, 45, 150, 33))
    assert drops_all_masks(jitted) and thunder.cache_misses(jitted) == 2
    traces = thunder.last_traces(jitted)[-1], thunder.last_backward_traces(jitted)[-1]
    made = [getattr(x, "sizes", ()) for trace in traces for op in trace.bound_symbols for x in op.flat_proxy_outs]
    assert not any(len(each) > 2 and not isinstance(each[-1], int) and each[-1] == each[-2] for each in made)


@settings(max_examples=30)
@given(
    st.sampled_from([*ATTENTIONS]),
    st.lists(st.sampled_from([*MASKS]), min_size=1, max_size=3),
    st.integers(0, 99),
    st.sampled_from(PADDINGS),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([1, 2**16]),
)
def test_any_combination(attention, names, seed, padding, key_heads, small):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SMALL_MASK, "cpu", small)
        masks = [MASKS[each] for each in (*names, "window")]
        assert drops_all_masks(check(ATTENTIONS[attention], masks, seed, padding, key_heads))


def written_out(before=lambda x: x, after=lambda x: x):
    def attention(self, query, key, value, mask):
        return after(before(query @ key.mT).masked_fill(~mask, -torch.inf).softmax(-1)) @ value

    return attention


def hooked(tensor):
    tensor.register_hook(lambda gradient: 2 * gradient)
    return tensor


def with_penalty(self, query, key, value, mask):
    weights = (query @ key.mT).masked_fill(~mask, -torch.inf).softmax(-1)
    return weights @ value + weights.square().mean()


KEPT = {
    "a hook on the scores": (written_out(before=hooked), "a hook, a custom function"),
    "a hook on the weights": (written_out(after=hooked), "a hook, a custom function"),
    "a reversed gradient": (written_out(after=Reversed.apply), "a hook, a custom function"),
    "half a gradient": (written_out(before=lambda x: x * 0.5 + x.detach() * 0.5), "go through add"),
    "dropout": (written_out(after=lambda x: F.dropout(x, 0.2)), "dropout"),
    "a penalty": (with_penalty, "uses them for something else"),
    "a negative scale": (written_out(before=lambda x: x * -1.0), "positive number"),
    "squared scores": (written_out(before=torch.square), "go through pow"),
    "a soft mask": (lambda self, q, k, v, x: F.scaled_dot_product_attention(q, k, v, x * -3.0), "other numbers"),
    "a mask from the data": (
        lambda self, q, k, v, x: F.scaled_dot_product_attention(q, k, v, x | (k[:, :1, None, :, 0] > 0)),
        "integer arguments",
    ),
}


@pytest.mark.parametrize("name", KEPT)
def test_what_is_not_proven_stays_and_explain_says_why(name):
    attention, reason = KEPT[name]
    (remark,) = remarks(check(attention, [MASKS["causal"]], key_heads=4))
    assert not remark.startswith("No") and reason in remark


@pytest.mark.parametrize("frozen", [["query"], ["key", "value"], ["query", "key"], ["query", "key", "value"]])
def test_some_projections_are_frozen(frozen):
    model = attending(ATTENTIONS["sinks"], [MASKS["causal"]])
    for name in frozen:
        getattr(model.blocks[0], name).requires_grad_(False)
    eager, jitted = pair(model, Fit("1GiB"))
    assert_same_step(eager, jitted, backward_on(tokens(0, 20)))
    assert drops_all_masks(jitted)


@pytest.mark.parametrize(
    "mask",
    [
        lambda places, *_: (places[:, None] - places).abs() <= sys.maxsize,
        lambda places, *_: ((places + 250).byte() != -1) & (places[:, None] >= places),
        lambda places, *_: torch.gt(*pairs(places.where(places % 3 > 0, sys.maxsize))),
    ],
    ids=["no window", "wrapped", "sentinel"],
)
def test_integers_at_the_ends_of_their_range(mask):
    assert remarks(check(ATTENTIONS["fused"], [mask, MASKS["window"]]))


def test_one_attentions_result_is_the_next_ones_key():
    def twice(self, query, key, value, mask):
        return written_out()(self, query, written_out()(self, query, key, value, mask), value, mask)

    assert drops_all_masks(check(twice, [MASKS["causal"]], key_heads=4))


def test_detached_scores_give_the_queries_no_gradient():
    assert drops_all_masks(check(written_out(before=torch.detach), [MASKS["causal"]], key_heads=4))


def test_a_query_without_keys_gets_eagers_nan():
    eager, jitted = pair(attending(written_out(), [MASKS["causal"], MASKS["padded keys"]], 4), Fit("1GiB"))
    results = [model(**tokens(0, 20, "left")) for model in (jitted, eager)]
    torch.testing.assert_close(*results, equal_nan=True)
    assert results[0].isnan().any() and drops_all_masks(jitted)
