"""From a run of aten ops to one op, by way of a small trace in Thunder's symbols that its executors work on.

Runs that differ only in their names share a kernel, so a model's repeated blocks are compiled once.
"""

import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import thunder
import torch
from thunder.core import prims
from thunder.core.codeutils import SigInfo
from thunder.core.compile_data import compile_data_and_stats
from thunder.core.langctxs import Languages, langctx
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, tracectx
from thunder.executors.passes import del_last_used, transform_for_execution
from thunder.executors.torch_compile import TorchCompileExecutor
from thunder.extend import Executor, FusionExecutor

from tracefit.errors import TracefitError, listing
from tracefit.executors.aten import pure_form
from tracefit.executors.symbols import Operator
from tracefit.ir import Tag, Tensor, must_run, substitute
from tracefit.progress import compiling, stage
from tracefit.transforms.fusion.lower import RULES, SYMBOLS, laid_out


class Kernels:
    def __init__(self, executors: Sequence[Executor]) -> None:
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
        self._executors = executors
        self.least_ops = 2 if all(isinstance(each, FusionExecutor) for each in executors) else 1
        # The others work on primitives, whose arguments hold sizes.
        self._takes_symbols = all(isinstance(each, TorchCompileExecutor) for each in executors)
        self._lowers: dict[Hashable, bool] = {}
        self._made: dict[Hashable, Operator | None] = {}

    def __str__(self) -> str:
        return listing([str(each.name) for each in self._executors])

    def takes(self, op: BoundSymbol) -> bool:
        tensors = *op.flat_proxy_args, op.output
        if pure_form(op)[0] not in RULES or must_run(op) or Tag.EXACT in op.tags:
            return False
        if not all(
            isinstance(x, Tensor) and x.torch_device == op.output.torch_device and 0 not in x.shape for x in tensors
        ):
            return False
        if any(
            x.torch_dtype.is_complex or (x.torch_dtype.is_floating_point and x.torch_dtype.itemsize < 2)
            for x in tensors
        ):
            return False
        if any(isinstance(each, torch.Tensor) for each in op.flat_args):  # A constant.
            return False
        if not (self._takes_symbols or all(isinstance(size, int) for each in tensors for size in each.sizes)):
            return False
        inputs = _inputs_of([op])
        if (key := _signature([op], inputs, [])) not in self._lowers:
            self._lowers[key] = _lowered([op], inputs, []) is not None
        return self._lowers[key]

    def bind(self, ops: Sequence[BoundSymbol], outputs: Sequence[Tensor], tags: Iterable[object]) -> BoundSymbol | None:
        """None if no executor wants any of the ops."""
        inputs = _inputs_of(ops)
        if (key := _signature(ops, inputs, outputs)) not in self._made:
            self._made[key] = self._make(_lowered(ops, inputs, outputs))
        operator = self._made[key]
        return None if operator is None else operator.bind(inputs, tuple(outputs), tags)

    def _make(self, trace: TraceCtx) -> Operator | None:
        jitted = thunder.jit(lambda: None, executors=self._executors)  # Executors read their options from its data.
        data = thunder.compile_data(jitted)
        with compile_data_and_stats(data, thunder.compile_stats(jitted)):
            trace = del_last_used(transform_for_execution(trace, data.executors_list))
        taken = [op.sym for op in trace.bound_symbols if op.sym.executor in self._executors]
        if not taken:
            return None
        name = re.sub(r"\d+$|\W", "", taken[0].name) + str(sum(each is not None for each in self._made.values()))
        return Operator(name, _Kernel(name, trace.python_callable(include_decorators=False)), stands_for=taken[0])


class _Kernel:
    """Executors compile at the first call."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function, self._is_new = name, function, True

    def __call__(self, *inputs: torch.Tensor) -> Any:
        if not self._is_new:
            return self._function(*inputs)
        self._is_new = False
        with compiling(self._name, os.environ.get("RANK", "0") == "0", 2), stage(lambda: "making a kernel"):
            return self._function(*inputs)


def _inputs_of(ops: Sequence[BoundSymbol]) -> list[Tensor]:
    made = {op.output.name for op in ops}
    return list({each.name: each for op in ops for each in op.flat_proxy_args if each.name not in made}.values())


def _signature(ops: Sequence[BoundSymbol], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Hashable:
    tensors = [*inputs, *(op.output for op in ops)]
    places = {each.name: {"tensor": at} for at, each in enumerate(tensors)}
    calls = [substitute(pure_form(op), places) for op in ops], substitute(list(outputs), places)
    return repr(calls), *((each.sizes, each.strides, each.torch_dtype, each.torch_device) for each in tensors)


def _lowered(ops: Sequence[BoundSymbol], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
    """The trace, or None if Thunder's symbols do not give the shapes and dtypes that aten's did."""
    trace = TraceCtx()
    with tracectx(trace), langctx(Languages.TORCH):
        values = {each.name: TensorProxy(shape=each.shape, dtype=each.dtype, device=each.device) for each in inputs}
        trace.args, trace.kwargs = tuple(values.values()), {}
        trace._siginfo = SigInfo.from_name_and_args("region", trace.args)
        for each in trace.args:
            prims.unpack_trivial(each, name=each.name)
        for op in ops:
            overload, args, kwargs = substitute(pure_form(op), values)
            try:
                result = values[op.output.name] = RULES[overload](*args, **kwargs)
            except (RuntimeError, NotImplementedError, ValueError, TypeError):  # Thunder covers fewer cases than torch.
                return None
            if result is None or (tuple(result.shape), result.dtype) != (tuple(op.output.shape), op.output.dtype):
                return None
        prims.python_return(tuple(laid_out(values[each.name], each.strides) for each in outputs))
    return trace
