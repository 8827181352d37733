"""Adding peft's adapters to a model that is already sharded or quantized.

DoRA, PiSSA and others read a layer's weight when they are initialized, and some rewrite it. On a shard they fail or
crash.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from wrapt import when_imported

from tracefit.compat import dtensor
from tracefit.executors.quantized.formats import packing_of
from tracefit.integrations.peft.layers import has_plain_initialisation
from tracefit.materialize.state_dict import repacked
from tracefit.patching import around
from tracefit.runtime import routes


@contextlib.contextmanager
def _whole(layer: Any) -> Iterator[None]:
    """Give the layer full, unpacked weights in this block.

    Afterwards its shards take the first rank's values, as the new adapter will.
    """
    layer = layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer
    own = layer._parameters.items() if routes.are_open_on(layer) else ()
    shards = {name: each for name, each in own if isinstance(each, DTensor) or packing_of(each)}
    for name, shard in shards.items():
        value = (shard.full_tensor() if isinstance(shard, DTensor) else shard).detach()
        value = packing.unpack(value) if (packing := packing_of(shard)) else value.clone()
        layer._parameters[name] = nn.Parameter(value, shard.requires_grad)
        vars(layer._parameters[name]).update(vars(shard))
    try:
        yield
        for name, shard in shards.items():
            value = layer._parameters[name].detach().contiguous()
            for group in shard.device_mesh.get_all_groups() if isinstance(shard, DTensor) else ():
                dist.broadcast(value, group=group, group_src=0)
            with torch.no_grad():
                shard.copy_(dtensor.like(shard, repacked(name, shard, dtensor.local(dtensor.shard_like(shard, value)))))
    finally:
        layer._parameters.update(shards)


def _add_lora(usual: Any, tuner: Any, config: Any, adapter_name: str, target: Any, *args: Any, **kwargs: Any) -> Any:
    is_plain = (
        has_plain_initialisation(config) and not config.use_dora and not any(map(packing_of, target.parameters()))
    )
    with contextlib.nullcontext() if is_plain else _whole(target):
        return usual(tuner, config, adapter_name, target, *args, **kwargs)


def _add_tokens(usual: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    with _whole(layer):
        return usual(layer, *args, **kwargs)


def hook_into_peft() -> None:
    """Patch peft, now or when it is imported, so that adapters which read a sharded weight see the full tensor."""
    when_imported("peft.tuners.lora.model")(lambda x: around(x.LoraModel, "_create_and_replace", _add_lora))
    when_imported("peft.tuners.trainable_tokens.layer")(
        lambda x: around(x.TrainableTokensLayer, "update_layer", _add_tokens)
    )
