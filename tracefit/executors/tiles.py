"""The op that loops over tiles, and the ops by which its body reads a tile's inputs and stores its results."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.compat.symbolic import evaluated
from tracefit.executors.codegen import to_function
from tracefit.executors.costs import peak_bytes, time_of
from tracefit.executors.loss.formula import summed_dtype
from tracefit.executors.rules.base import Rules, Sizes, Time, kernel_time
from tracefit.executors.rules.elementwise import VIEW
from tracefit.executors.symbols import Named, Operator
from tracefit.ir import Loop, Tag, ops_of
from tracefit.ir.free import del_last_used

ROWS = "s_tile"  # The symbol for a tile's length.
_ALIGNMENT = 16  # Compiled kernels assume it, in bytes. Matmuls are fastest with multiples of it, in rows.

Results = list[Any]


def rows_for(length: int, count: int) -> int:
    """The rows of each tile, to divide `length` rows into about `count` tiles. Large tiles are aligned to 16 rows."""
    rows = max(1, -(-length // count))
    return rows if rows < 4 * _ALIGNMENT else min(length, -(-rows // _ALIGNMENT) * _ALIGNMENT)


def _window(tensor: torch.Tensor, dim: int, outer: int, length: int, start: int, rows: int) -> torch.Tensor:
    return tensor.unflatten(dim, (outer, length, -1)).narrow(dim + 1, start, rows)


def _resized(tensor: torch.Tensor, dim: int, old: int, new: int, order: Sequence[int]) -> torch.Tensor:
    shape = [size // old * new if at == dim else size for at, size in enumerate(tensor.shape)]
    return torch.empty_permuted(shape, [*order], dtype=tensor.dtype, device=tensor.device)


def _view(tensor: torch.Tensor, dim: int, *place: int) -> torch.Tensor:
    part = _window(tensor, dim, *place).flatten(dim, dim + 2)
    return part.clone() if part.data_ptr() % _ALIGNMENT else part


def _copy(
    tensor: torch.Tensor, dim: int, outer: int, length: int, start: int, rows: int, order: Sequence[int]
) -> torch.Tensor:
    part = _resized(tensor, dim, length, rows, order)
    _window(part, dim, outer, rows, 0, rows).copy_(_window(tensor, dim, outer, length, start, rows))
    return part


def _put(part: torch.Tensor, results: Results, index: int, *place: Any) -> None:
    """Copy a tile into its part of the whole result, which the first tile allocates.

    The whole is sized by a real tile, since a kernel's result may have another shape than its fake tensor had.
    """
    dim, outer, length, start, rows, order = place
    if results[index] is None:
        results[index] = _resized(part, dim, rows, length, order)
    _window(results[index], dim, outer, length, start, rows).copy_(_window(part, dim, outer, rows, 0, rows))


def _add(term: torch.Tensor, results: Results, index: int) -> None:
    results[index] = term.to(_dtype_of_sum(term.dtype)) if results[index] is None else results[index].add_(term)


def _dtype_of_sum(dtype: torch.dtype) -> torch.dtype:
    return summed_dtype(dtype) if dtype.is_floating_point else dtype


def _keep(value: torch.Tensor, results: Results, index: int) -> None:
    results[index] = value


def _copy_time(op: BoundSymbol, sizes: Sizes) -> Time:
    return kernel_time(sizes.profile, 2 * sizes.bytes(op.args[0] if op.output is None else op.output), launches=2)


def _add_time(op: BoundSymbol, sizes: Sizes) -> Time:
    return kernel_time(sizes.profile, sizes.bytes(op.args[0]) + 2 * _bytes_of_sum(op.args[0], sizes))


def _bytes_of_sum(tensor: Any, sizes: Sizes) -> int:
    return sizes.bytes(tensor) * _dtype_of_sum(tensor.torch_dtype).itemsize // tensor.torch_dtype.itemsize


def _widened_bytes(tensor: Any, sizes: Sizes) -> int:
    """The bytes of a sum that is accumulated in a wider dtype than its own, or 0 if it is not."""
    return _bytes_of_sum(tensor, sizes) * (_dtype_of_sum(tensor.torch_dtype) != tensor.torch_dtype)


view = Operator("view_tile", _view, [Tag.VIEW], rules=VIEW)
copy = Operator("copy_tile", _copy, rules=Rules(_copy_time))
put = Operator("put_tile", _put, [Tag.EFFECT], rules=Rules(_copy_time))
add = Operator(
    "add_tile", _add, [Tag.EFFECT], rules=Rules(_add_time, lambda op, x: x.is_cpu * _widened_bytes(op.args[0], x))
)
keep = Operator("keep_tile", _keep, [Tag.EFFECT], rules=VIEW)


class _Runner(Named):
    """The callable that runs a loop's body on each tile, and returns the whole results."""

    def __init__(self, name: str, loop: Loop) -> None:
        super().__init__(name)
        self.loop = loop

    @functools.cached_property
    def _body(self) -> Callable[..., Any]:
        return to_function(del_last_used(self.loop.body))

    def __call__(self, *inputs: Any) -> Results:
        loop, results = self.loop, list[Any]([None] * len(self.loop.outputs))
        length = evaluated(loop.length, {each.name: value for each, value in zip(loop.inputs, inputs, strict=True)})
        for start in range(0, length, rows := rows_for(length, loop.count)):
            self._body(results, start, min(rows, length - start), *inputs)
        for at in loop.sums:
            results[at] = results[at].to(loop.outputs[at].torch_dtype)
        return results


def tile_sizes(loop: Loop, sizes: Sizes) -> tuple[Sizes, int]:
    """The sizes in the loop's body, which include a tile's length, and the number of iterations."""
    rows = rows_for(length := sizes.value(loop.length), loop.count)
    return sizes.beside(ROWS, rows), -(-length // rows)


def _time(op: BoundSymbol, sizes: Sizes) -> Time:
    own, count = tile_sizes(loop := op.args[0].loop, sizes)
    return functools.reduce(lambda total, each: total.then(time_of(each, own), count), ops_of(loop.body), Time(0, 0))


def _scratch(op: BoundSymbol, sizes: Sizes) -> int:
    """The peak bytes of one tile, and the extra bytes of the sums that are accumulated in a wider dtype.

    Such a sum takes the bytes of its own dtype only at the end, one sum after the other.
    """
    loop = op.args[0].loop
    wide = [loop.outputs[at] for at in loop.sums if _widened_bytes(loop.outputs[at], sizes)]
    tile = peak_bytes(ops_of(loop.body), (), tile_sizes(loop, sizes)[0])
    return tile + sum(_widened_bytes(each, sizes) - sizes.bytes(each) for each in wide)


_in_tiles = Operator("in_tiles", _Runner.__call__, rules=Rules(_time, _scratch, has_workspace=True))


def bind(loop: Loop, name: str, tags: Iterable[object]) -> BoundSymbol:
    """The op that runs `loop`, whose runner the trace calls `name`."""
    return _in_tiles.bind((_Runner(name, loop), *loop.inputs), tuple(loop.outputs), {*tags, loop})
