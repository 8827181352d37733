"""Keeping replicated weights identical on all tensor-parallel ranks."""

from collections import defaultdict

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import buckets, collectives
from tracefit.executors.channels import awaited
from tracefit.executors.collectives import is_collective
from tracefit.ir import Names, Payload, Tag, Tensor, ops_of, placed_like, producers, results_of
from tracefit.transforms.deliver import finished_gradients, with_gradients
from tracefit.transforms.sharding.bucket import into_buckets
from tracefit.transforms.tensor_parallel.partition import WeightShards

_BUCKET_BYTES = 2**22


def average_replicas(backward: TraceCtx, splits: WeightShards) -> TraceCtx:
    """Average the gradients of the replicated weights over the tensor-parallel ranks.

    dw = norm_backward(g, x)    ->    dw = norm_backward(g, x)
                                      dw_mean = wait(all_reduce(dw))

    Each rank computes these gradients for itself, and kernels with atomics differ in the last bit. Small gradients
    share a collective, also across blocks. One that is already a sum over the ranks needs none.
    """
    group, replicas = splits.group, splits.replicas
    names, made_by, gradients = Names(backward), producers(ops_of(backward)), list(results_of(backward)["gradients"])

    def is_shared(tensor: Tensor) -> bool:
        op = made_by[tensor.name]
        return is_shared(op.args[0]) if op.tags & {Tag.VIEW, Tag.WAIT} else is_collective(op)

    found = (each for each in finished_gradients(backward) if each[2] in replicas and not is_shared(each[1]))
    items = [(each, Payload((), "", each[1].example_bytes), each[1].torch_dtype) for each in found]
    after: dict[int, list[BoundSymbol]] = defaultdict(list)
    for members, _ in into_buckets(items, _BUCKET_BYTES):
        ops, tags, wholes = after[id(members[-1][0])], placed_like(members[-1][0]), [x for _, x, _ in members]
        means = tuple(each.changed(names.like(f"{each.name}_mean")) for each in wholes)
        if len(members) == 1:
            ops += awaited(collectives.all_reduce, (wholes[0], group), means[0], names, tags, None)
        else:
            dtype = wholes[0].torch_dtype
            bucket = buckets.Bucket(names.numbered("bucket"), [x.shape for x in wholes], [dtype] * len(wholes), 0, 1)
            shape = 1, sum(bucket.elements)
            packed = Tensor(names.like(f"t_{bucket.name}"), shape, shape, dtype, wholes[0].torch_device)
            mean = packed.renamed(names.like(f"{packed.name}_mean"))
            ops.append(buckets.pack_gradients.bind((wholes, dtype, bucket), packed, tags))
            ops += awaited(collectives.all_reduce, (packed, group), mean, names, tags, None)
            ops.append(buckets.unpack_gradients.bind((mean, bucket), means, tags))
        for (_, _, index), each in zip(members, means, strict=True):
            gradients[index] = each
    return with_gradients(backward, after, gradients)
