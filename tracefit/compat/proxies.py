"""Thunder's proxies, for what torch has and Thunder 0.2.6 lacks."""

import functools
from typing import Any

import torch
from thunder.core import devices, dtypes
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.trace import TraceCtx, tracectx

_BY_ITEMSIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class QuickProxy(Proxy):
    """Thunder's proxies check their arguments, enter their names in the current trace, and look up a context for each
    read of a shape. That was a third of the passes' time. These have plain attributes, and names from one counter.
    """

    name: Any = None  # It hides Thunder's property.

    def __init__(self, name: str, *layout: Any) -> None:
        """A tensor's `layout` is its shape, dtype and device."""
        self.__dict__.update(_attributes(*layout), name=name, _name=name, _tags=set())


class QuickTensorProxy(QuickProxy, TensorProxy):
    shape: Any = None
    ndim: Any = None


@functools.lru_cache(maxsize=4096)
def _attributes(shape: Any = None, dtype: Any = None, device: Any = None) -> dict[str, Any]:
    with tracectx(TraceCtx()):
        if shape is None:
            return vars(Proxy())
        proxy = TensorProxy(shape=shape, dtype=thunder_dtype(dtype), device=thunder_device(device))
    return vars(proxy) | {"shape": shape, "ndim": len(shape)}


def thunder_dtype(dtype: torch.dtype) -> dtypes.dtype:
    """Thunder has no uint16, uint32 or float8_e8m0. Ops run on torch's dtype, so one of equal width can stand in."""
    known = dtypes._torch_to_thunder_dtype_map
    return known[dtype if dtype in known else _BY_ITEMSIZE[dtype.itemsize]]


def thunder_device(device: torch.device) -> devices.Device:
    return devices.Device(device.type, device.index)
