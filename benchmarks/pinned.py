"""Pinned against pageable host memory, on one GPU: python -m benchmarks.pinned"""

import statistics
import sys
import time

import thunder
import torch

from benchmarks.workloads import Workload
from tracefit import ChunkedLoss, Offload

WORKLOAD = Workload(layers=8, hidden=2048, heads=(16, 4), feed_forward=5632, batch_shape=(4, 2048))


def seconds(run, rounds=5):
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def copies(size):
    """The seconds to pin `size` bytes, and GB/s out and in, first pinned and then pageable."""
    device, hosts = torch.ones(size, dtype=torch.uint8, device="cuda"), []
    pinning = seconds(lambda: hosts.append(torch.empty(size, dtype=torch.uint8, pin_memory=True)), rounds=1)
    hosts.append(torch.ones(size, dtype=torch.uint8))
    pairs = [pair for host in hosts for pair in ((host, device), (device, host))]
    return pinning, [size / seconds(lambda pair=pair: pair[0].copy_(pair[1], True)) / 1e9 for pair in pairs]


def step_of(model, context=torch.enable_grad):
    ids = torch.randint(WORKLOAD.vocabulary, WORKLOAD.batch_shape, device="cuda")

    def step():
        model.zero_grad()
        with context():
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()

    step()
    torch.cuda.reset_peak_memory_stats()
    return f"{1000 * seconds(step):10.0f}{torch.cuda.max_memory_allocated() / 2**20:10.0f}"


def on_gpu():
    return WORKLOAD.model().to("cuda", torch.bfloat16)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    print(f"{'MiB':>8}{'pin ms':>10}   GB/s: pinned out, in; pageable out, in")
    for power in range(16, 31, 2):
        pinning, rates = copies(2**power)
        print(f"{2**power / 2**20:8g}{1000 * pinning:10.1f}", *(f"{rate:9.1f}" for rate in rates))
    print(f"{'':36}{'step ms':>10}{'peak MiB':>10}")
    print(f"{'eager':36}{step_of(on_gpu())}")
    for pins in (True, False):
        result = step_of(on_gpu(), lambda pins=pins: torch.autograd.graph.save_on_cpu(pins))
        print(f"{f'save_on_cpu(pin_memory={pins})':36}{result}")
    for limit in ("8GiB", "4GiB", "2GiB", "1GiB", "0"):
        result = step_of(thunder.jit(on_gpu(), transforms=[ChunkedLoss(), Offload(pinned_limit=limit)]))
        print(f"{f'Offload(pinned_limit={limit})':36}{result}")
