"""A probe: one real run of an opaque call during a capture, to learn its results and its memory.

Its inputs are real where they follow from the model's arguments or are whole weights, and synthetic otherwise.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from tracefit.capture.opaque.call import Call, Outcome, Result, result_like
from tracefit.capture.opaque.tape import Tape
from tracefit.compat import calls
from tracefit.compat.fake import storage_id
from tracefit.errors import TracefitError, Unsupported
from tracefit.executors.meter import Meter
from tracefit.executors.opaque import Work
from tracefit.ir import Tensor
from tracefit.trees import leaves_in


class _ProbeMeter(Meter):
    """A meter that also counts FLOPs, and notes which storages are read and written.

    It refuses a write to a storage in `foreign`, which has the model's real tensors.
    """

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, foreign: Mapping[int, str]) -> None:
        super().__init__(
            lambda x: x.untyped_storage().nbytes() if x.device.type == device.type else 0, device.type == "cpu"
        )
        self.flops, self.read, self.written, self._foreign = 0, set[int](), set[int](), foreign

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let code that uses `torch.compile` be compiled as usual under this mode."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = leaves_in(torch.Tensor, (args, kwargs))
        if calls.is_higher_order(func) or any(each.layout is not torch.strided for each in tensors):
            return func(*args, **kwargs)
        if "c10d" in func.namespace:
            raise Unsupported("It communicates with other ranks, which is not supported. Do that outside the model.")
        self.read.update(() if func.is_view else map(storage_id, tensors))
        named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        for each in leaves_in(torch.Tensor, [named.get(x.name) for x in func._schema.arguments if x.is_write]):
            if storage_id(each) in self._foreign:
                raise TracefitError(f"it writes to {self._foreign[storage_id(each)]}, which is not one of its buffers")
            self.written.add(storage_id(each))
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if count := flop_registry.get(func.overloadpacket):
            self.flops += count(*args, **kwargs, out_val=result)
        return result

    def work(self, results: Sequence[torch.Tensor | None]) -> Work:
        """The measured cost. Its scratch memory is the peak less the bytes of the `results`."""
        own = sum(self._size(each) for each in results if each is not None)
        return Work(max(0, self.peak - own), self.moved, self.flops, max(1, self.ops))


@dataclass
class Probe:
    """What one real run of an opaque call has shown, at the sizes in `symbols`. It holds no tensor.

    Sets of indices count the call's inputs first, and then its results.
    """

    symbols: Mapping[str, int]
    seed: int
    kept_bytes: Callable[[], int]  # What is still alive of the tensors that it made.
    outcome: Outcome
    structure: tuple[Any, ...]
    sizes: list[int]
    results: list[Result]
    dimensions: list[int]
    touched: set[int]
    written: set[int]
    saved: set[int] = field(default_factory=set)
    flat_bytes: int = 0
    work: tuple[Work, Work] = Work(), Work()
    random_ops: Collection[Any] = ()


def synthetic_tensor(proxy: Tensor, shape: Sequence[int], seed: int, scale: float = 1) -> torch.Tensor:
    """A synthetic tensor for an input whose real value is unknown.

    With the seed 0, floats are normally distributed and integers are zero. With another seed, floats are positive, and
    integers are zeros and ones, which are valid as indices. Booleans are all true with the seed 0, and otherwise
    random.
    """
    dtype, device = proxy.torch_dtype, proxy.torch_device
    tensor, generator = (
        torch.empty_permuted(shape, proxy.memory_order(), dtype=dtype, device=device),
        torch.Generator(device),
    )
    generator.manual_seed(seed)
    if dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1):
        return tensor.uniform_(0, scale, generator=generator) if seed else tensor.normal_(0, scale, generator=generator)
    if seed and not dtype.is_floating_point:
        return tensor.random_(2, generator=generator)
    return tensor.fill_(dtype is torch.bool)


def run_probe(
    call: Call,
    tensors: Sequence[torch.Tensor],
    numbers: Sequence[Any],
    symbols: Mapping[str, int],
    seed: int,
    foreign: Any,
) -> tuple[Probe, list[torch.Tensor]]:
    """Run the call's forward pass, and its backward pass if possible. Return the `Probe` and the result tensors.

    The call may write to `tensors`. `foreign` has the paths of the storages that it must leave alone, by id.
    """
    buffers = {
        x.input: tensors[x.input].clone()
        for x in call.places
        if x.input not in call.needs_gradient and tensors[x.input].numel() < 2**20
    }
    with _ProbeMeter(call.device, foreign) as meter:
        outcome, tape = call.run(tensors, numbers)
        if any(each.layout is not torch.strided or each.is_nested for each in outcome.tensors):
            raise TracefitError("it gives a sparse or nested tensor")
        call.results = [result_like(each, each.requires_grad) for each in outcome.tensors]
        call.given_back = range(len(tensors) + len(outcome.tensors))
        touched, written = (
            {at for at, x in enumerate(tensors) if storage_id(x) in own} for own in (meter.read, meter.written)
        )
        touched |= {at for at, x in enumerate(tensors) for y in outcome.tensors if storage_id(x) == storage_id(y)}
        results, flat = call.finish(outcome, tape, tensors)
    # Batch norms write to their statistics without saying so.
    written |= {
        at
        for at, old in buffers.items()
        if not torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (old, tensors[at])))
    }
    dimensions, forward = [each.dim() for each in results], meter.work([*results, flat])
    probe = Probe(
        symbols,
        seed,
        functools.partial(getattr, meter, "now"),
        outcome._replace(tensors=[]),
        outcome.structure(),
        outcome.sizes(),
        [*call.results],
        dimensions,
        touched,
        written - {*call.written},
    )
    probe.saved, probe.flat_bytes, probe.work = tape.read, len(flat), (forward, Work())
    _check_leaves(tape)
    if tape.edges() and not probe.written:
        incoming: Any = [
            torch.ones_like(x) if y.requires_grad else None for x, y in zip(results, call.results, strict=True)
        ]
        with _ProbeMeter(call.device, foreign) as meter:
            gradients = call.gradients(tape, flat, [*tensors, *results], incoming)
        probe.work = forward, meter.work(gradients)
        probe.touched |= {at for at, each in enumerate(gradients) if each is not None}
        if any(each is not None and each.layout is not torch.strided for each in gradients):
            raise TracefitError("it gives a sparse gradient")
    return probe, results


def _check_leaves(tape: Tape) -> None:
    pending, seen = [each.node for each in tape.edges()], set[Any]()
    for node in pending:
        if getattr(node, "variable", tape.anchor) is not tape.anchor:
            raise TracefitError("it uses a tensor that needs a gradient, and that is neither its own nor an argument")
        following = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= following
        pending += following
