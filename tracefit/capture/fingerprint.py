"""Telling whether two captures of one call are the same."""

import hashlib
from typing import Any, NamedTuple

import torch
from thunder.core.proxies import Proxy

from tracefit.capture.joint import Capture
from tracefit.executors import sizes
from tracefit.executors.symbols import Named
from tracefit.ir import Tensor, ops_of, results_of

_MOST_ELEMENTS = 4096  # A larger constant counts by its identity.


class Fingerprint(NamedTuple):
    """Two digests of a capture: `math` of its ops alone, and `whole` also of its inputs, epilogue and value guard.

    `math` leaves out how sizes are spelled, which may vary with the sizes of the captured call.
    """

    math: bytes
    whole: bytes


def fingerprint(captured: Capture) -> Fingerprint:
    """Hash a capture. If two captures have the same `whole` digest, they can share what is compiled."""
    ops, epilogue = ops_of(captured.trace), captured.epilogue
    calls = [(op.sym.name, op.args, op.kwargs) for op in ops]
    math = [call for call, op in zip(calls, ops, strict=True) if not sizes.is_arithmetic(op)]
    places = [(each.position, each.written_as, each.requires_grad) for each in captured.inputs], captured.symbols
    references = [(source, value if type(value) is int else id(value)) for source, value in epilogue.references]
    rest = (
        results_of(captured.trace),
        places,
        epilogue.data,
        references,
        [(op.sym.name, op.args, op.kwargs) for op in captured.values.ops],
    )
    return Fingerprint(_digest(math, False), _digest((calls, rest), True))


def _digest(tree: Any, has_names: bool) -> bytes:
    numbers: dict[str, int] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, Proxy):
            number = numbers.setdefault(value.name, len(numbers)) if isinstance(value, Tensor) else None
            return value.name if has_names else number
        if isinstance(value, list | tuple):
            return [*map(plain, value)]
        if isinstance(value, dict):
            return plain([*value.items()])
        if isinstance(value, torch.Tensor):
            return (value.tolist(), value.dtype) if value.numel() <= _MOST_ELEMENTS and not value.is_meta else id(value)
        if isinstance(value, torch.Generator):
            return value._cdata  # type: ignore[attr-defined]
        return plain(value.signature(has_names)) if isinstance(value, Named) else value

    return hashlib.blake2b(repr(plain(tree)).encode()).digest()
