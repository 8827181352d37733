"""Reading and writing safetensors files one tensor at a time.

The safetensors library only checks the files, since it can read only through a memory map, and write only all at once.
"""

import json
from pathlib import Path
from typing import Any, BinaryIO

import safetensors
import torch

from tracefit.errors import TracefitError
from tracefit.ir import contiguous_strides
from tracefit.materialize.formats.stored import FileRegion, Stored, check_header_size, damaged

MOST_FILE_BYTES = 5 * 10**9
_HEADER_SPACE = 2**16 - 8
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
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def tensors_in(path: Path, file: BinaryIO) -> dict[str, Stored]:
    """The tensors of a safetensors file by key, located from its header without reading their data."""
    length = int.from_bytes(file.read(8), "little")
    check_header_size(path, length)
    try:
        with safetensors.safe_open(path, "numpy"):
            header = json.loads(file.read(length))
    except safetensors.SafetensorError as error:
        raise damaged(path, error) from None

    def stored(key: str, entry: dict[str, Any]) -> Stored:
        if entry["dtype"] not in _DTYPES:
            return Stored(path, key, fault=f"has the dtype {entry['dtype']}, which is not supported")
        start, shape = 8 + length + entry["data_offsets"][0], tuple(entry["shape"])
        return Stored.of(key, FileRegion(path, start, _DTYPES[entry["dtype"]], shape, contiguous_strides(shape)))

    return {key: stored(key, entry) for key, entry in header.items() if key != "__metadata__"}


def check_dtype(key: str, tensor: torch.Tensor) -> None:
    """Raise if safetensors cannot hold the tensor's dtype."""
    if tensor.dtype not in _NAMES:
        raise TracefitError(f"{key} is {tensor.dtype}, which safetensors cannot hold. Cast it first.")


class Writer:
    """Writes tensors to safetensors files as they come, and names the files as transformers does.

    Each file starts with reserved space for its header, which `close` fills in.
    """

    def __init__(self, folder: Path, stem: str = "model") -> None:
        self._folder, self._stem = folder, stem
        self._headers: list[dict[str, Any]] = []
        self._unaligned: list[tuple[str, torch.Tensor]] = []
        self._total = self._used = self._header_bytes = 0

    def add(self, key: str, tensor: torch.Tensor) -> None:
        """Write a CPU tensor. One whose size is not a multiple of 8 bytes is held back until `close`."""
        check_dtype(key, tensor)
        if tensor.nbytes % 8:  # The format allows no gaps, so this would misalign every later tensor.
            self._unaligned.append((key, tensor))
        else:
            self._write(key, tensor)

    def close(self) -> None:
        """Write the remaining tensors and the headers, name the files, and add an index if there are several."""
        for key, tensor in sorted(self._unaligned, key=lambda item: -item[1].itemsize):
            self._write(key, tensor)
        count = len(self._headers)
        weight_map: dict[str, str] = {}
        for index, header in enumerate(self._headers):
            text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode().ljust(_HEADER_SPACE)
            with open(self._folder / str(index), "r+b") as file:
                file.write(len(text).to_bytes(8, "little") + text)
            name = self._stem + f"-{index + 1:05}-of-{count:05}" * (count > 1) + ".safetensors"
            (self._folder / str(index)).rename(self._folder / name)
            weight_map |= dict.fromkeys(header, name)
        if count > 1:
            index_text = json.dumps({"metadata": {"total_size": self._total}, "weight_map": weight_map}, indent=2)
            (self._folder / f"{self._stem}.safetensors.index.json").write_text(index_text, "utf-8")

    def _write(self, key: str, tensor: torch.Tensor) -> None:
        entry = {"dtype": _NAMES[tensor.dtype], "shape": list(tensor.shape)}
        entry_bytes = len(json.dumps({key: entry})) + 64  # The offsets are still to come.
        is_full = self._used + tensor.nbytes > MOST_FILE_BYTES or self._header_bytes + entry_bytes > _HEADER_SPACE
        if is_full or not self._headers:
            (self._folder / str(len(self._headers))).write_bytes(bytes(8 + _HEADER_SPACE))
            self._headers.append({})
            self._used, self._header_bytes = 0, 64
        with open(self._folder / str(len(self._headers) - 1), "ab") as file:
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        self._headers[-1][key] = entry | {"data_offsets": [self._used, self._used + tensor.nbytes]}
        self._used += tensor.nbytes
        self._total += tensor.nbytes
        self._header_bytes += entry_bytes
