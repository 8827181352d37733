"""Compiling fused regions with Thunder's executors, such as nvFuser, through a small trace in Thunder's symbols."""

import os
import re
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import thunder
import torch
from thunder.core import prims
from thunder.core.codeutils import SigInfo
from thunder.core.compile_data import compile_data_and_stats
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx, tracectx
from thunder.executors.passes import del_last_used, transform_for_execution
from thunder.executors.torch_compile import TorchCompileExecutor
from thunder.extend import Executor, FusionExecutor

from tracefit.compat import nvfuser
from tracefit.compat.generated import function_of
from tracefit.errors import TracefitError, listing
from tracefit.executors import tiles
from tracefit.executors.rules.base import Rules, overload_of, tensors_of
from tracefit.executors.symbols import Operator
from tracefit.ir import Region, substitute
from tracefit.progress import compiling, stage
from tracefit.transforms.fusion.fuser import Fuser, fused_time, region_of, unfused_bytes
from tracefit.transforms.fusion.lower import RULES, SYMBOLS

# An executor does not say what it stores, so a region is allowed the memory that its ops need unfused.
_RULES = Rules(fused_time, lambda op, sizes: unfused_bytes(region_of(op), sizes))


class Executors(Fuser):
    """The fuser that hands regions to Thunder's executors. It refuses an executor that it could give no op."""

    def __init__(self, executors: Sequence[Executor]) -> None:
        super().__init__()
        for each in executors:
            ids = () if isinstance(each, FusionExecutor) else each.implmap
            if others := [str(x) for x in ids if x not in SYMBOLS and not isinstance(x, prims.PrimIDs)]:
                raise TracefitError(
                    f"The executor {each.name} is for {listing(others, 3)}, and tracefit gives executors only "
                    "elementwise ops and reductions. Leave it out."
                )
            if not (ids or isinstance(each, FusionExecutor)):
                raise TracefitError(
                    f"The executor {each.name} implements none of Thunder's symbols, so it would do nothing here. "
                    "Leave it out."
                )
        nvfuser.patch_if_among(executors)
        self._executors, self._has_warned = executors, False
        self._fuses = any(isinstance(each, FusionExecutor) for each in executors)
        self.least_ops = 2 if all(isinstance(each, FusionExecutor) for each in executors) else 1
        # Only torch.compile takes symbolic sizes. Other executors work on primitives, whose arguments hold sizes.
        self._takes_symbols = all(isinstance(each, TorchCompileExecutor) for each in executors)
        self._takes: dict[Hashable, bool] = {}

    def __str__(self) -> str:
        return listing([str(each.name) for each in self._executors])

    def takes(self, op: BoundSymbol) -> bool:
        """Whether `op` can be fused, can be written in Thunder's symbols, and suits one of the executors."""
        inputs = tensors_of(op)
        if overload_of(op) not in RULES or len(inputs) < len(op.flat_proxy_args) or not super().takes(op):
            return False
        sizes = (size for each in (*inputs, op.output) for size in each.sizes if not isinstance(size, int))
        if not self._takes_symbols and (symbols := {x.name for size in sizes for x in size.free_symbols}):
            if symbols != {tiles.ROWS}:  # The planner also tries loops that it then does not use.
                self._warn_of_symbols()
            return False
        alone = Region((), [*{each.name: each for each in inputs}.values()], [op], [op.output])
        if alone.signature not in self._takes:
            trace = _lowered(alone)
            self._takes[alone.signature] = trace is not None and (self._fuses or bool(self._claimed(trace)[1]))
        return self._takes[alone.signature]

    def _warn_of_symbols(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The executor {self} takes only tensors of fixed sizes, so ops whose sizes change from call to call "
                'run unfused. Pad the batches to one size, or use executors=["torchcompile"].',
                stacklevel=2,
            )

    def _define(self, region: Region, number: int) -> Operator:
        trace, taken = self._claimed(_lowered(region))
        name = re.sub(r"\d+$|\W", "", taken[0].name if taken else "region") + str(number)
        kernel = _Kernel(name, function_of(trace))
        return Operator(name, kernel, rules=_RULES, compiled=taken[0].executor if taken else None)

    def _claimed(self, trace: TraceCtx) -> tuple[TraceCtx, list[Symbol]]:
        """The trace that will run, and the executors' own symbols in it."""
        jitted = thunder.jit(lambda: None, executors=self._executors)  # Executors read their options from its data.
        data = thunder.compile_data(jitted)
        with compile_data_and_stats(data, thunder.compile_stats(jitted)):
            trace = del_last_used(transform_for_execution(trace, data.executors_list))
        return trace, [op.sym for op in trace.bound_symbols if op.sym.executor in self._executors]


class _Kernel:
    """A region's function, which reports progress during its first call, because that is when executors compile."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function, self._is_new = name, function, True

    def __call__(self, *args: Any) -> Any:
        inputs = [each for each in args if isinstance(each, torch.Tensor)]
        if not self._is_new:
            return self._function(*inputs)
        self._is_new = False
        with compiling(self._name, os.environ.get("RANK", "0") == "0", 2), stage(lambda: "making a kernel"):
            return self._function(*inputs)


def _lowered(region: Region) -> Any:
    """The region as a trace in Thunder's symbols, or None if those do not give the shapes and dtypes that aten did."""
    trace, inputs, ops, outputs = TraceCtx(), region.inputs, region.ops, region.outputs
    with tracectx(trace), langctx(Languages.TORCH):
        values = {each.name: TensorProxy(shape=each.shape, dtype=each.dtype, device=each.device) for each in inputs}
        trace.args, trace.kwargs = tuple(values.values()), {}
        trace._siginfo = SigInfo.from_name_and_args("region", trace.args)
        for each in trace.args:
            prims.unpack_trivial(each, name=each.name)
        for op in ops:
            overload, args, kwargs = substitute((overload_of(op), op.args, op.kwargs), values)
            try:
                result = values[op.output.name] = RULES[overload](*args, **kwargs)
            except (RuntimeError, NotImplementedError, ValueError, TypeError):  # Thunder covers fewer cases than torch.
                return None
            if result is None or (tuple(result.shape), result.dtype) != (tuple(op.output.shape), op.output.dtype):
                return None
        prims.python_return(tuple(_laid_out(values[each.name], each.memory_order()) for each in outputs))
    return trace


def _laid_out(tensor: Any, order: list[int]) -> Any:
    if order == sorted(order):
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute(sorted(range(len(order)), key=order.__getitem__))
