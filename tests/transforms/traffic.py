"""What a trace sends, and what it holds."""

import math

import thunder

from tracefit.ir import Payload, Tag, tag_of


def last_traces(jitted):
    return thunder.last_traces(jitted)[-1], thunder.last_backward_traces(jitted)[-1]


def collectives_in(trace, name):
    return [op for op in trace.bound_symbols if op.sym.name == name]


def moved_weights(trace, name):
    return [weight for op in collectives_in(trace, name) for weight in tag_of(op, Payload).weights]


def input_bytes(trace, name):
    return sum(math.prod(op.args[0].shape) * op.args[0].torch_dtype.itemsize for op in collectives_in(trace, name))


def most_gathered_bytes(trace):
    """Of the gathered weights that a name, or the name of a view, holds at once."""
    held, most = {}, 0
    for op in trace.bound_symbols:
        if op.sym.name == "all_gather":
            held[op.output.name] = op.output.name, tag_of(op, Payload).bytes
        elif op.sym.name == "unpack_weights":
            held |= {each.name: (each.name, each.example_bytes) for each in op.output}
        elif op.tags & {Tag.WAIT, Tag.VIEW} and op.args[0].name in held:
            held |= {result.name: held[op.args[0].name] for result in op.flat_proxy_outs}
        elif op.sym.name == "python_del":
            held = {name: each for name, each in held.items() if name not in {arg.name for arg in op.flat_proxy_args}}
        most = max(most, sum(size for _, size in set(held.values())))
    return most


def exchanges(trace):
    """The numbers of tensor-parallel sums and of other exchanges."""
    others = "all_gather_shards", "reduce_scatter_shards", "all_to_all"
    return len(collectives_in(trace, "all_reduce_sum")), sum(len(collectives_in(trace, name)) for name in others)
