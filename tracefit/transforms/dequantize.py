"""The pass that unpacks each quantized weight where it is used."""

from collections.abc import Iterator, Mapping

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.aten import operator_for
from tracefit.executors.quantized.formats import Packing
from tracefit.executors.quantized.ops import dequantize, packed_grouped_mm
from tracefit.ir import Origin, Tag, Tensor, ops_of, results_of, substitute, with_inputs
from tracefit.transforms.experts.stacks import Writer, is_grouped, source_of
from tracefit.transforms.sharding.gather import before_first_use


def dequantize_weights(joint: TraceCtx, packings: Mapping[str, Packing]) -> TraceCtx:
    """Take these arguments as packed bytes, and unpack each just before its first use in either pass.

    y = mm(x, w)    ->    w_values = dequantize(w)
                          y = mm(x, w_values)

    Like a gathered weight, the values are never saved. A grouped matmul unpacks its stack itself, in pieces.
    """
    writer, weights = Writer(joint), {each.name: each for each in joint.args if each.name in packings}
    names, own, packed = writer.names, dict[str, Packing](), dict[str, Tensor]()
    for name, each in weights.items():  # It may be a tensor-parallel shard.
        own[name] = packings[name]._replace(width=packings[name].in_stored_order(each.shape)[-1])
        shape = own[name].packed_shape(each.shape)
        packed[name] = Tensor(name, shape, shape, torch.uint8, each.torch_device)

    def replace(op: BoundSymbol) -> bool:
        if not (is_grouped(op, 3) and op.output.is_contiguous()):
            return False
        stack, is_transposed, scale = source_of(op.args[1], writer.graph)
        if stack.name not in own or scale != 1:
            return False
        options = {"is_transposed": is_transposed != own[stack.name].is_transposed, **own[stack.name]._asdict()}
        writer.emit(packed_grouped_mm, (op.args[0], packed[stack.name], op.args[2]), op.output, **options)
        return True

    trace = writer.rewrite(replace)
    values = {name: each.renamed(names.like(f"{name}_values")) for name, each in weights.items()}
    ops = [op if op.sym is packed_grouped_mm.symbol else with_inputs(op, values) for op in ops_of(trace)]
    pending = {values[name].name: name for name in weights}

    def unpacked(value: Tensor, origin: Origin, tags: set[object]) -> Iterator[BoundSymbol]:
        if (name := pending.pop(value.name, None)) is None:
            return
        tags, dtype = {origin, Tag.TRANSIENT, *tags}, own[name].dtype
        stored = value
        if dtype != value.torch_dtype:
            stored = Tensor(names.numbered("t"), value.sizes, value.shape, dtype, value.torch_device, value.strides)
        yield dequantize.bind([packed[name]], stored, tags, own[name]._asdict())
        if stored is not value:
            yield operator_for(torch.ops.aten._to_copy.default).bind(
                [stored], value, tags, {"dtype": value.torch_dtype}
            )

    args = [packed.get(each.name, each) for each in joint.args]
    return before_first_use(trace, ops, unpacked, args, substitute(results_of(trace), values))
