"""From the joint trace to a forward trace and a backward trace."""

from thunder.core.trace import TraceCtx

from tracefit.executors.codegen import take
from tracefit.ir import Tag, Value, halves, is_symbol, make_trace, proxies_in, results_of

INPUTS = Value("inputs", "list")  # The call's parameters, each at its place among the forward trace's arguments.


def split(joint: TraceCtx) -> tuple[TraceCtx, TraceCtx]:
    """Split a joint trace into forward and backward. The forward values that backward ops read are saved.

    def joint(x, gradients):          def forward(x):            def backward(saved, gradients, inputs):
        y = exp(x)                        y = exp(x)                 (y,) = take(saved)
        (g,) = take(gradients)    ->      return (y,), (y,)          (g,) = take(gradients)
        dx = mul(g, y)                                               dx = mul(g, y)

    Each op goes where its tag says, whatever it depends on.
    """
    *inputs, gradients = joint.args
    forward, backward = halves(joint)
    results = dict(results_of(joint))
    outputs = results.pop("outputs")

    read = {proxy.name for op in backward for proxy in op.flat_proxy_args} | {p.name for p in proxies_in(results)}
    available = [*inputs, *(proxy for op in forward for proxy in op.flat_proxy_outs)]
    # All symbols go along, because a gradient that is left out may have to be replaced by zeros of its size.
    saved = tuple(proxy for proxy in available if proxy.name in read or (backward and is_symbol(proxy)))

    box = Value("saved", "list")
    unpack = take.bind([box], saved, [Tag.BACKWARD])
    return (
        make_trace("forward", "tracefit's split", inputs, forward, (outputs, saved)),
        make_trace("backward", "tracefit's split", [box, gradients, INPUTS], [unpack, *backward], results),
    )
