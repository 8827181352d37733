"""`param_dtype`, `reduce_dtype` and `gather`."""

import copy
import functools
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.meter import Peak, live_bytes
from tests.models import Apply, batch, build, mlp, odd_shapes
from tests.parity import assert_near, assert_same, backward_on, gradients, jit, op_names, rows
from tests.ranks import on_ranks
from tests.transforms.traffic import collectives_in, input_bytes, last_traces
from tracefit import FSDP, ChunkedLoss, Fit, Float8Gather, Gather, Rematerialize, TracefitError, explain

BF16 = torch.bfloat16


def with_weights(model, change):
    """A copy whose parameters are `change(parameter)`, and whose buffers are as they were."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = change(parameter.data)
    return model


def assert_gradients_of(reference, jitted, batch_for, reduce_dtype=torch.float32, cast=lambda inputs: inputs):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    losses, each_ranks = [], []
    for other in range(ranks):
        reference.zero_grad()
        losses.append(backward_on(cast(batch_for(0, other)))(reference))
        each_ranks.append(gradients(reference))
    expected = {
        name: None if first is None else (sum(each[name].to(reduce_dtype) for each in each_ranks) / ranks).float()
        for name, first in each_ranks[0].items()
    }
    assert_same(backward_on(batch_for(0, rank))(jitted), losses[rank])
    assert_same(gradients(jitted), expected)


def tokens(step, rank):
    return batch("llama", rank)


@pytest.mark.parametrize("reduce_dtype", [None, torch.float32])
@on_ranks(2)
def test_bfloat16_weights_with_a_float32_rotary_buffer(reduce_dtype):
    model = build("llama", num_hidden_layers=1).eval()
    reference = with_weights(model, lambda each: each.to(BF16))
    jitted = jit(model, FSDP(param_dtype=BF16, reduce_dtype=reduce_dtype), Rematerialize())
    assert_gradients_of(reference, jitted, tokens, reduce_dtype or BF16)
    assert {each.dtype for each in (*jitted.parameters(), *jitted.buffers())} == {torch.float32}
    forward, backward = last_traces(jitted)
    assert input_bytes(forward, "all_gather") < 1.02 * sum(each.numel() for each in jitted.parameters())
    assert {op.args[0].torch_dtype for op in collectives_in(backward, "reduce_scatter")} == {reduce_dtype or BF16}


def check_small_models():
    for make, width in ((odd_shapes, 4), (lambda: mlp(1, 400), 400)):
        for reshard in (True, False):
            reference = with_weights(make(), lambda each: each.to(BF16))
            jitted = jit(make(), FSDP(param_dtype=BF16, reduce_dtype=torch.float32, reshard_after_forward=reshard))
            assert_gradients_of(
                reference, jitted, lambda step, rank, n=width: rows(step, rank, n), cast=torch.Tensor.bfloat16
            )


@on_ranks(3)
def test_inputs_are_cast_and_odd_shapes_match():
    check_small_models()


def test_one_process_computes_in_the_same_dtypes():
    check_small_models()


@on_ranks(2)
def test_reduce_dtype_alone():
    assert_gradients_of(odd_shapes(), jit(odd_shapes(), FSDP(reduce_dtype=BF16)), rows, BF16)


def test_float32_buffers_beside_bfloat16_layers():
    def forward(self, x):
        return self.last(self.layer_norm(self.norm(self.linear(x + self.offset)) + self.offset))

    eager = Apply(forward, norm=nn.BatchNorm1d(4), layer_norm=nn.LayerNorm(4), last=nn.Linear(4, 4))
    eager.register_buffer("offset", torch.randn(4))
    jitted, x = jit(copy.deepcopy(eager), FSDP(param_dtype=BF16)), torch.randn(64, 4, requires_grad=True)
    results = [(model(x), torch.autograd.grad(model(x).sum(), x)) for model in (jitted, eager)]
    assert results[0][0].dtype == BF16
    assert_near((results[0], jitted.norm.running_mean), (results[1], eager.norm.running_mean), 0.03)


def test_a_product_without_a_weight_keeps_a_buffers_precision():
    model = Apply(lambda self, t: torch.einsum("i,j->ij", t, self.speeds) + t[:, None] @ self.speeds[None])
    model.register_buffer("speeds", torch.rand(4))
    assert_same(jit(model, FSDP(param_dtype=BF16))(torch.arange(9.0)), model(torch.arange(9.0)))


def test_what_param_dtype_cannot_do_is_refused():
    for forward in (lambda self, x: x[0].add_(1), lambda self, x: x.append(1)):
        with pytest.raises(TracefitError, match="writes to an argument"):
            jit(Apply(forward), FSDP(param_dtype=BF16))([rows()])
    with pytest.raises(TracefitError, match="With param_dtype"):
        jit(Apply(lambda self, x: self.lstm(x.float()), lstm=nn.LSTM(4, 4)), FSDP(param_dtype=BF16))(rows())


def test_a_table_from_the_trial_is_refused():
    class Lazy(Gather):
        table = functools.cache(lambda self: torch.ones(8))

        def encode(self, shard):
            return shard * self.table()

        def decode(self, pieces, dtype):
            return pieces[0]

    with pytest.raises(TracefitError, match="Make tables in __init__"):
        jit(nn.Linear(8, 8), FSDP(gather=Lazy()))(rows(width=8))


def as_float8(weight):
    if weight.dim() < 2 or not weight.numel():
        return weight
    scale = (weight.abs().amax(1, keepdim=True) / 448).clamp(min=1e-30)
    return (weight / scale).to(torch.float8_e4m3fn).float() * scale


@on_ranks(2)
def test_float8_sends_about_a_quarter_and_matches_a_quantised_eager_model():
    model = build("llama", num_hidden_layers=1, hidden_size=128, intermediate_size=160).eval()
    reference, shard_bytes = with_weights(model, as_float8), sum(each.nbytes for each in model.parameters()) / 2
    jitted = jit(model, FSDP(gather=Float8Gather()))
    assert_gradients_of(reference, jitted, tokens)
    for trace in last_traces(jitted):
        assert input_bytes(trace, "all_gather") <= 0.27 * shard_bytes
        assert {"encode", "decode"} < set(op_names(trace))


def documented_gather():
    page = (Path(__file__).parents[2] / "docs" / "fsdp.md").read_text()
    exec(re.search(r"```python\n(import[^`]*class Int8Gather[^`]*)```", page)[1], scope := {})
    return scope["Int8Gather"]()


def as_int8(weight):
    if weight.dim() != 2 or not weight.numel():
        return weight
    scale = weight.abs().amax(1, keepdim=True) / 127
    return (weight / scale).round() * scale


def check_gathers():
    for gather, quantised in ((Float8Gather(), as_float8), (documented_gather(), as_int8)):
        reference = with_weights(odd_shapes(), quantised)
        for others in ([], [Fit("1MiB")], [Rematerialize("*")]):
            jitted = jit(odd_shapes(), FSDP(gather=gather, reshard_after_forward=not others), *others)
            assert_gradients_of(reference, jitted, rows)
        jitted = jit(odd_shapes(), FSDP(gather=gather, param_dtype=BF16, reduce_dtype=torch.float32))
        assert_gradients_of(reference.to(BF16), jitted, rows, cast=torch.Tensor.bfloat16)


@on_ranks(3)
def test_custom_gathers_with_padding():
    check_gathers()


def test_custom_gathers_in_one_process():
    check_gathers()


@on_ranks(2)
def test_fit_counts_casts_and_decoding():
    inputs, others = batch("llama", length=32), live_bytes()
    model = build("llama", hidden_size=256, intermediate_size=400, use_cache=False)
    jitted = jit(model, FSDP(gather=Float8Gather("*.mlp.*"), param_dtype=BF16), ChunkedLoss(), Fit("6MiB"))
    backward_on(inputs)(jitted)
    jitted.zero_grad()
    with Peak() as peak:
        backward_on(inputs)(jitted)
    assert peak.bytes - others <= explain(jitted).peak_bytes <= 1.1 * (peak.bytes - others)


BAD = {
    "encode must not draw": (lambda shard: [shard + torch.rand_like(shard)], lambda pieces: pieces[0]),
    "encode must not write": (lambda shard: [shard.mul_(2)], lambda pieces: pieces[0]),
    "encode must run on fake tensors": (lambda shard: [shard / float(shard.max())], lambda pieces: pieces[0]),
    "encode must return one or more": (lambda shard: [shard, 1.0], lambda pieces: pieces[0]),
    r"decode must return a tensor of the shape \[16, 8\]": (lambda shard: [shard], lambda pieces: pieces[0].T),
}


@pytest.mark.parametrize("message", BAD)
def test_a_faulty_gather_is_refused_by_jit(message):
    class Faulty(Gather):
        encode = staticmethod(BAD[message][0])

        def decode(self, pieces, dtype):
            return BAD[message][1](pieces)

    with pytest.raises(TracefitError, match=f"Faulty.{message}"):
        jit(mlp(), FSDP(gather=Faulty()))
