"""Triton's kernels and `flex_attention` are ops of the trace. Without a GPU, Triton's interpreter runs the kernels."""

import copy
import functools

import numpy
import pytest
import thunder
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.models import WITHOUT_DROPOUT, batch, block, build, construct
from tests.parity import assert_same, assert_same_step, assert_trains_alike, jit, op_names, pair
from tracefit import Fit, Materialize, Rematerialize, explain, meta_init, plan
from tracefit.integrations.triton import function_of, written_by

triton = pytest.importorskip("triton")
tl, interpreter = triton.language, pytest.importorskip("triton.runtime.interpreter")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.filterwarnings("error:.*eagerly, as one op"), *[pytest.mark.cuda] * (DEVICE == "cuda")]
long_on_the_phantom = pytest.mark.sweep if DEVICE == "cuda" else lambda test: test


@triton.jit
def put(values, target, offsets, count):
    tl.store(target + offsets, values, mask=offsets < count)


@triton.heuristics({"BLOCK": lambda args: 8})
@triton.jit
def product(one, other, result, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(one + offsets, mask=offsets < count) * tl.load(other + offsets, mask=offsets < count)
    put(values.to(one.dtype.element_ty), result, offsets, count)


@triton.jit
def add_rows(source, target, stride, WIDTH: tl.constexpr):
    row = source + tl.program_id(0) * stride
    start = target
    tl.atomic_add(start + tl.arange(0, WIDTH), tl.load(row + tl.arange(0, WIDTH)))


@triton.jit
def inverse_root(x):
    return 1 / tl.sqrt(x)


def with_floats(usual, value):
    if not isinstance(value, float):
        return usual(value)
    return tl.tensor(interpreter.TensorHandle(numpy.array([value], dtype=numpy.float32), tl.float32), tl.float32)


def multiplied(one, other, result):
    product[lambda meta: (triton.cdiv(one.numel(), meta["BLOCK"]),)](one, other, result, one.numel())
    return result


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return multiplied(x, x, torch.empty_like(x))

    @staticmethod
    def backward(ctx, gradient):
        twice = 2 * gradient.contiguous()
        return multiplied(twice, *ctx.saved_tensors, twice)


def on_device(inputs):
    return {name: each.to(DEVICE) for name, each in inputs.items()}


def test_what_a_kernel_writes_to_is_found_through_variables_and_calls():
    assert [
        written_by(function_of(each)) & {"one", "other", "result", "source", "target"} for each in (product, add_rows)
    ] == [{"result"}, {"target"}]


@pytest.mark.parametrize("transform", [Rematerialize(), Fit("256MiB")], ids=["recomputed", "fitted"])
def test_a_kernel_in_a_function(transform):
    eager, jitted = pair(block(lambda self, x: Square.apply(self.linear(x)).sin()).to(DEVICE), transform)
    assert_trains_alike(eager, jitted, [torch.randn(size, 4, device=DEVICE) for size in (3, 5, 9)])
    assert thunder.cache_misses(jitted) == 2
    assert op_names(thunder.last_traces(jitted)[-1]).count("triton_kernel") == 1


def test_a_kernel_writes_to_a_view_of_a_buffer():
    def forward(self, x):
        add_rows[(x.size(0),)](x[:, 2:], self.totals[1], x.stride(0), WIDTH=2)
        return self.linear(x) * self.totals.sum()

    model = block(forward)
    model.blocks[0].register_buffer("totals", torch.ones(2, 2))
    assert_trains_alike(*pair(model.to(DEVICE)), [torch.randn(size, 4, device=DEVICE) for size in (3, 5)])


def test_a_kernel_goes_beyond_the_view_that_it_starts_from():
    def forward(self, x):
        result = torch.zeros_like(x)
        product[(1,)](x[1], x[0], result[1], 8)
        return self.linear(result)

    assert_trains_alike(*pair(block(forward).to(DEVICE)), [torch.randn(3, 4, device=DEVICE)])


@pytest.mark.sweep
@long_on_the_phantom
def test_a_llama_patched_by_liger(monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers")
    from transformers.models.llama import modeling_llama

    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):
        monkeypatch.setattr(modeling_llama, name, getattr(modeling_llama, name))
    if triton.knobs.runtime.interpret:  # It lacks CUDA's functions, and leaves a float argument a Python one.
        monkeypatch.setattr(interpreter, "_implicit_cvt", functools.partial(with_floats, interpreter._implicit_cvt))
        monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", inverse_root)
    eager, model = (build("llama", **WITHOUT_DROPOUT).to(DEVICE) for _ in range(2))
    for each in (eager, model):
        liger.apply_liger_kernel_to_llama(model=each)
    jitted = jit(model, Fit("256MiB"), Rematerialize())
    assert_trains_alike(eager, jitted, [on_device(batch("llama", length, length, 1)) for length in (4, 6)])
    assert op_names(thunder.last_traces(jitted)[-1]).count("triton_kernel") >= 10
    planned = plan(copy.deepcopy(eager).to("meta"), batch("llama", length=6, size=1), transforms=[Fit("256MiB")])
    if DEVICE == "cpu":  # On a GPU, Liger's norms have a buffer for each multiprocessor, which a dry run cannot know.
        assert planned.peak_bytes >= explain(jitted).peak_bytes > 0


def backward_twice(inputs, model):
    (loss := model(**inputs).square().mean()).backward(retain_graph=True)
    loss.backward()
    return loss


@long_on_the_phantom
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_with_a_mask_and_scores_that_hold_tensors():
    def forward(self, x, documents):
        heads, slope = self.linear(x).repeat(1, 4)[None, None], self.linear.bias.detach()[0]
        mask = create_block_mask(lambda b, h, q, k: documents[q] == documents[k], 1, 1, x.size(0), x.size(0), DEVICE)
        return flex_attention(heads, heads, heads, lambda score, b, h, q, k: score + slope * (q - k), mask)

    eager, jitted = pair(block(forward).to(DEVICE), Fit("256MiB"))
    for length in (6, 9, 12):
        inputs = on_device({"x": torch.randn(length, 4), "documents": torch.arange(length) // 4})
        if DEVICE == "cpu":  # torch has no backward pass for it there.
            with torch.no_grad():
                assert_same(jitted(**inputs), eager(**inputs), atol=1e-5)
        else:
            assert_same_step(eager, jitted, functools.partial(backward_twice, inputs), atol=1e-4)
    assert thunder.cache_misses(jitted) == 2


@pytest.mark.sweep
def test_a_llama_with_flex_attention():
    model = build("llama", **WITHOUT_DROPOUT, head_dim=16).to(DEVICE)
    eager, inputs = copy.deepcopy(model), on_device(batch("llama"))
    model.set_attn_implementation("flex_attention")
    jitted = jit(model, Materialize())
    if DEVICE != "cpu":
        assert_trains_alike(eager, jitted, [inputs])
    with torch.no_grad():
        assert_same(jitted(**inputs).logits, eager(**inputs).logits, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "h100"])
def test_a_dry_run_of_flex_attention_computes_nothing(device):
    """The scores of these 131,072 tokens would take 256 GiB for each layer."""
    with meta_init():
        model = construct("llama", **WITHOUT_DROPOUT, head_dim=16, num_key_value_heads=4, use_cache=False)
    ids = torch.zeros(1, 2**17, dtype=torch.long)
    fused = plan(model, {"input_ids": ids, "labels": ids}, device=device).peak_bytes
    model.set_attn_implementation("flex_attention")
    peak = plan(model, {"input_ids": ids, "labels": ids}, device=device).peak_bytes
    assert peak > 2**38 if device == "cpu" else peak == pytest.approx(fused, rel=0.1)
