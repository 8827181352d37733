"""Running the matmuls of LoRA adapters in bfloat16, as autocast does, where the base layer is in bfloat16.

peft keeps its adapters in float32, so each one upcasts its layer's input and result, scales the whole result, and
downcasts it again. On a GPU those passes over memory take several times as long as the matmuls.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.executors.aten import operator_for
from tracefit.executors.rules.base import Trait, has, kind_of, overload_of
from tracefit.ir import (
    Names,
    Tag,
    Tensor,
    needed_for,
    ops_of,
    origin_of,
    placed_like,
    producers,
    proxies_in,
    results_of,
    rewritten,
    storages_of,
    weights_in,
    with_inputs,
)

aten = torch.ops.aten
_NARROW, _WIDE = torch.bfloat16, torch.float32  # float16 is left alone: an adapter's gradients may underflow in it.


def narrow_adapters(joint: TraceCtx, own: Collection[str]) -> TraceCtx:
    """Run each low-rank adapter's matmuls in bfloat16, and let the second one add to the base layer's result.

    z = mm(float32(x), a)                       z = mm(x, bfloat16(a))
    y = bfloat16(y + mm(z, b) * scale)    ->    y = addmm(y, z, bfloat16(b), alpha=scale)

    The weights and their gradients keep their dtype. In backward, the scale multiplies the matmuls' small results
    instead of the layer's gradient. `own` names the model's own tensors.
    """
    if not (adapters := [*_adapters_in(joint, weights_in(joint, own))]):
        return joint
    return rewritten(joint, needed_for(results_of(joint), _Narrowing(joint, adapters).ops))


class _Adapter(NamedTuple):
    """The ops of one low-rank adapter: its two matmuls, and the addition to the base layer's result.

    `steps` are the reshapes and scalings from the result of `up` to the operand of `add`.
    """

    down: BoundSymbol
    up: BoundSymbol
    steps: Sequence[BoundSymbol]
    add: BoundSymbol


def _scale_of(op: BoundSymbol) -> float | None:
    return op.args[1] if kind_of(op) is aten.mul and type(op.args[1]) in (int, float) else None


def _is_cast(op: BoundSymbol, source: torch.dtype, result: torch.dtype) -> bool:
    """Whether `op` casts from the dtype `source` to `result`, and changes neither the device nor the strides."""
    if kind_of(op) is not aten._to_copy or not isinstance(old := op.args[0], Tensor):
        return False
    new = op.output
    is_alike = (old.torch_device, old.strides) == (new.torch_device, new.strides)
    return is_alike and (old.torch_dtype, new.torch_dtype) == (source, result)


def _is_plain_view(op: BoundSymbol) -> bool:
    return has(op, Trait.RESHAPE) or kind_of(op) is aten.t


def _adapters_in(joint: TraceCtx, weights: Collection[str]) -> Iterator[_Adapter]:
    """Find the adapters: pairs of matmuls by weights, through fewer features than either end has.

    A pair must lead from a bfloat16 tensor to a sum that is rounded to bfloat16. Where either end has float32's
    precision, the model may need it. A router has few features too, but only one matmul.
    """
    ops = ops_of(joint)
    makers, returned = producers(ops), {each.name for each in proxies_in(results_of(joint))}
    users: defaultdict[str, list[BoundSymbol]] = defaultdict(list)
    for op in ops:
        for each in op.flat_proxy_args:
            users[each.name].append(op)

    def was_narrow(tensor: Tensor) -> bool:
        if tensor.torch_dtype is _NARROW or (op := makers.get(tensor.name)) is None:
            return tensor.torch_dtype is _NARROW
        keeps_values = _is_plain_view(op) or kind_of(op) in (aten._to_copy, aten.clone, aten.native_dropout)
        return keeps_values and was_narrow(op.args[0])

    def is_rounded(tensor: Tensor) -> bool:
        """Whether the tensor is only used in bfloat16, at once or after further adapters have added to it."""

        def rounds(op: BoundSymbol) -> bool:
            is_next = overload_of(op) is aten.add.Tensor and matmul_behind(op.args[1])[0] is not None
            return (is_next or _is_plain_view(op) or kind_of(op) is aten._to_copy) and is_rounded(op.output)

        return tensor.torch_dtype is _NARROW or (tensor.name not in returned and all(map(rounds, users[tensor.name])))

    def matmul_behind(tensor: object) -> tuple[BoundSymbol | None, list[BoundSymbol]]:
        steps: list[BoundSymbol] = []
        while (op := makers.get(getattr(tensor, "name", ""))) and (has(op, Trait.RESHAPE) or _scale_of(op) is not None):
            steps.insert(0, op)
            tensor = op.args[0]
        if op is None or overload_of(op) is not aten.mm.default:
            return None, steps
        is_by_weight = [getattr(each, "name", None) in weights for each in op.args] == [False, True]
        return op if is_by_weight else None, steps

    for op in ops:
        if overload_of(op) is not aten.add.Tensor or op.kwargs or Tag.BACKWARD in op.tags:
            continue
        if getattr(op.args[0], "torch_dtype", None) is not _NARROW or op.output.torch_device.type != "cuda":
            continue
        up, steps = matmul_behind(op.args[1])
        if up is not None and up.output.torch_dtype in (_NARROW, _WIDE) and (down := matmul_behind(up.args[0])[0]):
            (features, rank), (_, results) = down.args[1].shape, up.args[1].shape
            if rank < min(features, results) and was_narrow(down.args[0]) and is_rounded(op.output):
                yield _Adapter(down, up, steps, op)


class _Narrowing:
    """Rewrites a joint trace's ops into `ops`, with the adapters' matmuls in bfloat16.

    Each replaced op's result keeps its name and dtype, by a cast that is dead code if all its users take bfloat16.
    """

    def __init__(self, joint: TraceCtx, adapters: Sequence[_Adapter]) -> None:
        self.ops: list[BoundSymbol] = []
        self._names, self._base = Names(joint), storages_of(ops_of(joint))
        self._makers: dict[str, BoundSymbol] = {}
        self._narrow: dict[str, Tensor] = {}
        # The storages that have the rank as a dimension: the weights, what lies between them, and its gradient.
        self._small = {self._base(x) for each in adapters for x in (each.down.args[1], *each.up.args)}
        self._origins = {origin_of(op) for each in adapters for op in (each.down, each.up)}
        matmuls = {op.output.name for each in adapters for op in (each.down, each.up)}
        ups = {self._base(each.up.args[1]) for each in adapters}
        adds = {each.add.output.name: each for each in adapters}
        tensors = (each for each in proxies_in(results_of(joint)) if isinstance(each, Tensor))
        returned, same = {*map(self._base, tensors)}, dict[str, Tensor]()  # A copy that the caller gets must stay one.

        for original in ops_of(joint):
            op, name = with_inputs(original, same), getattr(original.output, "name", "")
            if name in matmuls or (overload_of(op) is aten.mm.default and self._is_adapters_backward(original)):
                if Tag.BACKWARD in op.tags and not ups.isdisjoint(map(self._base, original.args)):
                    self._small.add(name)
                self._matmul(op, [self._base(each) in self._small for each in original.args])
            elif name in adds and self._adds_in_matmul(op, adds[name]):
                pass
            elif _is_cast(op, _WIDE, _NARROW) and name not in returned and self._is_widened(op.args[0]):
                same[op.output.name] = self._narrowed(op.args[0], op)
            else:
                self._emit(op)

    def _is_adapters_backward(self, op: BoundSymbol) -> bool:
        is_there = Tag.BACKWARD in op.tags and origin_of(op) in self._origins
        return is_there and any(self._base(each) in self._small for each in op.flat_proxy_args)

    def _emit(self, op: BoundSymbol) -> Tensor:
        self.ops.append(op)
        self._makers |= {each.name: op for each in op.flat_proxy_outs}
        return op.output

    def _like(self, tensor: Tensor, dtype: torch.dtype = _NARROW) -> Tensor:
        name = self._names.like(f"{tensor.name}_{str(dtype).removeprefix('torch.')}")
        return Tensor(name, tensor.sizes, tensor.shape, dtype, tensor.torch_device, tensor.strides)

    def _cast(self, tensor: Tensor, result: Tensor, user: BoundSymbol) -> Tensor:
        cast = operator_for(aten._to_copy.default)
        return self._emit(cast.bind([tensor], result, placed_like(user), {"dtype": result.torch_dtype}))

    def _is_widened(self, tensor: Tensor) -> bool:
        """Whether the tensor is the upcast of a bfloat16 tensor, or a view of one."""
        op = self._makers.get(tensor.name)
        return op is not None and (self._is_widened(op.args[0]) if _is_plain_view(op) else _is_cast(op, _NARROW, _WIDE))

    def _narrowed(self, tensor: Tensor, user: BoundSymbol) -> Tensor:
        if tensor.torch_dtype is _NARROW:
            return tensor
        if tensor.name not in self._narrow:
            if (op := self._makers.get(tensor.name)) is not None and _is_cast(op, _NARROW, _WIDE):
                self._narrow[tensor.name] = op.args[0]
            elif op is not None and _is_plain_view(op):
                self._narrow[tensor.name] = self._viewed(self._narrowed(op.args[0], user), op, user)
            else:
                self._narrow[tensor.name] = self._cast(tensor, self._like(tensor), user)
        return self._narrow[tensor.name]

    def _viewed(self, tensor: Tensor, view: BoundSymbol, user: BoundSymbol) -> Tensor:
        tags = placed_like(user) | {Tag.VIEW}
        return self._emit(view.from_bsym(args=(tensor, *view.args[1:]), output=self._like(view.output), tags=tags))

    def _unscaled(self, tensor: Tensor, user: BoundSymbol) -> tuple[Tensor, float]:
        """The tensor in bfloat16 as it was before it was multiplied by a constant, and that constant (or 1)."""
        views, op = [], self._makers.get(tensor.name)
        while op is not None and _is_plain_view(op):
            views.append(op)
            op = self._makers.get(op.args[0].name)
        if op is None or (scale := _scale_of(op)) is None or op.args[0].strides != op.output.strides:
            return self._narrowed(tensor, user), 1
        tensor = self._narrowed(op.args[0], user)
        for view in reversed(views):
            tensor = self._viewed(tensor, view, user)
        return tensor, scale

    def _matmul(self, op: BoundSymbol, are_small: Sequence[bool]) -> None:
        pairs = zip(op.args, are_small, strict=True)
        (left, one), (right, other) = ((self._narrowed(x, op), 1) if y else self._unscaled(x, op) for x, y in pairs)
        result, scale = op.output, one * other
        unscaled, tags = result if scale == 1 else self._like(result, result.torch_dtype), op.tags | {Tag.ADAPTER}
        if result.torch_dtype is _NARROW:
            self._emit(op.from_bsym(args=(left, right), output=unscaled, tags=tags))
        elif Tag.BACKWARD in tags and not all(are_small):  # A small gradient costs nothing in float32.
            self._emit(operator_for(aten.mm.dtype).bind((left, right, _WIDE), unscaled, tags))
        else:
            self._cast(self._emit(op.from_bsym(args=(left, right), output=self._like(result), tags=tags)), unscaled, op)
        if scale != 1:
            self._emit(operator_for(aten.mul.Tensor).bind((unscaled, scale), result, placed_like(op)))

    def _adds_in_matmul(self, op: BoundSymbol, adapter: _Adapter) -> bool:
        """Emit the adapter's second matmul and its addition as one `addmm`, and return whether that was possible.

        The base layer's result must come from a matmul, so that `addmm` can overwrite it. Otherwise `addmm` would start
        with a copy.
        """
        layer = self._makers.get(op.args[0].name)
        while layer is not None and has(layer, Trait.RESHAPE):
            layer = self._makers.get(layer.args[0].name)
        if layer is None or overload_of(layer) not in (aten.mm.default, aten.addmm.default):
            return False
        if layer.output.sizes != adapter.up.output.sizes or any(x.sizes != op.output.sizes for x in op.args):
            return False
        up = self._makers[self._narrowed(adapter.up.output, op).name]
        views = [each for each in adapter.steps if _scale_of(each) is None]
        scale = math.prod(each.args[1] for each in adapter.steps if _scale_of(each) is not None)
        addmm = operator_for(aten.addmm.default)
        value = self._emit(addmm.bind((layer.output, *up.args), self._like(layer.output), up.tags, {"alpha": scale}))
        for view in views:
            value = self._viewed(value, view, op)
        if op.output.torch_dtype is _WIDE:
            self._cast(value, op.output, op)
        else:
            self._emit(operator_for(aten.alias.default).bind([value], op.output, placed_like(op) | {Tag.VIEW}))
        return True
