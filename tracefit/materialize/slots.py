"""Each tensor of a model, with all its names and all the places that hold it."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tracefit.compat import dtensor
from tracefit.compat.fake import is_plain, storage_id
from tracefit.errors import TracefitError
from tracefit.executors.quantized.formats import PackedWeight, Packing, as_weight, packing_of
from tracefit.integrations import quantized
from tracefit.mesh.layout import Layout
from tracefit.mesh.shards import Box
from tracefit.state.signature import is_traceable, overlap
from tracefit.state.stores import Store
from tracefit.state.walk import State, map_tensors


@dataclass(eq=False)
class Slot:
    """One tensor of a model, with its names and the `places` that hold it, through which it can be replaced."""

    tensor: torch.Tensor
    name: str
    keys: list[str] = field(default_factory=list)  # Its state dict keys: several if tied, none if computed.
    is_parameter: bool = False
    places: list[tuple[Store, object]] = field(default_factory=list)
    transposes: "Slot | None" = None  # The slot of which this parameter is a transposed view.
    packing: Packing | None = None  # How it is quantized, or is to be.

    @property
    def like(self) -> torch.Tensor:
        """A tensor with the shape and dtype of the slot's values, whether they are packed or not."""
        return as_weight(self.tensor)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of the whole tensor once it is installed."""
        return self.packing.packed_shape(self.like.shape) if self.packing else self.tensor.shape

    @property
    def stored_bytes(self) -> int:
        """The size of the whole tensor once it is installed."""
        return math.prod(self.stored_shape) if self.packing else self.tensor.nbytes

    def describe(self) -> str:
        """The tensor's names, dtype, shape, format and whether it is frozen, as text that ranks can compare."""
        frozen = ", frozen" if self.is_parameter and not self.tensor.requires_grad else ""
        packed = f", in {self.packing.format}" if self.packing else ""
        return f"{' = '.join(self.keys) or self.name} ({self.like.dtype}{list(self.like.shape)}{frozen}{packed})"

    def box(self, layout: Layout, shape: Sequence[int] | None = None) -> Box | None:
        """The indices of this rank's shard in each dimension, or None for the whole tensor.

        They are those of the values, unless the `shape` of the packed tensor is given.
        """
        placements = layout.placements_of(self.name, self.tensor) if self.is_parameter else ()
        return layout.box(shape or self.like.shape, placements)

    def packed(self, part: torch.Tensor) -> torch.Tensor:
        """This rank's shard as it is to be stored, from its values or from that already."""
        return self.packing.pack(part) if self.packing and part.is_floating_point() else part

    def as_parameter(self, local: torch.Tensor, layout: Layout) -> nn.Parameter:
        """Wrap this rank's shard `local` as the new parameter, which is a DTensor if the layout has a mesh."""
        requires_grad = self.tensor.requires_grad
        if layout.mesh is None:
            new = (PackedWeight if self.packing else nn.Parameter)(local, requires_grad)
        elif self.transposes is not None:
            new = dtensor.as_parameter(self.transposes.tensor.detach().T, requires_grad)  # type: ignore[arg-type]
        else:
            whole = dtensor.wrap(local, layout.mesh, layout.placements_of(self.name, self.tensor), self.stored_shape)
            new = dtensor.as_parameter(whole, requires_grad)
        vars(new).update({"packing": self.packing} if self.packing else {})
        return new

    def replace(self, new: torch.Tensor) -> None:
        """Put `new` in every place that holds the slot's tensor."""
        old, self.tensor = self.tensor, new
        for store, key in self.places:
            store.write({key: map_tensors(lambda tensor: new if tensor is old else tensor, store.read()[key])})


def slots_of(model: nn.Module) -> list[Slot]:
    """A slot for each parameter, buffer and quantization scale of the model, and for any other meta tensor on it."""
    slots = {
        id(each): Slot(each, name, is_parameter=True, packing=packing_of(each))
        for name, each in model.named_parameters()
    }
    for name, tensor in model.named_buffers():
        slots.setdefault(id(tensor), Slot(tensor, name))
    for key, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in slots:
            slots[id(tensor)].keys.append(key)

    state = State({"self": model}, code=False)
    others = [
        Slot(tensor, path.removeprefix("self."))
        for tensor, path in zip(state.tensors, state.tensor_paths, strict=True)
        if id(tensor) not in slots and is_traceable(tensor)
    ]
    # The hook of the old `spectral_norm` keeps an alias of its weight, and recomputes it for each call.
    hooks = [(module, hook) for module in model.modules() for hook in module._forward_pre_hooks.values()]
    recomputed = {id(vars(module).get(getattr(hook, "name", ""))) for module, hook in hooks}
    by_name = {slot.name: slot for slot in slots.values()}
    for name, source in transposed_parameters(model).items():
        by_name[name].transposes = by_name[source]
    _check(
        [
            *(slot for slot in slots.values() if slot.transposes is None),
            *(slot for slot in others if id(slot.tensor) not in recomputed),
        ]
    )
    scales = {id(each) for parameter in model.parameters() for each in quantized.scales_of(parameter)}
    slots |= {id(slot.tensor): slot for slot in others if slot.tensor.is_meta or id(slot.tensor) in scales}
    for store, contents in zip(state.stores, state.contents, strict=True):
        for key, value in contents.items():
            for tensor in _tensors_in(value):
                if id(tensor) in slots:
                    slots[id(tensor)].places.append((store, key))
    return list(slots.values())


def transposed_parameters(model: nn.Module) -> dict[str, str]:
    """For the name of each parameter that is a transposed view of another, the other's name.

    peft ties adapters like that.
    """
    plain = ((name, x) for name, x in model.named_parameters() if is_plain(x) and not nn.parameter.is_lazy(x))
    matrices = [(name, x) for name, x in plain if x.dim() == 2 and x.numel() and not quantized.is_packed(x)]

    def place(tensor: torch.Tensor) -> tuple[Any, ...]:
        return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype

    sources: dict[Any, str] = {}
    found = {}
    for name, each in sorted(matrices, key=lambda pair: not pair[1].is_contiguous()):
        if place(each.detach().T) in sources:
            found[name] = sources[place(each.detach().T)]
        elif each.is_contiguous():
            sources[place(each)] = name
    return found


def _tensors_in(value: object) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def _check(slots: list[Slot]) -> None:
    by_storage = defaultdict(list)
    for slot in slots:
        if not is_traceable(slot.tensor):
            raise TracefitError(
                f"{slot.name} is not a plain dense tensor ({type(slot.tensor).__name__}, {slot.tensor.layout}), "
                "so it cannot be sharded or loaded. Of quantized weights, only bitsandbytes' 4-bit ones can."
            )
        if slot.tensor.grad_fn is None:  # A result that an earlier call left on the model is no tie.
            by_storage[storage_id(slot.tensor)].append(slot)
    for sharing in by_storage.values():
        for one, other in itertools.combinations(sharing, 2):
            if one.is_parameter and overlap(one.tensor, other.tensor):
                raise TracefitError(
                    f"{one.name} and {other.name} are different tensors on the same memory, and would come apart. "
                    "Tie them by assigning the same Parameter to both, or clone one."
                )
