"""The usual ways in which an op's dimensions go together."""

from collections.abc import Callable

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.compat.trees import leaves_in
from tracefit.executors.rules.base import (
    Dimensions,
    Factors,
    arguments_of,
    kind_of,
    rules_of,
    tensors_of,
)
from tracefit.ir import Random, Tensor, tag_of

aten = torch.ops.aten
GROUP_ENDS = "e"  # The factor of an operand that says where each group of the rows "m" ends.


def _aligned(tensor: Tensor, factors: Factors) -> Factors:
    """As broadcasting pairs its dimensions with those of a result."""
    pairs = zip(tensor.sizes, factors[len(factors) - tensor.ndim :], strict=True)
    return tuple(None if size == 1 else factor for size, factor in pairs)


def elementwise(op: BoundSymbol) -> Dimensions:
    factors = tuple(range(op.flat_proxy_outs[0].ndim))
    return Dimensions([_aligned(each, factors) for each in tensors_of(op)], [factors] * len(op.flat_proxy_outs))


def permuting(op: BoundSymbol) -> Dimensions:
    order = list(range(op.args[0].ndim))
    if kind_of(op) is aten.permute:
        return Dimensions([tuple(order)], [tuple(order[dim] for dim in op.args[1])])
    if order:
        one, other = op.args[1:] or (0, -1)
        order[one], order[other] = order[other], order[one]
    return Dimensions([tuple(sorted(order))], [tuple(order)])


def _widest(op: BoundSymbol) -> int:
    return max(each.ndim for each in (*tensors_of(op), *op.flat_proxy_outs))


def dims_of(op: BoundSymbol) -> set[int]:
    """Those that it works along."""
    arguments, ndim = arguments_of(op), _widest(op)
    if "normalized_shape" in arguments:
        return set(range(ndim - len(arguments["normalized_shape"]), ndim))
    if "pad" in arguments:
        return {
            ndim - 1 - index // 2 for index, width in enumerate(arguments["pad"]) if not isinstance(width, int) or width
        }
    dims = arguments.get("dim", arguments.get("dims"))
    return {dim % max(1, ndim) for dim in ([dims] if isinstance(dims, int) else dims or range(ndim))}


def along(op: BoundSymbol) -> Dimensions:
    """Tensors with fewer dimensions, such as an index or a norm's weight, have none that can be split."""
    ndim, dims = _widest(op), dims_of(op)

    def factors(tensor: Tensor) -> Factors:
        return tuple(dim if tensor.ndim == ndim and dim not in dims else None for dim in range(tensor.ndim))

    return Dimensions([*map(factors, tensors_of(op))], [*map(factors, op.flat_proxy_outs)])


def dropping(op: BoundSymbol) -> Dimensions:
    """Some of its tensors lack the dimensions that it works along."""
    rule = along(op)
    rest = tuple(dim for dim in range(_widest(op)) if dim not in dims_of(op))
    operands, results = ([rest if len(each or ()) == len(rest) else each for each in side] for side in rule[:2])
    return Dimensions([tuple(range(op.args[0].ndim))] if kind_of(op) is aten.sum else operands, results)  # type: ignore[arg-type]


def product(formula: str) -> Callable[[BoundSymbol], Dimensions]:
    """`_` cannot be split. An operand before those of the formula is added to the result."""
    sides = [[tuple(None if x == "_" else x for x in word) for word in side.split(",")] for side in formula.split("->")]

    def rule(op: BoundSymbol) -> Dimensions:
        addends = tensors_of(op)[: -len(sides[0])]
        return Dimensions([*(_aligned(each, sides[1][0]) for each in addends), *sides[0]], sides[1], is_product=True)

    return rule


def grouped(op: BoundSymbol) -> Dimensions | None:
    formula = {(2, 3, 1): "_k,_kn,_->_n", (2, 2, 1): "m_,_n,_->_mn"}.get(tuple(x.ndim for x in tensors_of(op)))
    return None if formula is None else product(formula)(op)


def grouped_rows(op: BoundSymbol) -> Dimensions | None:
    formula = {(2, 3, 1): "m_,___,e->m_", (2, 2, 1): "_m,m_,e->___"}.get(tuple(x.ndim for x in tensors_of(op)))
    return None if formula is None else product(formula)(op)


def leading_rows(op: BoundSymbol) -> Dimensions:
    """The first operand times a weight that the others hold."""
    rows = *range(op.output.ndim - 1), None
    return Dimensions([rows, *((None,) * each.ndim for each in tensors_of(op)[1:])], [rows], is_product=True)


def attention(op: BoundSymbol) -> Dimensions | None:
    if arguments_of(op).get("dropout_p") != 0 or op.args[0].ndim != 4:
        return None

    def factors(name: str, tensor: Tensor) -> Factors:
        dim = tensor.ndim - 3 if name in ("attn_mask", "attn_bias") else 1 if tensor.ndim > 2 else -1
        return tuple("head" if each == dim and size != 1 else None for each, size in enumerate(tensor.sizes))

    operands = [factors(name, each) for name, each in arguments_of(op).items() if isinstance(each, Tensor)]
    return Dimensions(operands, [factors("", each) if each.ndim > 2 else None for each in op.flat_proxy_outs])


def lookup(op: BoundSymbol) -> Dimensions | None:
    """The dimensions after those that are indexed."""
    indices = [op.args[1]] if kind_of(op) is aten.embedding else op.args[1]
    if any(each is None or each.torch_dtype in (torch.bool, torch.uint8) for each in indices):
        return None
    rest = tuple(range(len(indices), op.args[0].ndim))
    operands = [(None,) * len(indices) + rest, *((None,) * each.ndim for each in indices)]
    return Dimensions(operands, [(None,) * (op.output.ndim - len(rest)) + rest])


def lookup_backward(op: BoundSymbol) -> Dimensions:
    places = (None,) * op.args[1].ndim
    return Dimensions([(*places, "feature"), places], [(None, "feature")])


def looked_up(op: BoundSymbol) -> Dimensions | None:
    """As `lookup`, with the dimensions of the indices too."""
    table, *indices = tensors_of(op)
    is_list = isinstance(op.args[1], list | tuple)
    if (is_list and len(op.args[1]) > len(indices)) or any(x.torch_dtype in (torch.bool, torch.uint8) for x in indices):
        return None
    rest = tuple(range(len(indices), table.ndim))
    places = tuple(("place", dim) for dim in range(op.output.ndim - len(rest)))
    return Dimensions([(None,) * len(indices) + rest, *(_aligned(each, places) for each in indices)], [places + rest])


def added_up(op: BoundSymbol) -> Dimensions | None:
    """An embedding's backward pass, unless it scales by how often an index occurs."""
    places = tuple(range(op.args[1].ndim))
    return None if op.args[-1] else Dimensions([(*places, None), places], [(None, None)])


def selected(op: BoundSymbol) -> Dimensions:
    source, (dim,) = along(op).operands[0], dims_of(op)
    index = ("place",)[: op.args[2].ndim]
    return Dimensions([source, index], [tuple((*index, None)[0] if at == dim else x for at, x in enumerate(source))])


def filled(op: BoundSymbol) -> Dimensions:
    return Dimensions([(None,) * op.args[0].ndim], [tuple(range(op.output.ndim))])


def by_target(op: BoundSymbol) -> Dimensions | None:
    """A negative log-likelihood or its gradient. The mean over all targets is no sum of the means over parts."""
    arguments = arguments_of(op)
    logs = tuple(None if dim == 1 else dim for dim in range(arguments["self"].ndim))
    rows, is_backward = (0, *logs[2:]), "grad_output" in arguments
    if len(logs) < 2 or (arguments["reduction"] == 1 and not is_backward):
        return None
    own = {"self": logs, "target": rows, "weight": (None,), "grad_output": () if arguments["reduction"] else rows}
    operands = [own.get(name, ()) for name, each in arguments.items() if isinstance(each, Tensor)]
    return Dimensions(operands, [logs] if is_backward else [own["grad_output"], ()])


def by_row(op: BoundSymbol, with_rows: object) -> Dimensions:
    """The tensors in the tree `with_rows` have a row for each token."""
    names = {each.name for each in leaves_in(Tensor, with_rows)}

    def factors(tensor: Tensor) -> Factors:
        return tuple("row" if dim == 0 and tensor.name in names else None for dim in range(tensor.ndim))

    return Dimensions([*map(factors, tensors_of(op))], [*map(factors, op.flat_proxy_outs)])


def has_constant_tensor(op: BoundSymbol) -> bool:
    return any(each.dim() for each in leaves_in(torch.Tensor, (op.args, op.kwargs)))


def dimensions_of(op: BoundSymbol) -> Dimensions | None:
    rule, results = rules_of(op).dimensions, op.flat_proxy_outs
    if rule is None or not results or not all(isinstance(each, Tensor) for each in results):
        return None
    # An op that draws does so for the whole tensor, as eager does.
    return None if tag_of(op, Random) or has_constant_tensor(op) else rule(op)
