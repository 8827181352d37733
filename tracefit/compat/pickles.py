"""Finding the tensors in a `torch.save` file without loading them, through torch's private `weights_only` unpickler.

`torch.load` onto the meta device keeps no offsets for a legacy file, and reads all of it.
"""

from dataclasses import dataclass
from typing import Any, BinaryIO

import torch
from torch._weights_only_unpickler import Unpickler


@dataclass(frozen=True)
class MetaStorage:
    """A meta storage that is the placeholder for one storage in the file, with that storage's size in bytes."""

    storage: torch.UntypedStorage
    nbytes: int

    @property
    def id(self) -> int:
        """The identity of the storage, which equals `fake.storage_id` of each tensor that views it."""
        return self.storage._cdata


class MetaUnpickler(Unpickler):
    """An unpickler that yields meta tensors. `storages` has their storages so far, by their key in the file."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, MetaStorage] = {}

    def persistent_load(self, reference: Any) -> Any:
        _, kind, key, _, count, *view = reference
        if any(view):
            raise ValueError("it has the storage views of torch before 0.4")
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        if key not in self.storages:
            nbytes = count * dtype.itemsize
            self.storages[key] = MetaStorage(torch.UntypedStorage(nbytes, device="meta"), nbytes)
        return torch.storage.TypedStorage(wrap_storage=self.storages[key].storage, dtype=dtype, _internal=True)
