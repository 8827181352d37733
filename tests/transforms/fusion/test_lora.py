"""LoRA's matmuls in bfloat16. The pass is for GPUs: a dry run shows what it rewrites, and the phantom its values."""

import copy

import peft
import pytest
import thunder
import torch
import torch.nn.functional as F

from tests.models import WITHOUT_DROPOUT, Apply, batch, build
from tests.parity import backward_on, gradients, jit
from tests.ranks import on_ranks
from tests.transforms import test_tiles as tiles
from tracefit import FSDP, ChunkedLoss, Fit, Rematerialize, TensorParallel, explain, plan
from tracefit.executors.rules.base import kind_of
from tracefit.ir import Tag, ops_of

aten = torch.ops.aten
FIT = ChunkedLoss(), Fit("1GiB")


def adapted(name="llama", dtype=torch.bfloat16, is_wide=True, **options):
    model = build(name, **WITHOUT_DROPOUT, hidden_size=64, use_cache=False).to(dtype)
    config = peft.LoraConfig(**{"r": 8, "lora_alpha": 12, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=is_wide)
    with torch.no_grad():
        for key, each in model.named_parameters():
            each.normal_(std=0.05) if "lora_B" in key else None
    return model


def matmuls(model, device="h100", executors=None):
    report = plan(model, batch("llama", length=64), transforms=FIT, device=device, executors=executors)
    return [op for op in ops_of(report._facts.run.program.lowered.joint.trace) if kind_of(op) in (aten.mm, aten.addmm)]


def test_no_float32_matmul_is_left_and_explain_says_so():
    assert {op.args[0].torch_dtype for op in matmuls(adapted())} == {torch.bfloat16}
    assert "the matmuls of 14 run in bfloat16" in str(plan(adapted(), batch("llama"), transforms=FIT, device="h100"))


@pytest.mark.parametrize(
    ("dtype", "device", "executors"),
    [
        (torch.float16, "h100", None),
        (torch.float32, "h100", None),
        (torch.bfloat16, "h100", ["torch"]),
        (torch.bfloat16, "cpu", ["torchcompile"]),
    ],
)
def test_other_adapters_stay_as_they_are(dtype, device, executors):
    found = matmuls(adapted(dtype=dtype), device, executors)
    assert not any(Tag.ADAPTER in op.tags for op in found) and torch.float32 in {op.output.torch_dtype for op in found}


def by_hand(forward):
    down, up = torch.nn.Linear(64, 4, bias=False), torch.nn.Linear(4, 64, bias=False)
    return Apply(forward, layer=torch.nn.Linear(64, 64).bfloat16(), down=down, up=up)


SIDE_PATHS = {
    "adapter": lambda m, x, _: (m.layer(x) + m.up(m.down(x.float()))).bfloat16(),
    "adapter with dropout": lambda m, x, _: (m.layer(x) + m.up(m.down(F.dropout(x.float())))).bfloat16(),
    "adapter of two": lambda m, x, _: (m.layer(x) + m.up(m.down(x.float())) + m.up(m.down(x.float()))).bfloat16(),
    "router": lambda m, x, _: (m.layer(x) + m.up(m.down(x.float()).softmax(-1))).bfloat16(),
    "float32 input": lambda m, x, wide: (m.layer(x) + m.up(m.down(wide))).bfloat16(),
    "float32 term in the input": lambda m, x, wide: (m.layer(x) + m.up(m.down(x + wide))).bfloat16(),
    "float32 result": lambda m, x, _: m.layer(x) + m.up(m.down(x.float())),
    "sum that cancels": lambda m, x, _: ((y := m.layer(x)) + m.up(m.down(x.float())) + -y).bfloat16(),
}


@pytest.mark.parametrize("name", SIDE_PATHS)
def test_a_path_that_may_need_float32_is_no_adapter(name):
    inputs = torch.ones(8, 64).bfloat16(), torch.ones(8, 64)
    report = plan(by_hand(SIDE_PATHS[name]), inputs, transforms=FIT[1:], device="h100")
    assert ("Low-rank" in str(report)) == name.startswith("adapter")


@pytest.mark.cuda
def test_a_copy_through_float32_stays_a_copy():
    model = by_hand(lambda m, x: (SIDE_PATHS["adapter"](m, x, None), x.float().bfloat16().flatten())).cuda()
    _, copied = jit(model, *FIT[1:])(x := torch.ones(8, 64, device="cuda").bfloat16())
    x.zero_()
    assert copied.sum() == 8 * 64


def assert_close_to_float32(model, jitted, lengths=(24,), autocast=False):
    """Each gradient misses the float32 model's by about as much as eager's does. All three drop the same elements."""
    wide = copy.deepcopy(model).float()
    for length in lengths:
        inputs, found = {name: x.cuda() for name, x in batch("llama", length, length, 4).items()}, []
        for each in (wide, model, jitted):
            each.zero_grad()
            torch.manual_seed(0)
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast and each is not wide):
                backward_on(inputs)(each)
            found.append({name: x for name, x in gradients(each).items() if x is not None})
        assert [x.dtype for x in found[2].values()] == [x.dtype for x in found[1].values()]
        eager, ours = (torch.stack([(x[key] - y).norm() / y.norm() for key, y in found[0].items()]) for x in found[1:])
        assert ours.mean() <= 1.4 * eager.mean() and ours.max() <= 1.5 * eager.max()
    assert "run in bfloat16" in str(explain(jitted))


def pair_on_gpu(model, *transforms):
    return model.cuda(), jit(copy.deepcopy(model), *transforms)


@pytest.mark.cuda
def test_pefts_default_over_changing_lengths():
    model, jitted = pair_on_gpu(adapted(), *FIT)
    assert_close_to_float32(model, jitted, (24, 17, 33))
    assert thunder.cache_misses(jitted) == 2


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options",
    [
        {"lora_dropout": 0.2},
        pytest.param({"is_wide": False}, marks=pytest.mark.sweep),
        pytest.param({"name": "gpt2", "fan_in_fan_out": True}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_other_kinds_of_adapter(options):
    model, jitted = pair_on_gpu(adapted(**options), *FIT)
    assert_close_to_float32(model, jitted)


@pytest.mark.cuda
def test_under_autocast():
    assert_close_to_float32(*pair_on_gpu(adapted(), *FIT), autocast=True)


@pytest.mark.cuda
def test_recomputed_in_tiles(monkeypatch):
    tiles.force(monkeypatch, 2)
    model, jitted = pair_on_gpu(adapted(), Rematerialize(), *FIT)
    assert_close_to_float32(model, jitted)
    assert all(tiles.loops(jitted))


@pytest.mark.cuda
@pytest.mark.sweep
@on_ranks(2, on_gpu=True)
def test_on_shards():
    for axis in FSDP(), TensorParallel(example_inputs=batch("llama")):
        assert_close_to_float32(*pair_on_gpu(adapted(), axis, *FIT))
