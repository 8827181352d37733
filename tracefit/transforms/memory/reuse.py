"""Writing an elementwise result over an input that nothing reads afterwards."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.aten import WRITES_TO, writing_operator
from tracefit.executors.rules.base import Fusion, Trait, has, overload_of, rules_of
from tracefit.ir import Region, Tag, Tensor, normal, ops_of, proxies_in, results_of, rewritten, storages_of, tag_of
from tracefit.transforms.fusion.fuser import Fuser

aten = torch.ops.aten


def overwritable(op: BoundSymbol, base: Callable[[Tensor], str], fresh: dict[str, Tensor]) -> list[Tensor]:
    """The inputs of `op` that could hold its result.

    Call it for each op in order: it records in `fresh` the storages that later ops may write to.
    """
    overload, result = overload_of(op), op.output
    found = []
    if overload in WRITES_TO:
        storages = [*map(base, op.flat_proxy_args)]
        for each, storage in zip(op.flat_proxy_args, storages, strict=True):
            is_alike = storage in fresh and each.torch_dtype == result.torch_dtype and each.sizes == result.sizes
            is_whole = (
                is_alike and math.prod(each.shape) == math.prod(fresh[storage].shape) and each.strides == result.strides
            )
            is_factor = overload is aten.addmm.default and each is not op.args[0]
            if is_whole and storages.count(storage) == 1 and each.ndim and not is_factor:
                found.append(each)
    if overload in WRITES_TO or has(op, Trait.FRESH):
        fresh[result.name] = result
    return found


def _in_place(region: Region, dying: list[int]) -> tuple[tuple[int, int], ...]:
    """Pairs of the positions of a region's output and of a `dying` input that the output can overwrite.

    Each element must be read only where it is written.
    """
    sources = {each.name: {at} for at, each in enumerate(region.inputs)}
    for op in region.ops:
        if rules_of(op).fusion is not Fusion.ELEMENTWISE and not has(op, Trait.RESHAPE):
            return ()
        read = set[int]().union(*(sources.get(each.name, ()) for each in op.flat_proxy_args))
        sources |= {each.name: read for each in op.flat_proxy_outs}
    count = max(math.prod(each.shape) for each in region.outputs)

    def kind(tensor: Tensor) -> object:
        is_whole = tensor.ndim and tensor.is_contiguous() and math.prod(tensor.shape) == count
        return is_whole and (tensor.torch_dtype, normal(math.prod(tensor.sizes)))

    pairs = []
    for at, output in enumerate(region.outputs):
        # Another output that follows from one input alone may be a copy, for which Inductor would read that input last.
        copied = [sources[each.name] for each in region.outputs if each is not output]
        alike = [x for x in dying if kind(region.inputs[x]) == kind(output) and {x} not in copied]
        if kind(output) and alike:
            dying.remove(alike[0])
            pairs.append((at, alike[0]))
    return tuple(pairs)


def reuse_buffers(trace: TraceCtx, fuser: Fuser | None = None) -> TraceCtx:
    """Write each elementwise or fused result over an input that no later op reads.

    y = mul(a, b)    ->    y = mul_into(b, a, b)
    del b

    Only what the trace itself has made is overwritten, so a second backward pass still finds what was saved.
    """
    ops: Sequence[BoundSymbol] = ops_of(trace)
    base = storages_of(ops)
    last = {base(each): index for index, op in enumerate(ops) for each in op.flat_proxy_args}
    lent = (each for op in ops if Tag.ASYNC in op.tags for each in op.flat_proxy_args)
    last.update((base(each), len(ops)) for each in (*proxies_in(results_of(trace)), *lent))

    fresh: dict[str, Tensor] = {}
    new = []
    for index, op in enumerate(ops):
        dying = [each for each in overwritable(op, base, fresh) if last[base(each)] == index]
        if dying:
            operator = writing_operator(overload_of(op))
            op = operator.bind((dying[0], *op.args), op.output, op.tags | {Tag.VIEW, Tag.OVERWRITES}, op.kwargs)
        elif fuser is not None and fuser.keeps_in_registers and (region := tag_of(op, Region)):
            read = [*map(base, region.inputs)]
            free = [
                at
                for at, (each, storage) in enumerate(zip(region.inputs, read, strict=True))
                if storage in fresh and last[storage] == index and read.count(storage) == 1
                if each.example_bytes == fresh[storage].example_bytes
            ]
            if overwrites := _in_place(region, free):
                op = fuser.bind(dataclasses.replace(region, overwrites=overwrites), op.tags - {region})
            fresh |= {each.name: each for each in region.outputs}
        new.append(op)
    return rewritten(trace, new)
