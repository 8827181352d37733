"""Wide, on two ranks: torchrun --nproc-per-node 2 -m benchmarks.fsdp"""

import thunder
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.compare import compare
from benchmarks.workloads import WIDE
from tracefit import FSDP


def with_fsdp2(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*model.model.layers, model.model.embed_tokens, model.lm_head, model):
        fully_shard(unit, mesh=mesh)
    return model


if __name__ == "__main__":
    dist.init_process_group("gloo")
    makers = {
        "FSDP2": with_fsdp2,
        "FSDP()": lambda model: thunder.jit(model, transforms=[FSDP()]),
        "eager, no communication": lambda model: model,
    }
    compare(WIDE, makers, rounds=15)
    dist.destroy_process_group()
