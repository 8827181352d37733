"""Replacements for the few methods of a model that cannot run unchanged on the jitted module."""

import functools
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tracefit.compat import dtensor
from tracefit.compat.dtensor import shard_like
from tracefit.errors import TracefitError
from tracefit.executors.quantized.formats import as_weight, packing_of
from tracefit.integrations.peft.layers import has_adapters
from tracefit.materialize.build import build
from tracefit.materialize.export import by_library, save_pretrained, save_shards_of
from tracefit.materialize.slots import slots_of
from tracefit.materialize.source import Source
from tracefit.materialize.state_dict import packings_in, repacked
from tracefit.mesh import protection
from tracefit.mesh.claims import Claim
from tracefit.runtime.generate import generate
from tracefit.runtime.routes import Routes
from tracefit.runtime.same_batch import SameBatch


class Role(Enum):
    """What an attribute of a transformers, peft or diffusers model does, if the jitted module must replace it."""

    DEVICE = auto()  # It is read off a weight, which may be offloaded.
    GENERATES = auto()
    SAVES = auto()
    SAVES_WHOLE = auto()  # The library's own code does it, from whole weights.
    ADDS_PARAMETERS = auto()
    UNWRAPS = auto()
    RESIZES = auto()
    MERGES = auto()
    CONVERTS = auto()


ROLES = {
    "device": Role.DEVICE,
    "generate": Role.GENERATES,
    "save_pretrained": Role.SAVES,
    "resize_token_embeddings": Role.RESIZES,
    "merge_adapter": Role.MERGES,
    "_apply": Role.CONVERTS,
    **dict.fromkeys(("add_adapter", "load_adapter", "load_lora_adapter"), Role.ADDS_PARAMETERS),
    **dict.fromkeys(("push_to_hub", "save_lora_adapter"), Role.SAVES_WHOLE),
    **dict.fromkeys(("merge_and_unload", "unload"), Role.UNWRAPS),
}


class Methods:
    """One jitted model's replacements for the attributes in `ROLES`.

    The model computes on `device`. Its weights are stored elsewhere if it `offloads`.
    """

    def __init__(self, routes: Routes, batch: SameBatch, device: torch.device, offloads: bool) -> None:
        self._routes, self._batch, self._device, self.offloads = routes, batch, device, offloads
        self._model: Any = routes.model
        self._layout, self._is_quantized = batch.layout, bool(packings_in(routes.model))

    def instead_of(self, name: str, value: Any) -> Any:
        """What the jitted model has in the place of the original's attribute."""
        role, is_sharded = ROLES.get(name), self._layout.mesh is not None
        if role is Role.DEVICE:
            return self._device if self.offloads and isinstance(value, torch.device) else value
        if role in (Role.MERGES, Role.CONVERTS) and not self._is_quantized:
            return value
        is_usual = not is_sharded and (role is Role.RESIZES or not self._is_quantized)
        if role is None or (role in (Role.SAVES, Role.SAVES_WHOLE, Role.UNWRAPS, Role.RESIZES) and is_usual):
            return value
        return functools.wraps(value)(lambda *args, **kwargs: self._run(role, value, args, kwargs))

    def _run(self, role: Role, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if role is Role.SAVES:
            return save_pretrained(self._model, *args, **kwargs)
        if role is Role.SAVES_WHOLE:
            return by_library(method.__name__, self._model, *args, **kwargs)
        if role is Role.RESIZES:
            return _same_embeddings(self._model, *args, **kwargs)
        if role is Role.GENERATES and self._routes.is_strict:
            return generate(self._routes, self._batch, self._device if self.offloads else None, args, kwargs)
        if role is Role.GENERATES:
            with self._routes.plainly():
                return self._model.generate(*args, **kwargs)
        if role is Role.CONVERTS:
            _check_no_cast(self._model, *args[:1])
            return method(*args, **kwargs)
        if self._is_quantized and method.__name__ in ("merge_and_unload", "merge_adapter"):
            raise TracefitError(
                "An adapter cannot be merged into quantized weights in place. "
                "tracefit.export(folder, model, merge=True) writes the merged model."
            )
        is_away = self.offloads and self._device.type != "cpu"
        if role is Role.ADDS_PARAMETERS and is_away and not has_adapters(self._model):
            raise TracefitError("This model's weights are offloaded. Add its first adapter before thunder.jit.")
        result = method(*args, **kwargs)
        if role is Role.UNWRAPS:
            save_shards_of(result)
        else:
            self.adopt_new_modules()
        return result

    def own_parts(
        self, parameters: Mapping[str, torch.Tensor], values: Mapping[str, Any], assigns: bool
    ) -> dict[str, Any]:
        """The part of each of `values` that this rank's parameter of that name is to load.

        If one rank is given the shards of another, all ranks raise.
        """
        if assigns and any(map(packing_of, parameters.values())):
            raise TracefitError("Quantized weights cannot be replaced. Call load_state_dict without assign=True.")
        parts = {name: self._own_part(name, each, values[name]) for name, each in parameters.items()}
        mesh = self._layout.mesh
        loaded = {name: x for name, x in parts.items() if isinstance(x, DTensor) and x.device_mesh is not mesh}
        if mesh is not None and loaded:
            with self._layout.ranks.together("Every rank must load its shards."):
                parts |= {name: protection.on_mesh(each, mesh) for name, each in loaded.items()}
        return parts

    def _own_part(self, name: str, parameter: torch.Tensor, value: Any) -> Any:
        is_values = isinstance(value, torch.Tensor) and value.is_floating_point()
        if packing_of(parameter) and is_values and value.shape == as_weight(parameter).shape:
            own = dtensor.local(shard_like(parameter, value))
            return dtensor.like(parameter, repacked(name, parameter, own))
        return shard_like(parameter, value)

    def adopt_new_modules(self) -> None:
        """Shard the parameters added since `thunder.jit`, with rank 0's values, and route new modules' calls."""
        layout = self._layout
        if layout.mesh is not None:
            with layout.ranks.together("Every rank must add the same parameters.") as vote:
                slots = [x for x in slots_of(self._model) if x.is_parameter and not isinstance(x.tensor, DTensor)]
                vote.claim = Claim(each.describe() for each in slots)
            build(slots, layout, Source(self._model, slots, layout), self._device, {})
        self._routes.open()


def _check_no_cast(model: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Raise if `to()` or the like would change the quantized weights' dtype, since it would skip them."""
    for dtype in {each.dtype for each in packings_in(model).values()}:
        if (other := convert(torch.empty(0, dtype=dtype)).dtype) != dtype:
            raise TracefitError(f"Quantized {dtype} weights cannot become {other}. Cast the model before thunder.jit.")


def _same_embeddings(
    model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
) -> Any:
    """`resize_token_embeddings` for a sharded model, which allows only a call that changes nothing.

    Trainers make such calls.
    """
    count = len((embeddings := model.get_input_embeddings()).weight)
    if new_num_tokens not in (None, count) or count % (pad_to_multiple_of or 1):
        raise TracefitError("The embeddings are sharded. Call resize_token_embeddings first, and then thunder.jit.")
    return embeddings
