"""Computing on the host from a call's small tensors of integers, such as its labels, mask and positions.

The guards and the trace share one copy of those tensors, so a step waits for the GPU at most once.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors.aten import operator_for
from tracefit.executors.codegen import to_function
from tracefit.executors.rules.base import Rules, Sizes, Time, Trait, has, kind_of, overload_of
from tracefit.executors.symbols import Named, Operator
from tracefit.ir import Tag, Tensor, Value, make_trace, must_run, proxies_in
from tracefit.trees import leaves_in

aten = torch.ops.aten
CPU = torch.device("cpu")
_MOST_ELEMENTS = 2**23
# Beside pointwise ops and views, these give the same integers on every device. A sort or a scatter need not.
_EXACT = """arange scalar_tensor zeros ones full zeros_like ones_like full_like _to_copy _unsafe_view clone copy fill
cat stack repeat roll flip constant_pad_nd slice_scatter select_scatter masked_fill index index_select gather sum cumsum
any all amax amin max min argmax argmin floor_divide _local_scalar_dense"""
_EXACT_KINDS = {getattr(aten, name) for name in _EXACT.split()}
_WITHOUT_SOURCE = {
    aten.new_zeros: aten.zeros.default,
    aten.new_ones: aten.ones.default,
    aten.new_full: aten.full.default,
}


class _Transfer:
    """Copies of CUDA tensors that are on their way to the host."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._sources = tensors  # While these live, no other tensor has their addresses.
        self.copies = {_key(each): each.detach().to(CPU, non_blocking=True) for each in tensors}
        self._events = [torch.cuda.current_stream(each).record_event() for each in {x.device for x in tensors}]

    def wait(self) -> None:
        """Return once the copies have arrived."""
        while self._events:
            self._events.pop().synchronize()


class _Call(threading.local):
    """The arguments of the call that this thread is in, and the transfers that it has started."""

    arguments: Any = ()
    transfers: list[_Transfer] | None = None


_call = _Call()


def _key(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


@contextlib.contextmanager
def sharing_copies(arguments: Any) -> Iterator[None]:
    """In this block, the first tensor that goes to the host takes all small integer tensors in `arguments` along."""
    before = _call.arguments, _call.transfers
    _call.arguments, _call.transfers = arguments, []
    try:
        yield
    finally:
        _call.arguments, _call.transfers = before


def _start_copies(values: Sequence[Any]) -> Callable[[], list[Any]]:
    """Start to copy the CUDA tensors among `values`. The result waits, and gives all values as they are on the host."""
    transfers = [] if _call.transfers is None else _call.transfers
    keys = [_key(each) if isinstance(each, torch.Tensor) and each.is_cuda else None for each in values]
    missing = {
        key: x for key, x in zip(keys, values, strict=True) if key and not any(key in t.copies for t in transfers)
    }
    if missing:
        others = () if transfers else filter(_is_small_and_whole, leaves_in(torch.Tensor, _call.arguments))
        transfers.append(_Transfer([*({_key(each): each for each in others} | missing).values()]))

    def arrived(key: Any) -> torch.Tensor:
        (transfer := next(each for each in transfers if key in each.copies)).wait()
        return transfer.copies[key]

    return lambda: [each if key is None else arrived(key) for key, each in zip(keys, values, strict=True)]


def _is_small_and_whole(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cuda and tensor.layout is torch.strided
    return is_plain and not (tensor.is_nested or tensor.is_floating_point()) and tensor.numel() <= _MOST_ELEMENTS


def to_device(array: Any, device: torch.device) -> torch.Tensor:
    """A NumPy array or a CPU tensor as a tensor on `device`, without waiting for that."""
    tensor = torch.as_tensor(array, device=CPU)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _for_host(op: BoundSymbol, allowed: Collection[Any]) -> BoundSymbol | None:
    """The op as it runs on the host, or None unless it is cheap there and gives the same result."""
    results = [each for each in op.flat_proxy_outs if isinstance(each, Tensor)]
    if any(x.torch_dtype.is_floating_point or x.torch_dtype.is_complex or x.numel > _MOST_ELEMENTS for x in results):
        return None
    if (overload := overload_of(op)) is None:
        return op if op.sym in allowed else None
    if kind_of(op) in _WITHOUT_SOURCE:  # Its first argument, which may be an activation, gives only the dtype.
        options = {"dtype": op.output.torch_dtype, "device": CPU}
        return operator_for(_WITHOUT_SOURCE[kind_of(op)]).bind(op.args[1:], op.output, kwargs=options)
    if leaves_in(torch.Tensor, (op.args, op.kwargs)) or must_run(op) or overload.namespace != "aten":
        return None
    if not (kind_of(op) in _EXACT_KINDS or Tag.VIEW in op.tags or torch.Tag.pointwise in overload.tags):
        return None
    if has(op, Trait.STRIDED):  # A copy on the host has other strides.
        return None
    return op.from_bsym(kwargs=op.kwargs | {"device": CPU}) if "device" in op.kwargs else op


class HostFunction(Named):
    """Ops of a trace that run on the host instead. Calling it with its `inputs` starts their copies."""

    def __init__(self, name: str, inputs: Sequence[Any], ops: Sequence[BoundSymbol], results: Any) -> None:
        super().__init__(name)
        self.inputs, self.ops, self.results = inputs, ops, results
        self._function = to_function(make_trace("on_host", "tracefit", inputs, ops, results))

    @staticmethod
    def of(name: str, ops: Sequence[BoundSymbol], results: Any, allowed: Collection[Any]) -> "HostFunction | None":
        """The function that runs all of `ops`, if they can. `allowed` has the symbols, beside aten's, that may."""
        own = [each for op in ops if (each := _for_host(op, allowed))]
        made = {each.name for op in own for each in op.flat_proxy_outs}
        used = proxies_in([[op.flat_proxy_args for op in own], results])
        inputs = [*{each.name: each for each in used if each.name not in made}.values()]
        is_small = all(each.numel <= _MOST_ELEMENTS for each in inputs if isinstance(each, Tensor))
        return HostFunction(name, inputs, own, results) if is_small and len(own) == len(ops) else None

    def __call__(self, *values: Any) -> Callable[[], Any]:
        copies = _start_copies(values)
        return lambda: self._function(*copies())

    def now(self, *values: Any) -> Any:
        """The results for these inputs, without putting off the wait."""
        return self(*values)()


def ops_behind(results: Any, makers: Mapping[str, BoundSymbol], allowed: Collection[Any]) -> list[BoundSymbol] | None:
    """The ops that `results` depend on, in an order in which they can run, or None unless all can on the host."""
    found: dict[int, BoundSymbol] = {}

    def visit(value: Any) -> bool:
        if (op := makers.get(value.name)) is None or id(op) in found:
            return True
        if (own := _for_host(op, allowed)) is None or not all(map(visit, own.flat_proxy_args)):
            return False
        found[id(op)] = op
        return True

    return [*found.values()] if all(map(visit, proxies_in(results))) else None


class Recipe(Named):
    """What an `on_host` op makes: `finish` of a host function's results, which holds `held_bytes` on the device."""

    def __init__(self, function: HostFunction, finish: Callable[..., Any], held_bytes: Callable[[Sizes], int]) -> None:
        super().__init__(function.name)
        self.function, self.finish, self.held_bytes = function, finish, held_bytes


def _on_host(recipe: Recipe, *values: Any) -> Callable[[], Any]:
    """The result is a function, which waits only when it is first called. By then the GPU has other work queued."""
    results = recipe.function(*values)
    return functools.cache(lambda: recipe.finish(*results()))


def _held_bytes(op: BoundSymbol, result: Any, sizes: Sizes) -> int:
    recipe = op.args[0]
    made = (x for each in recipe.function.ops if Tag.VIEW not in each.tags for x in each.flat_proxy_outs)
    return recipe.held_bytes(sizes) + sizes.is_cpu * sum(map(sizes.bytes, made))


def _time(op: BoundSymbol, sizes: Sizes) -> Time:
    return Time(0, (5 + len(op.args[0].function.ops) / 4) / sizes.profile.launches)


on_host = Operator("on_host", _on_host, rules=Rules(_time, result_bytes=_held_bytes))


def bind(recipe: Recipe, result: str) -> BoundSymbol:
    """The op that makes a recipe's value under the name `result`."""
    return on_host.bind((recipe, *recipe.function.inputs), Value(result, "deferred"))
