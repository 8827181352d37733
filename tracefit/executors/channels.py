"""Asynchronous ops, and the channels that they run on: a group of ranks, or a tier of storage."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules.base import Rules
from tracefit.executors.symbols import Operator
from tracefit.ir import Names, Payload, Tag, Value


class Pending:
    """An asynchronous op in flight. `finish` waits for it and returns its result."""

    def __init__(self, channel: "Channel", finish: Callable[[], Any]) -> None:
        self.channel, self.finish = channel, finish


class Channel:
    """A process group or a tier, which tracks its asynchronous ops. Each such op takes one as its last argument.

    `started` counts the ops that have been started on it, and `in_flight` has those that have not been awaited.
    """

    def __init__(self, name: str) -> None:
        self.name, self.started = name, 0
        self.in_flight: list[Pending] = []

    def before_start(self) -> None:
        """A hook that runs before each op starts. It does nothing, but may be replaced on an instance for a while."""

    def drain(self) -> None:
        """Wait for all ops in flight, and ignore their errors.

        It is called after an error, so that no data arrives in memory that has been freed.
        """
        while self.in_flight:
            with contextlib.suppress(Exception):
                _wait(self.in_flight[0])


def asynchronous(name: str, start: Callable[..., Callable[[], Any]], rules: Rules) -> Operator:
    """Define an op that starts some work and returns a `Pending`, which `wait` turns into the result.

    `start` takes the op's arguments, and returns the function that waits and gives the result.
    """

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
    """Yield an asynchronous op and the `wait` for it, which together define `result`.

    result_pending = operator(*args)
    result = wait(result_pending)
    """
    pending = Value(names.like(f"{result.name}_pending"), "pending")
    yield operator.bind(args, pending, tags if payload is None else tags | {payload})
    yield wait.bind([pending], result, tags)
