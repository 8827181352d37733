"""Thunder's proxies, for what torch has and Thunder 0.2.6 lacks."""

from contextlib import AbstractContextManager

import torch
from thunder.core import devices, dtypes
from thunder.core.trace import TraceCtx, tracectx

_BY_ITEMSIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def thunder_dtype(dtype: torch.dtype) -> dtypes.dtype:
    """Thunder has no uint16, uint32 or float8_e8m0. Ops run on torch's dtype, so one of equal width can stand in."""
    known = dtypes._torch_to_thunder_dtype_map
    return known[dtype if dtype in known else _BY_ITEMSIZE[dtype.itemsize]]


def thunder_device(device: torch.device) -> devices.Device:
    return devices.Device(device.type, device.index)


def unregistered_name() -> AbstractContextManager[None]:
    """A proxy insists on entering its name in the current trace. Ours come from one counter, so any trace will do."""
    return tracectx(TraceCtx())
