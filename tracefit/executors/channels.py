"""What asynchronous ops run on: a group of ranks, or a tier of storage."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules.base import Rules
from tracefit.executors.symbols import Operator
from tracefit.ir import Names, Payload, Tag, Value


class Pending:
    def __init__(self, channel: "Channel", finish: Callable[[], Any]) -> None:
        self.channel, self.finish = channel, finish


class Channel:
    """What the last argument of an asynchronous op stands for."""

    def __init__(self, name: str) -> None:
        self.name, self.started = name, 0
        self.in_flight: list[Pending] = []

    def before_start(self) -> None:
        """An instance may have its own for a while."""

    def drain(self) -> None:
        """After an error. Nothing may arrive in memory that has been freed."""
        while self.in_flight:
            with contextlib.suppress(Exception):
                _wait(self.in_flight[0])


def asynchronous(name: str, start: Callable[..., Callable[[], Any]], rules: Rules) -> Operator:
    """`start` returns the function that waits and gives the result."""

    def tracked(*args: Any) -> Pending:
        channel = args[-1]
        channel.before_start()
        channel.in_flight.append(pending := Pending(channel, start(*args)))
        channel.started += 1
        return pending

    return Operator(name, tracked, [Tag.ASYNC], rules=rules)


def _wait(pending: Pending) -> Any:
    pending.channel.in_flight.remove(pending)
    return pending.finish()


wait = Operator("wait", _wait, [Tag.WAIT])


def awaited(
    operator: Operator, args: Sequence[Any], result: Proxy, names: Names, tags: set[object], payload: Payload | None
) -> Iterator[BoundSymbol]:
    pending = Value(names.like(f"{result.name}_pending"), "pending")
    yield operator.bind(args, pending, tags if payload is None else tags | {payload})
    yield wait.bind([pending], result, tags)
