"""Fitting expressions for all sizes to the probes of an opaque call at a few sizes."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import sympy

from tracefit.capture.opaque.probe import Probe
from tracefit.compat.symbolic import FloorDiv, Max, evaluated
from tracefit.ir import Size

_LARGE = 256


def other_size(symbols: Mapping[str, int], name: str) -> int:
    """Another value at which to probe the symbol `name`.

    It is far enough from the captured value to cross a chunk's edge, and does not cost much more memory.
    """
    size = symbols[name]
    if size >= _LARGE:
        return size - size // 8 * 4
    return size + 132 if size == max(symbols.values()) else size + 1


def _candidates(inputs: Sequence[sympy.Expr], value: int, symbols: Mapping[str, int]) -> Iterator[Size]:
    yield value
    terms = [*inputs, *(x * y for x, y in itertools.combinations_with_replacement(inputs, 2))]
    terms += (x + y for x, y in itertools.combinations(inputs, 2))
    yield from terms
    for term in terms:
        if (example := evaluated(term, symbols)) and value:
            yield term * (value // example)
            yield FloorDiv(term, max(1, round(example / value)))
        yield term + (value - example)


def fitted(probes: Sequence[Probe], inputs: Sequence[sympy.Expr]) -> list[Size] | None:
    """For each size that the call gives, an expression of `inputs` that matches all probes. None if one has none."""
    found = []
    for values in zip(*(each.sizes for each in probes), strict=True):
        candidates = _candidates(inputs, values[0], probes[0].symbols)
        fits = (x for x in candidates if all(evaluated(x, y.symbols) == z for y, z in zip(probes, values, strict=True)))
        found.append(next(fits, None))
    return None if any(each is None for each in found) else found


def guessed(probes: Sequence[Probe], shapes: Sequence[Sequence[Size]]) -> list[Size] | None:
    """Guess an expression for each size of a call that was not probed at other values of all its symbols.

    A result takes its leading sizes from the input whose shape begins most like its own. Each other size is an input's
    size, or the product of two, if it equals that. It returns None if a probe contradicts the guess.
    """
    first, found = probes[0], list[Size]()
    inputs = [*dict.fromkeys(size for each in shapes for size in each if not isinstance(size, int))]
    inputs += [x * y for x, y in itertools.combinations(inputs, 2)]

    def start_of(shape: Sequence[Size], own: Sequence[int]) -> list[Size]:
        pairs = zip(shape, own, strict=False)
        return [size for size, _ in itertools.takewhile(lambda x: evaluated(x[0], first.symbols) == x[1], pairs)]

    for count in (*first.dimensions, *[1] * (len(first.sizes) - sum(first.dimensions))):
        own = first.sizes[len(found) : len(found) + count]
        found += (like := max((start_of(each, own) for each in shapes), key=len, default=[]))
        found += (next((x for x in inputs if evaluated(x, first.symbols) == size), size) for size in own[len(like) :])
    return found if all([evaluated(x, each.symbols) for x in found] == each.sizes for each in probes) else None


def scaled(probes: Sequence[Probe], symbols: Mapping[str, sympy.Symbol], amount: Callable[[Probe], int]) -> Size:
    """An expression that extrapolates a measured `amount`, such as bytes or FLOPs, to all sizes.

    It starts from the largest amount at the captured sizes, and grows with each symbol as fast as the probes showed:
    linearly if no probe changed that symbol, and at most quadratically.
    """
    example = probes[0].symbols
    base: Size = max(amount(each) for each in probes if each.symbols == example)
    total, divisor = base, 1
    for name, symbol in symbols.items() if base else ():
        power = 1
        for other in (each for each in probes if each.symbols[name] != example[name]):
            growth = math.log(max(1, amount(other)) / base) / math.log(other.symbols[name] / example[name])
            power = 0 if amount(other) == base and abs(other.symbols[name] - example[name]) > 1 else 1 + (growth > 1.3)
        total, divisor = total * Max(symbol, example[name] // 2) ** power, divisor * example[name] ** power
    return total if divisor == 1 else FloorDiv(total, divisor)
