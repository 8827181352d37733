"""The bytes behind phantom tensors, as CPU tensors, and the tensors among an op's arguments."""

import contextlib
import ctypes

import torch

from tests.phantom import IS_ACTIVE

LAUNCHES, SYNCS, TO_HOST, TO_DEVICE, PINNED = range(5)  # The driver's counters.
driver = ctypes.CDLL("libcuda.so.1") if IS_ACTIVE else None
if IS_ACTIVE:
    driver.phantom_count.restype = ctypes.c_long
    driver.phantom_host_address.restype, driver.phantom_host_address.argtypes = ctypes.c_void_p, [ctypes.c_void_p]


@contextlib.contextmanager
def unobserved():
    """Keeps the phantom's own CPU ops from modes, autograd, autocast and profilers."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def on_host(tensor):
    """A CPU tensor in the same bytes."""
    if not isinstance(tensor, torch.Tensor) or not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    if not storage.nbytes():
        raise RuntimeError("phantom: a kernel was given a tensor whose memory has been freed")
    same = torch._C._construct_storage_from_data_pointer(
        driver.phantom_host_address(storage.data_ptr()), torch.device("cpu"), storage.nbytes()
    )
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
        same, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def leaves(value):
    if isinstance(value, (list, tuple)):
        return [leaf for each in value for leaf in leaves(each)]
    return [value]


def tensors(*values):
    return [each for each in leaves(values) if isinstance(each, torch.Tensor)]


def mapped(function, value):
    return [mapped(function, each) for each in value] if isinstance(value, (list, tuple)) else function(value)


def named_arguments(op, args, kwargs):
    return dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs


def written_by(op, named):
    """A batch norm's schema does not say that it writes its running statistics."""
    schema = op._schema.arguments
    names = (x.name for x in schema if (x.alias_info and x.alias_info.is_write) or x.name.startswith("running_"))
    return tensors([*map(named.get, names)])
