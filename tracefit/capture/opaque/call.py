"""What an opaque op does as the trace runs: rebuild the call around its tensors, run it, and take its results apart."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from tracefit.capture import precision
from tracefit.capture.opaque.packing import OutcomePacker, Packed, stores_of
from tracefit.capture.opaque.snapshot import PythonSnapshot
from tracefit.capture.opaque.tape import Gradients, Tape
from tracefit.compat import functional
from tracefit.compat.calls import bypassing_routes
from tracefit.compat.fake import storage_id
from tracefit.errors import RecaptureNeeded, TracefitError
from tracefit.executors.opaque import Opaque
from tracefit.state.signature import memory_order
from tracefit.state.stores import Absent, Contents, Elements, Store, changes_between
from tracefit.state.walk import map_tensors
from tracefit.trees import leaves_in


class Place(NamedTuple):
    """The store and the key at which the op's input number `input` is put while the call runs."""

    store: Store
    key: Any
    input: int


class Watch(NamedTuple):
    """A store of the model's that the call may write to. The trace follows writes to the `names`, or to all keys."""

    store: Store
    names: Collection[Any] | None


class Result(NamedTuple):
    """The metadata that the trace declares for one tensor result of an opaque call."""

    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...]  # The order of its dimensions in memory.
    requires_grad: bool


class Outcome(NamedTuple):
    """What one run of an opaque call has returned and written.

    `packed` has the result and then the written values. `keys` gives the number of the store, and the key, for each.
    """

    packed: Packed
    keys: tuple[tuple[int, Any], ...]
    tensors: list[torch.Tensor]
    numbers: list[int]
    own_writes: tuple[tuple[int, Any], ...]  # The writes that the trace does not follow.

    def sizes(self) -> list[int]:
        """The sizes of all its tensors, followed by its ints, as one flat list."""
        return [*(size for each in self.tensors for size in each.shape), *self.numbers]

    def structure(self) -> tuple[Any, ...]:
        """What must be equal in every run: the Python values, the written keys, and the kinds of the tensors."""
        return self.packed.key(), self.keys, [(x.dtype, x.device, x.dim(), x.layout) for x in self.tensors]


@dataclass(eq=False)
class Call(Opaque):
    """One opaque call of a trace: how to run it, and what its probes have shown.

    `packed` has the function, its arguments, and what the traced code has stored on the model before the call. A second
    pickle in it has the holders, which are the argument objects that the call may mutate.

    Collections of indices count the op's input tensors first, and then its results.
    """

    name: str
    title: str
    packed: Packed
    places: Sequence[Place]
    kept: Mapping[int, Any]  # The objects that are the model's own, by their ids.
    device: torch.device
    needs_gradient: Collection[int]
    settings: Callable[[], contextlib.AbstractContextManager[Any]]
    watches: Mapping[int, Watch]  # The stores of its arguments count down from -1.
    written: Sequence[int] = ()  # The inputs that it writes to. Their new values are the last results.
    given_back: Collection[int] = ()  # The tensors that the backward op is given.
    differentiated: Sequence[int] = ()
    structure: tuple[Any, ...] = ()
    results: Sequence[Result] = field(default_factory=list)
    written_later: Collection[int] = ()  # The tensors that the traced code writes to after the call.
    buffers: Collection[int] = ()
    is_seen: Callable[[tuple[int, Any]], bool] = lambda write: False  # Whether traced code sees a write.
    site: Any = None
    is_guessed: bool = False  # Its sizes may be right only by chance.
    may_repeat: bool = False  # Its trace can be given up midway.
    failure: str | None = None  # How a run has differed from the probes.

    def signature(self, is_whole: bool) -> object:
        return self.title, self.packed.key() if is_whole else None, self.written, self.given_back, self.differentiated

    def run(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> tuple[Outcome, Tape]:
        """Run the function eagerly on these inputs, and return its outcome and its autograd tape."""
        tape = Tape(self.title)
        entered = tape.entered({at: tensors[at] for at in self.needs_gradient})
        inputs = [entered[at] if at in entered else each.detach() for at, each in enumerate(tensors)]
        with torch.enable_grad():
            inputs = [each.clone() if at in self.written else each for at, each in enumerate(inputs)]
        with bypassing_routes(), contextlib.ExitStack() as undo:
            numbered = self._place(dict(enumerate(inputs)), undo)
            unpacker = self.packed.opened(inputs, numbers)
            (function, args, kwargs, presets), holders = unpacker.load(), unpacker.load()
            for store, changes in presets:
                _write(store, changes, undo)
            stores = (store for each in holders for store in stores_of(each))
            watches = {**self.watches, **{-at: Watch(store, None) for at, store in enumerate(stores, 1)}}
            before, storages = {at: each.store.read() for at, each in watches.items()}, [*map(storage_id, inputs)]
            with self.settings(), tape.recording({x: at for x, at in numbered.items() if at not in self.written}):
                result = function(*args, **kwargs)
            if storages != [*map(storage_id, inputs)]:
                raise TracefitError(f"{self.title} assigns to a tensor's `.data`, where `.data.copy_(...)` would work")
            followed, own = _writes(watches, before)
            packer = OutcomePacker(lambda value: id(value) in self.kept, holders)
            packer.dump((result, [*followed.values()], [inputs[at] for at in self.written]))
            for at, key in (each for each in followed if each[0] >= 0):
                watches[at].store.write({key: before[at].get(key, Absent.KEY)})
        placed = {each.input for each in self.places}
        activations = {each for at, each in enumerate(storages) if at not in placed}
        for (at, key), value in own.items():  # A later op may write over an input.
            watches[at].store.write(
                {key: map_tensors(lambda x: x.clone() if storage_id(x) in activations else x, value)}
            )
        return Outcome(packer.packed(), tuple(followed), packer.tensors, packer.numbers, tuple(own)), tape

    def python_snapshot(self) -> PythonSnapshot:
        """Take a snapshot of the Python state that the call may write to, so that it can be recomputed."""
        return PythonSnapshot([each.store for each in self.watches.values()])

    def forward(
        self, python_snapshot: PythonSnapshot, tensors: Sequence[Any], numbers: Sequence[Any], sizes: Sequence[Any]
    ) -> Any:
        """Run the forward op, and check it against the probes. Return its tensors, ints, and any tape and flat tensor.

        `sizes` are those that the trace expects, with None for any. A write to a buffer that no probe saw is made in
        place, and is not repeated when the call is recomputed.
        """
        if python_snapshot.is_past:
            tensors = [x.clone() if at in self.buffers else x for at, x in enumerate(tensors)]
        others = [each for at, each in enumerate(tensors) if at not in self.buffers]
        versions = _versions(others)
        with python_snapshot.running():
            outcome, tape = self.run(tensors, numbers)
            if _versions(others) != versions:
                raise self._unexpected("writes to an input that it left alone in its probes", may_repeat=False)
            if what := self._mismatch_in(outcome, tensors, sizes):
                python_snapshot.put_back()
                raise self._unexpected(what, may_repeat=not python_snapshot.is_past)
        results, flat = self.finish(outcome, tape, tensors)
        return *results, *outcome.numbers, *((tape, flat) if self.differentiated else ())

    def _mismatch_in(self, outcome: Outcome, tensors: Sequence[torch.Tensor], sizes: Sequence[Any]) -> str | None:
        if outcome.structure() != self.structure:
            return "returns or stores other Python values than in its probes"
        if seen := [key for at, key in outcome.own_writes if self.is_seen((id(self.watches[at].store.target), key))]:
            return f"stores {seen[0]!r}, which the code around it uses, and did not in its probes"
        if any(expected not in (None, size) for expected, size in zip(sizes, outcome.sizes(), strict=True)):
            return f"gives the sizes {outcome.sizes()} in the place of {[*sizes]}"
        if any(x.requires_grad and not y.requires_grad for x, y in zip(outcome.tensors, self.results, strict=True)):
            return "gives a result that needs a gradient, and did not in its probes"
        storages = [*map(storage_id, (*tensors, *outcome.tensors))]
        shared = (storages[at] for at in self.written_later if storages.count(storages[at]) > 1)
        if any(each in storages[len(tensors) :] for each in shared):
            return "returns memory that it shares with a tensor to which the model then writes"
        return None

    def _unexpected(self, what: str, may_repeat: bool = True) -> TracefitError:
        self.failure = f"{self.title} cannot run eagerly inside a trace, since in one call it {what}."
        if may_repeat and self.may_repeat:
            return RecaptureNeeded(self.failure)
        return TracefitError(f"{self.failure} Call the model again, and tracefit will try the module around it.")

    def finish(self, outcome: Outcome, tape: Tape, tensors: Sequence[torch.Tensor]) -> tuple[Any, torch.Tensor]:
        """Close the tape. Return the results, laid out as the trace declares, and the flat tensor of saved values."""
        taken, count = set(map(storage_id, tensors)), len(tensors)
        results = [_own(x.detach(), y.order, taken) for x, y in zip(outcome.tensors, self.results, strict=True)]
        given = {at: [*tensors, *results][at] for at in self.given_back}
        return results, tape.close(outcome.tensors, given, count, self.device)

    def gradients(self, tape: Tape, flat: torch.Tensor, given: Sequence[Any], incoming: Gradients) -> Gradients:
        """Run the tape's backward pass, and return the inputs' gradients.

        The weights are put in place first, since activation checkpointing inside the call runs its code again.
        """
        tensors = dict(zip(self.given_back, given, strict=True))
        placed = {x.input: tensors[x.input] for x in self.places if x.input in tensors}
        entered = tape.entered({at: each for at, each in placed.items() if at in self.needs_gradient})
        with bypassing_routes(), contextlib.ExitStack() as undo, torch.no_grad():
            self._place({at: entered[at] if at in entered else x.detach() for at, x in placed.items()}, undo)
            return tape.backward(flat, tensors, incoming, 1 + max(self.needs_gradient))

    def backward(
        self, tape: Tape, flat: torch.Tensor, given: Sequence[Any], incoming: Gradients, likes: Sequence[Any]
    ) -> tuple[Any, ...]:
        """Run the backward op, and return a gradient for each differentiated input.

        Zeros replace the gradients that eager leaves out, and one more result, the last, has their positions.
        """
        found = self.gradients(tape, flat, given, incoming)
        if any(each is not None and at not in self.differentiated for at, each in enumerate(found)):
            raise self._unexpected("uses a tensor that it left alone when it was captured", may_repeat=False)
        taken = {storage_id(each) for each in (flat, *given, *incoming) if each is not None}
        results = []
        for at, (shape, dtype, device) in zip(self.differentiated, likes, strict=True):
            gradient = found[at]
            zeros = torch.zeros(shape, dtype=dtype, device=device) if gradient is None else None
            results.append(zeros if gradient is None else _own(gradient.to_dense(), range(len(shape)), taken))
        return *results, frozenset(index for index, at in enumerate(self.differentiated) if found[at] is None)

    def _place(self, inputs: Mapping[int, torch.Tensor], undo: contextlib.ExitStack) -> dict[int, int]:
        """Put the inputs into the model's stores. Return the index of each tensor that the call will see, by its id."""
        numbered = {id(each): at for at, each in inputs.items()}
        for store, key, at in self.places:
            if (tensor := inputs.get(at)) is None:
                continue
            current = store.read().get(key)
            is_plain = isinstance(current, torch.Tensor) and not (tensor.requires_grad or current.requires_grad)
            if is_plain and _is_same_memory(current, tensor):  # It keeps its class, and what hangs on it.
                numbered[id(current)] = at
                continue
            if isinstance(current, nn.Parameter):
                vars(tensor).update(vars(current))
                functional.pose_as_parameter(tensor)
            _write(store, {key: tensor}, undo)
        return numbered


def settings_now(param_dtype: torch.dtype | None) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Return a context manager factory that restores the current grad mode and autocast, and matches `param_dtype`.

    Traced ops have these settings built in, but an opaque call needs them as it runs.
    """
    has_grad = torch.is_grad_enabled()
    autocast = {x: torch.get_autocast_dtype(x) for x in ("cpu", "cuda") if torch.is_autocast_enabled(x)}

    @contextlib.contextmanager
    def settings() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(has_grad))
            stack.enter_context(precision.matching_weights(param_dtype))
            for device, dtype in autocast.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield

    return settings


def result_like(tensor: torch.Tensor, requires_grad: bool) -> Result:
    """The `Result` that describes this tensor. One with gaps is described as contiguous."""
    return Result(tensor.dtype, tensor.device, memory_order(tensor) or tuple(range(tensor.dim())), requires_grad)


def _writes(watches: Mapping[int, Watch], before: Mapping[int, Contents]) -> tuple[Contents, Contents]:
    """Return the writes that the trace follows, and the other writes. Each is keyed by a store's number and a key."""
    followed: Contents = {}
    own: Contents = {}
    for at, (store, names) in watches.items():
        changes = changes_between(before[at], store.read())
        has_history = any(each.grad_fn is not None for each in leaves_in(torch.Tensor, [*changes.values()]))
        is_whole = names is None or (isinstance(store, Elements) and (has_history or bool(names)))
        for key, value in changes.items():
            is_followed = is_whole or key in (names or ()) or getattr(value, "grad_fn", None) is not None
            is_followed |= isinstance(value, tuple) and has_history
            (followed if is_followed else own)[at, key] = value
    return followed, own


def _write(store: Store, changes: Contents, undo: contextlib.ExitStack) -> None:
    old = store.read()
    undo.callback(store.write, {key: old.get(key, Absent.KEY) for key in changes})
    store.write(changes)


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [each._version for each in tensors if not each.is_inference()]


def _is_same_memory(one: Any, other: torch.Tensor) -> bool:
    layouts = ((x.dtype, x.device, x.shape, x.stride()) for x in (one, other))
    return type(one).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and (
        len({*layouts}) == 1 and one.data_ptr() == other.data_ptr()
    )


def _own(tensor: torch.Tensor, order: Sequence[int], taken: set[int]) -> torch.Tensor:
    """The tensor, or a copy, with an unshared storage of exactly its size and with its dimensions in this `order`."""
    is_alone = storage_id(tensor) not in taken and tensor.untyped_storage().nbytes() == tensor.nbytes
    if not (is_alone and tensor.permute([*order]).is_contiguous()):
        tensor = torch.empty_permuted(tensor.shape, [*order], dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    taken.add(storage_id(tensor))
    return tensor
