"""Triton's kernels. Without values they are compiled, checked and counted; with values they are interpreted."""

import contextlib
import inspect
import math
import re
import sys
from unittest import mock

import numpy as np
import torch

from tests.phantom import HAS_VALUES, races, work
from tests.phantom.memory import on_host, tensors, unobserved

_LARGEST_BLOCK = 2**18
_TORCH_NAMES = {
    "fast_tanhf": "tanh",
    "fast_expf": "exp",
    "nearbyint": "round",
    "llrint": "round",
    "rint": "round",
    "mul_rn": "mul",
    "add_rn": "add",
    "div_rn": "div",
}


def install():
    _interpret() if HAS_VALUES else _watch()


def _watch():
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.runtime.jit import JITFunction

    run_generated, run_written = CachingAutotuner.run, JITFunction.run

    def generated(self, *args, **kwargs):
        if work.active:
            name, names = self.inductor_meta["kernel_name"], [*self.triton_meta["signature"]]
            for (at, *_), hints in self.triton_meta["configs"][0].items():
                if hints and at < len(args) and isinstance(args[at], torch.Tensor) and args[at].data_ptr() % 16:
                    raise RuntimeError(f"phantom: {name} was compiled for an aligned {names[at]}, and would fault")
            # A pointer into a larger tensor reaches no more values than the kernel has.
            most = np.prod(
                [value for key, value in zip(names, args, strict=False) if key.endswith("numel")], dtype=float
            )
            shares = [
                min(1, most / x.numel()) * (2 if key.startswith("in_out") else 1) * work.touched(x)
                for key, x in zip(names, args, strict=False)
                if isinstance(x, torch.Tensor) and x.numel()
            ]
            work.add(name.rstrip("_0123456789")[:90], sum(shares) / work.BANDWIDTH)
        return run_generated(self, *args, **kwargs)

    def written(self, *args, **kwargs):
        if work.active:
            work.add(self.fn.__name__, sum(map(work.touched, tensors(args, [*kwargs.values()]))) / work.BANDWIDTH)
        return run_written(self, *args, **kwargs)

    CachingAutotuner.run, JITFunction.run = generated, written


def watching_nvfuser():
    """Its kernels are priced by their bytes, as Triton's are."""
    if (nvfuser := sys.modules.get("nvfuser_direct")) is None:
        return contextlib.nullcontext()
    usual = nvfuser.FusionDefinition.execute

    def execute(self, inputs, **options):
        results = usual(self, inputs, **options)
        work.add("nvFusion", sum(map(work.touched, tensors(inputs, results))) / work.BANDWIDTH)
        return results

    return mock.patch.object(nvfuser.FusionDefinition, "execute", execute)


def _with_larger_blocks(kernel, grid, options):
    """The interpreter takes as long for a large block as for a small one, and Inductor's kernels suit any XBLOCK."""
    blocks = {name: size for name, size in options.items() if name.endswith("BLOCK")}
    if "XBLOCK" not in blocks or callable(grid) or "RSPLIT_SIZE" in options:
        return grid, options
    source, count, times = inspect.getsource(kernel), grid[0], 1
    size = math.prod(blocks.values()) * math.prod(map(int, re.findall(r"BLOCK: tl.constexpr = (\d+)", source)))
    while count > 1 and 2 * times * size <= _LARGEST_BLOCK and (count % 2 == 0 or "xindex < xnumel" in source):
        count, times = -(-count // 2), 2 * times
    return (count, *grid[1:]), options | {"XBLOCK": times * blocks["XBLOCK"]}


def _interpret():
    """Triton's interpreter lacks libdevice, truncates to bfloat16, and reduces one value at a time."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    narrow = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}

    def to_torch(handle):
        data = torch.from_numpy(np.array(handle.data))
        return data.view(narrow[handle.dtype.scalar]).float() if handle.dtype.scalar in narrow else data

    def from_torch(data, dtype):
        if dtype in narrow:
            data = data.to(narrow[dtype]).view(torch.uint16 if dtype is tl.bfloat16 else torch.uint8)
        return interpreter.TensorHandle(data.numpy().astype(interpreter._get_np_dtype(dtype)), dtype)

    def cast(self, source, kind, *_):
        if source.dtype.scalar in narrow or kind.scalar in narrow:
            return from_torch(to_torch(source), kind.scalar)
        return interpreter.TensorHandle(source.data.astype(interpreter._get_np_dtype(kind)), kind.scalar)

    def tensor(data, dtype):
        handle = from_torch(data, dtype)
        return tl.core.tensor(
            handle, tl.block_type(dtype, list(data.shape)) if data.dim() and data.shape != (1,) else dtype
        )

    def from_libdevice(name):
        function = (lambda a, b, c: a * b + c) if name == "fma" else getattr(torch, _TORCH_NAMES.get(name, name), None)

        def call(*args):
            dtype = next(each.dtype.scalar for each in args if isinstance(each, tl.core.tensor))
            data = function(
                *(
                    to_torch(x.handle) if isinstance(x, tl.core.tensor) else torch.tensor(getattr(x, "value", x))
                    for x in args
                )
            )
            return tensor(data, tl.int1 if data.dtype is torch.bool else tl.int64 if name == "llrint" else dtype)

        return function and call

    def reduce_by_halves(self, inputs):
        if self.axis is None:
            return reduce_one_by_one(self, inputs)
        values = [(each.handle.data, each.dtype) for each in inputs]
        while (size := values[0][0].shape[self.axis]) > 1:
            halves = [
                self.to_tensor(np.take(data, range(at, at + size // 2), self.axis), dtype)
                for at in (0, size // 2)
                for data, dtype in values
            ]
            joined = self.combine_fn.fn(*halves)
            values = [(each.handle.data, each.dtype) for each in (joined if len(values) > 1 else [joined])]
        return [
            self.to_tensor(data if self.keep_dims else data.squeeze(self.axis) if data.ndim > 1 else data.item(), dtype)
            for data, dtype in values
        ]

    def launch(self, *args, **kwargs):
        for each in tensors(args, [*kwargs.values()]):
            if not each.is_cuda:
                raise ValueError("phantom: a Triton kernel was given a CPU tensor")
        named = dict(zip(self.arg_names, args, strict=False)) | kwargs
        written = [x for name, x in named.items() if not name.startswith("in_ptr")]  # Inductor's name for an input.
        races.note_kernel(self.fn.__name__, tensors([*named.values()]), tensors(written))
        if self.fn.__name__.startswith(("triton_poi", "triton_red", "triton_per")):
            self.grid, kwargs = _with_larger_blocks(self.fn, self.grid, kwargs)
        with unobserved(), np.errstate(all="ignore"):
            return launch_on_copies(self, *args, **kwargs)

    def patch_tensor(kind, scope):
        patch_for_old_numpy(kind, scope)
        scope.set_attr(kind, "__index__", lambda self: int(self.handle.data.item()))

    def atomic(self, kind, *args):
        dense = [
            interpreter.TensorHandle(np.ascontiguousarray(np.broadcast_to(x.data, args[0].data.shape)), x.dtype)
            for x in args[:3]
        ]
        return atomic_on_dense(self, kind, *dense, *args[3:])

    atomic_on_dense, interpreter.InterpreterBuilder.create_atomic_rmw = (
        interpreter.InterpreterBuilder.create_atomic_rmw,
        atomic,
    )
    patch_for_old_numpy, interpreter._patch_lang_tensor = interpreter._patch_lang_tensor, patch_tensor
    for name in [each for each in vars(libdevice) if not each.startswith("_")]:
        if function := from_libdevice(name):
            setattr(libdevice, name, function)
    interpreter.InterpreterBuilder.cast_impl = interpreter.InterpreterBuilder.create_fp_to_fp = cast
    reduce_one_by_one, interpreter.ReduceOps.generic_reduce = interpreter.ReduceOps.generic_reduce, reduce_by_halves
    launch_on_copies, interpreter.GridExecutor.__call__ = interpreter.GridExecutor.__call__, launch
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (
        [*map(on_host, args)],
        {key: on_host(x) for key, x in kwargs.items()},
    )
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
