"""Loading embeddings and output heads whose vocabulary has been resized, keeping the checkpoint's rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from tracefit.integrations.transformers import pretrained
from tracefit.materialize import history
from tracefit.materialize.formats.stored import Stored
from tracefit.materialize.slots import Slot


class Resized(NamedTuple):
    """The checkpoint's tensor for an embedding or head that has another number of rows in the model.

    `before` is the meta tensor from which `resize_token_embeddings` made the model's tensor, if that was called.
    """

    stored: Stored
    before: torch.Tensor | None

    def filled(self, whole: torch.Tensor, with_mean: bool) -> torch.Tensor:
        """Read the checkpoint's rows into `whole` and return it. With `with_mean`, the other rows get their mean."""
        count = min(len(whole), self.stored.shape[0])
        self.stored.read_into(whole[:count], (range(count), *map(range, whole.shape[1:])))
        if with_mean:
            whole[count:] = whole[:count].mean(0, dtype=torch.float32)
        return whole


def resized(
    model: nn.Module, found: Mapping[Slot, Sequence[Stored]], may_differ: Callable[[Slot], bool]
) -> dict[Slot, Resized]:
    """The slots whose vocabulary size differs from the checkpoint's for a legitimate reason.

    Another number of rows is a sign of the wrong model, unless the tensor was resized, or is an embedding or head that
    `may_differ`.
    """
    befores, library_model = history.resized_in(model), pretrained.find(model)[1]
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    tables.update(map(id, pretrained.vocabulary_of(library_model) if library_model is not None else ()))
    by_key: dict[str, Resized] = {}
    for slot, (stored, *_) in found.items():
        shape, before = slot.tensor.shape, befores.get(id(slot.tensor))
        has_other_rows = stored.shape != shape and stored.shape[1:] == shape[1:] and len(stored.shape) == len(shape)
        if has_other_rows and not stored.fault and stored.dtype.is_floating_point and stored.dtype.itemsize > 1:
            if before is not None and before.shape == stored.shape:
                by_key[stored.key] = Resized(stored, before)
            elif id(slot.tensor) in tables and may_differ(slot):
                by_key.setdefault(stored.key, Resized(stored, None))
    # peft's copy of a layer has the same key.
    return {slot: by_key[x.key] for slot, (x, *_) in found.items() if x.key in by_key and slot.tensor.shape != x.shape}
