"""The FSDP passes: gather weights where they are used, and reduce their gradients where they are made."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import collectives
from tracefit.ir import Names, Origin, Tag, Tensor, Value, ops_of, placed_like, proxies_in, results_of, rewritten


@dataclass(frozen=True)
class Sharding:
    """`rows` names each trace argument that is a parameter of the mesh: this rank's row count, or None for a copy."""

    link: collectives.Link
    rows: Mapping[str, int | None]
    reshard_after_forward: bool


def _with_rows(tensor: Tensor, name: str, rows: int) -> Tensor:
    sizes = (rows, *tensor.shape[1:])
    return Tensor(name, sizes, sizes, tensor.torch_dtype, tensor.torch_device)


def gather_weights(joint: TraceCtx, sharding: Sharding) -> TraceCtx:
    """Gather each sharded weight just before its first use.

    y = mm(x, w)    ->    pending = all_gather(w_shard)
                          w = wait(pending)
                          y = mm(x, w)

    With `reshard_after_forward` the weight is tagged transient, so the memory plan gathers it again for backward.
    """
    names = Names(joint)
    shards = {
        arg.name: _with_rows(arg, names.like(f"{arg.name}_shard"), rows)
        for arg in joint.args
        if (rows := sharding.rows.get(arg.name)) is not None
    }
    args = [shards.get(arg.name, arg) for arg in joint.args]
    lifetime = {Tag.TRANSIENT} if sharding.reshard_after_forward else set()

    def gather(used: object, tags: set[object]) -> Iterator[BoundSymbol]:
        for weight in proxies_in(used):
            if (shard := shards.pop(weight.name, None)) is not None:
                pending = Value(names.like(f"{weight.name}_pending"), "pending")
                yield collectives.all_gather.bind((shard, weight.shape[0], sharding.link), pending, tags | lifetime)
                yield collectives.wait.bind([pending], weight, tags | lifetime)

    ops: list[BoundSymbol] = []
    for op in ops_of(joint):
        if Tag.BACKWARD not in op.tags:
            ops += [*gather(op.flat_proxy_args, placed_like(op)), op]
    ops += gather(results_of(joint)["outputs"], {Origin()})
    for op in ops_of(joint):
        if Tag.BACKWARD in op.tags:
            ops += [*gather(op.flat_proxy_args, placed_like(op)), op]
    return rewritten(joint, "tracefit's gather_weights", ops, args=args)


def reduce_gradients(joint: TraceCtx, sharding: Sharding) -> TraceCtx:
    """Average each parameter's gradient over the ranks as soon as it is complete.

    dw = mm(g, x)    ->    dw = mm(g, x)
                           pending = reduce_scatter(dw)
                           w_grad = wait(pending)

    A replicated parameter gets an all-reduce instead.
    """
    names = Names(joint)
    gradients = list(results_of(joint)["gradients"])
    owners = defaultdict(list)
    for index, (arg, gradient) in enumerate(zip(joint.args, gradients, strict=False)):
        if gradient is not None and arg.name in sharding.rows:
            owners[gradient.name].append(index)

    ops: list[BoundSymbol] = []
    for op in ops_of(joint):
        ops.append(op)
        for gradient in op.flat_proxy_outs:
            for index in owners.get(gradient.name, ()):
                weight = joint.args[index].name
                rows, name = sharding.rows[weight], names.like(f"{weight}_grad")
                pending = Value(names.like(f"{weight}_grad_pending"), "pending")
                reduce = collectives.all_reduce if rows is None else collectives.reduce_scatter
                gradients[index] = gradient.renamed(name) if rows is None else _with_rows(gradient, name, rows)
                ops.append(reduce.bind((gradient, sharding.link), pending, placed_like(op)))
                ops.append(collectives.wait.bind([pending], gradients[index], placed_like(op)))
    results = results_of(joint) | {"gradients": tuple(gradients)}
    return rewritten(joint, "tracefit's reduce_gradients", ops, results=results)
