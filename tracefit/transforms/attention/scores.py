"""Recognising attention that is written as two matmuls around a softmax.

    scores = query @ key.mT,  scaled,  capped by a tanh,  masked,  joined with sinks,  less its maximum
    out = softmax(scores), without the sinks, @ value

The backward pass must be exactly autograd's for those steps, so a hook or a custom function keeps them all.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors.attention.conditions import ALWAYS, negated
from tracefit.executors.attention.visible import Mask
from tracefit.executors.rules.attention import WRITTEN_OUT
from tracefit.executors.rules.base import Trait, arguments_of, has, kind_of, name_of
from tracefit.ir import Tag, Tensor, must_run
from tracefit.transforms.attention.found import DROPOUT, Found, Result
from tracefit.transforms.attention.masks import MaskReader, hides
from tracefit.transforms.graph import Graph, NotProven, is_identity, is_number, order_of

aten = torch.ops.aten
SOFTMAXES = aten._softmax, aten._safe_softmax
_OTHER_BACKWARD = "a hook, a custom function or another use changes the gradient of its scores"
_MAXIMUM_BACKWARD = aten.neg, aten.sum, aten.scatter, aten.add
_MOST_STEPS = 16


def _is_cast(op: BoundSymbol) -> bool:
    if kind_of(op) is not aten._to_copy or not isinstance(source := op.args[0], Tensor):
        return False
    is_wide = all(x.torch_dtype.is_floating_point and x.torch_dtype.itemsize > 1 for x in (source, op.output))
    return is_wide and source.torch_device == op.output.torch_device


def _is_last(op: BoundSymbol) -> bool:
    """Whether the op works along the keys."""
    return arguments_of(op).get("dim") in (-1, 3, [-1], [3])


def _name(value: Any) -> Any:
    return value.name if isinstance(value, Tensor) else value


class WrittenOut:
    """The steps around one softmax of a forward pass."""

    def __init__(self, softmax: BoundSymbol, graph: Graph, masks: MaskReader) -> None:
        self._softmax, self._graph, self._masks = softmax, graph, masks
        self._steps = [softmax]  # Between the matmuls, in their order, without the views, copies and casts.
        self._tensors = [softmax.output]  # All that have the size of the scores.
        self._factors, self._mask, self._sinks = [1.0], list[Mask](), list[Tensor]()

    def found(self) -> Found | None:
        """The attention, or None if the softmax is not that of one. It raises if it is, and must stay as it is."""
        weights = self._softmax.output
        if weights.ndim != 4 or not _is_last(self._softmax) or 1 in weights.sizes[2:] or 0 in weights.shape:
            return None
        if not self._follows_matmul(self._softmax.args[0], _MOST_STEPS):
            return None
        first, second = self._matmul_before(), self._matmul_after()
        inputs = self._inputs(first, second)
        out = self._graph.reshaped_to(second.output, (*inputs["query"].sizes[:3], inputs["value"].sizes[3]))
        if out is None:
            raise NotProven("its result is not [batch, heads, queries, features]")
        own = {id(self._graph.maker(each)) for each in self._tensors} | {id(op) for op in (*self._steps, second)}
        if any(id(op) not in own for each in self._tensors for op in self._graph.users(each, False)):
            raise NotProven("the model returns its scores or weights, or uses them for something else")
        scale, cap = math.prod(self._factors), self._factors[0] if self._factors[1:] else None
        if not all(0 < each < math.inf for each in self._factors):
            raise NotProven("its scores are not scaled by a positive number")
        mask = next(iter(self._mask), Mask(ALWAYS, -math.inf, self._softmax.args[0].torch_dtype))
        is_safe = kind_of(self._softmax) is aten._safe_softmax and mask.fill == -math.inf
        mask = mask._replace(zeroes_empty_rows=is_safe or bool(self._sinks))
        options = {"kernel": WRITTEN_OUT, "scale": scale, "cap": cap}
        return Found(inputs, mask, options, second, out, *self._backward(first, second, inputs))

    def _follows_matmul(self, value: Any, steps: int) -> bool:
        op = self._graph.maker(value)
        if op is None or not steps or kind_of(op) in (aten.bmm, aten.baddbmm):
            return op is not None and bool(steps)
        return any(
            self._follows_matmul(x, steps - 1) for x in op.flat_proxy_args if getattr(x, "numel", 0) * 2 > value.numel
        )

    def _matmul_before(self) -> BoundSymbol:
        tensor = self._softmax.args[0]
        while (op := self._graph.maker(tensor)) is not None:
            self._tensors.append(tensor)
            if tensor.ndim == 3 and kind_of(op) is aten.bmm:
                return op
            if is_identity(op) or _is_cast(op) or (has(op, Trait.RESHAPE) and op.args[0].sizes[1:] == tensor.sizes[2:]):
                tensor = op.args[0]
            elif tensor.ndim == 4 and (earlier := self._step(op)) is not None:
                tensor = earlier
                self._steps.insert(0, op)
            else:
                raise NotProven(f"its scores go through {name_of(op)}")
        raise NotProven("its scores do not come from a matmul")

    def _step(self, op: BoundSymbol) -> Tensor | None:
        """Note a step before the softmax, and return its input. None if the step is unknown or out of order."""
        kind, is_scaled = kind_of(op), any(kind_of(each) in (aten.mul, aten.div, aten.tanh) for each in self._steps)
        if kind is aten.sub and self._steps == [self._softmax] and not op.kwargs:
            largest = self._graph.maker(op.args[1])
            is_largest = largest is not None and kind_of(largest) in (aten.max, aten.amax) and _is_last(largest)
            if largest is None or not is_largest or _name(largest.args[0]) != _name(op.args[0]) or op.args[1].ndim != 4:
                return None
            self._tensors += largest.flat_proxy_outs
            return op.args[0] if op.args[1].torch_dtype.is_floating_point else None
        if kind is aten.cat and not (is_scaled or self._mask or self._sinks) and _is_last(op) and len(op.args[0]) == 2:
            scores, sinks = op.args[0]
            self._sinks.append(sinks)
            is_alike = isinstance(sinks, Tensor) and sinks.torch_dtype == scores.torch_dtype
            return scores if is_alike and sinks.sizes == (*scores.sizes[:3], 1) else None
        if kind in (aten.add, aten.masked_fill, aten.where) and not (is_scaled or self._mask):
            return self._masked(op)
        if kind is aten.tanh and not self._factors[1:]:
            self._factors.append(1.0)
            return op.args[0]
        if kind in (aten.mul, aten.div) and not op.kwargs and (factor := self._masks.constant(op.args[1])):
            self._factors[-1] *= factor if kind is aten.mul else 1 / factor
            return op.args[0] if getattr(op.args[0], "sizes", None) == op.output.sizes else None
        return None

    def _masked(self, op: BoundSymbol) -> Tensor | None:
        dtype, is_add = op.output.torch_dtype, kind_of(op) is aten.add
        places = (0, 1) if is_add else (1, 2) if kind_of(op) is aten.where else (0,)
        at = next(
            (
                x
                for x in places
                if getattr(op.args[x], "sizes", None) == op.output.sizes
                and self._follows_matmul(op.args[x], _MOST_STEPS)
            ),
            None,
        )
        if at is None or op.kwargs:
            return None
        if is_add:
            self._mask.append(self._masks.additive(op.args[1 - at], dtype))
            return op.args[at]
        chosen, fill = (op.args[1], op.args[2]) if at == 0 else (op.args[0], op.args[3 - at])
        if (fill := self._masks.constant(fill)) is None or not hides(fill):
            return None
        condition = self._masks.read(chosen).where(bool)
        self._mask.append(Mask(condition if at == 1 else negated(condition), fill, dtype, replaces=True))
        return op.args[at]

    def _matmul_after(self) -> BoundSymbol:
        tensor, has_sinks = self._softmax.output, bool(self._sinks)
        while len(users := self._graph.users(tensor, False)) == 1:
            op = users[0]
            if kind_of(op) is aten.bmm and not has_sinks and _name(op.args[0]) == tensor.name != _name(op.args[1]):
                return op
            if is_identity(op) or _is_cast(op) or (has(op, Trait.RESHAPE) and op.output.sizes[1:] == tensor.sizes[2:]):
                pass
            elif has_sinks and _drops_last_column(op):
                has_sinks = False
                self._steps.append(op)
            else:
                is_dropout = must_run(op) or any(map(self._is_random, op.flat_proxy_args))
                raise NotProven(DROPOUT if is_dropout else f"its weights go through {name_of(op)}")
            self._tensors.append(tensor := op.output)
        is_dropout = any(has(op, Trait.METADATA_ONLY) for op in users)
        raise NotProven(DROPOUT if is_dropout else "the model returns its weights, or uses them for something else")

    def _is_random(self, value: Any) -> bool:
        return (op := self._graph.maker(value)) is not None and must_run(op)

    def _inputs(self, first: BoundSymbol, second: BoundSymbol) -> dict[str, Tensor]:
        query, keys, value = (self._graph.reshaped_from(each, 4) for each in (*first.args[:2], second.args[1]))
        transpose, sizes = self._graph.maker(self._graph.source(keys)), self._softmax.output.sizes
        if query is None or keys is None or value is None or transpose is None or order_of(transpose) != [0, 1, 3, 2]:
            raise NotProven("its operands are not [batch, heads, tokens, features]")
        inputs = {"query": query, "key": transpose.args[0], "value": value}
        is_alike = all(
            x.sizes[:2] == sizes[:2] and x.sizes[2:] == y.sizes[1:]
            for x, y in zip((query, keys, value), (*first.args[:2], second.args[1]), strict=True)
        )
        dtypes = {each.torch_dtype for each in (*inputs.values(), first.output, second.output)}
        is_narrowed = any(
            x.torch_dtype.is_floating_point and x.torch_dtype.itemsize < query.torch_dtype.itemsize
            for x in self._tensors
        )
        if not is_alike or len(dtypes) > 1 or is_narrowed:
            raise NotProven("its operands differ in their heads or dtypes")
        return inputs | dict(zip(["sinks"], self._sinks, strict=False))

    def _backward(self, first: BoundSymbol, second: BoundSymbol, inputs: dict[str, Tensor]) -> Sequence[Any]:
        """The first backward matmul, the gradient that it is given, and the gradients that come out."""
        of_value, of_weights = self._with_transpose(second.args[0], 0), self._with_transpose(second.args[1], 1)
        given = {_name(op.args[at]): op.args[at] for op, at in ((of_value, 1), (of_weights, 0)) if op}
        if not given:
            if any(self._graph.users(each, True) for each in self._tensors):
                raise NotProven(_OTHER_BACKWARD)
            return ()
        gradients = {"value": of_value and of_value.output}
        scores = of_weights and self._through_steps(of_weights.output, gradients)
        if scores is not None:
            of_query, of_key = self._with_transpose(first.args[1], 1), self._with_transpose(first.args[0], 0)
            matmuls = [(op, at) for op, at in ((of_query, 0), (of_key, 1)) if op]
            if len(self._graph.users(scores)) != len(matmuls) or any(
                _name(op.args[at]) != scores.name for op, at in matmuls
            ):
                raise NotProven(_OTHER_BACKWARD)
            gradients |= {"query": of_query and of_query.output, "key": of_key and of_key.output}
        grad_out = self._graph.reshaped_from(next(iter(given.values())), 4)
        results = {name: self._result(name, each, inputs[name]) for name, each in gradients.items() if each is not None}
        if len(given) > 1 or grad_out is None or grad_out.sizes[:3] != inputs["query"].sizes[:3]:
            raise NotProven(_OTHER_BACKWARD)
        return of_value or of_weights, self._graph.source(grad_out), results

    def _result(self, name: str, gradient: Tensor, like: Tensor) -> Result:
        order = (0, 1, 3, 2) if name == "key" else (0, 1, 2, 3)
        tensor = (
            gradient if name == "sinks" else self._graph.reshaped_to(gradient, [like.sizes[each] for each in order])
        )
        if tensor is None:
            raise NotProven(_OTHER_BACKWARD)
        return Result(tensor, order)

    def _with_transpose(self, operand: Tensor, place: int) -> BoundSymbol | None:
        """The backward matmul that has the transpose of a forward matmul's operand in this place."""
        users = self._graph.users(operand, True)
        if not users:
            return None
        matmuls = self._graph.users(users[0].output) if order_of(users[0]) == [0, 2, 1] else []
        if (
            users[1:]
            or len(matmuls) != 1
            or kind_of(matmuls[0]) is not aten.bmm
            or _name(matmuls[0].args[place]) != users[0].output.name
        ):
            raise NotProven(_OTHER_BACKWARD)
        return matmuls[0]

    def _through_steps(self, gradient: Tensor, gradients: dict[str, Any]) -> Tensor | None:
        """Follow the weights' gradient back to that of the first matmul's result. None if only the sinks need one."""
        for step in reversed(self._steps):
            gradient = self._past_copies(gradient)
            if kind_of(step) is aten.sub:
                gradient = self._past_maximum(gradient)
            elif kind_of(step) is aten.cat:
                users = self._graph.users(gradient)
                parts = {
                    "sinks" if op.output.sizes[3] == 1 else "scores": op for op in users if kind_of(op) is aten.slice
                }
                if len(parts) != len(users) or not all(_is_part(op, name == "scores") for name, op in parts.items()):
                    raise NotProven(_OTHER_BACKWARD)
                gradients["sinks"] = parts["sinks"].output if "sinks" in parts else None
                if "scores" not in parts:
                    return None
                gradient = parts["scores"].output
            elif kind_of(step) is not aten.add:
                gradient = self._next(gradient, lambda op, step=step: self._is_derivative(op, step))  # type: ignore[misc]
        return self._past_copies(gradient)

    def _next(self, gradient: Tensor, is_expected: Callable[[BoundSymbol], bool]) -> Tensor:
        op, *others = self._graph.users(gradient) or [None]
        if op is None or others or Tag.BACKWARD not in op.tags or not is_expected(op):
            raise NotProven(_OTHER_BACKWARD)
        return op.output

    def _past_copies(self, gradient: Tensor) -> Tensor:
        while len(users := self._graph.users(gradient)) == 1:
            op = users[0]
            if not (
                is_identity(op)
                or _is_cast(op)
                or (has(op, Trait.RESHAPE) and op.output.sizes[-2:] == gradient.sizes[-2:])
            ):
                break
            gradient = op.output
        return gradient

    def _past_maximum(self, gradient: Tensor) -> Tensor:
        """What flows back through the maximum sums to zero. A detached maximum has no such branch."""
        users = self._graph.users(gradient)
        if tuple(map(kind_of, users)) != (aten.neg, aten.add):
            return gradient
        branch = users[0].output
        for kind in _MAXIMUM_BACKWARD[1:]:
            ops = [op for op in self._graph.users(branch) if not has(op, Trait.METADATA_ONLY)]
            if [*map(kind_of, ops)] != [kind] or (kind is aten.add and ops[0] is not users[1]):
                raise NotProven(_OTHER_BACKWARD)
            branch = ops[0].output
        return branch

    def _is_derivative(self, op: BoundSymbol, step: BoundSymbol) -> bool:
        kind, constant = kind_of(step), self._masks.constant
        if kind is aten.slice:
            return (
                kind_of(op) is aten.slice_backward
                and _is_last(op)
                and is_number(op.args[3], 0)
                and is_number(op.args[5], 1)
            )
        if kind in (*SOFTMAXES, aten.tanh):
            expected = aten.tanh_backward if kind is aten.tanh else aten._softmax_backward_data
            return kind_of(op) is expected and _name(op.args[1]) == step.output.name
        if kind_of(op) is not kind or op.kwargs:
            return False
        if kind in (aten.mul, aten.div):
            return constant(op.args[1]) == constant(step.args[1])
        chosen = 0 if kind is aten.where else 1
        fills = [at for at in (1, 2) if at != chosen and constant(step.args[at]) is not None]
        return _name(op.args[chosen]) == _name(step.args[chosen]) and [constant(op.args[at]) for at in fills] == [0]


def _drops_last_column(op: BoundSymbol) -> bool:
    return kind_of(op) is aten.slice and _is_part(op, True)


def _is_part(op: BoundSymbol, is_scores: bool) -> bool:
    """Whether a slice takes all columns but the last, or else only the last."""
    arguments, (columns, own) = arguments_of(op), (each.sizes[3] for each in (op.args[0], op.output))
    start = 0 if arguments["start"] is None else getattr(arguments["start"], "expression", arguments["start"])
    return (
        _is_last(op)
        and is_number(arguments["step"], 1)
        and (start, own) == ((0, columns - 1) if is_scores else (columns - 1, 1))
    )
