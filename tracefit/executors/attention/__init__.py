"""The attention op. It stands for any of torch's fused kernels, and `rules.attention.Attention` says what it computes.

out, logsumexp = attention(q, k, v, None, is_causal=True, kernel="flash")
"""

from typing import Any

from thunder.core.symbol import BoundSymbol

from tracefit.executors.attention import blocks, kernels, query_shard
from tracefit.executors.attention.visible import VisibleKeys
from tracefit.executors.rules.attention import ATTENTION, Attention, suits_flash
from tracefit.executors.rules.base import arguments_of, overload_of
from tracefit.executors.symbols import Operator

_TENSORS = Attention._fields[:7]


def _attend(*tensors: Any, kernel: str, **options: Any) -> Any:
    arguments, is_backward = dict(zip(_TENSORS, tensors, strict=False), **options), len(tensors) == len(_TENSORS)
    if "visible" in options:
        return _attend_to_visible(arguments | {"kernel": kernel}, options["visible"](), is_backward)
    run = kernels.kernel_for(kernel, is_backward)
    if "query_shard" not in options:
        return run(arguments)
    return (query_shard.backward if is_backward else query_shard.forward)(run, arguments, *options["query_shard"])


def _attend_to_visible(arguments: kernels.Arguments, visible: VisibleKeys, is_backward: bool) -> Any:
    query, value = arguments["query"], arguments["value"]
    is_plain = "cap" not in arguments and "query_shard" not in arguments
    if is_plain and suits_flash(query.dtype, query.size(3), value.size(3)) and (flash := visible.flash):
        return (flash.backward if is_backward else flash.forward)(arguments)
    return (blocks.backward if is_backward else blocks.forward)(arguments, visible)


attention = Operator("attention", _attend, rules=ATTENTION)
attention_backward = Operator("attention_backward", _attend, rules=ATTENTION)


def as_attention(op: BoundSymbol) -> BoundSymbol:
    """The attention op for a call of one of torch's fused kernels. Any other op is returned as it is."""
    if overload_of(op) not in kernels.NAMES or arguments_of(op).get("return_debug_mask"):
        return op
    kernel, is_backward = kernels.NAMES[overload_of(op)]
    given = {kernels.ALIASES.get(name, name): each for name, each in arguments_of(op).items()}
    tensors = [given.pop(name, None) for name in _TENSORS[: None if is_backward else 4]]
    options = {name: each for name, each in given.items() if each is not None and name not in kernels.IMPLIED}
    new = (attention_backward if is_backward else attention).bind(
        tensors, op.output, op.tags, options | {"kernel": kernel}
    )
    return new.from_bsym(source_filename=op.source_filename, source_positions=op.source_positions)
