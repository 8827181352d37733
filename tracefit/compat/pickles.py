"""torch's `weights_only` unpickler, told where tensors lie instead of loading them.

`torch.load` onto the meta device keeps no offsets for a legacy file, and reads all of it.
"""

from dataclasses import dataclass
from typing import Any, BinaryIO

import torch
from torch._weights_only_unpickler import Unpickler


@dataclass(frozen=True)
class MetaStorage:
    storage: torch.UntypedStorage
    nbytes: int

    @property
    def id(self) -> int:
        return self.storage._cdata


class MetaUnpickler(Unpickler):
    """`storages` has those of the tensors loaded so far, by their key in the file."""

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
