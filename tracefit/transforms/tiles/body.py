"""The trace of one tile, from a group of ops."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import sympy
import torch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from tracefit.compat.trees import map_leaves
from tracefit.executors import sizes, tiles
from tracefit.executors.aten import operator_for
from tracefit.executors.rules.base import Trait, has, kind_of, tensors_of
from tracefit.ir import Names, Size, Tensor, Value, is_symbol, make_trace, normal, placed_like, substitute
from tracefit.transforms.tiles.cuts import Cut, Length, Role, Roles, Uncut, reshaped, roles_along, rule_for
from tracefit.transforms.tiles.groups import Group

_LENGTH = sympy.Symbol(tiles.ROWS, integer=True, positive=True)
_ROWS = Value(tiles.ROWS, "symbol", _LENGTH)
_START, _RESULTS = Value("start", "number"), Value("results", "list")


class Body:
    """`repeats` gives the op that made a tensor outside the loop, if the loop should rather make its tiles again."""

    def __init__(
        self,
        group: Group,
        count: int,
        symbols: dict[str, Value],
        weights: Collection[str],
        repeats: Callable[[Tensor], BoundSymbol | None],
    ) -> None:
        self._group, self._symbols, self._weights, self._repeats = group, symbols, weights, repeats
        self._example = max(2, tiles.rows_for(group.axis.example, count))
        self.inputs: dict[str, Any] = {}
        self._names, self._versions, self._numbers = Names(), dict[Hashable, Tensor](), dict[Size, Value]()
        self._first: list[BoundSymbol] = []  # The ops that take the inputs' tiles stand together, out of fusion's way.
        self._ops: list[BoundSymbol] = []

    def trace(self, outputs: Sequence[Tensor]) -> TraceCtx:
        """Its arguments are the list of results, the tile's first row and its count of rows, and then the `inputs`."""
        index, last = {each.name: at for at, each in enumerate(outputs)}, []
        self._number(self._group.axis.size)
        for op, roles in self._group.members:
            self._run(op, roles)
            for each, role in zip(op.flat_proxy_outs, roles.results, strict=True):
                if each.name in index:
                    args, tags = (self._versions[each.name, role], _RESULTS, index[each.name]), placed_like(op)
                    if isinstance(role, Cut):
                        last.append(tiles.put.bind((*args, *self._place(role), each.memory_order()), None, tags))
                    else:
                        self._ops.append((tiles.add if role is Uncut.SUM else tiles.keep).bind(args, None, tags))
        given = [_RESULTS, _START, _ROWS, *self.inputs.values()]
        return make_trace("tile", "tracefit's run_in_tiles", given, [*self._first, *self._ops, *last], ())

    def _run(self, op: BoundSymbol, roles: Roles) -> None:
        given = iter([self._version(x, role, op) for x, role in zip(tensors_of(op), roles.operands, strict=True)])
        args, kwargs = map_leaves(Tensor, lambda _: next(given), (op.args, op.kwargs))
        made = {x.name: self._declare(x, role) for x, role in zip(op.flat_proxy_outs, roles.results, strict=True)}
        output = substitute(op.output, made)
        self._need(size for each in (*tensors_of(op), *op.flat_proxy_outs) for size in each.sizes)
        if has(op, Trait.RESHAPE):
            op, args, kwargs = operator_for(torch.ops.aten.view.default).bind((), output, op.tags), (args[0], None), {}
        if has(op, Trait.RESHAPE | Trait.SIZED):
            args = args[0], [*map(self._number, output.sizes)], *args[2:]
        self._ops.append(op := op.from_bsym(args=args, kwargs=kwargs, output=output))
        if kind_of(op) is torch.ops.aten._grouped_mm and [*roles.results] == [Uncut.SUM]:
            self._ops[-1] = op.from_bsym(output=(term := output.renamed(self._names.like(output.name))))
            self._ops.append(tiles.zero_empty_groups.bind((term, tensors_of(op)[2]), output, placed_like(op)))
        own = {each.name for each in self._numbers.values()}
        values = [x for x in op.flat_proxy_args if isinstance(x, Value) and x.name not in own]
        self._need(each.expression for each in values)
        self.inputs |= {each.name: each for each in values}

    def _version(self, tensor: Tensor, role: Role, user: BoundSymbol) -> Tensor:
        if (tensor.name, role) in self._versions or (isinstance(role, Cut) and self._repeat(tensor, role)):
            return self._versions[tensor.name, role]
        self.inputs[tensor.name], tags = tensor, placed_like(user)
        if role is Uncut.WHOLE:
            return tensor
        if not isinstance(role, Cut):
            op = tiles.ends_within.bind((tensor, _START, _ROWS), self._declare(tensor, role), tags)
        elif role.outer.example == 1 and (_stays_dense(tensor, role) or _takes_strides(user, tensor)):
            part = self._declare(tensor, role, tensor.strides)
            op = tiles.view.bind((tensor, *self._place(role)), part, tags)
        else:
            order = tensor.memory_order()
            dense = torch.empty_permuted(self._shape(tensor, role), order, device="meta").stride()
            op = tiles.copy.bind((tensor, *self._place(role), order), self._declare(tensor, role, dense), tags)
        self._first.append(op)
        return op.output

    def _repeat(self, tensor: Tensor, cut: Cut) -> bool:
        if (op := self._repeats(tensor)) is None:
            return False
        roles, axis = None, self._group.axis
        if has(op, Trait.RESHAPE):
            found = reshaped(tensor, cut, axis, op.args[0])
            roles = Roles([found[0]], [cut]) if found and found[1].axis == axis else None
        elif rule := rule_for(op):
            factors = rule.results[[each.name for each in op.flat_proxy_outs].index(tensor.name)]
            roles = roles_along(op, rule, factors[cut.dim], cut.outer, self._weights) if factors else None
        if roles is None or not any(isinstance(each, Cut) for each in roles.operands) or Uncut.SUM in roles.results:
            return False
        self._run(op, roles)
        return True

    def _declare(self, tensor: Tensor, role: Role, strides: Sequence[int] | None = None) -> Tensor:
        name, axis = self._names.like(f"{tensor.name}_tile"), self._group.axis
        if not isinstance(role, Cut):
            return self._versions.setdefault((tensor.name, role), tensor.renamed(name))
        rest = Length.of(tensor, slice(role.dim, role.dim + 1)).over(axis)
        assert rest is not None
        own = *tensor.sizes[: role.dim], normal(rest.size * _LENGTH), *tensor.sizes[role.dim + 1 :]
        if strides is None:  # Those outside the axis shrink with it.
            span = tensor.strides[role.dim] * tensor.shape[role.dim] // role.outer.example
            strides = [x // axis.example * self._example if 0 < span <= x else x for x in tensor.strides]
        part = Tensor(name, own, self._shape(tensor, role), tensor.torch_dtype, tensor.torch_device, strides)
        self._versions[tensor.name, role] = part
        return part

    def _shape(self, tensor: Tensor, cut: Cut) -> list[int]:
        rows, axis = self._example, self._group.axis.example
        return [size // axis * rows if dim == cut.dim else size for dim, size in enumerate(tensor.shape)]

    def _place(self, cut: Cut) -> tuple[Any, ...]:
        return cut.dim, self._number(cut.outer.size), self._number(self._group.axis.size), _START, _ROWS

    def _number(self, size: Size) -> int | Value:
        if isinstance(size, int):
            return size
        if size not in self._numbers:
            self._need([size])
            known = self._symbols | {tiles.ROWS: _ROWS}
            self._first.append(sizes.evaluate(size, known, self._names.numbered("n_tile"), ()))
            self._numbers[size] = self._first[-1].output
        return self._numbers[size]

    def _need(self, expressions: Iterable[Any]) -> None:
        names = (each.name for size in expressions for each in getattr(size, "free_symbols", ()))
        self.inputs |= {name: self._symbols[name] for name in sorted(names) if is_symbol(self._symbols.get(name))}


def _takes_strides(user: BoundSymbol, tensor: Tensor) -> bool:
    """Attention does, but not for its row statistics: CUDA's flash kernel reads those as if they were contiguous."""
    return has(user, Trait.ATTENTION) and len(tensor.shape) == 4 and tensor.shape[-1] > 1


def _stays_dense(tensor: Tensor, cut: Cut) -> bool:
    """Or else it is expanded, and a copy would be larger than a view."""
    if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.strides, strict=True)):
        return True
    return tensor.strides[cut.dim] * tensor.shape[cut.dim] * tensor.torch_dtype.itemsize == tensor.example_bytes
