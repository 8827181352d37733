"""Making sure that what is loaded into shards, or into their optimizer, is this rank's part.

`torch.save` of a shard writes one rank's part, and torch loads that on any rank without a word.
"""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tracefit.compat import dtensor
from tracefit.integrations import quantized
from tracefit.materialize.formats.stored import slice_box
from tracefit.mesh import protection
from tracefit.mesh.layout import Layout
from tracefit.mesh.ranks import Ranks


def own_part(parameter: Any, key: str, value: Any) -> Any:
    """An entry of a parameter's optimizer state, as this rank needs it.

    A full tensor is sliced to this rank's shard, on its own device.
    """
    if not (isinstance(parameter, DTensor) and isinstance(value, torch.Tensor)):
        return value
    mesh, placements = parameter.device_mesh, parameter.placements
    if isinstance(value, DTensor):
        return protection.on_mesh(value, mesh)
    if key == "step" or value.shape != parameter.shape:
        return value
    own = slice_box(value, Layout(Ranks(), mesh).box(value.shape, placements)).clone()
    return dtensor.wrap(own, mesh, placements, value.shape)


def is_from_file(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer has state for shards that neither a step nor `tracefit.load` can have put there."""
    return any(
        value.device_mesh is not parameter.device_mesh if isinstance(value, DTensor) else key != "step"
        for parameter, state in optimizer.state.items()
        if isinstance(parameter, DTensor) and isinstance(state, dict)
        for key, value in state.items()
        if isinstance(value, torch.Tensor)
    )


def adopt_state(optimizer: torch.optim.Optimizer) -> None:
    """Shard the full tensors in the optimizer's state, and raise if it has the shards of another rank."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, DTensor) and isinstance(state, dict):
            if quantized.has_local_state(optimizer):
                quantized.check_owner(parameter, state)
            else:
                state.update({key: own_part(parameter, key, value) for key, value in state.items()})
