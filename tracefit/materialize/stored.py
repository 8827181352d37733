"""Reading rows of the tensors in a safetensors file.

The safetensors library checks the file. The rows are read with `readinto`, because the library's memory map would
count each page that is touched against the process until the file is closed.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch

from tracefit.errors import TracefitError

_CHUNK_BYTES = 8 * 2**20
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


@dataclass(frozen=True)
class Stored:
    path: Path
    key: str
    dtype: torch.dtype | None  # None if torch has no such type.
    shape: tuple[int, ...]
    start: int

    def read_into(self, target: torch.Tensor, first_row: int) -> None:
        """Fill the contiguous `target`, of any dtype and device, from the rows that start at `first_row`."""
        assert self.dtype is not None
        direct = target.dtype == self.dtype and target.is_cpu
        try:
            with open(self.path, "rb") as file:
                file.seek(self.start + first_row * math.prod(self.shape[1:]) * self.dtype.itemsize)
                for part in target.view(-1).split(_CHUNK_BYTES // self.dtype.itemsize):
                    raw = part if direct else torch.empty(len(part), dtype=self.dtype, device="cpu")
                    if len(part) and file.readinto(raw.view(torch.uint8).numpy().data) != raw.nbytes:
                        raise OSError("the file ends too early")
                    if not direct:
                        part.copy_(raw)
        except OSError as error:
            raise TracefitError(f"Cannot read {self.key} from {self.path}: {error}. Fetch or save it again.") from None


def tensors_in(path: Path) -> dict[str, Stored]:
    try:
        with open(path, "rb") as file:
            prefix = file.read(8)
            _check(path, prefix)
            length = int.from_bytes(prefix, "little")
            header = json.loads(file.read(length))
    except OSError as error:
        raise TracefitError(f"Cannot read {path}: {error.strerror or error}. Fetch or save it again.") from None
    return {
        key: Stored(
            path, key, _DTYPES.get(entry["dtype"]), tuple(entry["shape"]), 8 + length + entry["data_offsets"][0]
        )
        for key, entry in header.items()
        if key != "__metadata__"
    }


def _check(path: Path, prefix: bytes) -> None:
    if prefix == b"version ":
        raise TracefitError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise TracefitError(
            f"{path} is damaged or is not a safetensors file ({error}). Fetch or save it again; "
            "other formats are not supported yet."
        ) from None
