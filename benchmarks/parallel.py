"""Wide, beside transformers' own tensor parallelism: torchrun --nproc-per-node 2 -m benchmarks.parallel"""

import dataclasses
import statistics
import tempfile
import time

import thunder
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, DistributedConfig

from benchmarks.compare import compare
from benchmarks.meter import Peak, live_bytes
from benchmarks.workloads import WIDE, Workload
from tracefit import ChunkedLoss, TensorParallel

PROMPT, TOKENS, ROUNDS = 32, 32, 7


class SameBatch(Workload):
    def step(self, model, seed=0):
        super().step(model)


def with_transformers(model):
    with tempfile.TemporaryDirectory() as scratch:
        dist.broadcast_object_list(folder := [scratch])
        model.save_pretrained(folder[0])  # The first rank writes.
        dist.barrier()
        config = DistributedConfig(tp_size=dist.get_world_size(), tp_plan="auto")
        split = AutoModelForCausalLM.from_pretrained(folder[0], distributed_config=config)
        dist.barrier()
    return split.train()


def with_tracefit(*others):
    return lambda model: thunder.jit(model, transforms=[TensorParallel(), *others])


def generated(model):
    """Tokens a second."""
    dist.barrier()
    start, ids = time.perf_counter(), torch.arange(PROMPT)[None]
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "use_cache": True, "pad_token_id": 0}
    model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return TOKENS / (time.perf_counter() - start)


def compare_generation(makers):
    models, peaks = {}, {}
    for name, make in makers.items():
        others = live_bytes()
        generated(models.setdefault(name, make(WIDE.model()).eval()))
        with Peak() as peak:
            generated(models[name])
        peaks[name] = peak.bytes - others
    rates = [[*map(generated, models.values())] for _ in range(ROUNDS)]
    for index, name in enumerate(models if dist.get_rank() == 0 else ()):
        rate, ratio = (
            statistics.median(each[index] / (each[0] if scaled else 1) for each in rates) for scaled in (0, 1)
        )
        print(f"{name:44}{peaks[name] / 2**20:10.0f} MiB{rate:8.1f} tokens a second{ratio:8.2f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    makers = {'tp_plan="auto"': with_transformers, "TensorParallel()": with_tracefit()}
    whole = {"eager, whole on each rank": lambda model: model}
    chunked = {"TensorParallel(), ChunkedLoss()": with_tracefit(ChunkedLoss())}
    compare(SameBatch(*dataclasses.astuple(WIDE)), makers | chunked | whole, rounds=15)
    compare_generation(makers | whole)
    dist.destroy_process_group()
