"""One sequence on all ranks, beside all of it on each: torchrun --nproc-per-node 2 -m benchmarks.context"""

import thunder
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel

from benchmarks.compare import compare
from benchmarks.parallel import SameBatch
from tracefit import FSDP, ChunkedLoss, ContextParallel

SEQUENCE = SameBatch(layers=4, hidden=256, heads=(4, 2), feed_forward=704, batch_shape=(1, 4096), vocabulary=2048)


def with_tracefit(*transforms):
    return lambda model: thunder.jit(model, transforms=list(transforms))


def obstacle_to_torchs_own():
    """None if it attends to the other ranks' tokens here."""
    torch.manual_seed(0)
    mesh, whole = init_device_mesh("cpu", (dist.get_world_size(),)), torch.randn(1, 2, 64, 8)
    expected = F.scaled_dot_product_attention(whole, whole, whole, is_causal=True)
    try:
        with context_parallel(mesh, buffers=[whole, expected], buffer_seq_dims=[2, 2]):
            is_right = torch.allclose(
                F.scaled_dot_product_attention(whole, whole, whole, is_causal=True), expected, 0, 1e-4
            )
    except (RuntimeError, NotImplementedError, AssertionError) as error:
        return str(error).splitlines()[0][:200]
    return None if is_right else "It gives other numbers."


if __name__ == "__main__":
    dist.init_process_group("gloo")
    makers = {
        "eager, whole on each rank": lambda model: model,
        "ContextParallel()": with_tracefit(ContextParallel()),
        "ContextParallel(), FSDP(), ChunkedLoss()": with_tracefit(ContextParallel(), FSDP(), ChunkedLoss()),
    }
    compare(SEQUENCE, makers, rounds=5)
    obstacle = obstacle_to_torchs_own()
    if dist.get_rank() == 0:
        print(f"torch's context_parallel {f'does not run on gloo: {obstacle}' if obstacle else 'runs here too.'}")
    dist.destroy_process_group()
