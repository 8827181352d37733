"""The frozen part of a planned model: the adapters that train in its place, and the format that it is stored in."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from tracefit.errors import TracefitError, listing, printable
from tracefit.executors.quantized.formats import FLOAT8, MXFP4, Packing
from tracefit.integrations.peft import layers
from tracefit.materialize.slots import slots_of
from tracefit.mesh.layout import Layout
from tracefit.transforms.matrices import matrices_of, stacks_of

_FORMATS = {"mxfp4": (MXFP4, 32), "fp8": (FLOAT8, 128)}


class Adapters(NamedTuple):
    """LoRA adapters of this rank. `targets` end the names of modules or stacks. None means all linear layers."""

    rank: int
    targets: Sequence[str] | None = None


def with_adapters(model: Any, adapters: Adapters) -> nn.Module:
    """The peft model with these adapters."""
    try:
        import peft
    except ImportError:
        raise TracefitError("--lora needs peft. Run `pip install peft`.") from None
    # peft refuses a state-space mixer's `out_proj`, whose weight a fused kernel reads.
    mixers = (path for path, each in model.named_modules() if hasattr(each, "A_log") and hasattr(each, "D"))
    options: dict[str, Any] = {
        "target_modules": "all-linear",
        "exclude_modules": [f"{x}.out_proj" for x in mixers] or None,
    }
    if adapters.targets is not None:
        modules, stacks = [name for name, _ in model.named_modules()], [*stacks_of(model)]
        if unknown := [x for x in adapters.targets if not _named(x, [*modules, *stacks])]:
            raise TracefitError(f"--lora-targets names {listing(unknown)}, and the model has no such module or stack.")
        options = {
            "target_modules": [each for each in adapters.targets if _named(each, modules)],
            "target_parameters": [each for each in adapters.targets if _named(each, stacks)],
        }
    try:
        return peft.get_peft_model(model, peft.LoraConfig(r=adapters.rank, lora_alpha=2 * adapters.rank, **options))
    except ValueError as error:
        reason = " ".join(str(error).split())
        raise TracefitError(f"peft cannot add these adapters: {reason} Choose others with --lora-targets.") from error


def _named(target: str, names: Sequence[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for name in names)


def describe_adapters(model: Any) -> str:
    """A note on the layers that have adapters, and on the experts that have none."""
    tuner = model.base_model
    modules = dict.fromkeys(name.rpartition(".")[2] for name in tuner.targeted_module_names)
    adapted = dict.fromkeys(map(_last_two, tuner.targeted_parameter_names))
    names = layers.base_names(model)
    others = {_last_two(names[id(each)][0]): None for each in stacks_of(model).values()}.keys() - adapted.keys()
    advice = f" The experts have none; to adapt them, add {','.join(sorted(others))} to --lora-targets." * bool(others)
    return printable(f"The adapters are on {listing([*modules, *adapted], 12)}.{advice}")


def _last_two(name: str) -> str:
    return ".".join(name.replace(".base_layer", "").split(".")[-2:])


def quantization_of(config: Any) -> Any:
    """The config's `quantization_config`, or None."""
    return next(
        filter(None, (getattr(x, "quantization_config", None) for x in (config, config.get_text_config()))), None
    )


def stored_format(config: Any) -> tuple[str, int] | None:
    """The format and the block of a quantized checkpoint that `Materialize` reads, or else None."""
    settings = quantization_of(config)
    return _FORMATS.get(str(settings.get("quant_method"))) if isinstance(settings, dict) else None


def pack_as_stored(model: nn.Module, config: Any) -> Iterator[str]:
    """Pack the frozen weights that such a checkpoint usually has quantized, and yield a note if there are any."""
    if (found := stored_format(config)) is None:
        return
    names = stacks_of(model) if found[0] == MXFP4 else matrices_of(model)
    slots = [each for each in slots_of(model) if each.name in names and not each.tensor.requires_grad]
    for slot in slots:
        slot.packing = Packing(*found, slot.tensor.dtype, slot.tensor.size(-2 if found[0] == MXFP4 else -1))
        slot.replace(slot.as_parameter(slot.tensor.new_empty(slot.stored_shape, dtype=torch.uint8), Layout.on(None)))
    yield f"The checkpoint is in {found[0]}. " + (
        "Its frozen weights stay so." if slots else "Trained weights are widened."
    )
