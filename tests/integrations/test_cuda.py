"""The real trainers on a GPU."""

import functools
import os
import subprocess
import sys
import warnings

import datasets
import kernels
import pytest
import thunder
import torch
import torch.distributed as dist
import transformers
import trl

import tracefit
from tests.integrations.runs import ARGUMENTS, assert_runs_alike, assert_same_weights, causal, texts, tokenizer
from tests.integrations.test_lightning import Classifier, fitted
from tests.integrations.test_trainer import trainer_for
from tests.models import batch
from tests.parity import assert_trains_alike, jit, op_names
from tests.ranks import on_ranks
from tests.runtime.updates.loops import off_device, weight_bytes
from tests.test_cuda import is_fused, on_gpu
from tests.test_docs import HUB_NAME, blocks
from tracefit import FSDP, ChunkedLoss, Fit, Offload, TracefitError

pytestmark = pytest.mark.cuda


def as_under_torchrun():
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0", LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"])


@on_ranks(1, on_gpu=True)
def test_the_trainer_moves_a_model_to_the_gpu_and_it_is_fused_there(tmp_path):
    make = functools.partial(trainer_for, tmp_path, use_cpu=False)
    _, ours = assert_runs_alike(causal(), make, ChunkedLoss(), Fit("1GiB"))
    assert is_fused(ours.model)


def first_example(folder, name, data):
    """As the README has it. Returns the jitted model."""
    os.chdir(folder)
    exec(blocks("python")["README-0"].replace(HUB_NAME, str(name)), scope := {"data": data})
    assert is_fused(scope["model"])
    return scope["model"]


def check_first_example(folder):
    """The example's own configuration trains in bfloat16, where rounding would hide a fault."""
    data, usual = datasets.Dataset.from_dict({"text": texts(16)}), trl.SFTConfig
    trl.SFTConfig = lambda name, use_cpu: usual(name, **ARGUMENTS | {"use_cpu": use_cpu})
    ours = first_example(folder, folder / "model", data)
    eager = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", use_kernels=False)
    trl.SFTTrainer(eager, trl.SFTConfig("eager", False), train_dataset=data).train()
    assert_same_weights(ours, eager, causal().state_dict())


@pytest.fixture
def saved(tmp_path):
    causal().save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path


@on_ranks(1, on_gpu=True)
def test_the_readmes_first_example_matches_eager(saved):
    check_first_example(saved)


@on_ranks(2, on_gpu=True)
def test_the_readmes_first_example_matches_eager_on_two_ranks(saved):
    check_first_example(saved)


def check_first_examples_budget(folder):
    torch.use_deterministic_algorithms(False)
    first_example(folder, HUB_NAME, datasets.Dataset.from_dict({"text": [each * 150 for each in texts(16)]}))
    assert 2 * 2**30 < torch.cuda.max_memory_allocated() <= 3 * 2**30


@pytest.mark.hollow
@pytest.mark.download
@pytest.mark.sweep
@on_ranks(1, on_gpu=True)
def test_the_readmes_first_example_keeps_its_budget(tmp_path):
    check_first_examples_budget(tmp_path)


@pytest.mark.hollow
@pytest.mark.download
@pytest.mark.sweep
@on_ranks(2, on_gpu=True)
def test_the_readmes_first_example_keeps_its_budget_on_two_ranks(tmp_path):
    check_first_examples_budget(tmp_path)


def check_resuming(folder, *transforms):
    """From its own checkpoint, from that of a run without tracefit, and with an optimizer that has state already."""
    torch.use_deterministic_algorithms(False)
    heavy = functools.partial(causal, hidden_size=1024, intermediate_size=2048, num_hidden_layers=4, use_cache=False)
    budget = 2**27 + 2 * weight_bytes(heavy()) // int(os.environ["WORLD_SIZE"])
    make = functools.partial(trainer_for, folder, use_cpu=False, save_strategy="steps", save_steps=2)
    make(eager := heavy(), "eager").train()
    eager.cpu()
    jitted = jit(heavy().cuda(), *transforms, ChunkedLoss(), Fit(budget, offload_to="cpu"))
    (trainer := make(jitted, "ours")).train()
    assert off_device(jitted)[2]
    torch.cuda.reset_peak_memory_stats()
    for name in ("ours", "eager"):
        trainer.train(str(folder / name / "checkpoint-2"))
    assert torch.cuda.max_memory_allocated() <= budget


@pytest.mark.hollow
@pytest.mark.sweep
@on_ranks(1, on_gpu=True)
def test_an_offloaded_state_is_resumed_within_the_budget(tmp_path):
    check_resuming(tmp_path)


@pytest.mark.hollow
@pytest.mark.sweep
@on_ranks(2, on_gpu=True)
def test_an_offloaded_state_is_resumed_within_the_budget_on_shards(tmp_path):
    check_resuming(tmp_path, FSDP())


@on_ranks(2, on_gpu=True)
def test_offloaded_weights_are_refused_under_ddp(tmp_path):
    with pytest.raises(TracefitError, match="Add FSDP"):
        trainer_for(tmp_path, jitted := jit(causal().cuda(), Offload(parameters=True)), use_cpu=False)
    wrapped = torch.nn.parallel.DistributedDataParallel(jitted, process_group=dist.new_group(backend="gloo"))
    with pytest.raises(TracefitError, match="Add FSDP"):
        wrapped(**on_gpu(batch("llama")))


class Settled(Classifier):
    def on_fit_start(self):
        """Lightning itself never waits for the side stream on which DDP has broadcast the weights."""
        torch.cuda.synchronize()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@on_ranks(2, on_gpu=True)
def test_lightnings_ddp_with_accumulation(tmp_path):
    """It makes DDP's hooks on a side stream, and they read the gradients that a trace has added in place."""
    as_under_torchrun()
    eager, ours = Settled(), jit(Settled(), Fit("1GiB"))
    for name, model in ("eager", eager), ("ours", ours):
        fitted(model, tmp_path / name, accelerator="cuda")
    assert_same_weights(ours, eager, Classifier().state_dict())


class Checked(Settled):
    def on_train_end(self):
        assert tracefit.explain(self)._data(False)["plan"]["fused_by"]


@pytest.mark.sweep
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_every_rank_that_lightning_starts_plans_for_its_gpu(tmp_path):
    subprocess.run([sys.executable, "-m", __name__, tmp_path], check=True, timeout=250)


def rms_norm_(result, x, weight, eps):
    result.copy_(weight * x * (x.square().mean(-1, keepdim=True) + eps).rsqrt())


class Norm(torch.autograd.Function):
    """As the Hub's kernels are: an operator without a fake kernel writes to a tensor that it is given."""

    @staticmethod
    def forward(ctx, x, weight, eps):
        torch.ops.test_hub.rms_norm(result := torch.empty_like(x), x, weight, eps)
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return result

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        scale, weighted = (x.square().mean(-1, keepdim=True) + ctx.eps).rsqrt(), gradient * weight
        own = scale * weighted - x * scale**3 * (weighted * x).mean(-1, keepdim=True)
        return own, (gradient * x * scale).flatten(0, -2).sum(0), None


class HubNorm(torch.nn.Module):
    def forward(self, hidden_states):
        return Norm.apply(hidden_states, self.weight, self.variance_epsilon)


class Repository:
    def load(self):
        return HubNorm


def test_layers_that_from_pretrained_replaces_by_the_hubs_kernels(saved, monkeypatch):
    def load(**options):
        return transformers.AutoModelForCausalLM.from_pretrained(saved / "model", device_map="cuda", **options)

    monkeypatch.setattr("transformers.integrations.hub_kernels.register_kernel_mapping_transformers", lambda: None)
    library = torch.library.Library("test_hub", "DEF")
    library.define("rms_norm(Tensor(a!) result, Tensor x, Tensor weight, float eps) -> ()")
    library.impl("rms_norm", rms_norm_, "CUDA")
    with kernels.use_kernel_mapping({"RMSNorm": {"cuda": Repository()}}, inherit_mapping=False):
        eager, jitted = load(use_kernels=False).train(), jit(load(), ChunkedLoss(), Fit("1GiB")).train()
        ids = [batch("llama", seed, 10 + seed)["input_ids"].cuda() % 60 for seed in range(2)]
        assert_trains_alike(eager, jitted, [{"input_ids": each, "labels": each} for each in ids])
    assert jitted.model.norm.forward.__func__ is HubNorm.forward and is_fused(jitted)
    assert op_names(thunder.last_traces(jitted)[-1]).count("opaque") == 5


if __name__ == "__main__":
    warnings.filterwarnings("error", "The model was on")
    fitted(jit(Checked(), Fit("1GiB")), sys.argv[1], accelerator="cuda", devices=2)
