"""Buckets, prefetching and hybrid sharding."""

import functools

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import tracefit
from benchmarks.meter import Peak
from tests.models import batch, build, mlp, odd_shapes
from tests.parity import assert_ranks_train_alike, assert_same, backward_on, jit, op_names, rows
from tests.ranks import on_ranks
from tests.transforms.traffic import collectives_in, last_traces, most_gathered_bytes
from tracefit import FSDP, Fit, Materialize, Rematerialize, explain, full_state_dict
from tracefit.executors import buckets
from tracefit.mesh.shards import rows_by_rank


@given(st.integers(1, 4), st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=3), min_size=1, max_size=4))
def test_a_bucket_deals_rows_as_dtensor_does(ranks, shapes):
    shapes = [shape for shape in shapes if all(rows_by_rank(shape[0], ranks))] or [[ranks]]
    dtypes = [torch.bfloat16, torch.float64, torch.int8, torch.float32][: len(shapes)]
    wholes = [
        (50 * torch.rand(shape[::-1]).permute(*range(len(shape))[::-1])).to(x)
        for shape, x in zip(shapes, dtypes, strict=True)
    ]
    by_rank = [buckets.Bucket("", shapes, dtypes, rank, ranks) for rank in range(ranks)]
    shards = [[each.chunk(ranks)[rank] for each in wholes] for rank in range(ranks)]
    gathered = torch.cat(list(map(buckets.pack_shards.function, shards, by_rank)))
    assert_same(buckets.unpack_weights.function(gathered, by_rank[0]), wholes)
    packed = buckets.pack_gradients.function(wholes, torch.float64, by_rank[0])
    assert_same(list(map(buckets.unpack_gradients.function, packed.split(1), by_rank)), shards)


@pytest.mark.sweep
@pytest.mark.parametrize("width", [16, 320])
@on_ranks(2)
def test_the_gathered_bytes_do_not_grow_with_depth(width):
    seen = []
    for blocks in (4, 16):
        jitted, x = jit(mlp(blocks, width), FSDP()), rows(width=width)
        backward_on(x)(jitted)
        with torch.no_grad():
            traces = last_traces(jitted)
            jitted(x)
            with Peak() as peak:
                jitted(x)
        seen.append([*map(most_gathered_bytes, traces), peak.bytes - peak.start])
        del jitted
    assert seen[0] == seen[1]


@on_ranks(2)
def test_small_weights_share_collectives_that_run_beside_the_products():
    jitted = jit(mlp(3), FSDP())
    backward_on(rows(width=8))(jitted)
    forward, backward = last_traces(jitted)
    assert len(collectives_in(forward, "all_gather")) == len(collectives_in(backward, "reduce_scatter")) == 3
    names = op_names(forward)
    assert names[: names.index("aten_addmm")].count("all_gather") == 2
    names = op_names(backward)
    assert "aten_mm" in names[names.index("reduce_scatter") : names.index("unpack_gradients")]


def hybrid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))


def assert_replicas_are_equal(jitted, mesh):
    for parameter in jitted.parameters():
        copies = [torch.empty_like(parameter.to_local()) for _ in range(2)]
        dist.all_gather(copies, parameter.to_local().detach(), mesh.get_group("replicate"))
        assert torch.equal(*copies)


@pytest.mark.sweep
@on_ranks(4)
def test_two_by_two_matches_eager_and_the_replicas_stay_equal():
    mesh = hybrid()
    jitted = assert_ranks_train_alike(
        build("llama", num_hidden_layers=1),
        lambda step, rank: batch("llama", 4 * step + rank),
        FSDP(mesh),
        Rematerialize(),
    )
    assert jitted.lm_head.weight.to_local().shape[0] == (49, 48)[mesh.get_local_rank("shard")]
    assert_replicas_are_equal(jitted, mesh)
    assert_replicas_are_equal(assert_ranks_train_alike(odd_shapes(), rows, FSDP(mesh)), mesh)

    jitted = assert_ranks_train_alike(mlp(2, 320), functools.partial(rows, width=320), FSDP(mesh), Fit("7MiB"))
    jitted.zero_grad()
    with Peak() as peak:
        backward_on(rows(width=320))(jitted)
    assert (
        peak.bytes - peak.start + sum(each.to_local().nbytes for each in jitted.parameters())
        <= explain(jitted).peak_bytes
    )


@on_ranks(4)
def test_a_hybrid_checkpoint_resumes_on_another_mesh(tmp_path):
    with tracefit.meta_init():
        model = odd_shapes()
    models = [jit(model, FSDP(hybrid()), Materialize()), jit(odd_shapes(), FSDP(init_device_mesh("cpu", (4, 1))))]
    assert_same(full_state_dict(models[0]), odd_shapes().state_dict())
    optimizers = [torch.optim.AdamW(each.parameters()) for each in models]
    backward_on(rows(0, dist.get_rank()))(models[0])
    optimizers[0].step()
    tracefit.save(tmp_path, models[0], optimizers[0])
    tracefit.load(tmp_path, models[1], optimizers[1])
    for each, optimizer in zip(models, optimizers, strict=True):
        optimizer.zero_grad()
        backward_on(rows(1, dist.get_rank()))(each)
        optimizer.step()
    assert_same(*map(full_state_dict, models))


@on_ranks(2)
def test_a_mesh_in_descending_order_trains_but_is_not_saved(tmp_path):
    jitted = assert_ranks_train_alike(mlp(), functools.partial(rows, width=8), FSDP(DeviceMesh("cpu", [1, 0])))
    with pytest.raises(tracefit.TracefitError, match="Let its ranks ascend"):
        tracefit.save(tmp_path, jitted)
