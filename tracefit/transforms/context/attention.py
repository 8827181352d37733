"""Fused attention across ranks that each have a stretch of the tokens."""

from thunder.core.symbol import BoundSymbol

from tracefit.executors.own_queries import MASKS, own_queries
from tracefit.executors.rules.base import arguments_of, overload_of
from tracefit.executors.rules.dimensions import has_constant_tensor
from tracefit.ir import Tag, Tensor
from tracefit.mesh.placement import PARTIAL, WHOLE
from tracefit.transforms.context.versions import Versions
from tracefit.transforms.context.ways import Dealt, Placement, Way, results_in
from tracefit.transforms.tiles.cuts import Length

_GRADIENTS = "query", "key", "value", "attn_bias"


def place_attention(op: BoundSymbol, versions: Versions, shows_normalisers: bool) -> bool:
    """Each rank takes all tokens of some heads, or else its own queries and all keys.

    False if neither can be: a kernel draws its dropout for all heads and tokens, and may pad its normalisers.
    """
    arguments = arguments_of(op)
    query, key = arguments["query"], arguments["key"]
    if arguments["dropout_p"] != 0 or arguments.get("return_debug_mask") or has_constant_tensor(op) or query.ndim != 4:
        return False
    if isinstance(length := query.sizes[2], int) and length < versions.ranks:
        return False
    names = _GRADIENTS if "out" in arguments else ("out", "logsumexp")
    named = {each.name: name for name, each in zip(names, op.output, strict=False) if isinstance(each, Tensor)}
    operands = [(name, each) for name, each in arguments.items() if isinstance(each, Tensor)]
    results = [(named.get(each.name, ""), each) for each in results_in(op)]

    has_fixed_heads = all(isinstance(each.sizes[1], int) for _, each in (*operands, *results) if each.ndim == 4)
    heads, mask = key.sizes[1], next((each for name, each in operands if name in MASKS), None)
    by_heads = has_fixed_heads and heads % versions.ranks == 0 and arguments["value"].sizes[1] == heads
    by_queries = not (shows_normalisers or (arguments["is_causal"] and (mask is not None or key.sizes[2] != length)))
    if by_heads and not (by_queries and mask is not None and _is_square_for_all_heads(mask)):
        way = Way(
            [_by_heads(*each, heads, WHOLE) for each in operands],
            [_by_heads(*each, heads, PARTIAL) for each in results],
        )
        versions.run(op, way)
        for name, each in results:
            if name in ("out", "query", "key", "value") and each.sizes[2] != 1:
                versions.move_home(each, Dealt.along(each, 2))
        return True

    if not by_queries:
        return False
    tokens = Dealt.along(query, 2)
    way = Way(
        [_by_queries(*each, tokens, WHOLE) for each in operands],
        [_by_queries(*each, tokens, PARTIAL) for each in results],
    )
    own = versions.on_versions(op, way)
    tags = op.tags - {Tag.VIEW}
    versions.emit(own_queries(overload_of(op)), (versions.rank, versions.ranks), own.output, tags, arguments_of(own))
    return True


def _is_square_for_all_heads(mask: Tensor) -> bool:
    """Then each rank that took some heads would need all of it."""
    varies = [size != 1 and step != 0 for size, step in zip(mask.sizes, mask.strides, strict=True)]
    return all(varies[-2:]) and mask.ndim > 1 and not any(varies[-3:-2])


def _by_heads(name: str, tensor: Tensor, heads: int, otherwise: Placement) -> Placement:
    dim = tensor.ndim - 3 if name in MASKS else 1
    if tensor.ndim < 3 or not name:
        return otherwise if name in MASKS else WHOLE
    return otherwise if tensor.sizes[dim] == 1 else Dealt(dim, Length(heads, heads))


def _by_queries(name: str, tensor: Tensor, tokens: Dealt, otherwise: Placement) -> Placement:
    if name in MASKS:
        return Dealt.along(tensor, tensor.ndim - 2) if tensor.ndim > 1 and tensor.sizes[-2] != 1 else otherwise
    if name in ("key", "value") or not name or tensor.ndim < 3:
        return otherwise if name in ("key", "value") else WHOLE
    return tokens if name == "logsumexp" else Dealt.along(tensor, 2)
