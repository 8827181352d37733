import pytest
import thunder
import torch

from tests.models import ARCHITECTURES, CAUSAL, WITHOUT_DROPOUT, batch, build
from tests.parity import assert_same_step, assert_trains_alike, backward_on, mostly_in_the_sweep, op_names, pair
from tests.ranks import on_ranks
from tracefit import ChunkedLoss, ContextParallel, explain

TEXT = [name for name in ARCHITECTURES if "input_ids" in batch(name)]


def padded(name, seed=0, length=11):
    inputs = batch(name, seed, length)
    mask = torch.ones_like(inputs["input_ids"])
    mask[0, -length // 2 - 1 :], mask[1, :2] = 0, 0  # The last rank has no label of the first row.
    return inputs | {"attention_mask": mask, "labels": inputs["labels"].masked_fill(mask == 0, -100)}


def packed(name, seed=0, length=11):
    """The second document lies on two ranks."""
    positions = torch.cat([torch.arange(each) for each in (3, length - 5, 2)]).repeat(2, 1)
    labels = (inputs := batch(name, seed, length))["labels"].masked_fill(positions == 0, -100)
    return inputs | {"position_ids": positions, "labels": labels, "use_cache": False}


def batches(name):
    can_pack = ARCHITECTURES[name][0] is CAUSAL and name != "bloom"
    return [padded(name), *[packed(name, 1)] * can_pack]


def whole_ops(jitted):
    return next((line for line in repr(explain(jitted)).splitlines() if "mix tokens" in line), "")


QUICK = "mistral", "mixtral", "bloom"


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.sweep] * (x not in QUICK)) for x in TEXT])
@on_ranks(2)
def test_a_text_model_matches_eager_with_padding_and_packing(name):
    eager, jitted = pair(build(name, **WITHOUT_DROPOUT), ContextParallel())
    assert_trains_alike(eager, jitted, batches(name))
    products = [op for op in thunder.last_traces(jitted)[-1].bound_symbols if op.sym.name in ("aten_mm", "aten_addmm")]
    assert {op.output.shape[0] for op in products} == {2 * (6, 5)[torch.distributed.get_rank()]}


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "resnet"])
@pytest.mark.parametrize("transforms", [(), (ChunkedLoss,)], ids=["plain", "chunked"])
@on_ranks(3, timeout=240)
def test_an_architecture_with_dropout_at_changing_lengths(name, transforms):
    eager, jitted = pair(build(name), ContextParallel(), *(each() for each in transforms if name != "vit"))
    make = padded if name in TEXT else batch
    assert_trains_alike(eager, jitted, [make(name, length, length) for length in (10, 14, 9)])


@pytest.mark.parametrize("heads", mostly_in_the_sweep([2, 3], 2), ids=["gathered keys", "heads"])
@on_ranks(3)
def test_a_llama_on_three_ranks_at_any_length(heads):
    sizes = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": heads, "num_hidden_layers": 1}
    eager, jitted = pair(build("llama", **WITHOUT_DROPOUT, **sizes), ContextParallel())
    assert_trains_alike(eager, jitted, [batch("llama", length, length) for length in (10, 14, 3, 2, 33)])
    assert thunder.cache_misses(jitted) == 2
    names = op_names(trace := thunder.last_traces(jitted)[-1])
    assert names.count("all_to_all") == 4 * (heads == 3) and not whole_ops(jitted)
    made = (each for op in trace.bound_symbols for each in op.flat_proxy_outs if hasattr(each, "sizes"))
    assert all(sum(not isinstance(size, int) for size in each.sizes) < 2 for each in made), "It has made a mask."
    assert_same_step(eager, jitted, backward_on(packed("llama", length=13)))
    made = (each for op in thunder.last_traces(jitted)[-1].bound_symbols for each in op.flat_proxy_outs)
    assert all(getattr(each, "shape", ()).count(13) < 2 for each in made), "It has made the whole mask."
