"""The table of rules: which dimensions of an op's operands and results go together.

A rule gives each dimension a factor, as the letters of an einsum do. The op can run on any part of a factor, taken from
each operand that has it. A result that lacks the factor is then a partial sum. A dimension whose factor is None cannot
be split, and an op without a rule runs on whole tensors.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.compat.functional import IN_PLACE_DRAWS
from tracefit.compat.transformers import PRODUCT_FORMULAS
from tracefit.executors.aten import arguments_of, kind_of, overload_of
from tracefit.ir import Random, Tensor, tag_of

aten = torch.ops.aten
Factors = tuple[Hashable, ...]


class Rule(NamedTuple):
    operands: Sequence[Factors]
    results: Sequence[Factors | None]  # None for one that does not depend on the split.
    is_product: bool = False


def operands_of(op: BoundSymbol) -> list[Tensor]:
    return [each for each in op.flat_proxy_args if isinstance(each, Tensor)]


def _aligned(tensor: Tensor, factors: Factors) -> Factors:
    """As broadcasting pairs its dimensions with those of a result."""
    pairs = zip(tensor.sizes, factors[len(factors) - tensor.ndim :], strict=True)
    return tuple(None if size == 1 else factor for size, factor in pairs)


def _elementwise(op: BoundSymbol) -> Rule:
    factors = tuple(range(op.flat_proxy_outs[0].ndim))
    return Rule([_aligned(each, factors) for each in operands_of(op)], [factors] * len(op.flat_proxy_outs))


def _permuting(op: BoundSymbol) -> Rule:
    order = list(range(op.args[0].ndim))
    if kind_of(op) is aten.permute:
        return Rule([tuple(order)], [tuple(order[dim] for dim in op.args[1])])
    if order:
        one, other = op.args[1:] or (0, -1)
        order[one], order[other] = order[other], order[one]
    return Rule([tuple(sorted(order))], [tuple(order)])


def _widest(op: BoundSymbol) -> int:
    return max(each.ndim for each in (*operands_of(op), *op.flat_proxy_outs))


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


def _along(op: BoundSymbol) -> Rule:
    """Tensors with fewer dimensions, such as an index or a norm's weight, have none that can be split."""
    ndim, dims = _widest(op), dims_of(op)

    def factors(tensor: Tensor) -> Factors:
        return tuple(dim if tensor.ndim == ndim and dim not in dims else None for dim in range(tensor.ndim))

    return Rule([*map(factors, operands_of(op))], [*map(factors, op.flat_proxy_outs)])


def _dropping(op: BoundSymbol) -> Rule:
    """Some of its tensors lack the dimensions that it works along."""
    rule = _along(op)
    rest = tuple(dim for dim in range(_widest(op)) if dim not in dims_of(op))
    operands, results = ([rest if len(each or ()) == len(rest) else each for each in side] for side in rule[:2])
    return Rule([tuple(range(op.args[0].ndim))] if kind_of(op) is aten.sum else operands, results)  # type: ignore[arg-type]


def _product(formula: str) -> Callable[[BoundSymbol], Rule]:
    """`_` cannot be split. An operand before those of the formula is added to the result."""
    sides = [[tuple(None if x == "_" else x for x in word) for word in side.split(",")] for side in formula.split("->")]

    def rule(op: BoundSymbol) -> Rule:
        addends = operands_of(op)[: -len(sides[0])]
        return Rule([*(_aligned(each, sides[1][0]) for each in addends), *sides[0]], sides[1], is_product=True)

    return rule


def _grouped(op: BoundSymbol) -> Rule | None:
    formula = {(2, 3, 1): "_k,_kn,_->_n", (2, 2, 1): "m_,_n,_->_mn"}.get(tuple(x.ndim for x in operands_of(op)))
    return None if formula is None else _product(formula)(op)


def _attention(op: BoundSymbol) -> Rule | None:
    if arguments_of(op).get("dropout_p") != 0 or op.args[0].ndim != 4:
        return None

    def factors(name: str, tensor: Tensor) -> Factors:
        dim = tensor.ndim - 3 if name in ("attn_mask", "attn_bias") else 1 if tensor.ndim > 2 else -1
        return tuple("head" if each == dim and size != 1 else None for each, size in enumerate(tensor.sizes))

    operands = [factors(name, each) for name, each in arguments_of(op).items() if isinstance(each, Tensor)]
    return Rule(operands, [factors("", each) if each.ndim > 2 else None for each in op.flat_proxy_outs])


def _lookup(op: BoundSymbol) -> Rule | None:
    """The dimensions after those that are indexed."""
    indices = [op.args[1]] if kind_of(op) is aten.embedding else op.args[1]
    if any(each is None or each.torch_dtype in (torch.bool, torch.uint8) for each in indices):
        return None
    rest = tuple(range(len(indices), op.args[0].ndim))
    operands = [(None,) * len(indices) + rest, *((None,) * each.ndim for each in indices)]
    return Rule(operands, [(None,) * (op.output.ndim - len(rest)) + rest])


def _lookup_backward(op: BoundSymbol) -> Rule:
    places = (None,) * op.args[1].ndim
    return Rule([(*places, "feature"), places], [(None, "feature")])


def _kinds(names: str) -> list[Any]:
    """Of those that this torch has."""
    return [getattr(aten, name) for name in names.split() if hasattr(aten, name)]


_LIKES = _kinds("empty_like zeros_like ones_like full_like")
_NEW = _kinds("new_empty new_zeros new_ones new_full new_empty_strided")
_DRAWS = _kinds("rand_like randn_like randint_like")
_RESHAPES = _kinds("view _unsafe_view squeeze unsqueeze")
SIZED = _kinds("expand slice_backward select_backward")  # Their second argument has the result's sizes.
ATTENTION = [
    kind
    for name in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
    for kind in _kinds(f"_scaled_dot_product_{name} _scaled_dot_product_{name}_backward")
]
_FAMILIES: list[tuple[Collection[Any], Callable[[BoundSymbol], Rule | None]]] = [
    ((*_LIKES, *_kinds("expand clone _to_copy copy fill masked_fill native_dropout_backward")), _elementwise),
    (
        _kinds("gelu_backward silu_backward mish_backward elu_backward softplus_backward hardtanh_backward"),
        _elementwise,
    ),
    (_kinds("leaky_relu_backward hardswish hardswish_backward"), _elementwise),
    (_kinds("permute transpose t"), _permuting),
    (_kinds("slice split split_with_sizes cat slice_backward slice_scatter constant_pad_nd flip cumsum"), _along),
    (_kinds("_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data"), _along),
    (_kinds("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward"), _along),
    (_kinds("index_select index_add index_copy"), _along),
    (_kinds("select unbind stack select_backward select_scatter"), _dropping),
    (_kinds("sum mean amax amin var logsumexp linalg_vector_norm any all"), _dropping),
    (_kinds("mm addmm"), _product("mk,kn->mn")),
    (_kinds("bmm baddbmm"), _product("bmk,bkn->bmn")),
    (_kinds("_grouped_mm"), _grouped),
    (ATTENTION, _attention),
    (_kinds("embedding index"), _lookup),
    (_kinds("embedding_dense_backward"), _lookup_backward),
]
_RULES = {kind: rule for kinds, rule in _FAMILIES for kind in kinds}


def has_constant_tensor(tree: Any) -> bool:
    if isinstance(tree, tuple | list):
        return any(map(has_constant_tensor, tree))
    return isinstance(tree, torch.Tensor) and tree.dim() > 0


def rule_for(op: BoundSymbol) -> Rule | None:
    overload, results = overload_of(op), op.flat_proxy_outs
    if overload is None or not results or not all(isinstance(each, Tensor) for each in results):
        return None
    if has_constant_tensor([*op.args, *op.kwargs.values()]):
        return None
    if formula := PRODUCT_FORMULAS.get(overload.name()):
        return _product(formula)(op)
    if tag_of(op, Random):  # It draws for the whole tensor, as eager does.
        return None
    if kind_of(op) in _RULES:
        return _RULES[kind_of(op)](op)
    return _elementwise(op) if torch.Tag.pointwise in overload.tags else None


def is_reshape(op: BoundSymbol) -> bool:
    return kind_of(op) in _RESHAPES and overload_of(op) is not aten.view.dtype and isinstance(op.args[0], Tensor)


def ignores_values(op: BoundSymbol) -> bool:
    """Whether it reads only the sizes, strides and dtype of its first argument."""
    kind = kind_of(op)
    is_blind = kind in (*_LIKES, *_NEW, *_DRAWS, *IN_PLACE_DRAWS) or overload_of(op) is aten.bernoulli.p
    return is_blind and isinstance(op.args[0], Tensor)
