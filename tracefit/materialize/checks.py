"""Checks of a checkpoint beyond its tensors' names: for an adapter, for quantization, and a digest of sampled bytes."""

import hashlib
import re
from collections.abc import Collection
from typing import Any

from tracefit.errors import TracefitError, listing
from tracefit.executors.collectives import as_bytes
from tracefit.materialize.formats.files import Checkpoint, read_json
from tracefit.materialize.formats.stored import Stored

# What the quantizers that transformers knows put beside a weight, or in its place.
_OF_QUANTIZER = re.compile(
    r"(?P<layer>.*)\.(weight_(scale\w*|packed|zero_point|global_scale)|scale_weight|qweight|qzeros|SCB|W_q"
    r"|weight\.(absmax|quant_\w+)|\w+_(blocks|scales|scale_inv))(\..*)?"
)
_MOST_SAMPLED, _RUN = 2048, 32


def check_no_adapter(checkpoint: Checkpoint) -> None:
    """Raise if the checkpoint's folder has a peft adapter, which `from_pretrained` would put on the model."""
    if checkpoint.is_whole_folder and (path := checkpoint.beside("adapter_config.json", is_needed=False)):
        raise TracefitError(
            f"{checkpoint.name} has an adapter ({path}), which Materialize would leave out. Put it on the model first, "
            "with peft.PeftModel.from_pretrained, or name the file of the base weights to load those alone."
        )


def check_not_quantized(checkpoint: Checkpoint, unused: Collection[str], has_faults: bool) -> None:
    """Raise if the checkpoint is quantized, judging by its `unused` keys or by its config.

    A config may still name a quantizer after its weights have been dequantized. So the config counts only with
    `has_faults`, which says that the checkpoint does not fit the model.
    """
    signs = [key for key in unused if _OF_QUANTIZER.fullmatch(key)]
    is_understood = any(x.fault or any(piece.packing for piece in x.pieces) for x in checkpoint.tensors.values())
    if not signs and has_faults and not is_understood:
        signs = ["a quantization_config"] * bool(_quantization_config(checkpoint))
    if signs:
        raise TracefitError(
            f"The checkpoint {checkpoint.name} is quantized: it has {listing(signs, 3)}. Materialize loads plain "
            "weights, MXFP4, and float8 with block scales. Name the model that it was made from, and add Quantize(), "
            "or load it with from_pretrained and leave Materialize out."
        )


def _quantization_config(checkpoint: Checkpoint) -> Any:
    config = read_json(path) if (path := checkpoint.beside("config.json", is_needed=False)) else {}
    found = (x.get("quantization_config") for x in (config, config.get("text_config")) if isinstance(x, dict))
    return next(filter(None, found), None)


def float8_block_size(checkpoint: Checkpoint) -> list[int] | None:
    """The rows and columns that share a scale, if the checkpoint's config gives them."""
    config = _quantization_config(checkpoint)
    size = config.get("weight_block_size") if isinstance(config, dict) else None
    return size if isinstance(size, list) and [type(x) is int and x > 0 for x in size] == [True] * 2 else None


def sample_of(checkpoint: Checkpoint, keys: Collection[str]) -> str:
    """A digest by which ranks check that they read the same checkpoint.

    It covers a few elements at the start, the middle and the end of up to 2,048 of the tensors named by `keys`. For a
    `torch.distributed.checkpoint` folder it covers the metadata instead.
    """
    digest = hashlib.blake2b(checkpoint.identity, digest_size=8)
    chosen = sorted(keys) if not checkpoint.is_native else []
    for key in chosen[:: 1 + len(chosen) // _MOST_SAMPLED]:
        for run in _sample_boxes(stored := checkpoint.tensors[key]):
            digest.update(as_bytes(stored.read(run, stored.dtype, "cpu").reshape(-1)).numpy().data)
    return digest.hexdigest()


def _sample_boxes(stored: Stored) -> list[tuple[range, ...] | None]:
    if not stored.shape or not all(stored.shape):
        return [None] * (not stored.shape)
    *outer, last = stored.shape
    length = min(last, _RUN)
    starts = ([(size - 1) * half // 2 for size in outer] + [(last - length) * half // 2] for half in range(3))
    return [(*(range(x, x + 1) for x in each[:-1]), range(each[-1], each[-1] + length)) for each in starts]
