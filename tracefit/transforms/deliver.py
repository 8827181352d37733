"""Handing over each gradient as soon as it is complete."""

from collections import defaultdict

from thunder.core.trace import TraceCtx

from tracefit.executors.gradients import deliver
from tracefit.ir import Names, Value, ops_of, placed_like, results_of, rewritten


def deliver_gradients(backward: TraceCtx) -> TraceCtx:
    """Autograd gets all gradients at the end, so while they accumulate there would be two of each.

    dw = mm(g, x)    ->    dw = mm(g, x)
                           dw_left = deliver(dw, inputs, 3)    # None, if it was added to inputs[3].grad
    """
    names, inputs = Names(backward), Value("inputs", "list")
    gradients = list(results_of(backward)["gradients"])
    owners = defaultdict(list)
    for index, gradient in enumerate(gradients):
        if gradient is not None:
            owners[gradient.name].append(index)

    ops = []
    for op in ops_of(backward):
        ops.append(op)
        for gradient in op.flat_proxy_outs:
            for index in owners.get(gradient.name, ()):
                gradients[index] = gradient.renamed(names.like(f"{gradient.name}_left"))
                ops.append(deliver.bind((gradient, inputs, index), gradients[index], placed_like(op)))
    results = results_of(backward) | {"gradients": tuple(gradients)}
    return rewritten(backward, "tracefit's deliver_gradients", ops, args=[*backward.args, inputs], results=results)
