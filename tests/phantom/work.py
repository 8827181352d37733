"""Counts what a stretch of code asks of the GPU, and turns that into an estimate of an H100's time."""

import collections
import contextlib
import math

import torch

from tests.phantom.memory import LAUNCHES, PINNED, SYNCS, TO_DEVICE, TO_HOST, driver, on_host, tensors

# Rates of an H100, from tests/executors/h100_kernels.jsonl. docs/phantom.md compares the result with measured steps.
PRODUCTS = {
    1: 13e14,
    2: 7.2e14,
    4: 5e13,
    8: 5e13,
}  # By the bytes of a value. float8's is the maker's ratio, less a tenth.
UNALIGNED = 1.3e14
BANDWIDTH, SMALLEST = 2.7e12, 2.5e-6
_COUNTS = {"launches": LAUNCHES, "syncs": SYNCS, "to_host_bytes": TO_HOST, "to_device_bytes": TO_DEVICE}
_ONLY_ROWS_READ = ("embedding", "index", "index_select", "gather", "nll_loss_forward")
_ONLY_ROWS_WRITTEN = ("index_add_", "index_put_", "_index_put_impl_", "index_copy_", "scatter_", "scatter_add_")
active = []


class Work:
    """with Work() as work: step()

    `peak_bytes` and `reserved_bytes` are the real allocator's. `launches`, `syncs`, `to_host_bytes`, `to_device_bytes`
    and `pinned_bytes` are counted. `seconds` is an estimate of the kernels' time, and `kernels` has [calls, seconds] by
    name.
    """

    def __enter__(self):
        from tests.phantom import kernels, ops

        torch.cuda.init()
        self.kernels = collections.defaultdict(lambda: [0, 0.0])
        self._watches = contextlib.ExitStack()
        self._watches.callback(ops.install(counting=True)._destroy)
        self._watches.enter_context(kernels.watching_nvfuser())
        active.append(self)
        torch.cuda.reset_peak_memory_stats()
        self._before = {name: driver.phantom_count(at) for name, at in _COUNTS.items()}
        return self

    def __exit__(self, *_):
        active.remove(self)
        self._watches.close()
        for name, at in _COUNTS.items():
            setattr(self, name, driver.phantom_count(at) - self._before[name])
        self.pinned_bytes = driver.phantom_count(PINNED)
        self.peak_bytes, self.reserved_bytes = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        self.seconds = sum(seconds for _, seconds in self.kernels.values())

    def top(self, count=12):
        rows = sorted(self.kernels.items(), key=lambda item: -item[1][1])[:count]
        return [[name, calls, round(1000 * seconds, 1)] for name, (calls, seconds) in rows]


def add(name, seconds):
    for work in active:
        work.kernels[name][0] += 1
        work.kernels[name][1] += seconds + SMALLEST


def touched(tensor):
    return (
        tensor.element_size()
        * math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=False) if stride)
        if tensor.is_cuda
        else 0
    )


def add_op(name, named, written, result):
    """`named` has the arguments by name, and `written` those that the op changes."""
    reads, results = tensors([*named.values()]), tensors(result)
    if name == "copy_" and not all(each.is_cuda for each in reads):
        return
    if name in ("copy_", "fill_", "zero_") or ("out" in named and "attention" not in name):
        reads = [each for each in reads if not any(each is x for x in written)]
    moved = sum(map(touched, reads)) + sum(map(touched, results or written))
    if name in _ONLY_ROWS_READ:
        moved = 2 * sum(map(touched, results))
    elif name in _ONLY_ROWS_WRITTEN:
        moved = 3 * sum(map(touched, reads[1:]))
    elif name.startswith("_fused_adam"):
        moved -= sum(map(touched, named["grads"]))
    add(name, max(moved / BANDWIDTH, _compute(name.rstrip("_"), named)))


def _compute(name, named):
    if name in (
        "mm",
        "bmm",
        "addmm",
        "baddbmm",
        "_addmm_activation",
        "_scaled_mm",
        "_scaled_mm_v2",
        "_grouped_mm",
        "_scaled_grouped_mm",
    ):
        left, right = tensors([*named.values()])[name.startswith(("add", "badd", "_add")) :][:2]
        rate = PRODUCTS[left.element_size()]
        if left.element_size() == 2 and any(max(each.stride()[-2:]) % 8 for each in (left, right)):
            rate = UNALIGNED
        elif left.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            rate = PRODUCTS[2] / 2
        return 2 * left.numel() * right.shape[-1] / (rate / 2 if "grouped" in name else rate)
    if "attention" in name:
        query, key = named["query"], named["key"]
        keys = key.shape[-2 if name.startswith("_scaled") else -3]
        if query.dim() == 3:  # Packed documents.
            lengths = on_host(named["cum_seq_k"]).diff().double()
            keys = float(lengths.square().sum() / lengths.sum().clamp(min=1))
        if named.get("is_causal"):
            keys /= 2
        if (window := named.get("window_size_left") or 0) > 0:
            keys = min(keys, window)
        rate = 2.5e13 if query.element_size() == 4 else 6e14 if query.shape[-1] > 64 else 4e14
        rate *= 1 if "cudnn" in name or query.element_size() == 4 else 0.6 if "flash" in name else 0.3
        return 4 * query.numel() * keys * (2.5 / 0.82 if "backward" in name else 1) / rate
    return 0
