"""The usual sharding rules. An op's line in a table names one, as in `Rules(sharding=sharding.elementwise)`."""

from collections.abc import Callable

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules.base import Factors, ShardingRule, arguments_of, kind_of, rules_of, tensors_of
from tracefit.ir import Random, Tensor, tag_of
from tracefit.trees import leaves_in

aten = torch.ops.aten
# In a grouped matmul's formula: the rows that are divided into groups, and the operand that says where each group ends.
GROUPED_ROWS, GROUP_ENDS = "m", "e"


def rule_of(op: BoundSymbol) -> ShardingRule | None:
    """The op's sharding rule, or None if it must run on whole tensors. A random op must, to give eager's values."""
    rule, results = rules_of(op).sharding, op.flat_proxy_outs
    if rule is None or not results or not all(isinstance(each, Tensor) for each in results):
        return None
    found = None if tag_of(op, Random) or has_constant_tensor(op) else rule(op)
    is_complete = found and (len(found.operands), len(found.results)) == (len(tensors_of(op)), len(results))
    return found if is_complete else None


def has_constant_tensor(op: BoundSymbol) -> bool:
    """Whether an argument is a real tensor with dimensions, which no pass can shard."""
    return any(each.dim() for each in leaves_in(torch.Tensor, (op.args, op.kwargs)))


def dims_of(op: BoundSymbol) -> set[int]:
    """The dimensions that an aten op works along, such as the `dim` of a softmax."""
    arguments, ndim = arguments_of(op), _widest(op)
    if "normalized_shape" in arguments:
        return set(range(ndim - len(arguments["normalized_shape"]), ndim))
    if "pad" in arguments:
        return {
            ndim - 1 - index // 2 for index, width in enumerate(arguments["pad"]) if not isinstance(width, int) or width
        }
    dims = arguments.get("dim", arguments.get("dims"))
    return {dim % max(1, ndim) for dim in ([dims] if isinstance(dims, int) else dims or range(ndim))}


def elementwise(op: BoundSymbol) -> ShardingRule:
    """The rule of an elementwise op: every dimension can be sharded, and operands are broadcast to the result."""
    factors = tuple(range(op.flat_proxy_outs[0].ndim))
    return ShardingRule([broadcast(each, factors) for each in tensors_of(op)], [factors] * len(op.flat_proxy_outs))


def permuting(op: BoundSymbol) -> ShardingRule:
    """The rule of `permute`, `transpose` and `t`."""
    order = list(range(op.args[0].ndim))
    if kind_of(op) is aten.permute:
        return ShardingRule([tuple(order)], [tuple(order[dim] for dim in op.args[1])])
    if order:
        one, other = op.args[1:] or (0, -1)
        order[one], order[other] = order[other], order[one]
    return ShardingRule([tuple(sorted(order))], [tuple(order)])


def apart_from(op: BoundSymbol, dims: set[int]) -> ShardingRule:
    """The rule by which every dimension but `dims` can be sharded, if its size is the same in all tensors.

    It may not be: a gather's index may be smaller. Tensors with fewer dimensions, such as a norm's weight, stay whole.
    """
    ndim = _widest(op)
    sizes = zip(*(each.sizes for each in (*tensors_of(op), *op.flat_proxy_outs) if each.ndim == ndim), strict=True)
    own = tuple(dim if dim not in dims and len(set(each)) == 1 else None for dim, each in enumerate(sizes))

    def factors(tensor: Tensor) -> Factors:
        return own if tensor.ndim == ndim else (None,) * tensor.ndim

    return ShardingRule([*map(factors, tensors_of(op))], [*map(factors, op.flat_proxy_outs)])


def along(op: BoundSymbol) -> ShardingRule:
    """The rule of an op that works along its `dim`, such as a softmax or `cat`. Other dimensions can be sharded."""
    return apart_from(op, dims_of(op))


def dropping(op: BoundSymbol) -> ShardingRule:
    """The rule of an op that works along a dimension which some of its tensors lack, such as `amax` or `stack`.

    It is like `along`, but a sum can also be sharded along that dimension.
    """
    rule = along(op)
    rest = tuple(dim for dim in range(_widest(op)) if dim not in dims_of(op))
    operands, results = ([rest if len(each or ()) == len(rest) else each for each in side] for side in rule[:2])
    return ShardingRule([tuple(range(op.args[0].ndim))] if kind_of(op) is aten.sum else operands, results)  # type: ignore[arg-type]


def matmul(formula: str) -> Callable[[BoundSymbol], ShardingRule]:
    """The rule for an einsum such as "mk,kn->mn", in which `_` is a dimension that cannot be sharded.

    Any operands before those of the formula are added to the result, as the bias of `addmm` is.
    """
    sides = [[tuple(None if x == "_" else x for x in word) for word in side.split(",")] for side in formula.split("->")]

    def rule(op: BoundSymbol) -> ShardingRule:
        addends = [broadcast(each, sides[1][0]) for each in tensors_of(op)[: -len(sides[0])]]
        return ShardingRule([*addends, *sides[0]], sides[1], is_matmul=True, addends=len(addends))

    return rule


def grouped_matmul(op: BoundSymbol) -> ShardingRule | None:
    """The rule of a grouped matmul: rows times a stack of experts' weights, or the gradient of that stack."""
    formula = {(2, 3, 1): "mk,_kn,e->mn", (2, 2, 1): "km,mn,e->_kn"}.get(tuple(x.ndim for x in tensors_of(op)))
    return None if formula is None else matmul(formula)(op)


def packed_matmul(op: BoundSymbol) -> ShardingRule:
    """The rule of a matmul by a quantized weight, which the later operands hold. Only the rows can be sharded."""
    rows = *range(op.output.ndim - 1), None
    return ShardingRule([rows, *((None,) * each.ndim for each in tensors_of(op)[1:])], [rows], is_matmul=True)


def lookup(op: BoundSymbol) -> ShardingRule | None:
    """The rule of `embedding` and `index`.

    The indices can be sharded, and so can the table's dimensions after the indexed ones.
    """
    table, *indices = tensors_of(op)
    is_list = isinstance(op.args[1], list | tuple)
    if (is_list and len(op.args[1]) > len(indices)) or any(x.torch_dtype in (torch.bool, torch.uint8) for x in indices):
        return None
    rest = tuple(range(len(indices), table.ndim))
    places = tuple(("place", dim) for dim in range(op.output.ndim - len(rest)))
    return ShardingRule([(None,) * len(indices) + rest, *(broadcast(x, places) for x in indices)], [places + rest])


def lookup_backward(op: BoundSymbol) -> ShardingRule:
    """The rule of an embedding's backward pass. If it scales by how often an index occurs, it needs all indices."""
    places = tuple(None if op.args[-1] else dim for dim in range(op.args[1].ndim))
    return ShardingRule([(*places, "feature"), places], [(None, "feature")])


def index_select(op: BoundSymbol) -> ShardingRule:
    """The rule of `index_select`: the index can be sharded, and so can the source's other dimensions."""
    source, (dim,) = along(op).operands[0], dims_of(op)
    index = ("place",)[: op.args[2].ndim]
    return ShardingRule([source, index], [tuple((*index, None)[0] if at == dim else x for at, x in enumerate(source))])


def filled(op: BoundSymbol) -> ShardingRule:
    """The rule of `new_zeros` and the like, which can make any shard of their result."""
    return ShardingRule([(None,) * op.args[0].ndim], [tuple(range(op.output.ndim))])


def nll_loss(op: BoundSymbol) -> ShardingRule | None:
    """The rule of `nll_loss` and its backward pass.

    The targets can be sharded, unless the result is their mean, which is no sum of the shards' means.
    """
    arguments = arguments_of(op)
    logs = tuple(None if dim == 1 else dim for dim in range(arguments["self"].ndim))
    rows, is_backward = (0, *logs[2:]), "grad_output" in arguments
    if len(logs) < 2 or (arguments["reduction"] == 1 and not is_backward):
        return None
    own = {"self": logs, "target": rows, "weight": (None,), "grad_output": () if arguments["reduction"] else rows}
    operands = [own.get(name, ()) for name, each in arguments.items() if isinstance(each, Tensor)]
    return ShardingRule(operands, [logs] if is_backward else [own["grad_output"], ()])


def broadcast(tensor: Tensor, factors: Factors) -> Factors:
    """The factors of a tensor that is broadcast to a result with these `factors`."""
    pairs = zip(tensor.sizes, factors[len(factors) - tensor.ndim :], strict=True)
    return tuple(None if size == 1 else factor for size, factor in pairs)


def _widest(op: BoundSymbol) -> int:
    return max(each.ndim for each in (*tensors_of(op), *op.flat_proxy_outs))
