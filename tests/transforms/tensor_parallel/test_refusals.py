import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from tests.models import Apply, batch, build, mlp
from tests.parity import assert_same, jit, rows, split_pair
from tests.ranks import on_ranks
from tracefit import FSDP, ChunkedLoss, TensorParallel, TracefitError
from tracefit.executors.loss.cross_entropy import CrossEntropy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": 2}, "must be a DeviceMesh"),
        ({"example_inputs": torch.ones(2)}, r"write `\(x,\)`"),
        ({"plan": {"*": "colwise"}}, '"column", "row" or "replicate"'),
        ({"plan": ["*"]}, "maps globs"),
    ],
)
def test_a_bad_request(options, message):
    with pytest.raises(TracefitError, match=message):
        TensorParallel(**options)


@on_ranks(2)
def test_a_split_that_cannot_be_made_leaves_the_model_as_it_was():
    llama, image = build("llama", num_key_value_heads=1, num_hidden_layers=1), batch("resnet")
    cases = [
        (
            llama,
            [TensorParallel(plan={"*.k_proj": "column"})],
            r"split a head of model.layers.0.self_attn.k_proj.weight",
        ),
        (llama, [TensorParallel(plan={"q_proj": "column"})], r"'q_proj' matches no.*model.layers.0.self_attn.q_proj"),
        (llama, [TensorParallel(plan={"model.norm": "row"})], "selects no matrix"),
        (llama, [TensorParallel(plan={"*": "replicate"})], "nothing to split"),
        (llama, [TensorParallel(), FSDP()], "overlap in the ranks 0, 1"),
        (llama, [TensorParallel(plan={"*.mlp": "replicate"} if dist.get_rank() else None)], "differ.*gate_proj"),
        (build("resnet"), [TensorParallel(example_inputs=image)], "nothing to split.*convolution.weight stays whole"),
        (build("resnet"), [TensorParallel(example_inputs=image, plan={"*.convolution": "row"})], "never multiply"),
        (build("vit"), [TensorParallel()], "cannot trace the model's dummy_inputs"),
        (mlp(), [TensorParallel()], "has no dummy_inputs"),
        (nn.Linear(4, 1), [TensorParallel(example_inputs=(rows(),), plan={"*": "column"})], "weight, but its 1 feat"),
    ]
    for model, transforms, message in cases:
        with pytest.raises(TracefitError, match=message):
            jit(model, *transforms)
        assert all(type(each) is nn.Parameter for each in model.parameters())
    with pytest.raises(TracefitError, match="has 2 dimensions"):
        TensorParallel(init_device_mesh("cpu", (1, 2)))


@on_ranks(2)
def test_ranks_with_different_batches_or_losses():
    rank, same = dist.get_rank(), batch("llama")
    jitted = jit(build("llama", num_hidden_layers=1), TensorParallel())
    cases = [
        (batch("llama", rank), "input_ids of the shape"),
        (same | {"labels": same["labels"].roll(rank, 1)}, "labels of the shape"),
        (same | {"num_items_in_batch": 5 + rank}, "num_items_in_batch.*=6"),
    ]
    for inputs, message in cases:
        with pytest.raises(TracefitError, match=f"{message}.*give them the same batch"):
            jitted(**inputs)
    with pytest.raises(TracefitError, match="a gradient for output"):
        jitted(**same).logits[rank].sum().backward()
    assert all(each.grad is None for each in jitted.parameters())

    large = torch.zeros(2**16, 8)
    jitted = split_pair(mlp(), large)[1]
    with pytest.raises(TracefitError, match=r"args\[0\] of the shape"):
        jitted(large.index_fill(0, torch.tensor(100 * rank), 1))


@on_ranks(2)
def test_ranks_whose_code_reads_different_numbers():
    for scale in (1.0, 1, numpy.ones(4, "float32"), torch.tensor(1.0)):
        model = Apply(
            lambda self, x: self.linear(x * (torch.tensor(self.scale) if numpy.ndim(self.scale) else self.scale)),
            scale=scale,
        )
        jitted = split_pair(model, rows())[1]
        jitted(rows())
        model.scale = scale * (1 + dist.get_rank())
        with pytest.raises(TracefitError, match=r"(the number|a constant).* in the model|self.scale of the shape"):
            jitted(rows())


@on_ranks(2)
def test_a_rank_that_fails_inside_a_trace_at_symbolic_sizes():
    jitted = jit(build("gpt2", num_hidden_layers=1).eval(), TensorParallel(), ChunkedLoss())
    for length in (5, 6):
        jitted(**batch("gpt2", length=length))
    inputs = batch("gpt2", length=40)
    expected = jitted(**inputs).loss
    for owner, name, calls in [(torch, "embedding", 0), (CrossEntropy, "compute", 2)]:
        original, counted = getattr(owner, name), iter(range(calls))

        def failing(*args, original=original, counted=counted):
            if dist.get_rank() and next(counted, None) is None:
                raise MemoryError("no room")
            return original(*args)

        with pytest.MonkeyPatch.context() as patch, pytest.raises((TracefitError, MemoryError), match="no room"):
            patch.setattr(owner, name, failing)
            jitted(**inputs)
        assert_same(jitted(**inputs).loss, expected)


@on_ranks(2)
def test_a_buffer_that_has_changed_on_one_rank():
    model = Apply(lambda self, x: self.inner(x * self.scale), inner=mlp(1, 4), scale=nn.Buffer(torch.ones(4)))
    eager, jitted = split_pair(model, rows())
    assert_same(jitted(rows()), eager(rows()))
    jitted.scale.data.fill_(1 + dist.get_rank())
    with pytest.raises(TracefitError, match=r"self\.scale with the checksum"):
        jitted(rows())
