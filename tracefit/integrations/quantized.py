"""Support for bitsandbytes' 4-bit weights, and for the low-bit optimizers of bitsandbytes and torchao.

Only `quantize_meta_model` imports one of these libraries before the user's program has.
"""

import functools
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tracefit.errors import OWN_PART, TracefitError

_BLOCK, _MIN_QUANTIZED, _MAP_BYTES = 256, 4096, 1024
_OWNER = "shard"  # The key, in the state of bitsandbytes' optimizers, that says which rank's shard it is for.
_CPU_TEMPORARIES = 10  # Float32 copies of the largest parameter. On a GPU, a step is one kernel.


def _class(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def is_4bit_class(cls: type) -> bool:
    """Whether `cls` is bitsandbytes' `Params4bit`.

    That class differs from a parameter only in `chunk` and `split`, and holds its scales in an attribute.
    """
    return cls is _class("bitsandbytes.nn.modules", "Params4bit")


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether `tensor` holds packed quantized values. Its dtype, which may be a float, then says nothing of them."""
    return getattr(tensor, "quant_state", None) is not None


def scales_of(tensor: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors of a packed weight's quantization state, including those of double quantization."""
    state = getattr(tensor, "quant_state", None)
    while state is not None:
        yield from (each for each in vars(state).values() if isinstance(each, torch.Tensor))
        state = state.state2


def keep_packing(model: nn.Module) -> None:
    """Stop 4-bit layers from repacking their weights in place for inference, as they do in `eval()` on some CPUs."""
    for each in model.modules():
        if isinstance(each, _class("bitsandbytes.nn.modules", "Linear4bit")):
            each.support_avx512bf16_for_cpu = False


def _is_bitsandbytes(optimizer: object) -> bool:
    return isinstance(optimizer, _class("bitsandbytes.optim.optimizer", "Optimizer8bit"))


def _is_torchao(optimizer: object) -> bool:
    return isinstance(optimizer, _class("torchao.optim.adam", "_AdamBase"))


def is_low_bit(optimizer: object) -> bool:
    """Whether this is an optimizer of bitsandbytes or torchao, which quantize state in blocks of a rank's shard."""
    return _is_bitsandbytes(optimizer) or _is_torchao(optimizer)


def options_of(optimizer: Any) -> dict[str, Any]:
    """Return the constructor arguments of a low-bit optimizer that are not among its `defaults`."""
    if _is_bitsandbytes(optimizer):
        is_fixed = any(each.__name__.endswith("8bit") for each in type(optimizer).__mro__)  # These refuse optim_bits=8.
        return {name: getattr(optimizer.args, name) for name in ("min_8bit_size", "optim_bits")[: 2 - is_fixed]}
    return {"block_size": optimizer.block_size} if _is_torchao(optimizer) else {}


def cost_of(optimizer: Any, shards: Iterable[tuple[int, int, torch.dtype]], is_cpu: bool) -> tuple[int, int]:
    """Return the bytes of a low-bit optimizer's state, and the bytes of the temporaries that a step needs.

    `shards` has the element count, number of dimensions and dtype of each local parameter. The cost is computed because
    it cannot be measured on a scaled-down model, whose small tensors would not be quantized.
    """
    counts = [(count, dtype) for count, _, dtype in shards]
    if _is_bitsandbytes(optimizer):
        name = optimizer.optimizer_name
        states = (
            3
            if name == "ademamix"
            else 1 + isinstance(optimizer, _class("bitsandbytes.optim.optimizer", "Optimizer2State"))
        )
        least = optimizer.args.min_8bit_size if optimizer.args.optim_bits == 8 else math.inf
        sizes = [4 * count if count < least else count + 4 * -(-count // _BLOCK) for count, _ in counts]
    else:
        name, block, states = type(optimizer).__name__, optimizer.block_size, 2 + optimizer.defaults["amsgrad"]
        sizes = [
            count // (2 if "4bit" in name else 1) + 4 * count // block + _MAP_BYTES
            if count >= _MIN_QUANTIZED and count % block == 0
            else count * dtype.itemsize
            for count, dtype in counts
        ]
    temporaries = _CPU_TEMPORARIES if is_cpu else 2 * _is_torchao(optimizer)
    return states * sum(-(-size // 512) * 512 for size in sizes), 4 * temporaries * max(counts, key=lambda x: x[0])[0]


def overridden_bytes(optimizer: Any) -> int:
    """Return the extra bytes of 8-bit state that an override keeps in float32, as transformers does for embeddings."""
    if not _is_bitsandbytes(optimizer) or optimizer.args.optim_bits != 8:
        return 0
    own = {id(each) for group in optimizer.param_groups for each in group["params"]}
    overrides = optimizer.mng.module_weight_config_triple
    wide = {getattr(module, name) for module, name, config in overrides if config.get("optim_bits") == 32}
    return sum(6 * getattr(each, "_local_tensor", each).numel() for each in wide if id(each) in own)


def _has_shards(optimizer: Any) -> bool:
    return any(isinstance(each, DTensor) for group in optimizer.param_groups for each in group["params"])


@functools.cache
def support_shards() -> None:
    """Let bitsandbytes' optimizers step on shards from now on."""
    register_optimizer_step_pre_hook(step_on_shards)


def step_on_shards(optimizer: Any, *_: Any) -> None:
    """Patch a bitsandbytes optimizer, before its first step, to update the local tensor of each DTensor.

    Its kernels take only plain tensors. The state that it then keeps is that of this rank's shard.
    """
    if not _is_bitsandbytes(optimizer) or "update_step" in vars(optimizer):
        return
    if not _has_shards(optimizer):
        return
    if optimizer.args.max_unorm:
        raise TracefitError(
            f"{type(optimizer).__name__} takes norms of whole tensors. On shards, use an elementwise one."
        )

    def on_part(usual: Any, group: Any, parameter: Any, *place: int) -> None:
        if not isinstance(parameter, DTensor):
            return usual(group, parameter, *place)
        part = parameter.to_local().detach()
        part.grad, optimizer.state[part] = parameter.grad.to_local(), optimizer.state[parameter]  # type: ignore[union-attr]
        try:
            usual(group, part, *place)
        finally:
            del optimizer.state[part]
        optimizer.state[parameter][_OWNER] = _owner_of(parameter)

    def get_config(usual: Any, group_at: int, at: int, group: Any) -> dict[str, Any]:
        config = usual(group_at, at, group)
        return config | {"min_8bit_size": 0 if group["params"][at].numel() >= config["min_8bit_size"] else math.inf}

    for name, wrapper in ("init_state", on_part), ("update_step", on_part), ("get_config", get_config):
        setattr(optimizer, name, functools.partial(wrapper, getattr(optimizer, name)))


def has_local_state(optimizer: Any) -> bool:
    """Whether the optimizer keeps a shard's state in plain tensors, which do not show that they are sharded."""
    return _is_bitsandbytes(optimizer) and _has_shards(optimizer)


def _owner_of(shard: DTensor) -> tuple[list[int], list[int]]:
    """Return this rank's coordinate in the shard's mesh, and the mesh's shape."""
    return [*(shard.device_mesh.get_coordinate() or ())], [*shard.device_mesh.shape]


def check_owner(shard: DTensor, state: dict[str, Any]) -> None:
    """Raise unless a parameter's local `state` was created at this rank's coordinate, in a mesh of this shape."""
    if state and state.get(_OWNER) != _owner_of(shard):
        own, saved = (
            "the coordinate {} in {}".format(*x) if x else "whole tensors"
            for x in (_owner_of(shard), state.get(_OWNER))
        )
        raise TracefitError(f"This quantized state is for {saved}, and this rank has {own}. {OWN_PART}")


def entries_to_save(state: dict[str, Any]) -> dict[str, Any]:
    """Return a parameter's state without its owner entry, since a tracefit checkpoint records the owner itself."""
    return {key: value for key, value in state.items() if key != _OWNER}


def has_own_state(optimizer: Any) -> bool:
    """Whether each rank must save this optimizer's state separately, in the form that `flattened` returns."""
    return _is_torchao(optimizer) or has_local_state(optimizer)


def flattened(value: Any) -> Any:
    """Convert one state entry to plain tensors: a DTensor to its local tensor, a quantized one to a dict of parts."""
    value = value.to_local() if isinstance(value, DTensor) else value
    return (
        {name: getattr(value, name) for name in value.__tensor_flatten__()[0]}
        if hasattr(value, "__tensor_flatten__")
        else value
    )


def restored(optimizer: Any, parameter: Any, entries: dict[str, Any]) -> dict[str, Any]:
    """Rebuild a parameter's optimizer state from the `flattened` entries that this rank has saved."""
    owner = {_OWNER: _owner_of(parameter)} if _is_bitsandbytes(optimizer) and isinstance(parameter, DTensor) else {}
    return {key: _restored(optimizer, parameter, key, value) for key, value in entries.items()} | owner


def _restored(optimizer: Any, parameter: torch.Tensor, key: str, value: Any) -> Any:
    if key == "step" or not isinstance(value, torch.Tensor | dict):
        return value
    if _is_bitsandbytes(optimizer):
        return value.to(parameter.device)  # type: ignore[union-attr]
    result = optimizer._new_buffer(parameter.detach(), key == "exp_avg")
    parts = flattened(result)
    for target, source in (
        ((parts[name], value[name]) for name in parts) if isinstance(parts, dict) else [(parts, value)]
    ):
        target.copy_(source)
    return result


def quantize_meta_model(model: Any) -> None:
    """Give a meta model the NF4 layers, with double quantization, that transformers would load. It is for a dry run."""
    import bitsandbytes
    from bitsandbytes.functional import QuantState

    def meta_tensor(count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(count, dtype=dtype, device="meta")

    head = model.get_output_embeddings()
    for name, old in [(name, x) for name, x in model.named_modules() if type(x) is nn.Linear and x is not head]:
        dtype, blocks = old.weight.dtype, -(-old.weight.numel() // 64)
        inner = QuantState(
            meta_tensor(-(-blocks // 256), torch.float32),
            None,
            meta_tensor(256, torch.float32),
            256,
            None,
            torch.float32,
        )
        offset, code = torch.zeros((), device="cpu"), meta_tensor(16, torch.float32)
        state = QuantState(meta_tensor(blocks, torch.uint8), old.weight.shape, code, 64, "nf4", dtype, offset, inner)
        new = bitsandbytes.nn.Linear4bit(
            old.in_features, old.out_features, False, dtype, quant_type="nf4", device="meta"
        )
        packed = meta_tensor(-(-old.weight.numel() // 2), torch.uint8)[:, None]
        new.weight, new.bias = (
            bitsandbytes.nn.Params4bit(packed, False, state, 64, True, "nf4", bnb_quantized=True),
            old.bias,
        )
        model.set_submodule(name, new)
    model.is_loaded_in_4bit = True
