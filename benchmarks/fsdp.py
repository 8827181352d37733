"""Wide, beside FSDP2: torchrun --nproc-per-node 2 -m benchmarks.fsdp"""

import peft
import thunder
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.compare import compare
from benchmarks.workloads import WIDE
from tracefit import FSDP, Float8Gather


def with_fsdp2(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*model.model.layers, model.model.embed_tokens, model.lm_head, model):
        fully_shard(unit, mesh=mesh)
    return model


def with_lora(model):
    return peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules="all-linear"), model)


def sharded(**options):
    return lambda model: thunder.jit(model, transforms=[FSDP(**options)])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    makers = {
        "FSDP2": with_fsdp2,
        "FSDP()": sharded(),
        "FSDP(reshard_after_forward=False)": sharded(reshard_after_forward=False),
        "FSDP(gather=Float8Gather())": sharded(gather=Float8Gather()),
        "FSDP2, LoRA": lambda model: with_fsdp2(with_lora(model)),
        "FSDP(), LoRA": lambda model: sharded()(with_lora(model)),
        "eager, no communication": lambda model: model,
    }
    if dist.get_world_size() != 2:
        makers = {name: makers[name] for name in ("FSDP2", "FSDP()", "eager, no communication")}
    compare(WIDE, makers, rounds=15)
    dist.destroy_process_group()
