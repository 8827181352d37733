"""The files in which diffusers keeps a model and its adapters. Nothing here imports diffusers before the user has."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tracefit.errors import TracefitError, listing

STEM = "diffusion_pytorch_model"


def is_model(module: nn.Module) -> bool:
    """Whether this is one of diffusers' models, such as a UNet or a transformer."""
    library = sys.modules.get("diffusers.models.modeling_utils")
    return library is not None and isinstance(module, library.ModelMixin)


def save_adapter(model: Any, folder: Path, state: dict[str, torch.Tensor]) -> None:
    """Write the adapter's tensors in `state`, a state dict of the model, for a pipeline's `load_lora_weights`."""
    from diffusers.loaders import UNet2DConditionLoadersMixin
    from diffusers.loaders.lora_base import LoraBaseMixin
    from peft import get_peft_model_state_dict

    if len(model.peft_config) > 1:
        raise TracefitError(
            f"diffusers' file holds one adapter, and the model has {listing(model.peft_config)}. Call "
            "model.save_lora_adapter(folder, adapter_name) for each, on every rank."
        )
    ((name, config),) = model.peft_config.items()
    part = "unet" if isinstance(model, UNet2DConditionLoadersMixin) else "transformer"
    layers = get_peft_model_state_dict(model, state, name)
    LoraBaseMixin._save_lora_weights(str(folder), {part: layers}, {part: config.to_dict()})
