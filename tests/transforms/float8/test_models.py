"""Whole models in float8, beside the other transforms."""

import copy
import functools

import peft
import pytest
import thunder
import torch
import torch.distributed as dist

import tracefit
from tests.models import batch, build, mlp
from tests.parity import (
    assert_near,
    assert_same_step,
    backward_on,
    gradients,
    jit,
    mostly_in_the_sweep,
    on_every_rank,
    op_names,
)
from tests.planner.test_fit import measured, smallest_budget
from tests.ranks import on_ranks
from tests.transforms.float8.reference import SCALINGS, float8_pair, swapped
from tracefit import (
    FSDP,
    ChunkedLoss,
    ContextParallel,
    Fit,
    Float8Gather,
    Float8Matmul,
    Offload,
    Quantize,
    Rematerialize,
    TensorParallel,
    TracefitError,
    explain,
    full_state_dict,
)
from tracefit.ir import Payload, tag_of

both = pytest.mark.parametrize("scaling", SCALINGS)
SIZES = {"hidden_size": 64, "intermediate_size": 160, "attention_dropout": 0.0}
# A last bit that differs before a cast may round a value the other way, and that spreads. Other scales round all anew.
SAME_SCALES, OTHER_SCALES = 0.05, 0.2


def llama(**changes):
    return build("llama", **SIZES | {"attention_bias": False} | changes)


def count(name, jitted, traces=thunder.last_traces):
    return op_names(traces(jitted)[-1]).count(name)


@both
def test_each_tensor_is_cast_once_and_saved_in_float8(scaling):
    eager, jitted = float8_pair(llama(), scaling)
    assert_same_step(eager, jitted, backward_on(inputs := batch("llama", length=21)), share=SAME_SCALES)
    assert (count("scaled_mm", jitted), count("to_float8", jitted)) == (2 * 7, 2 * (7 + 4))
    assert count("scaled_mm", jitted, thunder.last_backward_traces) == 2 * 7 * 2
    saved = thunder.last_traces(jitted)[-1].bound_symbols[-1].args[0][1]
    assert [x.shape[0] for x in saved if getattr(x, "torch_dtype", None) is torch.float8_e4m3fn] == [42] * 2 * 4

    (plain := jit(llama(), Fit("1GiB")))(**inputs)
    assert explain(jitted)._facts.timeline.saved_bytes < 0.9 * explain(plain)._facts.timeline.saved_bytes
    assert "model.layers.[0-1].mlp.up_proj" in (text := str(explain(jitted))) and "the blocks: lm_head." in text


@pytest.mark.parametrize("name", mostly_in_the_sweep(["gpt2", "phi3", "gpt_neox", "t5"], "gpt2"))
def test_other_architectures(name):
    eager, jitted = float8_pair(build(name, hidden_size=64), "rowwise", Rematerialize())
    assert_same_step(eager, jitted, backward_on(batch(name)), share=SAME_SCALES)


def test_under_the_models_own_checkpoints():
    (model := llama(use_cache=False)).gradient_checkpointing_enable()
    assert_same_step(*float8_pair(model, "rowwise"), backward_on(batch("llama")), share=SAME_SCALES)


def test_skip():
    eager, jitted = swapped(llama(), "rowwise", ["head", "attn"]), jit(llama(), Float8Matmul(skip="*.self_attn"))
    assert_same_step(eager, jitted, backward_on(batch("llama")), share=SAME_SCALES)
    assert "because `skip` selects it: model.layers.[0-1].self_attn.q_proj" in str(explain(jitted))


@pytest.mark.parametrize("base", ["plain", "quantized", "offloaded"])
def test_lora(base, tmp_path):
    extra = {"quantized": [Quantize()], "offloaded": [Offload(parameters=True, to=tmp_path)]}.get(base, [])

    def make():
        return peft.get_peft_model(llama(), peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))

    jitted = jit(make(), Float8Matmul(), *extra)
    (eager := swapped(make(), "rowwise")).load_state_dict(full_state_dict(jitted))
    assert_same_step(eager, jitted, backward_on(batch("llama")), share=SAME_SCALES)
    assert count("scaled_mm", jitted) == 14


def test_an_adapter_that_is_added_later():
    (jitted := copy.deepcopy(jit(llama(), Float8Matmul()))).add_adapter(peft.LoraConfig(target_modules="all-linear"))
    backward_on(batch("llama"))(jitted)
    assert count("scaled_mm", jitted) == 14


@pytest.mark.sweep
@both
def test_in_tiles_within_the_least_budget(scaling):
    make, transforms = (
        functools.partial(llama, intermediate_size=1024, num_hidden_layers=1),
        (Float8Matmul(scaling), ChunkedLoss()),
    )
    budget = smallest_budget(make(), inputs := batch("llama", length=1001, size=1), *transforms)
    eager, jitted = float8_pair(make(), scaling, ChunkedLoss(), Fit(budget))
    assert_same_step(eager, jitted, backward_on(inputs), share=SAME_SCALES if scaling == "rowwise" else OTHER_SCALES)
    assert explain(jitted)._facts.plan.tiles
    peak, _ = measured(make, inputs, *transforms, Fit(budget), optimizer=torch.optim.SGD)
    assert peak <= budget


def test_padding_is_dropped():
    inputs = batch("llama", length=24)
    inputs["attention_mask"] = (torch.arange(24) < torch.tensor([[24], [9]])).long()
    inputs["labels"] = inputs["labels"].masked_fill(inputs["attention_mask"] == 0, -100)
    eager, jitted = float8_pair(llama(use_cache=False), "rowwise", ChunkedLoss(), Fit("1GiB"))
    assert_same_step(eager, jitted, backward_on(inputs), share=SAME_SCALES)
    assert "Padding is dropped" in str(explain(jitted))


@both
def test_experts(scaling):
    model, inputs = build("mixtral", **SIZES, router_jitter_noise=0.0, num_hidden_layers=1), batch("llama")
    eager, jitted = copy.deepcopy(model), jit(model, Float8Matmul(scaling, skip="*.self_attn"))
    assert_same_step(eager, jitted, backward_on(inputs), share=OTHER_SCALES)
    assert (count("scaled_mm", jitted), count("scaled_mm", jitted, thunder.last_backward_traces)) == (2, 2)
    assert "an adapter, a router or outside the blocks: model.layers.0.mlp.gate" in str(explain(jitted))


@pytest.mark.sweep
@both
def test_through_inductor(scaling):
    model = mlp(1, 64)
    eager = swapped(model, scaling)
    jitted = thunder.jit(model, transforms=[Float8Matmul(scaling), Fit("1GiB")], executors=["torchcompile"])
    for length in 21, 40:
        assert_same_step(eager, jitted, backward_on(torch.randn(length, 64)), share=SAME_SCALES)
        assert count("to_float8", jitted, thunder.last_backward_traces) == 0


def own_batch(step, rank):
    return batch("llama", rank, length=10 + 3 * rank)


@pytest.mark.parametrize("scaling", mostly_in_the_sweep(SCALINGS, "tensorwise"))
@on_ranks(3)
def test_weights_are_gathered_in_float8(scaling, tmp_path):
    for transforms in (
        [FSDP()],
        [FSDP(gather=Float8Gather("*.mlp.*")), Fit("1GiB")],
        [FSDP(reshard_after_forward=False), Offload(parameters=True, to=tmp_path)],
    ):
        eager, jitted = (
            jit(llama(num_hidden_layers=1), Float8Matmul(scaling), *own)
            for own in ([x for x in transforms if isinstance(x, Fit)], transforms)
        )
        backward_on(own_batch(0, dist.get_rank()))(jitted)
        for rank in range(3):  # A third of the loss would be rounded otherwise.
            backward_on(own_batch(0, rank))(eager)
        assert_near(gradients(jitted), {name: each / 3 for name, each in gradients(eager).items()}, 1e-5)
        ops = thunder.last_traces(jitted)[-1].bound_symbols + thunder.last_backward_traces(jitted)[-1].bound_symbols
        parts = [
            x for op in ops if op.sym.name == "all_gather" for x in tag_of(op, Payload).parts if "proj" in x.weight
        ]
        assert {x.dtype for x in parts if x.shape[-1] > 1} == {torch.float8_e4m3fn}
        assert "decode" not in {op.sym.name for op in ops}


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(2))

    def forward(self, x):
        return self.layers[x.dim() - 2](x)


@on_ranks(2)
def test_ranks_that_use_other_weights():
    def inputs(step, rank):
        return torch.randn(*[3] * (1 + rank), 64, generator=torch.Generator().manual_seed(rank))

    eager, jitted = float8_pair(Branching(), "rowwise", FSDP())
    backward_on(inputs(0, dist.get_rank()))(jitted)
    on_every_rank(eager, inputs)
    assert_near(gradients(jitted), gradients(eager), 1e-4)
    with pytest.raises(TracefitError, match="needs them all"):
        jit(Branching(), Float8Matmul("tensorwise"), FSDP())(inputs(0, dist.get_rank()))


@both
@pytest.mark.parametrize("kind", [TensorParallel, ContextParallel])
@on_ranks(2)
def test_ranks_that_share_a_batch(scaling, kind):
    eager, jitted = float8_pair(
        llama(num_hidden_layers=1, num_key_value_heads=4, use_cache=False), scaling, kind(), ChunkedLoss()
    )
    share = SAME_SCALES if scaling == "rowwise" else OTHER_SCALES
    assert_same_step(eager, jitted, backward_on(batch("llama", length=22)), share=share)
    assert (count("scaled_mm", jitted), count("scaled_mm", jitted, thunder.last_backward_traces)) == (7, 14)


def test_a_dry_run_refuses_a_card_without_float8():
    with pytest.raises(TracefitError, match="which the a100-80gb lacks"):
        tracefit.plan(llama(), batch("llama"), transforms=[Float8Matmul()], device="a100-80gb")
