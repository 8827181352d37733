"""Reading what a mask says from the ops that make it.

A tensor is understood if it has one of two values at each place, and a `Condition` says which. Comparisons of vectors
give the first such tensors. Any elementwise op on them is then run on its table of cases.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors.attention.conditions import ALWAYS, AllOf, AnyOf, AtLeast, Condition, joined, negated
from tracefit.executors.attention.visible import Mask, Vector
from tracefit.executors.rules.base import Trait, arguments_of, has, kind_of, name_of, overload_of
from tracefit.ir import Tensor, Value, must_run
from tracefit.transforms.graph import Graph, NotProven, is_identity, is_number

aten = torch.ops.aten
SCORES = "bhqk"  # The roles of the dimensions of attention's scores.
CAUSAL = AtLeast(((1, Vector(None, "q")), (-1, Vector(None, "k"))), 0)
_FILLS = {
    **dict.fromkeys((aten.zeros, aten.new_zeros, aten.zeros_like), 0),
    **dict.fromkeys((aten.ones, aten.new_ones, aten.ones_like), 1),
}
_FILL_ARGUMENTS = {aten.scalar_tensor: "s", **dict.fromkeys((aten.full, aten.new_full, aten.full_like), "fill_value")}
_COMPARISONS = aten.ge, aten.gt, aten.le, aten.lt, aten.eq, aten.ne
_LEAST_FILL = -65000  # About float16's least. Beside any score that a model makes, its weight is exactly zero.
_MOST_DEPTH = 48  # A longer chain of ops is the model's residual stream.


class Choice(NamedTuple):
    """A tensor that is `then` where the condition holds, and `otherwise` elsewhere."""

    condition: Condition
    then: Any
    otherwise: Any

    def where(self, test: Callable[[Any], bool]) -> Condition:
        """The condition under which the tensor's value passes the test."""
        if test(self.then) == test(self.otherwise):
            return ALWAYS if test(self.then) else negated(ALWAYS)
        return self.condition if test(self.then) else negated(self.condition)


def hides(fill: Any) -> bool:
    """Whether a score with this number added, or in its place, gets no weight."""
    return fill <= _LEAST_FILL


class MaskReader:
    """Reads the masks of one trace. `values` has the proxy of each `Vector` that they are made from."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.values = graph, dict[str, Any]()
        self._known, self._depth = dict[tuple[str, str], Choice](), 0

    def additive(self, bias: Any, dtype: torch.dtype) -> Mask:
        """The mask that adding `bias` to the scores stands for. `dtype` is that of the sum."""
        choice = self.read(bias)
        fill = next((each for each in choice[1:] if each != 0), -torch.inf)
        if not (hides(fill) and {choice.then, choice.otherwise} <= {0, fill}):
            raise NotProven("it adds other numbers to the scores than zero and minus infinity")
        return Mask(choice.where(lambda value: value == 0), fill, dtype)

    def constant(self, value: Any) -> float | None:
        """The number that `value` is at every place, or None."""
        try:
            choice = self.read(value)
        except NotProven:
            return None
        return choice.then if choice.condition == ALWAYS else None

    def read(self, value: Any, roles: str = SCORES) -> Choice:
        """What a tensor or a number is, if it is broadcast to dimensions with these roles."""
        if isinstance(value, bool | int | float):
            return Choice(ALWAYS, value, value)
        if not isinstance(value, Tensor) or value.ndim > len(roles):
            raise NotProven("it is made from a constant tensor, or from a number that varies")
        if (key := (value.name, roles := _roles_of(value, roles))) not in self._known:
            if (depth := self._depth) > _MOST_DEPTH:
                raise NotProven("it is made by too long a chain of ops")
            try:
                self._depth = depth + 1
                self._known[key] = self._read(value, roles)
            finally:
                self._depth = depth
        return self._known[key]

    def _read(self, tensor: Tensor, roles: str) -> Choice:
        op = self._graph.maker(tensor)
        if op is not None and kind_of(op) in (*_FILLS, *_FILL_ARGUMENTS):
            number = self.read(
                _FILLS[kind_of(op)] if kind_of(op) in _FILLS else arguments_of(op)[_FILL_ARGUMENTS[kind_of(op)]]
            ).then
            return self.read(torch.tensor(number, dtype=tensor.torch_dtype, device="cpu").item())
        if tensor.torch_dtype is torch.bool and _is_vector(roles):
            return Choice(AtLeast(((1, self._vector(tensor, roles)),), -1), True, False)
        if op is None:
            raise NotProven("it is made from an argument, a buffer or a weight of the model, and not from positions")
        if source := self._moved_from(op, roles):
            return self.read(*source)
        if kind_of(op) in (aten.tril, aten.triu) and roles.endswith("qk"):
            return self._triangle(op, roles)
        if kind_of(op) in _COMPARISONS and all(map(_is_whole, op.args)):
            try:
                return Choice(self._comparison(op, roles), True, False)
            except NotProven:  # It may compare a mask of zeros and ones.
                pass
        overload = overload_of(op)
        is_pointwise = overload and (
            torch.Tag.pointwise in overload.tags or kind_of(op) in (aten._to_copy, aten.masked_fill)
        )
        if not is_pointwise or must_run(op) or not isinstance(op.output, Tensor):
            raise NotProven(f"it is made by {name_of(op)}")
        return self._pointwise(op, roles)

    def _vector(self, value: Any, roles: str) -> Vector:
        self.values[value.name] = value
        return Vector(value.name, roles)

    def _moved_from(self, op: BoundSymbol, roles: str) -> tuple[Any, str] | None:
        """For an op that only copies, broadcasts or adds dimensions of size 1: its source, with that one's roles."""
        if is_identity(op) or kind_of(op) is aten.expand:
            return op.args[0], roles
        if has(op, Trait.RESHAPE) and isinstance(source := op.args[0], Tensor):
            own = iter(roles.replace(".", ""))
            is_alike = [x for x in source.sizes if x != 1] == [x for x in op.output.sizes if x != 1]
            return (source, "".join("." if each == 1 else next(own) for each in source.sizes)) if is_alike else None
        padded = self._graph.maker(op.args[0]) if kind_of(op) is aten.slice else None
        if padded is None or kind_of(padded) is not aten.constant_pad_nd:
            return None
        # The efficient kernel's bias is padded to aligned rows, and then cut back.
        pad, arguments = padded.args[1], arguments_of(op)
        is_from_start = len(pad) == 2 and is_number(pad[0], 0) and is_number(arguments["start"], 0, None)
        is_from_start = is_from_start and is_number(arguments["step"], 1)
        return (padded.args[0], roles) if is_from_start and padded.args[0].sizes == op.output.sizes else None

    def _triangle(self, op: BoundSymbol, roles: str) -> Choice:
        sign = 1 if kind_of(op) is aten.tril else -1
        kept = _sum((sign, CAUSAL), (sign, self._linear(arguments_of(op)["diagonal"], "")))
        inner = self.read(op.args[0], roles)
        return _from_cases([kept, inner.condition], [inner.then, inner.otherwise, 0, 0])

    def _comparison(self, op: BoundSymbol, roles: str) -> Condition:
        def at_least(left: Any, right: Any) -> Condition:
            """`left >= right`. An absolute value is the larger of a number and its negative."""
            lefts, rights = (self._signs(each, roles) for each in (left, right))
            return joined(AllOf, *(joined(AnyOf, *(_sum((1, x), (-1, y)) for x in lefts)) for y in rights))

        kind, (left, right) = kind_of(op), op.args
        for one, other in (left, right), (right, left):  # torch would wrap a number that a narrow dtype cannot hold.
            is_narrow = isinstance(one, Tensor) and one.torch_dtype.itemsize < 4
            if is_narrow and not (is_number(other, *range(128)) or getattr(other, "ndim", 0) > 0):
                raise NotProven("it compares narrow integers with a wide number")
        if kind in (aten.eq, aten.ne):
            found = joined(AllOf, at_least(left, right), at_least(right, left))
        else:
            found = at_least(left, right) if kind in (aten.ge, aten.lt) else at_least(right, left)
        return found if kind in (aten.eq, aten.ge, aten.le) else negated(found)

    def _signs(self, value: Any, roles: str) -> list[AtLeast]:
        op = self._graph.maker(value)
        if op is None or kind_of(op) is not aten.abs or _is_vector(_roles_of(value, roles)):
            return [self._linear(value, roles)]
        return [own := self._linear(op.args[0], roles), _sum((-1, own))]

    def _linear(self, value: Any, roles: str) -> AtLeast:
        """A tensor of whole numbers as a sum of vectors."""
        if isinstance(value, int) and abs(value) >= 2**31:
            raise NotProven("it compares with a number that is too large")
        if isinstance(value, int):
            return AtLeast((), int(value))
        if not _is_whole(value):
            raise NotProven("it compares numbers that are not whole")
        if isinstance(value, Value) or _is_vector(roles := _roles_of(value, roles)):
            return AtLeast(((1, self._vector(value, roles if isinstance(value, Tensor) else "")),), 0)
        if (op := self._graph.maker(value)) is not None and (source := self._moved_from(op, roles)):
            return self._linear(*source)
        is_sum = op is not None and kind_of(op) in (aten.add, aten.sub) and value.torch_dtype.itemsize >= 4
        if op is None or not is_sum or not is_number(arguments_of(op)["alpha"], 1):
            raise NotProven("it compares numbers that differ for each pair of a query and a key")
        one, other = (self._linear(each, roles) for each in op.args[:2])
        return _sum((1, one), (1 if kind_of(op) is aten.add else -1, other))

    def _pointwise(self, op: BoundSymbol, roles: str) -> Choice:
        if any(isinstance(each, Tensor | Value | torch.Tensor) for each in op.kwargs.values()):
            raise NotProven(f"it is made by {name_of(op)}")
        given = {
            at: self.read(x, roles) for at, x in enumerate(op.args) if isinstance(x, Tensor | Value | torch.Tensor)
        }
        conditions = [*dict.fromkeys(each.condition for each in given.values() if each.condition != ALWAYS)]
        if len(conditions) > 2:
            raise NotProven("it combines more than two masks in one op")

        def run(case: Sequence[bool]) -> Any:
            holds, args = dict(zip(conditions, case, strict=True)) | {ALWAYS: True}, [*op.args]
            for at, choice in given.items():
                number = choice.then if holds[choice.condition] else choice.otherwise
                args[at] = torch.full([1] * op.args[at].ndim, number, dtype=op.args[at].torch_dtype, device="cpu")
            return overload_of(op)(*args, **op.kwargs | ({"device": "cpu"} if "device" in op.kwargs else {})).item()

        try:
            return _from_cases(conditions, [*map(run, itertools.product((True, False), repeat=len(conditions)))])
        except RuntimeError as error:  # Such as a division by zero in a case that never occurs.
            raise NotProven(f"it is made by {name_of(op)}") from error


def _from_cases(conditions: Sequence[Condition], values: Sequence[Any]) -> Choice:
    """The tensor with these values for each case of up to two conditions, from both holding to neither."""
    if len(distinct := [*dict.fromkeys(values)]) > 2 or any(each != each for each in distinct):
        raise NotProven("it has more than two different values")
    if len(distinct) == 1:
        return Choice(ALWAYS, *distinct * 2)
    cases = [*itertools.product((True, False), repeat=len(conditions))]
    for at, condition in enumerate(conditions):
        if all(value == distinct[not case[at]] for case, value in zip(cases, values, strict=True)):
            return Choice(condition, *distinct)
    rare, usual = sorted(distinct, key=values.count)
    literals = [[x if holds else negated(x) for x, holds in zip(conditions, case, strict=True)] for case in cases]
    parts = (joined(AllOf, *each) for each, value in zip(literals, values, strict=True) if value == rare)
    return Choice(joined(AnyOf, *parts), rare, usual)


def _sum(*parts: tuple[int, AtLeast]) -> AtLeast:
    terms = tuple((sign * factor, vector) for sign, each in parts for factor, vector in each.terms)
    return AtLeast(terms, sum(sign * each.constant for sign, each in parts))


def _roles_of(tensor: Tensor, roles: str) -> str:
    return "".join(
        "." if size == 1 else x for size, x in zip(tensor.sizes, roles[len(roles) - tensor.ndim :], strict=True)
    )


def _is_vector(roles: str) -> bool:
    return "h" not in roles and not ("q" in roles and "k" in roles)


def _is_whole(value: Any) -> bool:
    """Whether it is an integer, or a tensor of them."""
    if isinstance(value, Tensor):
        return not (value.torch_dtype.is_floating_point or value.torch_dtype.is_complex)
    return bool(getattr(value.expression, "is_integer", False)) if isinstance(value, Value) else isinstance(value, int)
