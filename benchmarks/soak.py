"""The process's memory over many steps of random lengths under `Fit`: python -m benchmarks.soak [STEPS]"""

import random
import sys
import time

import psutil
import thunder
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tracefit import ChunkedLoss, Fit


def main():
    steps, draw = int(sys.argv[1]) if sys.argv[1:] else 2000, random.Random(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=256, use_cache=False, **sizes))
    model = thunder.jit(model, transforms=[ChunkedLoss(), Fit("6MiB", optimizer=torch.optim.AdamW)])
    optimizer, start = torch.optim.AdamW(model.parameters()), time.perf_counter()
    for step in range(1, steps + 1):
        ids = torch.randint(256, (draw.randint(2, 4), draw.randint(8, 256)))
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % (steps // 10) == 0:
            rss = psutil.Process().memory_info().rss / 2**20
            print(f"step {step:5}  RSS {rss:6.1f} MiB  {time.perf_counter() - start:4.0f} s", flush=True)


if __name__ == "__main__":
    main()
