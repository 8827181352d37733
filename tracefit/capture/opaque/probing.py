"""Probing an opaque call to learn its results' sizes, what it saves and writes, and what it costs."""

import contextvars
import gc
import itertools
import math
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from tracefit.capture import randomness
from tracefit.capture.opaque.arguments import CallArguments
from tracefit.capture.opaque.call import Call
from tracefit.capture.opaque.probe import Probe, run_probe, synthetic_tensor
from tracefit.capture.opaque.sizes import fitted, guessed, other_size, scaled
from tracefit.capture.recorder import Recorder
from tracefit.capture.values import ValueReader
from tracefit.compat import fake, symbolic
from tracefit.errors import TracefitError, Unsupported
from tracefit.executors.codegen import as_written
from tracefit.executors.opaque import Work
from tracefit.ir import Random, Size, Tag, Tensor
from tracefit.state.watch.attributes import AttributeUse

_UNKNOWN_SIZE = 16  # For a size that depends on weights.


class CannotBeOpaque(Exception):
    """Why a call cannot be one op. `raised` is the class of its own error, if that is the reason."""

    def __init__(self, reason: str, raised: type | None = None) -> None:
        super().__init__(reason)
        self.raised = raised


class Probing:
    """Probes one opaque call on several inputs and sizes, and fills in its `Call` from what the probes show.

    After `run`, `sizes` has an expression for each size of the results. It stays None if the results follow from the
    model's arguments, and `values` then has the real results.
    """

    def __init__(
        self,
        call: Call,
        tensors: Sequence[torch.Tensor],
        proxies: Sequence[Tensor],
        numbers: Sequence[Any],
        recorder: Recorder,
        values: ValueReader,
        call_arguments: CallArguments,
        has_effect: bool,
    ) -> None:
        self._has_effect = has_effect
        self._call, self._proxies, self._values, self._call_arguments = call, proxies, values, call_arguments
        self._numbers, self._symbols = [*map(symbolic.expression_of, numbers)], recorder.symbols
        self._is_known = values.knows([proxies, recorder.proxy(numbers)]) and not (call.needs_gradient or has_effect)
        self._shapes = [[*map(recorder.symbols.current, each.sizes)] for each in proxies]
        given = itertools.chain(*self._shapes, self._numbers)
        self._expressions = [*dict.fromkeys(each for each in given if not isinstance(each, int))]
        self._free = {each.name: each for x in self._expressions for each in sorted(x.free_symbols, key=str)}
        self._example = {name: recorder.symbols.example(x, _UNKNOWN_SIZE) for name, x in self._free.items()}
        self._weights = {
            at: call_arguments.real_of(x) for at, x in enumerate(tensors) if isinstance(x, torch.nn.Parameter)
        }
        self._use = AttributeUse(())
        self.sizes: list[Size] | None = None
        self.values: Sequence[torch.Tensor] = ()
        self.tags: list[object] = []

    def run(self, function: Any, may_fix_sizes: bool) -> None:
        """Run the probes and complete the call, or raise `CannotBeOpaque`.

        With `may_fix_sizes`, the trace is specialized on the inputs' sizes if no expressions fit those of the results.
        """
        call, known = self._call, [at for at, each in enumerate(self._proxies) if self._values.knows(each)]
        self._reals = dict(zip(known, self._values.real([self._proxies[at] for at in known]), strict=True))
        # Inductor and Triton leave ContextVars set, which the next opaque call would take for the model's.
        probes = self._call_arguments.run_outside(lambda: contextvars.copy_context().run(self._probes, may_fix_sizes))
        self.probe, self.outcome, self._reals = probes[0], probes[0].outcome, {}
        own_writes = [each for probe in probes for each in probe.outcome.own_writes]
        watched = {at for at, _ in (*own_writes, *self.outcome.keys)} | self._call_arguments.within_reach(function)
        call.watches = {at: each for at, each in call.watches.items() if at in watched}
        self._call_arguments.note(call, function, self._use, own_writes)

        placed = {each.input for each in call.places}
        touched = (placed & self._weights.keys()).union(*(each.touched for each in probes))
        call.buffers = placed - self._weights.keys() - {*call.needs_gradient, *call.written}
        has_gradient = any(each.requires_grad for each in self.probe.results)
        call.structure, call.results = self.probe.structure, self.probe.results
        call.differentiated = [at for at in call.needs_gradient if at in touched and has_gradient]
        call.given_back = sorted(placed.union(*(each.saved for each in probes)) - {*call.written})
        call.dtype = next((x.torch_dtype for x in self._proxies if x.torch_dtype.is_floating_point), call.dtype)
        self.flat_bytes = scaled(probes, self._free, lambda each: each.flat_bytes)
        forward, backward = (
            Work(*(scaled(probes, self._free, lambda x, i=i, j=j: int(x.work[i][j])) for j in range(len(Work._fields))))  # type: ignore[misc]
            for i in range(2)
        )
        call.work = forward, backward
        random_ops = {each for probe in probes for each in probe.random_ops}
        if own_writes or random_ops - {call.device} or self._has_effect:
            self.tags = [Tag.EFFECT]
        elif self.sizes is not None and call.reason is not None:  # It may be random on a path no probe took.
            self.tags = [Random(call.device)]

    def _probes(self, may_fix_sizes: bool) -> list[Probe]:
        try:
            first = self._probe(self._example, 0)
        except CannotBeOpaque as error:
            if self._is_known or error.raised is None:
                raise
            first = self._probe(self._example, 1)
        if self._is_known and not (first.random_ops or first.outcome.own_writes or self._call.written):
            self._check_nothing_stays(first)
            return [first]
        if self._has_effect:
            self._check_repeats(first)
        self.values, probes = (), [first]
        self._check_nothing_stays(first)
        probes += self._others(self._example, 1)
        self.values = ()
        if any(each.structure != first.structure or each.sizes != first.sizes for each in probes):
            raise CannotBeOpaque("its results' sizes, or the Python values among them, depend on its inputs' values")
        # Real indices would not suit other sizes, nor synthetic ones each other, and a kernel may not check them.
        has_indices = any(not (x.is_floating_point() or x.dtype is torch.bool) for x in self._reals.values())
        names = () if has_indices else self._free
        others = [x for name in names for x in self._others(self._example | self._changed(name), 0)]
        others = [each for each in others if each.structure == first.structure]
        expressions = [each for each in self._expressions if isinstance(each, sympy.Expr)]
        self._call.is_guessed = len(others) < len(self._free)
        self.sizes = (
            guessed([first, *others], self._shapes) if self._call.is_guessed else fitted([first, *others], expressions)
        )
        if self.sizes is None:
            if not (may_fix_sizes and self._symbols.fix(self._free.values())):
                raise CannotBeOpaque("its results' sizes do not follow from those of its inputs")
            self.sizes, others = [*first.sizes], []
        return [*probes, *others]

    def _changed(self, name: str) -> dict[str, int]:
        return {name: other_size(self._example, name)}

    def _others(self, symbols: Mapping[str, int], seed: int) -> list[Probe]:
        """A list of one more probe, or an empty list if the call raises, since it may not accept synthetic inputs."""
        try:
            return [self._probe(symbols, seed)]
        except CannotBeOpaque as error:
            if error.raised is None:
                raise
            return []

    def _check_repeats(self, first: Probe) -> None:
        """Raise unless a second probe gives the same results.

        If what the call reads advances with each run, as a counter does, the probes would put it ahead of eager's.
        """
        before = self.values
        self._probe(first.symbols, first.seed)
        pairs = zip(before, self.values, strict=False)
        if not all(x.shape == y.shape and torch.allclose(x, y, 1e-5, 0, equal_nan=True) for x, y in pairs):
            raise CannotBeOpaque("its results differ from one run to the next, so probing it would change later ones")

    def _check_nothing_stays(self, first: Probe) -> None:
        """Raise if the call leaves a tensor alive in every run. A cache is allowed, since it fills only once."""
        if first.kept_bytes() and self._call.reason is not None:
            self.values = ()
            again = self._probe(first.symbols, first.seed, keeps_values=False)
            if again.kept_bytes() and (gc.collect(), again.kept_bytes())[1]:
                raise CannotBeOpaque(
                    "it stores a tensor where tracefit cannot follow it, such as in a library's collector"
                )
            self._probe(first.symbols, first.seed) if self._is_known else None

    def _probe(self, symbols: Mapping[str, int], seed: int, keeps_values: bool = True) -> Probe:
        call, call_arguments = self._call, self._call_arguments
        numbers = [symbolic.evaluated(each, symbols) for each in self._numbers]
        try:
            with (
                call_arguments.for_probe(call) as foreign,
                randomness.generators_restored(call_arguments.objects, call.device) as moved,
                as_written(),
            ):
                tensors = [self._input(at, symbols, seed) for at in range(len(self._proxies))]
                with self._use.watching():
                    probe, results = run_probe(call, tensors, numbers, symbols, seed, foreign)
                probe.random_ops = moved()
                if (self._is_known or self._has_effect) and keeps_values and symbols == self._example:
                    self.values = [each.clone() for each in results]
        except Unsupported:
            raise
        except TracefitError as error:
            raise CannotBeOpaque(str(error)) from None
        except pickle.PicklingError as error:
            raise CannotBeOpaque(f"its result cannot be rebuilt for each call ({error})") from None
        except Exception as error:  # It is the model's code.
            raise CannotBeOpaque(f"a probe run of it raises {type(error).__name__}: {error}", type(error)) from None
        if probe.written:
            call.written = sorted({*call.written, *probe.written})
            return self._probe(symbols, seed, keeps_values)
        return probe

    def _input(self, at: int, symbols: Mapping[str, int], seed: int) -> torch.Tensor:
        proxy, shape = self._proxies[at], tuple(symbolic.evaluated(each, symbols) for each in self._shapes[at])
        if (real := self._reals.get(at)) is not None and real.shape == shape:
            return real.detach().clone()
        weight, like = self._weights.get(at), (proxy.torch_dtype, proxy.torch_device)
        if weight is not None and not fake.is_wrapper(weight) and (weight.dtype, weight.device) == like:
            return weight.detach()
        scale = 1 / math.sqrt(max(1, shape[-1])) if at in self._weights and len(shape) > 1 else 1
        return synthetic_tensor(proxy, shape, seed, scale)
