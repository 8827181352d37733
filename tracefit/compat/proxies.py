"""Works around Thunder 0.2.6's proxies, which are slow and lack some of torch's dtypes."""

import functools
from typing import Any

import torch
from thunder.core import devices, dtypes
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.trace import TraceCtx, tracectx

_BY_ITEMSIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class QuickProxy(Proxy):
    """A proxy with plain attributes, whose name the caller takes from one counter.

    Thunder's proxies check their arguments, register their names in the current trace, and look up a context for each
    read of a shape. That would take a third of the passes' time.
    """

    name: Any = None  # It hides Thunder's property.

    def __init__(self, name: str, *layout: Any) -> None:
        """Create a proxy called `name`. For a tensor, `layout` is its shape, dtype and device."""
        self.__dict__.update(_attributes(*layout), name=name, _name=name, _tags=set())


class QuickTensorProxy(QuickProxy, TensorProxy):
    """A `QuickProxy` for a tensor, whose `shape` and `ndim` are plain attributes."""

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
    """Convert a torch dtype to Thunder's.

    Thunder has no uint16, uint32 or float8_e8m0, so those become an integer type of equal width. That is safe because
    ops run on torch's dtype.
    """
    known = dtypes._torch_to_thunder_dtype_map
    return known[dtype if dtype in known else _BY_ITEMSIZE[dtype.itemsize]]


def thunder_device(device: torch.device) -> devices.Device:
    """Convert a torch device to Thunder's, with the same type and index."""
    return devices.Device(device.type, device.index)
