"""The pass that replaces each attention whose mask is understood by an op that makes neither mask nor scores."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors import host
from tracefit.executors.aten import operator_for
from tracefit.executors.attention import attention, attention_backward
from tracefit.executors.attention.visible import Mask, VisibleKeys
from tracefit.executors.loss.formula import summed_dtype
from tracefit.executors.rules.base import Trait, has, kind_of
from tracefit.executors.symbols import Operator
from tracefit.ir import GradientOf, Size, Tag, Tensor, needed_for, ops_of, placed_like, results_of, rewritten, tag_of
from tracefit.transforms.attention.found import SAME_ORDER, Found, Result, masked_kernel, without_repeats
from tracefit.transforms.attention.masks import MaskReader
from tracefit.transforms.attention.scores import SOFTMAXES, WrittenOut
from tracefit.transforms.graph import Graph, Kept, NotProven
from tracefit.transforms.on_host import OnHost
from tracefit.transforms.spmd.partitioner import dense_strides

aten = torch.ops.aten
TOKENS_OUTERMOST = 0, 2, 1, 3


class MaskRecipe(host.Recipe):
    """Makes a mask's `VisibleKeys`. `description` says what it was like in the captured call."""

    def __init__(self, function: host.HostFunction, mask: Mask, shape: Sequence[Size], device: torch.device) -> None:
        finish = functools.partial(VisibleKeys.of, mask, device)
        super().__init__(function, finish, functools.partial(mask.held_bytes, shape))
        self.mask, self.shape, self.description = mask, shape, ""


def drop_masks(joint: TraceCtx, examples: Mapping[str, Any]) -> TraceCtx:
    """Let attention compute only the scores that its mask shows, without making the mask or all the scores.

    mask = where(key_index <= query_index & same_document, 0, -inf)        visible = on_host(host0, position_ids)
    y = attention(q, k, v, mask)                                      ->   y = attention(q, k, v, visible=visible)

    Attention that is written as matmuls and a softmax becomes that op too. What is not proven is tagged as `Kept`.
    """
    ops = ops_of(joint)
    is_softmax = {
        id(op) for op in ops if kind_of(op) in SOFTMAXES and Tag.BACKWARD not in op.tags and op.output.ndim == 4
    }
    candidates = [op for op in ops if id(op) in is_softmax or (op.sym is attention.symbol and op.args[3] is not None)]
    if not candidates:
        return joint
    rewriter, reads_strides = _Rewriter(joint, examples), any(has(op, Trait.STRIDED) for op in ops)
    graph, masks, attentions = rewriter.graph, rewriter.masks, []
    for op in candidates:
        with rewriter.or_keeping(op):
            found = WrittenOut(op, graph, masks).found() if id(op) in is_softmax else masked_kernel(op, graph, masks)
            if found is not None and reads_strides:
                raise NotProven("the model reads a tensor's memory by its strides")
            attentions += [] if found is None else [(op, without_repeats(found, graph))]
    graph.kept |= {x.name for _, each in attentions for x in (*each.inputs.values(), each.grad_out) if x is not None}
    for op, found in attentions:
        with rewriter.or_keeping(op):
            rewriter.replace(found)
    if not rewriter.new:
        return joint
    ops = [*rewriter.first, *(each for op in ops for each in rewriter.new.get(id(op), [op]))]
    return rewritten(joint, needed_for(results_of(joint), ops))


class _Rewriter:
    """Collects the ops that go `first` in the trace, and the `new` ones that replace others, by the id of those."""

    def __init__(self, joint: TraceCtx, examples: Mapping[str, Any]) -> None:
        self.graph, self._host = Graph(joint), OnHost(joint, examples)
        self.masks, self.first, self.new = MaskReader(self.graph), list[BoundSymbol](), dict[int, list[BoundSymbol]]()
        self._visible = functools.cache(self._find_visible)

    @contextlib.contextmanager
    def or_keeping(self, op: BoundSymbol) -> Iterator[None]:
        """If the block cannot prove something, tag `op` with the reason."""
        try:
            yield
        except NotProven as error:
            self.new[id(op)] = [op.from_bsym(tags=op.tags | {Kept(*error.args)})]

    def replace(self, found: Found) -> None:
        """Put the new ops in the places of an attention's old ones."""
        query, key, value = (found.inputs[name] for name in ("query", "key", "value"))
        shape = query.sizes[0], query.sizes[2], key.sizes[2]
        options = {
            **found.options,
            "sinks": found.inputs.get("sinks"),
            **self._visible(found.mask, shape, query.torch_device),
        }
        options = {name: each for name, each in options.items() if each is not None}
        out = self._like(found.out)
        logsumexp = Tensor(
            self._name(), query.sizes[:3], query.shape[:3], summed_dtype(query.torch_dtype), query.torch_device
        )
        op = _in_place_of(found.forward, attention, (query, key, value, None), (out, logsumexp), options)
        old = found.backward if found.forward.sym is attention.symbol else None
        self._put(found.forward, op, [(out, Result(*self.graph.last_layout(found.out, SAME_ORDER, old)))])
        if found.backward is not None:
            made = {
                name: self._like(x, SAME_ORDER if name == "sinks" else TOKENS_OUTERMOST)
                for name, x in found.inputs.items()
            }
            args = query, key, value, None, out, logsumexp, found.grad_out
            op = _in_place_of(found.backward, attention_backward, args, tuple(made.values()), options)
            results = [(made[name], Result(*self.graph.last_layout(*each))) for name, each in found.gradients.items()]
            self._put(found.backward, op, results)

    def _put(self, old: BoundSymbol, op: BoundSymbol, results: Sequence[tuple[Tensor, Result]]) -> None:
        self.new |= {id(self.graph.maker(result.tensor)): [] for _, result in results}
        self.new[id(old)] = [op, *(each for made, result in results for each in self._arranged(made, result, op.tags))]

    def _arranged(self, made: Tensor, result: Result, tags: set[object]) -> Iterator[BoundSymbol]:
        """The ops that turn a new result into the old value, with the strides that its users were traced with."""
        tensor, order = result
        if not tensor.is_dense():
            tensor = Tensor(tensor.name, tensor.sizes, tensor.shape, tensor.torch_dtype, tensor.torch_device)
        layout = [order[dim] for dim in tensor.memory_order()]
        is_alike = [dim for dim in layout if made.sizes[dim] != 1] == [
            x for x in made.memory_order() if made.sizes[x] != 1
        ]
        # The op saves its result, so the caller must not get that memory to write to.
        if not is_alike or (Tag.BACKWARD not in tags and self.graph.is_returned(tensor)):
            view = self._permuted(made, layout)
            yield operator_for(aten.permute.default).bind((made, layout), view, {*tags, Tag.VIEW})
            made = Tensor(self._name(), view.sizes, view.shape, view.torch_dtype, view.torch_device)
            yield operator_for(aten.clone.default).bind([view], made, tags, {"memory_format": torch.contiguous_format})
            order = [layout.index(dim) for dim in order]
        yield operator_for(aten.permute.default).bind((made, [*order]), tensor, {*tags, Tag.VIEW})

    def _name(self) -> str:
        return self._host.names.numbered("t")

    def _like(self, like: Tensor, order: Sequence[int] = TOKENS_OUTERMOST) -> Tensor:
        return Tensor(
            self._name(), like.sizes, like.shape, like.torch_dtype, like.torch_device, dense_strides(like.shape, order)
        )

    def _permuted(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        sizes, shape, strides = ([each[dim] for dim in order] for each in (tensor.sizes, tensor.shape, tensor.strides))
        return Tensor(self._name(), sizes, shape, tensor.torch_dtype, tensor.torch_device, strides)

    def _find_visible(self, mask: Mask, shape: tuple[Size, ...], device: torch.device) -> dict[str, Any]:
        """Add the op that reads a mask in each call. Returns attention's options for it, with hints on its cost."""
        function = self._host.function([self.masks.values[each.name] for each in mask.vectors()], shape)
        if function is None:
            raise NotProven("it depends on more than the call's integer arguments and buffers")
        recipe = MaskRecipe(function, mask, shape, device)
        if example := (results := self._host.example(function)) and recipe.finish(*results):
            recipe.description = example.describe()
        self.first.append(op := host.bind(recipe, self._host.names.numbered("visible")))
        return {"visible": op.output, **(example.cost_hints() if example else {})}


def _in_place_of(old: BoundSymbol, operator: Operator, args: Any, results: Any, options: Any) -> BoundSymbol:
    tags = placed_like(old) | {*filter(None, [tag_of(old, GradientOf)])}
    op = operator.bind(args, results, tags, options)
    return op.from_bsym(source_filename=old.source_filename, source_positions=old.source_positions)
