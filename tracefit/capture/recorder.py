"""Turns the ops that run on fake tensors into Thunder bound symbols."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import sympy
import torch
from thunder.core.codeutils import Positions
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol

from tracefit.capture.effects import tags_for
from tracefit.capture.origins import Line, Origins
from tracefit.compat import fake, functional, private, symbolic
from tracefit.compat.functional import IN_PLACE_RANDOM_OPS
from tracefit.compat.private import OpOverload
from tracefit.compat.symbolic import Symbolic
from tracefit.errors import TracefitError, Unsupported, printable
from tracefit.executors import sizes
from tracefit.executors.aten import blank_like, operator_for
from tracefit.executors.symbols import Operator
from tracefit.ir import Names, Origin, Tag, Tensor, Value, origin_of
from tracefit.patching import replaced
from tracefit.trees import leaves_in, map_leaves

aten = torch.ops.aten

# Below autograd, and with nothing written in place, these do nothing.
_IDENTITIES = (aten.detach.default, aten.alias.default)
# `torch.tensor(...)` in the model: each call must get its own copy of the constant.
_LIFTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)

Place = tuple[Origin, Line | None]
Follow = Callable[[BoundSymbol, list[sympy.Symbol]], dict[str, Any]]


class Recorder:
    """Listens to a fake tensor mode, and appends a bound symbol to `ops` for each op that runs in it.

    It has four callbacks. `locate` gives the place and the extra tags of the next op. `read` may give the result of an
    op that reads a tensor's value. `follow` may give an op's data-dependent sizes, by the names of their symbols.
    `on_forward_op` is told of each op of the forward pass.
    """

    def __init__(self, origins: Origins) -> None:
        self.symbols = symbolic.Symbols()
        self.mode = fake.ListenedFakeMode(self.symbols.env)
        self.names = Names()
        self.ops: list[BoundSymbol] = []
        self.bound: dict[str, Value] = {}
        self.places: dict[int, Place] = {}
        self.locate: Callable[[BoundSymbol], tuple[Place, Iterable[object]]] = self._in_forward
        self.read: Callable[[BoundSymbol], Any] = lambda op: None
        self.follow: Follow = lambda op, unknowns: {}
        self.on_forward_op: Callable[[BoundSymbol], None] = lambda op: None
        self.failed_in: Origin | None = None  # Of the forward op whose backward raised.
        self._followed: dict[str, Any] = {}
        self._origins = origins
        self._line: Line | None = None
        self._proxies: dict[int, tuple[torch.Tensor, Tensor]] = {}
        self._numbers: dict[sympy.Basic, Value] = {}

    def start(self) -> None:
        """Begin recording the ops that run in `mode`."""
        self.mode.listener = self._record

    def stop(self) -> None:
        """Stop recording, release the fake tensors, and reset the callbacks."""
        self.mode.listener = None
        self._proxies.clear()
        self.locate, self.read, self.follow = self._in_forward, lambda op: None, lambda op, unknowns: {}
        self.on_forward_op = lambda op: None

    @contextlib.contextmanager
    def resumed(self, locate: Callable[[BoundSymbol], tuple[Place, Iterable[object]]]) -> Iterator[list[BoundSymbol]]:
        """Record again after the capture has ended, and yield the list that gets the block's ops.

        Those ops may be placed anywhere in the trace, so they compute their own sizes.
        """
        self.ops, self.locate = [], locate
        self._numbers = {each.expression: each for each in self.bound.values()}
        try:
            with (
                functional.without_callers_hooks(),
                torch.inference_mode(False),
                torch.no_grad(),
                private.without_autocast(),
                fake.without_log(),
                self.mode,
            ):
                self.start()
                yield self.ops
        finally:
            self.stop()

    def fake_for(self, proxy: Any) -> Any:
        """A fake tensor or a symbolic number for a proxy. This is the inverse of `proxy`."""
        if not isinstance(proxy, Tensor):
            return self.symbols.value_of(proxy.expression)
        with replaced(self.mode, "listener", None):
            sizes, order = [*map(self.symbols.value_of, proxy.sizes)], proxy.memory_order()
            blank = torch.empty_permuted(sizes, order, dtype=proxy.torch_dtype, device=proxy.torch_device)
        self.alias(functional.unwrap(blank), proxy)
        return blank

    def progress(self) -> str:
        """A progress message that names the pass and the block of the last recorded op."""
        if not self.ops:
            return "capturing"
        last, module = self.ops[-1], origin_of(self.ops[-1]).block or "the model"
        return f"capturing the {'backward' if Tag.BACKWARD in last.tags else 'forward'} of {printable(module)}"

    def last_line(self) -> Line | None:
        """The model's source line for the last recorded op."""
        return self._line

    def declare(self, tensor: torch.Tensor, label: str | None = None) -> Tensor:
        """Make a new proxy for a fake tensor. Its name is made from `label`, or else numbered."""
        name = self.names.like("t_" + re.sub(r"\W+", "_", label, flags=re.ASCII).strip("_")) if label else None
        expressions = [size if isinstance(size, int) else symbolic.expression_of(size) for size in tensor.shape]
        examples = [symbolic.example_of(size) for size in tensor.shape]
        strides = [symbolic.example_of(stride) for stride in tensor.stride()]
        proxy = Tensor(name or self.names.numbered("t"), expressions, examples, tensor.dtype, tensor.device, strides)
        self.alias(tensor, proxy)
        return proxy

    def alias(self, tensor: torch.Tensor, proxy: Tensor) -> None:
        """Let an existing proxy represent this fake tensor."""
        self._proxies[id(tensor)] = tensor, proxy

    def bind(self, symbol: sympy.Symbol) -> Value:
        """Make the trace value that holds a size symbol, and add it to `bound`."""
        self.bound[symbol.name] = self._numbers[symbol] = Value(symbol.name, "symbol", symbol)
        return self.bound[symbol.name]

    def proxy(self, value: Any) -> Any:
        """`value` as it is written in the trace, with proxies for its fake tensors and symbolic numbers."""
        if isinstance(value, torch.Tensor):
            return self._proxies[id(value)][1] if id(value) in self._proxies else _constant(value)
        if isinstance(value, Symbolic):
            return self.number(symbolic.expression_of(value))
        if isinstance(value, list | tuple):
            return [self.proxy(item) for item in value]
        return value

    def number(self, expression: sympy.Basic) -> Any:
        """A Python number for a constant expression, or else a trace value, whose op is emitted on first use."""
        if not expression.free_symbols:
            return int(expression) if expression.is_Integer else (float if expression.is_number else bool)(expression)
        if expression not in self._numbers:
            op = self.emit(sizes.evaluate(expression, self.bound, self.names.numbered("n"), ()))
            self._numbers[expression] = op.output
        return self._numbers[expression]

    def emit(self, op: BoundSymbol) -> BoundSymbol:
        """Append an op to the trace, tagged with its module calls and its source line, and return it."""
        (origin, line), tags = self.locate(op)
        self._line = line
        op.tags.update((origin, *tags))
        if line is not None and line.path.isprintable():
            op.source_filename, op.source_positions = line.path, Positions(line.number, line.number, None, None)
        self.ops.append(op)
        return op

    def _in_forward(self, op: BoundSymbol) -> tuple[Place, Iterable[object]]:
        self.on_forward_op(op)
        place = self._origins.origin(), self._origins.line()
        self.places.setdefault(fake.newest_autograd_node(), place)
        return place, ()

    def _record(self, overload: OpOverload, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        if "c10d" in overload.namespace:
            raise Unsupported("It communicates with other ranks, which is not supported. Do that outside the model.")
        if torch.Tag.data_dependent_output in overload.tags:
            guard_value = self.read(
                self._bind(operator_for(overload), args, kwargs, Value(self.names.numbered("guard_value"), "number"))
            )
            if guard_value is not None:
                return guard_value

        if overload.overloadpacket in IN_PLACE_RANDOM_OPS:
            with self.mode:
                result: Any = blank_like(args[0])
        else:
            result = run()
        unknowns = self.symbols.take_unbacked_symbols()
        if unknowns and leaves_in(torch.Tensor, result):
            self._followed |= self.follow(self._bind(operator_for(overload), args, kwargs, None, result), unknowns)
            unknowns = [each for each in unknowns if each.name not in self._followed]
        if self._followed and torch.Tag.dynamic_output_shape in overload.tags:  # A mask's count is made only once.
            result = map_leaves(torch.Tensor, self._with_followed_sizes, result)
        results = [item for item in (result if isinstance(result, list | tuple) else [result]) if item is not None]
        if overload in _IDENTITIES and fake.is_fake(args[0]):
            self.alias(result, self.proxy(args[0]))
        elif overload in _LIFTS:
            self.emit(self._bind(operator_for(aten.clone.default), args, {}, None, result))
        elif overload is aten._local_scalar_dense.default:
            for symbol in unknowns:
                self.emit(self._bind(operator_for(overload), args, {}, self.bind(symbol)))
        elif not results or any(isinstance(item, torch.Tensor) for item in results):  # The rest ask for metadata.
            op = self._bind(operator_for(overload), args, kwargs, None, result)
            op.tags.update(tags_for(overload, args, kwargs, results))
            self.emit(op)
            for symbol in unknowns:
                self._bind_size(symbol, op)
        return result

    def _with_followed_sizes(self, tensor: Any) -> torch.Tensor:
        names = {str(x) for size in tensor.shape if not isinstance(size, int) for x in size.node.expr.free_symbols}
        if names.isdisjoint(self._followed):
            return tensor

        def followed(size: Any) -> Any:
            return size if isinstance(size, int) else self.symbols.value_of(size.node.expr, self._followed)

        shape, strides = [*map(followed, tensor.shape)], [*map(followed, tensor.stride())]
        with self.mode:
            return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)

    def _bind(
        self, operator: Operator, args: Any, kwargs: Any, output: Proxy | None, result: Any = None
    ) -> BoundSymbol:
        args, kwargs = self.proxy(args), {name: self.proxy(value) for name, value in kwargs.items()}
        return operator.bind(args, self._outputs(result) if output is None else output, kwargs=kwargs)

    def _outputs(self, result: Any) -> Any:
        if isinstance(result, list | tuple):
            return tuple(self._outputs(item) for item in result)
        return self.declare(result) if isinstance(result, torch.Tensor) else None

    def _bind_size(self, symbol: sympy.Symbol, op: BoundSymbol) -> None:
        for tensor in op.flat_proxy_outs:
            if symbol in tensor.sizes:
                self.emit(sizes.size.bind((tensor, tensor.sizes.index(symbol)), self.bind(symbol)))
                return

    def check_assertions(self, done: set[sympy.Basic]) -> None:
        """Emit the model's checks on values that are known only as the trace runs."""
        for condition in self.symbols.assertions():
            if condition not in done and all(symbol.name in self.bound for symbol in condition.free_symbols):
                done.add(condition)
                self.emit(sizes.require.bind((self.number(condition), str(condition)), None, [Tag.EFFECT]))


def _constant(tensor: torch.Tensor) -> torch.Tensor:
    if fake.is_fake(tensor):
        raise TracefitError(
            "It uses a tensor that an earlier trace left behind. Keep tensors on the model, not in a cache."
        )
    if tensor.requires_grad:
        raise TracefitError(
            "It uses a tensor that needs a gradient and that is neither an argument nor held by the model. "
            "Pass it as an argument, or register it as a parameter."
        )
    return tensor
