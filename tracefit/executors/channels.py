"""What asynchronous ops run on: a group of ranks, or a tier of storage."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol

from tracefit.executors.symbols import Named, Operator
from tracefit.ir import Cargo, Names, Tag, Value


class Pending:
    def __init__(self, channel: "Channel", finish: Callable[[], Any]) -> None:
        self.channel, self.finish = channel, finish


class Channel(Named):
    """The last argument of an asynchronous op."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.started = 0
        self.in_flight: list[Pending] = []

    def drain(self) -> None:
        """After an error. Nothing may arrive in memory that has been freed."""
        while self.in_flight:
            with contextlib.suppress(RuntimeError):
                _wait(self.in_flight[0])


def asynchronous(name: str, start: Callable[..., Callable[[], Any]]) -> Operator:
    """`start` returns the function that waits and gives the result."""

    def tracked(*args: Any) -> Pending:
        channel = args[-1]
        channel.in_flight.append(pending := Pending(channel, start(*args)))
        channel.started += 1
        return pending

    return Operator(name, tracked, [Tag.ASYNC])


def _wait(pending: Pending) -> Any:
    pending.channel.in_flight.remove(pending)
    return pending.finish()


wait = Operator("wait", _wait, [Tag.WAIT])


class Footprint(NamedTuple):
    """The memory of an op from its start until it is awaited."""

    result: int | None  # None if the result is the input itself.
    beside: int = 0
    holds_input: bool = False


def awaited(
    operator: Operator, args: Sequence[Any], result: Proxy, names: Names, tags: set[object], cargo: Cargo | None
) -> Iterator[BoundSymbol]:
    pending = Value(names.like(f"{result.name}_pending"), "pending")
    yield operator.bind(args, pending, tags if cargo is None else tags | {cargo})
    yield wait.bind([pending], result, tags)
