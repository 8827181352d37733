"""One Llama's training steps on a GPU, by tracefit or by a peer: bfloat16, random weights, and fused AdamW."""

import functools
import resource
import statistics
import time
import timeit
from dataclasses import dataclass

import thunder
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import tracefit
from benchmarks.workloads import Workload, checkpointed
from tests import phantom
from tests.phantom.work import Work

ADAMW = functools.partial(torch.optim.AdamW, lr=1e-5, fused=True)
GIB, WARM_STEPS, LOSS_PARTS, TILE_TOKENS = 2**30, 2, 8, 4096
DOCUMENT = 2048


@dataclass(frozen=True)
class Case:
    """`way` is "eager", or lists options.

    The peers' are: Liger, checkpointing, torch.compile, in backward, host checkpoints, tiles, FSDP2 offload, and
    bfloat16 adapters in the place of peft's float32 ones. After "tracefit" may come: in backward, offload, nvFuser.
    Both take "float8", which for the peers is torchao's, and with it "tensorwise".
    `rows` is "full", "padded" (from half of the length to all of it), or "packed" (documents of `DOCUMENT` tokens).
    """

    workload: Workload
    way: str
    budget: str | None = None
    lora: bool = False
    device: str = "cuda"
    rows: str = "full"

    def has(self, option):
        return option in self.way.split(", ")

    @property
    def uses_the_host(self):
        """The phantom does not time copies, so its estimate would flatter such a step."""
        return any(map(self.has, ("offload", "FSDP2 offload", "host checkpoints")))


def with_adapters(model, is_wide):
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear")
    return peft.get_peft_model(model, config, autocast_adapter_dtype=is_wide)


def model_for(case):
    if case.has("Liger"):
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    torch.manual_seed(0)
    with torch.device(case.device):
        llama = transformers.AutoModelForCausalLM.from_config(case.workload.config(), dtype=torch.bfloat16)
    model = with_adapters(llama, not case.has("bfloat16 adapters")) if case.lora else llama
    model.train()
    scaling = "tensorwise" if case.has("tensorwise") else "rowwise"
    if case.has("tracefit"):
        fit = tracefit.Fit(case.budget, optimizer=ADAMW, offload_to="cpu" if case.has("offload") else None)
        executors = ["nvfuser"] if case.has("nvFuser") else None
        float8 = [tracefit.Float8Matmul(scaling)] * case.has("float8")
        return thunder.jit(model, transforms=[tracefit.ChunkedLoss(), fit, *float8], executors=executors)
    if case.has("float8"):
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(llama.model.layers, config=Float8LinearConfig.from_recipe_name(scaling))
    if case.has("torch.compile"):
        compile_in_parts(llama)
    for layer in llama.model.layers if case.has("tiles") else ():
        layer.mlp.forward = functools.partial(in_tiles, layer.mlp.forward)
    if case.has("checkpointing") or case.has("host checkpoints"):
        checkpointed(llama)
    for layer in llama.model.layers if case.has("host checkpoints") else ():
        layer.forward = functools.partial(saving_on_host, layer.forward)
    if case.has("FSDP2 offload"):
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        for module in (*llama.model.layers, model):
            fully_shard(module, offload_policy=CPUOffloadPolicy(pin_memory=case.device == "cuda"))
    return model


def in_tiles(forward, hidden):
    results = [checkpoint(forward, tile, use_reentrant=False) for tile in hidden.split(TILE_TOKENS, dim=1)]
    return torch.cat(results, dim=1)


def saving_on_host(forward, hidden, *args, **kwargs):
    """torch's `save_on_cpu` would wait for each copy."""
    away, back = (functools.partial(torch.Tensor.to, device=x, non_blocking=True) for x in ("cpu", hidden.device))
    with torch.autograd.graph.saved_tensors_hooks(away, back):
        return forward(hidden, *args, **kwargs)


def optimizer_for(case, model):
    trained = [each for each in model.parameters() if each.requires_grad]
    if case.has("tracefit") and (case.has("in backward") or case.has("offload")):
        return tracefit.attach(model, ADAMW(trained), in_backward=case.has("in backward"))
    if not case.has("in backward"):
        return ADAMW(trained)
    own = {each: ADAMW([each]) for each in trained}

    def update(parameter):
        own[parameter].step()
        parameter.grad = None

    for each in trained:
        each.register_post_accumulate_grad_hook(update)
    return None


def compile_in_parts(llama):
    """Each block alone, and the loss on an eighth of the rows at a time, as training libraries do."""

    @torch.compile
    def summed_loss(hidden, targets):
        return F.cross_entropy(llama.lm_head(hidden).float(), targets, reduction="sum")

    def forward(input_ids, labels, attention_mask=None, position_ids=None, **_):
        rows = (
            llama.model(input_ids, attention_mask=attention_mask, position_ids=position_ids)
            .last_hidden_state.flatten(0, 1)
            .chunk(LOSS_PARTS)
        )
        following = F.pad(labels, (-1, 1), value=-100).flatten()
        return {"loss": sum(map(summed_loss, rows, following.chunk(LOSS_PARTS))) / (following != -100).sum()}

    llama.forward = forward
    for layer in llama.model.layers:
        layer.forward = torch.compile(layer.forward)


def batch_for(case):
    count, length = case.workload.batch_shape
    ids = torch.randint(case.workload.vocabulary, (count, length), generator=torch.Generator().manual_seed(0))
    batch, places = {"input_ids": ids, "labels": ids}, torch.arange(length).repeat(count, 1)
    if case.rows == "padded":
        is_token = places < torch.linspace(length // 2, length - 1, count).unsqueeze(1)
        batch |= {"attention_mask": is_token.long(), "labels": ids.masked_fill(~is_token, -100)}
    elif case.rows == "packed":
        batch |= {"position_ids": places % DOCUMENT, "labels": ids.masked_fill(places % DOCUMENT == 0, -100)}
    return {name: each.to(case.device) for name, each in batch.items()}


class Training:
    def __init__(self, case):
        self.case, self.model, self.losses = case, model_for(case), []
        self.optimizer = optimizer_for(case, self.model)
        self.batch = batch_for(case)

    def step(self):
        start = time.perf_counter()
        loss = self.model(**self.batch)["loss"]
        loss.backward()
        if self.optimizer:
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.losses.append(round(loss.item(), 4))
        return time.perf_counter() - start

    def measure(self):
        """The time of a step, and the peaks since before the first one.

        With offload, they are since the second: until the first has moved them, all weights are on the device.
        """
        torch.cuda.reset_peak_memory_stats()
        result = {"first_step_s": round(self.step(), 1)}
        if self.case.has("offload"):
            torch.cuda.reset_peak_memory_stats()
        for _ in range(WARM_STEPS):
            self.step()
        result |= {
            "peak_gib": round(torch.cuda.max_memory_allocated() / GIB, 3),
            "reserved_gib": round(torch.cuda.max_memory_reserved() / GIB, 3),
            **(self._estimated() if phantom.IS_ACTIVE else self._timed()),
        }
        if self.case.has("tracefit"):
            report = tracefit.explain(self.model)
            result["predicted_gib"] = round(report.peak_bytes / GIB, 3)
            result["predicted_ms"] = round(1000 * report._data(False)["estimated_seconds"]["step"], 1)
        return result

    def _timed(self, seconds=2.5):
        times = [self.step()]
        while sum(times) < seconds or (len(times) < 3 and sum(times) < 30):
            times.append(self.step())
        host_gib = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 1)
        return {"step_ms": round(1000 * statistics.median(times), 1), "host_gib": host_gib, "losses": self.losses[:3]}

    def _estimated(self):
        """A step takes as long as its kernels, or as this machine's processor takes to start them."""
        host_ms = round(1000 * min(timeit.repeat(self.step, timer=time.process_time, number=1, repeat=25)))
        with Work() as work:
            self.step()
        kernels_ms = round(1000 * work.seconds)
        return {"step_ms": max(kernels_ms, host_ms), "kernels_ms": kernels_ms, "host_ms": host_ms}

    def kernels(self, most=30):
        """The name, count and milliseconds of those that take longest in a step."""
        if phantom.IS_ACTIVE:
            with Work() as work:
                self.step()
            return work.top(most)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.step()
        rows = [(each.key[:100], each.count, each.self_device_time_total / 1000) for each in profile.key_averages()]
        rows.append(("all", sum(each[1] for each in rows), sum(each[2] for each in rows)))
        return [(name, count, round(ms, 2)) for name, count, ms in sorted(rows, key=lambda each: -each[2])[:most]]
