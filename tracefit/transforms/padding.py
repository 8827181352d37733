"""The pass that runs a model on its real tokens alone: the SPMD partitioner, started from the rows of the loss.

A value is computed for the kept tokens if all of its users are. So whatever the caller can see, and whatever mixes
tokens in another way than attention, stays whole, and so does all that leads to it.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import host, tokens
from tracefit.executors.rules.attention import Attention, named_tensors
from tracefit.executors.rules.base import Trait, arguments_of, has, kind_of, name_of, overload_of, tensors_of
from tracefit.executors.rules.sharding import dims_of, rule_of
from tracefit.ir import Size, Tag, Tensor, Value, halves, needed_for, normal, ops_of, proxies_in, results_of, rewritten
from tracefit.transforms.attention.masks import MaskReader
from tracefit.transforms.attention.rewrite import MaskRecipe
from tracefit.transforms.graph import Graph, Kept, NotProven, is_number
from tracefit.transforms.labels import Labels, labels_of
from tracefit.transforms.on_host import OnHost
from tracefit.transforms.prune import keeps_zeros
from tracefit.transforms.spmd.partitioner import Partitioner, is_dropout, memory_order, resized
from tracefit.transforms.spmd.placement import PARTIAL, REPLICATE, Length, Placement, Shard
from tracefit.transforms.spmd.strategy import Strategy, results_in, strategy_for, uniform

aten = torch.ops.aten
_COUNT = Value(tokens.COUNT, "symbol", sympy.Symbol(tokens.COUNT, integer=True, positive=True))
_SELECTING = aten.cat, aten.stack, aten.where, aten.masked_fill, aten.slice_scatter, aten.select_scatter


def drop_padding(joint: TraceCtx, examples: Mapping[str, Any]) -> TraceCtx:
    """Lay the tokens that the loss depends on out as one row, and compute only that.

    x = embedding(table, ids)        ->    x = embedding(table, take_tokens(ids, tokens))    # [1, n_tokens, width]

    The trace gets one more symbol, `n_tokens`. If a padded batch must stay as it is, its loss is tagged as `Kept`.
    """
    graph, forward = Graph(joint), halves(joint)[0]
    padded = [op for op in forward if "visible" in op.kwargs and _recipe_of(op, graph).mask.padding()]
    losses = [op for op in forward if labels_of(op, graph)]
    if not (padded and losses):
        return joint
    try:
        return _without_padding(joint, graph, padded, losses[-1], OnHost(joint, examples))
    except NotProven as error:
        kept = losses[-1].from_bsym(tags=losses[-1].tags | {Kept(*error.args)})
        return rewritten(joint, (kept if op is losses[-1] else op for op in ops_of(joint)))


def _recipe_of(attention: BoundSymbol, graph: Graph) -> MaskRecipe:
    return graph.makers[attention.kwargs["visible"].name].args[0]


def _without_padding(
    joint: TraceCtx, graph: Graph, padded: Sequence[BoundSymbol], loss: BoundSymbol, on_host: OnHost
) -> TraceCtx:
    query, labels = padded[-1].args[0], labels_of(loss, graph)
    assert labels is not None
    batch, length = (Length(query.sizes[dim], query.shape[dim]) for dim in (0, 2))
    layout = _Layout(batch, length, loss.args[1].sizes[0])
    if not all(_recipe_of(op, graph).mask.zeroes_empty_rows for op in padded):
        raise NotProven("its mask is finite, so a query that sees no token would attend to the padding")
    strategies = _forward_strategies(joint, graph, layout, labels, padded)
    recipes = [*dict.fromkeys(_recipe_of(op, graph) for op in padded if id(op) in strategies)]
    if 2 * sum(id(op) in strategies for op in padded) <= len(padded):
        raise NotProven("the model returns values of all tokens, such as a cache, or mixes tokens outside attention")

    for each in recipes:
        on_host.reuse(each.function)
    values = {x: y for each in recipes for x, y in zip(each.mask.vectors(), each.function.results[1], strict=True)}
    padding = [each.mask.padding() for each in recipes]
    vectors = [*dict.fromkeys(vector for own in padding for each in own for _, vector in each.terms)]
    function = on_host.function([labels.tensor, *(values[x] for x in vectors)], (layout.batch.size, layout.length.size))
    if function is None or (results := on_host.example(function)) is None:
        raise NotProven("its labels do not follow from the values of the call's integer arguments")
    recipe = tokens.TokensRecipe(function, labels.counted, padding, vectors, query.torch_device)
    own = _ByRealTokens(joint, graph, layout, on_host, recipe, recipe.finish(*results), labels)
    for op in ops_of(joint):
        own.place(op, strategies.get(id(op)))
    whole = {
        name: tuple(own.local(each, REPLICATE) if isinstance(each, Tensor) else each for each in values)
        for name, values in results_of(joint).items()
    }
    args = *joint.args[:-1], _COUNT, joint.args[-1]
    return rewritten(joint, needed_for(whole, own.all_ops()), args=args, results=whole)


class _Layout:
    """The tokens of a batch. A tensor's `Shard` names its dimension of tokens, and its `batch_dim`.

    An op can run on any set of tokens if its sharding rule lets it run on any rows and on any places in them.
    """

    def __init__(self, batch: Length, length: Length, rows: Size) -> None:
        """The loss has so many `rows`: one for each token, or for each but the last of a sequence."""
        self.batch, self.length = batch, length
        lengths = length, Length(normal(length.size - 1), length.example - 1)
        if not (found := [each for each in lengths if batch.times(each).size == rows and each.size != 1]):
            raise NotProven("the loss does not have a row for each token")
        self._of_loss = self.shard(0, 0, found[0])

    def shard(self, batch_dim: int, dim: int, length: Length) -> Shard:
        """The placement of a tensor with these dimensions for the rows and the tokens. They are one if it is flat."""
        if self.batch.size == 1:
            return Shard(dim, length)
        return Shard(dim, length, self.batch if batch_dim == dim else Length(), batch_dim=batch_dim)

    def before_slice(self, op: BoundSymbol, shard: Shard) -> Shard | None:
        """If `op` cuts the last token off to give this shard, or is the backward of that: the shard with all tokens."""
        if (
            kind_of(op) not in (aten.slice, aten.slice_backward)
            or dims_of(op) != {shard.dim}
            or shard.axis == self.length
        ):
            return None
        arguments, (short, whole) = (
            arguments_of(op),
            sorted((op.args[0], op.output), key=lambda each: each.shape[shard.dim]),
        )
        is_cut = is_number(arguments["start"], 0, None) and is_number(arguments["step"], 1) and shard.is_all_of(short)
        return shard._replace(axis=self.length) if is_cut and whole.sizes[shard.dim] == self.length.size else None

    def is_whole(self, placement: Placement) -> bool:
        """Whether a placement has both dimensions. One without a `batch_dim` is that of a tensor which rows share."""
        return isinstance(placement, Shard) and (placement.batch_dim is not None or self.batch.size == 1)

    def strategy(self, op: BoundSymbol, position: int, shard: Shard) -> Strategy | None:
        """The strategy in which one tensor has only the kept tokens. A result that sums over them is `PARTIAL`."""
        by_place = strategy_for(op, position, shard._replace(batch_dim=None))
        by_row = by_place if shard.batch_dim is None else strategy_for(op, position, Shard(shard.batch_dim, self.batch))
        if by_place is None or by_row is None:
            return None
        tensors, count = [*tensors_of(op), *results_in(op)], len(by_place.operands)
        found = [
            *map(
                functools.partial(self._joined, shard.axis),
                tensors,
                [*by_row.operands, *by_row.results],
                [*by_place.operands, *by_place.results],
            )
        ]
        if (
            None in found
            or PARTIAL in found[:count]
            or not all(x is PARTIAL or self.is_whole(x) for x in found[count:])
        ):
            return None
        return Strategy(found[:count], found[count:])

    def _joined(self, length: Length, tensor: Tensor, row: Placement, place: Placement) -> Any:
        if not isinstance(place, Shard):
            return place if row is place else None
        if self.batch.size == 1 or row is REPLICATE:
            return place if place == Shard(place.dim, length) and place.is_all_of(tensor) else None
        if not isinstance(row, Shard) or row != Shard(row.dim, self.batch):
            return None
        shard = self.shard(row.dim, place.dim, length)
        is_exact = place.inner(tensor) == 1 and (row.dim == place.dim or row.is_all_of(tensor))
        return shard if is_exact and place == shard._replace(batch_dim=None) else None

    def for_loss(self, op: BoundSymbol) -> Strategy:
        """The strategy of a chunked loss. Its labels may have other symbols for their sizes than its input."""
        if (rule := rule_of(op)) is None:
            raise NotProven("its loss reads a constant tensor")
        operands = [self._of_loss if any(each) else REPLICATE for each in rule.operands]
        return Strategy(operands, [self._of_loss if any(each or ()) else PARTIAL for each in rule.results])

    def for_attention(self, op: BoundSymbol) -> Strategy | None:
        """The strategy of an attention op whose queries and keys are both the batch's tokens."""
        operands, results = named_tensors(op)
        if any((x.sizes[0], x.sizes[2]) != (self.batch.size, self.length.size) for _, x in operands):
            return None
        return Strategy(*([self.shard(0, 2, self.length)] * len(each) for each in (operands, results)))


def _forward_strategies(
    joint: TraceCtx, graph: Graph, layout: _Layout, labels: Labels, padded: Sequence[BoundSymbol]
) -> dict[int, Strategy]:
    """The strategy of each forward op that needs only the kept tokens, by the op's id."""
    wanted: dict[str, set[Placement]] = {x.name: {REPLICATE} for x in proxies_in(results_of(joint))}
    found, attentions = dict[int, Strategy](), set(map(id, padded))
    for op in reversed(halves(joint)[0]):
        results, strategy = results_in(op), None
        demands = [(at, each) for at, x in enumerate(results) for each in wanted.get(x.name, ())]
        if labels_of(op, graph) == labels:
            strategy = layout.for_loss(op)
        elif demands and all(layout.is_whole(each) for _, each in demands):
            at, shard = demands[0]
            assert isinstance(shard, Shard)
            if is_dropout(op):  # Its mask stays whole.
                strategy = Strategy([shard], [shard, REPLICATE])
            elif kind_of(op) is aten.slice and (whole := layout.before_slice(op, shard)):
                strategy = Strategy([whole], [shard])
            elif has(op, Trait.ATTENTION):
                strategy = layout.for_attention(op) if id(op) in attentions else None
            else:
                strategy = layout.strategy(op, len(tensors_of(op)) + at, shard)
            if strategy and (PARTIAL in strategy.results or any(strategy.results[at] != x for at, x in demands)):
                strategy = None
        found |= {id(op): strategy} if strategy else {}
        for at, (tensor, each) in enumerate(
            zip(tensors_of(op), (strategy or uniform(op, REPLICATE)).operands, strict=True)
        ):
            if at or each is not REPLICATE or not has(op, Trait.METADATA_ONLY):
                wanted.setdefault(tensor.name, set()).add(each)
    return found


class _ByRealTokens(Partitioner):
    """The partitioner whose one shard is the kept tokens.

    A gradient is zero for every dropped token. Only such a value can be made whole again, or summed over tokens.
    """

    def __init__(
        self,
        joint: TraceCtx,
        graph: Graph,
        layout: _Layout,
        on_host: OnHost,
        recipe: tokens.TokensRecipe,
        example: tokens.Tokens,
        labels: Labels,
    ) -> None:
        super().__init__(on_host.names, [*joint.args, _COUNT])
        self._graph, self._layout, self._host, self._example, self._labels = graph, layout, on_host, example, labels
        self._constants, self._zero, self._options = MaskReader(graph), set[str](), dict[str, dict[str, Any]]()
        self.ops.append(op := host.bind(recipe, self.names.like("tokens")))
        self._tokens = op.output
        self._labelled = self.emit(tokens.labelled_tokens, [op.output], Value(self.names.like("labelled"), "deferred"))

    def place(self, op: BoundSymbol, strategy: Strategy | None) -> None:
        """Rewrite the next op of the trace. A forward op comes with its strategy, or else stays whole."""
        self.begin(op)
        if strategy and is_dropout(op):
            return self.dropout(op, strategy.results[0])
        if Tag.BACKWARD in op.tags:
            strategy = self._backward_strategy(op)
        if strategy is None:
            return self.run(op, uniform(op, REPLICATE))
        if self._gives_zeros(op):
            self._zero.update(
                x.name for x, each in zip(results_in(op), strategy.results, strict=True) if each is not PARTIAL
            )
        elif PARTIAL in strategy.results:
            raise NotProven(f"its backward pass sums over all tokens in {name_of(op)}")
        if (
            kind_of(op) in (aten.slice, aten.slice_backward)
            and len({getattr(x, "axis", None) for x in (*strategy[0], *strategy[1])}) > 1
        ):
            # The row keeps a sequence's last token either way. The loss leaves it out, so its gradient is zero.
            source, result = self.local(op.args[0], strategy.operands[0]), self.declare(op.output, strategy.results[0])
            result.strides = source.strides
            self.emit(aten.alias.default, [source], result, {*op.tags, Tag.VIEW})
            return None
        if has(op, Trait.ATTENTION):
            op = op.from_bsym(kwargs={x: y for x, y in op.kwargs.items() if x != "longest"} | self._in_row(op))
        elif self._is_own_loss(op):
            op = op.from_bsym(kwargs=op.kwargs | {"only": self._labelled})
        return self.run(op, strategy._replace(results=[REPLICATE if x is PARTIAL else x for x in strategy.results]))

    def _backward_strategy(self, op: BoundSymbol) -> Strategy | None:
        """Run on the kept tokens if an operand has only those, unless the op is better off with whole gradients."""
        given = [(at, x, shard) for at, x in enumerate(tensors_of(op)) if isinstance(shard := self.made_in(x), Shard)]
        if self._is_own_loss(op):
            return self._layout.for_loss(op)
        if has(op, Trait.ATTENTION):
            call = Attention.of(op)
            if call.out is None or self.made_in(call.out) is REPLICATE:
                return None
            if not self._gives_zeros(op):
                raise NotProven("its backward pass gives padded tokens a gradient")
            return self._layout.for_attention(op)
        if not given or has(op, Trait.METADATA_ONLY):
            return None
        if not self._gives_zeros(op) and all(x.name in self._zero for _, x, _ in given):
            return None
        if (
            kind_of(op) is aten.slice_backward
            and self._gives_zeros(op)
            and (whole := self._layout.before_slice(op, given[0][2]))
        ):
            return Strategy([given[0][2]], [whole])
        strategy = self._layout.strategy(op, given[0][0], given[0][2])
        return strategy if strategy and all(strategy.operands[at] == shard for at, _, shard in given) else None

    def _is_own_loss(self, op: BoundSymbol) -> bool:
        return labels_of(op, self._graph) == self._labels

    def _gives_zeros(self, op: BoundSymbol) -> bool:
        """Whether the op's results are zero for every dropped token, and get nothing from one if they are sums."""
        if self._is_own_loss(op):
            return True
        if has(op, Trait.ATTENTION):
            return getattr(Attention.of(op).grad_out, "name", None) in self._zero
        if kind_of(op) in _SELECTING:
            values = [x for x in tensors_of(op) if x.torch_dtype is not torch.bool] + [*op.args[2:]] * (
                kind_of(op) is aten.masked_fill
            )
            return (
                bool(values)
                and op.output.torch_dtype is not torch.bool
                and all(getattr(x, "name", None) in self._zero or self._constants.constant(x) == 0 for x in values)
            )
        first = getattr(op.args[0], "name", None) if op.args else None
        is_derivative = getattr(overload_of(op), "namespace", None) == "aten" and "_backward" in name_of(op)
        return first in self._zero if is_derivative else bool(op.args) and keeps_zeros(op, self._zero)

    def _in_row(self, attention: BoundSymbol) -> dict[str, Any]:
        """The options of an attention op for the kept tokens. Its mask is made where the whole one was."""
        if (visible := attention.kwargs["visible"]).name not in self._options:
            recipe = _recipe_of(attention, self._graph)
            args = tokens.MaskInRow(self.names.numbered("mask"), recipe.mask, _COUNT.expression), visible, self._tokens
            with self.after(visible.name):
                own = self.emit(tokens.visible_tokens, args, Value(self.names.numbered("visible"), "deferred"))
            example = (results := self._host.example(recipe.function)) and recipe.finish(*results)
            hints = example.among(self._example.index, self._example.count).cost_hints() if example else {}
            self._options[visible.name] = {"visible": own, **hints}
        return self._options[visible.name]

    def local_length(self, shard: Shard) -> Length:
        """The length of the row."""
        return Length(_COUNT.expression, len(self._example.index))

    def local_start(self, axis: Length) -> int:
        """The kept tokens are no range, so an op that counts from a start cannot run on them."""
        raise NotProven("it has a grouped matmul over its tokens")

    def local_type(self, tensor: Tensor, shard: Shard) -> Tensor:
        """The rows become one."""
        if shard.batch_dim == shard.dim:
            return super().local_type(tensor, Shard(shard.dim, shard.outer.times(shard.axis)))
        if shard.batch_dim is not None:
            tensor = resized(tensor, Shard(shard.batch_dim, self._layout.batch), Length())
        return super().local_type(tensor, Shard(shard.dim, shard.axis))

    def maker_of(self, tensor: Tensor) -> None:
        """No op is run twice."""

    def repeats(self, op: BoundSymbol, tensor: Tensor, strategy: Strategy) -> bool:
        """No op is run twice."""
        return False

    def reshard(self, tensor: Tensor, target: Placement) -> None:
        """Take the kept tokens of a whole tensor, or put those of a gradient among zeros."""
        shard, order = target if isinstance(target, Shard) else self.made_in(tensor), memory_order(tensor)
        if target is REPLICATE and tensor.name not in self._zero:
            raise NotProven("its backward pass needs an activation for all tokens")
        assert isinstance(shard, Shard)
        source = self.local(tensor, shard if target is REPLICATE else REPLICATE)
        args = source, self._tokens, shard.batch_dim, shard.dim, self.number(shard.axis.size), order
        if target is REPLICATE:
            self.emit(tokens.put_tokens, (*args, [*map(self.number, tensor.sizes)]), self.declare_dense(tensor, target))
        else:
            self.emit(tokens.take_tokens, args, self.declare_dense(tensor, target))
