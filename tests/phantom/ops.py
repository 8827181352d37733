"""Wraps aten's CUDA kernels. Each still checks its arguments and allocates; the CPU then computes its values."""

import functools
import threading
import warnings

import torch

from tests.phantom import HAS_VALUES, races, references, work
from tests.phantom.memory import (
    LAUNCHES,
    SYNCS,
    driver,
    leaves,
    mapped,
    named_arguments,
    on_host,
    tensors,
    unobserved,
    written_by,
)

# Without values, only these are computed, on small tensors of whole numbers: enough for masks, positions and labels.
_WHOLE_NUMBER_NAMES = """arange add sub mul div floor_divide remainder neg abs eq ne lt le gt ge all any sum cumsum max
min amax amin aminmax maximum minimum clamp cat copy fill zero where masked_fill index index_select gather scatter
_index_put_impl sort flip roll tril triu equal nonzero masked_select bincount repeat_interleave searchsorted bucketize
argmax _unique2 unique_consecutive isin bitwise_and bitwise_or bitwise_not logical_and logical_or logical_not"""
_WHOLE_NUMBER_OPS = set(_WHOLE_NUMBER_NAMES.split())
_SIZED_BY_VALUES = {
    "nonzero",
    "masked_select",
    "bincount",
    "repeat_interleave",
    "_unique2",
    "_unique",
    "unique_consecutive",
    "unique_dim",
    "equal",
}
_NO_WORK = (
    "empty",
    "set",
    "resize",
    "view",
    "as_strided",
    "_reshape_alias",
    "unfold",
    "record_stream",
    "is_set_to",
    "_local_scalar_dense",
    "_fused_sdp_choice",
    "is_pinned",
    "_pin_memory",
    "_nested",
    "_sparse",
    "_to_sparse",
)
_HALVES = (torch.bfloat16, torch.float16)
_SMALL = 2**22
_inside = threading.local()


def install(counting=False):
    """Returns the library that holds the wrappers. Those for `counting` take the ops that have none otherwise."""
    library = torch.library.Library("aten", "IMPL")
    for full_name in _cuda_ops():
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        is_needed = HAS_VALUES or name.rstrip("_") in _WHOLE_NUMBER_OPS or name in references.WATCHED
        if is_needed != counting:
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            wrapper = functools.partial(_call, op, name, _native(op))
            with warnings.catch_warnings(action="ignore"):
                library.impl(op, wrapper, "CUDA", with_keyset=True)
    return library


def _native(op):
    """Python sees a wrapped number as a number, which the real kernel then does not take for a tensor."""
    kernel = torch.library.get_kernel(op, "CUDA")
    places = [at for at, each in enumerate(op._schema.arguments) if str(each.type) == "Tensor" and not each.kwarg_only]

    def call(keys, *args, **kwargs):
        numbers = [at for at in places if isinstance(args[at], (int, float, complex))]
        if numbers:
            like, args = tensors(args, [*kwargs.values()])[0], [*args]
            with unobserved():
                for at in numbers:
                    args[at] = torch.ones((), dtype=torch.result_type(like, args[at]), device="cpu")
        return kernel.call_boxed(keys, *args, **kwargs)

    return call


@functools.cache
def _cuda_ops():
    names = [
        *torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"),
        "aten::copy_",
        "aten::convolution",
        "aten::convolution_backward",
    ]
    bases = {each: each[6:].partition(".")[0] for each in names if each.startswith("aten::")}
    return [
        each
        for each, base in bases.items()
        if not base.startswith(("empty", "set_", "resize_", "view", "_nested", "_sparse")) and base not in _NO_WORK
    ]


def _call(op, name, native, keys, *args, **kwargs):
    if getattr(_inside, "op", None):
        return native(keys, *args, **kwargs)
    inputs = tensors(args, [*kwargs.values()])
    computes = HAS_VALUES or (
        name.rstrip("_") in _WHOLE_NUMBER_OPS and all(x.numel() <= _SMALL and not x.is_floating_point() for x in inputs)
    )
    if not (computes or work.active or name in references.WATCHED):
        return native(keys, *args, **kwargs)
    named = named_arguments(op, args, kwargs)
    written = written_by(op, named)
    if HAS_VALUES:
        races.note_kernel(name, inputs, written)
    _inside.op = op
    try:
        if name in _SIZED_BY_VALUES or (
            name in ("index", "_index_put_impl_") and any(x.dtype is torch.bool for x in tensors(named["indices"]))
        ):
            return _without_native(op, name, named, written, inputs[0].device)
        references.check(name, named)
        seed = _seed(named, inputs) if computes and torch.Tag.nondeterministic_seeded in op.tags else None
        with unobserved():
            before = {id(each): on_host(each).clone() for each in written if computes and name != "copy_"}
        launches = driver.phantom_count(LAUNCHES)
        result = (
            references.STAND_INS[name](op, **named) if name in references.STAND_INS else native(keys, *args, **kwargs)
        )
        if name in references.STAND_INS:
            driver.phantom_add(LAUNCHES, 1)
        if HAS_VALUES and not written:
            races.note_kernel(name, (), tensors(result))
        if computes and (HAS_VALUES or all(each.numel() <= _SMALL for each in tensors(result))):
            _fill(op, name, named, before, written, result, seed)
        if work.active and driver.phantom_count(LAUNCHES) > launches:
            with unobserved():
                work.add_op(name, named, written, result)
        return result
    finally:
        _inside.op = None


def _seed(named, inputs):
    """Draws follow from the state of the device's generator, as real ones do."""
    generator = (
        named.get("generator") or torch.cuda.default_generators[next((x.device.index for x in inputs if x.is_cuda), 0)]
    )
    return hash((generator.initial_seed(), generator.get_offset())) % 2**32


def _fill(op, name, named, before, written, result, seed):
    with unobserved(), torch.random.fork_rng([], enabled=seed is not None):
        if name == "copy_":
            return on_host(named["self"]).copy_(on_host(named["src"]))
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        copies = {
            id(each): _widened(before[id(each)] if before[id(each)].shape == each.shape else on_host(each).clone())
            for each in written
        }
        wide = {
            key: mapped(lambda each: copies[id(each)] if id(each) in copies else _widened(on_host(each)), value)
            for key, value in named.items()
        }
        expected = references.compute(op, name, wide, seed)
        for each in written:
            _store(name, each, copies[id(each)])
        for each, value in zip(leaves(result), leaves(expected), strict=False):
            if isinstance(each, torch.Tensor) and each.numel() and value is not None and id(each) not in copies:
                _store(name, each, value)


def _widened(value):
    """A GPU's kernels compute in float32, and round once."""
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in _HALVES else value
    if isinstance(value, (torch.device, torch.Generator)):
        return torch.device("cpu") if isinstance(value, torch.device) else None
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


def _store(name, tensor, value):
    host = on_host(tensor)
    if "attention" in name and host.numel() > value.numel():  # Its statistics are padded.
        host = host[..., : value.shape[-1]]
    host.copy_(value.reshape(host.shape))


def _without_native(op, name, named, written, device):
    """The real kernel would read a size that nothing has computed."""
    with unobserved():
        result = op(**{key: mapped(on_host, value) for key, value in named.items()})
    driver.phantom_add(SYNCS, 1)
    if written:
        return named["self"] if name.endswith("_") else written[0].resize_(result.shape).copy_(result)
    moved = mapped(lambda each: each.to(device, non_blocking=True) if isinstance(each, torch.Tensor) else each, result)
    return tuple(moved) if isinstance(moved, list) else moved
