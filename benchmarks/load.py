"""Load, from bfloat16 files into float32 shards on two ranks: python -m benchmarks.load (Linux only)

Each measurement is the first load of fresh processes that have done their imports and started their group.
"""

import dataclasses
import functools
import gc
import multiprocessing
import os
import re
import statistics
import tempfile
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import thunder
import torch
import torch.distributed as dist
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, DistributedConfig

from benchmarks.fsdp import with_fsdp2
from benchmarks.workloads import LOAD
from tracefit import FSDP, Materialize, TensorParallel, meta_init

RANKS, ROUNDS = 2, 5


def with_tracefit(folder, layout=FSDP):
    with meta_init():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    return thunder.jit(model, transforms=[layout(), Materialize(folder, device="cpu")])


def whole_then_sharded(folder):
    return with_fsdp2(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


def with_transformers(folder):
    config = DistributedConfig(fsdp_size=RANKS)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, distributed_config=config)


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def one_rank(load, folder, rank, meeting):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
    gc.collect()  # Or the first to allocate would pay for a collection of what the imports left.
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    model = load(folder)
    dist.barrier()
    seconds, rise = time.perf_counter() - start, resident_bytes("VmHWM") - before
    dist.destroy_process_group()
    return seconds, rise, sum(each.to_local().nbytes for each in model.parameters())


def measure(load, folder):
    """Seconds, rise in RSS and shard bytes, each the most of any rank."""
    meeting = Path(folder, uuid.uuid4().hex)
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(one_rank, load, folder, rank, meeting) for rank in range(RANKS)]
        results = [future.result() for future in futures]
    return [max(column) for column in zip(*results, strict=True)]


def report(cases, rounds):
    results = [[measure(*case) for case in cases.values()] for _ in range(rounds)]
    for index, name in enumerate(cases):
        seconds, rise, shard = (statistics.median(each[index][column] for each in results) for column in range(3))
        print(f"{name:40}{seconds:8.2f}{rise / 2**20:14.0f}{shard / 2**20:11.0f}", flush=True)


def saved(workload, folder):
    workload.model().bfloat16().save_pretrained(folder, max_shard_size="100MB")
    return str(folder)


if __name__ == "__main__":
    os.environ.update(TQDM_DISABLE="1", CUDA_VISIBLE_DEVICES="")
    transformers.logging.disable_progress_bar()
    print(f"{'':40}{'seconds':>8}{'RSS rise MiB':>14}{'shard MiB':>11}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = saved(LOAD, Path(scratch, "load"))
        cases = {
            "Materialize": (with_tracefit, folder),
            "Materialize, TensorParallel": (functools.partial(with_tracefit, layout=TensorParallel), folder),
            "from_pretrained, then fully_shard": (whole_then_sharded, folder),
            "from_pretrained with DistributedConfig": (with_transformers, folder),
        }
        report(cases, ROUNDS)
        narrow = dataclasses.replace(LOAD, hidden=64, feed_forward=64, vocabulary=64)
        folders = {n: saved(dataclasses.replace(narrow, layers=n), Path(scratch, str(n))) for n in (24, 240)}
        report({f"Materialize, {9 * n + 3} small tensors": (with_tracefit, each) for n, each in folders.items()}, 3)
