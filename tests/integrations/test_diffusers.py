"""diffusers' models, adapters and pipelines, with the real library."""

import runpy
import sys
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import torch.distributed as dist
from diffusers.training_utils import EMAModel, cast_training_params
from PIL import Image

import tracefit
from tests.integrations.test_accelerate import fresh
from tests.parity import assert_same, assert_same_step, jit, mostly_in_the_sweep, pair
from tests.ranks import on_ranks
from tracefit import FSDP, Fit, Materialize, TracefitError, full_state_dict

TARGETS = {"r": 2, "lora_alpha": 6, "target_modules": ["to_q", "to_v"], "init_lora_weights": False}
DOWN, UP = ("DownBlock2D", "CrossAttnDownBlock2D"), ("CrossAttnUpBlock2D", "UpBlock2D")
MODELS = {
    "unet": lambda: diffusers.UNet2DConditionModel(
        8,
        down_block_types=DOWN,
        up_block_types=UP,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
    ),
    "flux": lambda: diffusers.FluxTransformer2DModel(1, 4, 4, 1, 1, 16, 2, 8, 8, axes_dims_rope=(4, 4, 8)),
    "sd3": lambda: diffusers.SD3Transformer2DModel(8, 2, 4, 2, 8, 2, 8, 16, 8, 4, 8),
}
PIPELINES = {"unet": "StableDiffusionPipeline", "flux": "FluxPipeline", "sd3": "StableDiffusion3Pipeline"}


def built(name):
    torch.manual_seed(0)
    return MODELS[name]()


def loss_of(model, name, seed):
    def random(*shape):
        return torch.randn(shape, generator=generator)

    generator = torch.Generator().manual_seed(seed)
    inputs = {"timestep": random(2).abs(), "encoder_hidden_states": random(2, 3, 8)}
    inputs |= {} if name == "unet" else {"pooled_projections": random(2, 8)}
    inputs |= {"img_ids": random(6, 3), "txt_ids": random(3, 3)} if name == "flux" else {}
    return model(random(2, 6, 4) if name == "flux" else random(2, 4, 8, 8), **inputs).sample.square().mean()


def step_alike(eager, jitted, name):
    loss_of(jitted, name, dist.get_rank()).backward()
    sum(loss_of(eager, name, rank) / 2 for rank in range(2)).backward()
    for each in eager, jitted:
        torch.optim.SGD(each.parameters(), 0.5).step()
    assert_same(full_state_dict(jitted), eager.state_dict(), atol=1e-5)


def loaded(name, folder):
    """The eager model, and the same read from its files into shards."""
    eager = built(name)
    if dist.get_rank() == 0:
        eager.save_pretrained(folder / "start/part", max_shard_size="20KB", variant="fp32")
    dist.barrier()
    with tracefit.meta_init():
        blank = type(eager).from_config(type(eager).load_config(folder / "start", subfolder="part"))
    return eager, jit(blank, FSDP(), Materialize(folder / "start", subfolder="part", variant="fp32"), Fit("50MiB"))


def pipeline_of(name, model):
    kind = getattr(diffusers, PIPELINES[name])
    parts = dict.fromkeys([*kind._get_signature_keys(kind)[0], *kind._optional_components])
    parts |= {"unet" if name == "unet" else "transformer": model, "scheduler": diffusers.DDIMScheduler()}
    return kind(**parts)


@pytest.mark.parametrize("name", mostly_in_the_sweep(MODELS, "flux"))
def test_on_one_rank(name):
    assert_same_step(*pair(built(name), Fit("50MiB")), lambda model: loss_of(model, name, 0).backward(), atol=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODELS)
@on_ranks(2, timeout=250)
def test_a_full_fine_tune_on_shards(name, tmp_path):
    eager, jitted = loaded(name, tmp_path)
    step_alike(eager, jitted, name)
    tracefit.export(tmp_path / "exported", jitted)
    pipeline_of(name, jitted).save_pretrained(tmp_path / "pipeline", variant="own")
    dist.barrier()
    part = {"subfolder": "unet" if name == "unet" else "transformer", "variant": "own"}
    for folder, options in ("exported", {}), ("pipeline", part):
        assert_same(type(eager).from_pretrained(tmp_path / folder, **options).state_dict(), full_state_dict(jitted))
    assert f'"{type(eager).__name__}"' in (tmp_path / "pipeline/model_index.json").read_text()


@pytest.mark.parametrize("name", mostly_in_the_sweep(MODELS, "flux"))
@on_ranks(2, timeout=250)
def test_lora_on_shards(name, tmp_path):
    eager, jitted = loaded(name, tmp_path)
    for each in eager, jitted:
        torch.manual_seed(1)
        each.requires_grad_(False).add_adapter(peft.LoraConfig(**TARGETS))
    step_alike(eager, jitted, name)
    expected = loss_of(eager, name, 5)

    tracefit.export(tmp_path / "adapter", jitted)
    pipeline_of(name, model := built(name)).load_lora_weights(
        tmp_path / "adapter", weight_name="pytorch_lora_weights.safetensors"
    )
    assert_same(loss_of(model, name, 5), expected)
    jitted.save_lora_adapter(tmp_path / "own")
    (model := built(name)).load_lora_adapter(tmp_path / "own/pytorch_lora_weights.safetensors", prefix=None)
    assert_same(loss_of(model, name, 5), expected)
    tracefit.export(tmp_path / "merged", jitted, merge=True)
    assert_same(loss_of(type(eager).from_pretrained(tmp_path / "merged"), name, 5), expected)


@on_ranks(2)
def test_float32_adapters_on_bfloat16_shards():
    eager, jitted = pair(built("flux").bfloat16().requires_grad_(False), FSDP())
    for each in eager, jitted:
        torch.manual_seed(1)
        each.add_adapter(peft.LoraConfig(**TARGETS))
        cast_training_params(each)

    def step(model):
        with torch.autocast("cpu"):
            loss_of(model, "flux", 0).backward()

    assert_same_step(eager, jitted, step, share=0.05)
    assert_same(full_state_dict(jitted), eager.state_dict())


@pytest.mark.sweep
@on_ranks(2)
def test_the_hooks_of_diffusers_scripts(tmp_path):
    accelerator, model = fresh(), built("flux").requires_grad_(False)
    model.add_adapter(peft.LoraConfig(**TARGETS))
    model = accelerator.prepare(jit(model, FSDP()))
    start = full_state_dict(model)

    def save(models, weights, folder):
        if accelerator.is_main_process:
            diffusers.FluxPipeline.save_lora_weights(folder, peft.get_peft_model_state_dict(models[0]))
            weights.pop()

    def load(models, folder):
        state = diffusers.FluxPipeline.lora_state_dict(folder, weight_name="pytorch_lora_weights.safetensors")
        peft.set_peft_model_state_dict(models.pop(), {x.removeprefix("transformer."): y for x, y in state.items()})

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    accelerator.save_state(str(tmp_path))
    loss_of(model, "flux", 0).backward()
    torch.optim.SGD(model.parameters(), 1).step()
    accelerator.load_state(str(tmp_path))
    assert_same(full_state_dict(model), start, atol=0, rtol=0)
    if accelerator.is_main_process:
        with pytest.raises(TracefitError, match="every rank must ask for it"):
            save([model], [None], tmp_path / "alone")
    accelerator.wait_for_everyone()


@pytest.mark.parametrize("foreach", [False, True])
@on_ranks(2)
def test_an_average_of_the_weights_outside_the_shards(foreach):
    averages = []
    for model in pair(torch.nn.Linear(3, 4), FSDP()):
        model.load_state_dict({"weight": torch.ones(4, 3).cumsum(0), "bias": torch.arange(4.0)})
        averages.append(EMAModel([torch.zeros(4, 3), torch.zeros(4)], min_decay=0.5, foreach=foreach))
        for _ in range(3):
            averages[-1].step(model.parameters())
            with torch.no_grad():
                model.weight.mul_(2)
        averages[-1].copy_to(model.parameters())
    assert_same(averages[1].shadow_params, averages[0].shadow_params)
    assert_same([*full_state_dict(model).values()], averages[0].shadow_params)


@pytest.mark.sweep
@on_ranks(2, start_group=False, timeout=280)
def test_the_example(tmp_path):
    def run(output, *options):
        sys.argv = ["diffusion.py", *map(str, (tmp_path / "start", tmp_path, "--output", tmp_path / output, *options))]
        sys.argv += "--budget", "50MiB", "--batch", "2"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("accelerate.Accelerator.end_training", lambda _: dist.barrier())
            runpy.run_path(str(Path(__file__).parents[2] / "examples/diffusion.py"), run_name="__main__")
        return diffusers.DDPMPipeline.from_pretrained(tmp_path / output).unet.state_dict()

    torch.manual_seed(0)
    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    unet = diffusers.UNet2DModel(8, layers_per_block=1, norm_num_groups=4, **blocks)
    if fresh().is_main_process:
        diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "start")
        for at in range(4):
            Image.new("RGB", (12, 9), (60 * at, 9, 200)).save(tmp_path / f"{at}.png")
    dist.barrier()
    straight = run("straight", "--epochs", 2)
    run("resumed")
    assert_same(run("resumed", "--epochs", 2, "--resume"), straight, atol=1e-7)
    assert any((each - straight[name]).abs().max() > 1e-5 for name, each in unet.state_dict().items())
