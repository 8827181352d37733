"""Works around the differences between Thunder's symbols and torch's ops.

Thunder's symbols lack some of torch's arguments, and some give other dtypes, containers, gradients or random numbers.
So a symbol is only a placeholder for a call: torch determines what it returns, and torch's own function runs in its
place.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import thunder
import thunder.torch as ltorch
import torch
from thunder.core.proxies import NumberProxy, Proxy, ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import get_tracectx
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from tracefit.compat import fake
from tracefit.compat.proxies import thunder_device, thunder_dtype

Function = Callable[..., Any]
_STOPS_GRADIENT = re.compile(r"detach|_like|^(torch_)?new_")
_NAMESPACES = frozenset({"torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special"})


class Untraceable(Exception):
    """The op's result cannot be described by proxies."""


def as_in_torch(value: Any) -> Any:
    """Convert a Thunder dtype or device to torch's. Any other value is returned as it is."""
    if isinstance(value, thunder.dtypes.dtype):
        return thunder.dtypes.to_torch_dtype(value)
    return thunder.devices.to_torch_device(value) if isinstance(value, thunder.devices.Device) else value


def empty_for(proxy: TensorProxy) -> torch.Tensor:
    """Return an uninitialized tensor with the shape, dtype and device of `proxy`."""
    return torch.empty(proxy.shape, dtype=as_in_torch(proxy.dtype), device=as_in_torch(proxy.device))


def on_proxies(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run torch's `function` on fake tensors in the place of proxies, so that it can be a symbol's meta function."""
    with fake.plain_mode(), torch.no_grad():
        args, kwargs = tree_map_only(TensorProxy, empty_for, (args, kwargs))
        return tree_map_only(torch.Tensor, proxy_for, function(*args, **kwargs))


def proxy_for(tensor: torch.Tensor) -> TensorProxy:
    """Return a new proxy with the shape, dtype and device of `tensor`."""
    return TensorProxy(
        shape=tuple(tensor.shape), dtype=thunder_dtype(tensor.dtype), device=thunder_device(tensor.device)
    )


def is_builtin_op(function: Any) -> bool:
    """Whether `function` is implemented natively in torch: an operator, a tensor method or a legacy constructor."""
    return (
        isinstance(function, OpOverload | OpOverloadPacket)
        or getattr(function, "__objclass__", None) is torch._C.TensorBase
        or isinstance(function, type(torch.FloatTensor))
        or getattr(function, "__module__", None) in _NAMESPACES
        or str(getattr(function, "__qualname__", "")).startswith("_VariableFunctionsClass.")
    )


def seems_to_require_grad(proxy: TensorProxy) -> bool:
    """Whether floating-point ops in grad mode lead to `proxy` from an input that requires a gradient."""
    made: dict[str, bool] = {}

    def requires(each: Any) -> bool:
        return isinstance(each, TensorProxy) and made.get(each.name, bool(each.requires_grad))

    for op in get_tracectx().peek_scope():
        passes = any(map(requires, op.flat_proxy_args)) and not _STOPS_GRADIENT.search(op.sym.name)
        for each in op.flat_proxy_outs if op.sym.name != "unpack_trivial" else ():
            if isinstance(each, TensorProxy):
                is_float = as_in_torch(each.dtype).is_floating_point or as_in_torch(each.dtype).is_complex
                made[each.name] = passes and is_float and ProxyTag.DETACHED_AUTOGRAD_GRAPH not in each.tags
    return requires(proxy)


def _mapped(new: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, slice):
        return slice(*_mapped(new, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: _mapped(new, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(new, each) for each in value)
    return new(value)


class TorchCall:
    """A call of a torch function, as a function from the values of its `proxies` to a flat tuple of results."""

    def __init__(self, function: Function, args: Any, kwargs: Any) -> None:
        self._function = function
        self.proxies: list[Proxy] = []
        self._arguments = _mapped(self._note, (args, kwargs))

    def _note(self, value: Any) -> Any:
        if isinstance(value, NumberProxy) and value.value is not None:
            return value.value
        if isinstance(value, TensorProxy | NumberProxy):
            self.proxies.append(value)
        return as_in_torch(value)

    def result(self, *values: Any) -> Any:
        """Call the function with `values` in the place of the proxies, and return its result unflattened."""
        given = iter(values)
        args, kwargs = _mapped(
            lambda x: next(given) if isinstance(x, TensorProxy | NumberProxy) else x, self._arguments
        )
        return self._function(*args, **kwargs)

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        """Return the flat results. An op that only writes, such as an assignment, returns its first operand."""
        result = self.result(*values)
        return values[:1] if result is None else tuple(tree_leaves(result))


@dataclass(frozen=True, eq=False)
class StandsFor:
    """A tag that says which torch `call` an op stands for, and the symbol and arguments that it was created with."""

    call: TorchCall
    symbol: Any
    arguments: Sequence[Any]
    keywords: Sequence[str]

    def operands(self, op: BoundSymbol) -> list[Proxy] | None:
        """Return the op's current operands for `call`, or None if a transform has changed more than their origin."""
        if op.sym is not self.symbol or len(op.flat_args) != len(self.arguments) or [*op.kwargs] != self.keywords:
            return None
        new: dict[str, Proxy] = {}
        for old, now in zip(self.arguments, op.flat_args, strict=True):
            if isinstance(old, Proxy) and isinstance(now, Proxy):
                if new.setdefault(old.name, now).name != now.name or _description(old) != _description(now):
                    return None
            elif old is not now and (type(old) is not type(now) or old != now):
                return None
        return [new[each.name] for each in self.call.proxies]


def _description(value: Any) -> Any:
    if isinstance(value, TensorProxy | torch.Tensor):
        return tuple(value.shape), as_in_torch(value.dtype), as_in_torch(value.device).type
    return None


def trace_op(
    mode: Any,
    opaque: Callable[[Function], Function],
    function: Function,
    symbol: Function | None,
    args: Any,
    kwargs: Any,
) -> Any:
    """Add a call of torch's `function` to the trace: as Thunder's `symbol` if that agrees with it, or else opaque."""
    call = TorchCall(function, args, kwargs)
    try:
        with mode, torch.no_grad():
            fakes = [empty_for(each) if isinstance(each, TensorProxy) else _unknown() for each in call.proxies]
            expected = call.result(*fakes)
    except (Untraceable, DataDependentOutputException, DynamicOutputShapeException):
        if (found := _by_symbol(call, symbol, args, kwargs, None)) is None:
            raise Untraceable("depends on a tensor's values for its size, or for a Python value") from None
        return found[0]
    if [*map(_description, fakes)] != [*map(_description, call.proxies)]:
        raise Untraceable("changes a tensor's shape in place")
    leaves, structure = tree_flatten(expected)
    if expected is not None and not any(isinstance(each, torch.Tensor) for each in leaves):
        return expected
    wanted = [*map(_description, fakes[:1] if expected is None else leaves)]
    found = _by_symbol(call, symbol, args, kwargs, wanted)
    if found is not None and found[1] is None:  # The symbol returned its operand, as a cast to the same dtype does.
        if fakes and expected is fakes[0] and found[0] is call.proxies[0] and expected._version == 0:
            return found[0]
        found = None
    results = opaque(call)(*call.proxies) if found is None else found[1].flat_proxy_outs
    for proxy, tensor in zip(call.proxies, fakes, strict=True):
        if found is None and tensor._version:  # Transforms know of a write only by Thunder's own symbols.
            operands = proxy, opaque(_first)(proxy)
            _by_symbol(TorchCall(_first, operands, {}), ltorch.copy_, operands, {}, None)
    return None if expected is None else tree_unflatten(results, structure)


def _first(value: Any, *_: Any) -> Any:
    return value


def _unknown() -> torch.Tensor:
    raise Untraceable


def _by_symbol(
    call: TorchCall, symbol: Function | None, args: Any, kwargs: Any, wanted: list[Any] | None
) -> tuple[Any, Any] | None:
    """Try to trace the call as `symbol`, and return its result and its op, or None if that fails.

    `wanted` describes torch's results. It is None where torch could not compute them, and then any result is accepted.
    """
    if symbol is None:
        return None
    scopes = get_tracectx().scopes
    depth, count = len(scopes), len(scopes[-1])
    try:
        result = symbol(*args, **kwargs)
    except Exception:  # Its checks raise errors of all kinds.
        del scopes[depth:], scopes[-1][count:]
        return None
    ops = scopes[-1][count:]
    if len(ops) == 1 and {x.name for x in call.proxies} <= {x.name for x in ops[0].flat_proxy_args}:
        op = ops[0]
        if wanted is None or wanted == [*map(_description, op.flat_proxy_outs)]:
            op.tags.add(StandsFor(call, op.sym, [*op.flat_args], [*op.kwargs]))
            return result, op
    if wanted is None or not ops:
        return result, None
    del scopes[-1][count:]
    return None
