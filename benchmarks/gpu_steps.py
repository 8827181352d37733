"""One Llama's training steps on a GPU, by tracefit or by a peer: bfloat16, random weights, and fused AdamW."""

import functools
import statistics
import time
from dataclasses import dataclass

import thunder
import torch
import torch.nn.functional as F
import transformers

import tracefit
from benchmarks.workloads import Workload, checkpointed

ADAMW = functools.partial(torch.optim.AdamW, lr=1e-5, fused=True)
GIB, WARM_STEPS, LOSS_PARTS = 2**30, 2, 8


@dataclass(frozen=True)
class Case:
    """`way` is "eager", "tracefit", or names peers' options: Liger, checkpointing, torch.compile."""

    workload: Workload
    way: str
    budget: str | None = None
    lora: bool = False
    executors: tuple[str, ...] | None = None


def with_adapters(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"), autocast_adapter_dtype=False)


def model_for(case):
    if "Liger" in case.way:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    torch.manual_seed(0)
    with torch.device("cuda"):
        llama = transformers.AutoModelForCausalLM.from_config(case.workload.config(), dtype=torch.bfloat16)
    model = with_adapters(llama) if case.lora else llama
    model.train()
    if case.way == "tracefit":
        transforms = [tracefit.ChunkedLoss(), tracefit.Fit(case.budget, optimizer=ADAMW)]
        return thunder.jit(model, transforms=transforms, executors=case.executors)
    if "torch.compile" in case.way:
        compile_in_parts(llama)
    if "checkpointing" in case.way:
        checkpointed(llama)
    return model


def compile_in_parts(llama):
    """Each block alone, and the loss on an eighth of the rows at a time, as training libraries do."""

    @torch.compile
    def summed_loss(hidden, targets):
        return F.cross_entropy(llama.lm_head(hidden).float(), targets, reduction="sum")

    def forward(input_ids, labels, **_):
        rows = llama.model(input_ids).last_hidden_state.flatten(0, 1).chunk(LOSS_PARTS)
        following = F.pad(labels, (-1, 1), value=-100).flatten()
        return {"loss": sum(map(summed_loss, rows, following.chunk(LOSS_PARTS))) / (following != -100).sum()}

    llama.forward = forward
    for layer in llama.model.layers:
        layer.forward = torch.compile(layer.forward)


class Training:
    def __init__(self, case):
        self.case, self.model, self.losses = case, model_for(case), []
        self.optimizer = ADAMW([each for each in self.model.parameters() if each.requires_grad])
        generator = torch.Generator().manual_seed(0)
        self.ids = torch.randint(case.workload.vocabulary, case.workload.batch_shape, generator=generator).cuda()
        torch.cuda.reset_peak_memory_stats()
        self.first_seconds = self.step()

    def step(self):
        torch.cuda.synchronize()
        start = time.perf_counter()
        loss = self.model(input_ids=self.ids, labels=self.ids)["loss"]
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(round(loss.item(), 4))
        return time.perf_counter() - start

    def measure(self, seconds=2.5):
        """The median of the steps in so many seconds, and the peaks since before the first step."""
        times = [self.step() for _ in range(WARM_STEPS + 3)]
        while sum(times) < seconds:
            times.append(self.step())
        result = {
            "step_ms": round(1000 * statistics.median(times[WARM_STEPS:]), 1),
            "peak_gib": round(torch.cuda.max_memory_allocated() / GIB, 3),
            "reserved_gib": round(torch.cuda.max_memory_reserved() / GIB, 3),
            "first_step_s": round(self.first_seconds, 1),
            "losses": self.losses[:3],
        }
        if self.case.way == "tracefit":
            report = tracefit.explain(self.model)
            result["predicted_gib"] = round(report.peak_bytes / GIB, 3)
            result["estimated_ms"] = round(1000 * report._data(False)["estimated_seconds"]["step"], 1)
        return result

    def kernels(self, most=30):
        """The name, count and milliseconds of those that take longest in a step."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.step()
        rows = [(each.key[:100], each.count, each.self_device_time_total / 1000) for each in profile.key_averages()]
        rows.append(("all", sum(each[1] for each in rows), sum(each[2] for each in rows)))
        return [(name, count, round(ms, 2)) for name, count, ms in sorted(rows, key=lambda each: -each[2])[:most]]
