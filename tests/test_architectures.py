import pytest
import thunder

from tests.materialize.loading import assert_equal
from tests.models import ARCHITECTURES, batch, build
from tests.parity import (
    assert_ranks_train_alike,
    assert_trains_alike,
    held_share,
    jit,
    mostly_in_the_sweep,
    op_names,
    pair,
    split_pair,
)
from tests.ranks import on_ranks
from tracefit import FSDP, Materialize, Offload, Rematerialize, full_state_dict, meta_init
from tracefit.ir import Tag


@pytest.mark.parametrize(
    "name", mostly_in_the_sweep(ARCHITECTURES, "llama", "gemma2", "mixtral", "gpt2", "bert", "resnet")
)
def test_rematerialized_training_matches_eager(name):
    eager, jitted = pair(build(name))
    assert_trains_alike(eager, jitted, [batch(name, 0), batch(name, 1), batch(name, 2, length=13, size=3)])
    assert any(Tag.RECOMPUTED in op.tags for op in thunder.last_backward_traces(jitted)[-1].bound_symbols)


@pytest.mark.parametrize("name", mostly_in_the_sweep(ARCHITECTURES, "qwen2", "mixtral", "bart", "vit"))
@on_ranks(2)
def test_built_into_shards_it_equals_eager_and_trains_like_it(name, tmp_path):
    eager = build(name)
    with meta_init():
        model = build(name)
    jitted = jit(model, FSDP(), Materialize(device="cpu"), Rematerialize(), Offload(to=tmp_path))
    assert_equal(full_state_dict(jitted), eager.state_dict())
    size = 128 if name == "resnet" else 52
    assert_ranks_train_alike(eager, lambda step, rank: batch(name, 2 * step + rank, size=size), jitted=jitted)
    assert "reload" in op_names(thunder.last_backward_traces(jitted)[-1])


@pytest.mark.parametrize(
    "name", mostly_in_the_sweep(sorted(set(ARCHITECTURES) - {"resnet"}), "qwen3", "phi3", "falcon", "bert")
)
@on_ranks(2)
def test_tensor_parallel_training_matches_eager(name):
    eager, jitted = split_pair(build(name), batch(name))
    assert held_share(jitted) < 0.6
    assert_trains_alike(eager, jitted, [batch(name, 0), batch(name, 1)])
