"""Packing an opaque call's arguments, and the model's objects as they are at that call, for probes and later runs."""

import contextlib
import contextvars
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from tracefit.capture.inputs import FakeInput
from tracefit.capture.opaque.call import Call, Place, Watch, settings_now
from tracefit.capture.opaque.packing import CallPacker
from tracefit.compat import fake, functional
from tracefit.errors import TracefitError
from tracefit.state.kinds import holds_state
from tracefit.state.signature import is_traceable
from tracefit.state.stores import Contents, Store, changes_between
from tracefit.state.walk import State, map_tensors
from tracefit.state.watch.attributes import AttributeUse

T = TypeVar("T")
_TABLES = frozenset(vars(nn.Module()))
Write = tuple[int, Any]  # The id of a store's target, and a key.


class CallArguments:
    """Packs the opaque calls of one capture, and sets the model up for their probes.

    The model's own objects are kept by reference. The arguments, and what the traced call has made so far, are copied.

    Create it once the fake tensors are in place. `run_outside` runs a function outside the capture's modes and patches.
    """

    def __init__(
        self,
        roots: dict[str, Any],
        state: State,
        fake_inputs: Sequence[FakeInput],
        run_outside: Callable[[Callable[[], T]], T],
        use: AttributeUse,
        followed: set[Write],
        param_dtype: torch.dtype | None,
    ) -> None:
        self.run_outside: Callable[[Callable[[], Any]], Any] = run_outside
        self.unwatched, self.objects = use.paused, state.objects
        self._state, self._use, self._followed, self._dtype = state, use, followed, param_dtype
        self.installed = [store.read() for store in state.stores]
        self._fake_inputs = {id(each.visible): each for each in fake_inputs}
        self._context = dict(contextvars.copy_context())
        self._given = State({"args": roots["args"], "kwargs": roots["kwargs"]}, code=False).position
        self._model = roots["self"]
        self.own_writes: set[Write] = set()
        self.pinned: dict[int, Any] = {}  # The objects that a call's op refers to.

    def as_found(self, module: nn.Module) -> Mapping[str, Any]:
        """The module's attributes as they were at the start of the capture."""
        if not hasattr(self, "_attributes"):
            self._attributes = {id(x.target): y for x, y in zip(self._state.stores, self._state.contents, strict=True)}
        return self._attributes.get(id(vars(module)), {})

    def real_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The real tensor of a fake input that has not been written to, or None for any other tensor."""
        each = self._fake_inputs.get(id(tensor))
        return each.real if each is not None and not each.is_changed() else None

    def _kept(self) -> dict[int, Any]:
        own = State({"self": self._model}, code=False).position if self._given else {}
        return {
            id(x): x for x in self._state.objects if (id(x) in own or id(x) not in self._given) and not _is_tensor(x)
        }

    def _stores(self, kept: Mapping[int, Any]) -> Iterator[tuple[int, Store, Contents]]:
        """For each store of a kept object, yield its position, itself, and its contents when the model's code began."""
        self.installed += self._state.contents[len(self.installed) :]
        pairs = enumerate(zip(self._state.stores, self.installed, strict=True))
        return ((at, store, contents) for at, (store, contents) in pairs if id(store.target) in kept)

    def call(self, name: str, title: str, function: Any, args: Any, kwargs: Any) -> tuple[Call, Any, Any, Any]:
        """Pack a call. Return the `Call`, its tensors, its symbolic numbers, and the arguments that it may mutate."""
        if any(self._context.get(x, ...) is not y for x, y in contextvars.copy_context().items() if y is not None):
            raise TracefitError("a ContextVar is set around it")
        settings = settings_now(self._dtype)
        with self.unwatched():
            if not hasattr(self, "kept"):
                self.kept = self._kept()
            packer = CallPacker(lambda x: id(x) in self.kept, _holds_state)
            places, presets = self._surroundings(function, (args, kwargs), packer)
            try:
                packer.dump((function, args, kwargs, presets))
                packer.dump(holders := tuple(packer.holders.values()))
            except (TypeError, AttributeError, pickle.PicklingError) as error:
                raise TracefitError(f"its arguments cannot be rebuilt for each call ({error})") from None
            tensors, packed = packer.tensors, packer.packed()
        followed: dict[int, set[Any]] = {}
        for target, key in self._followed:
            followed.setdefault(target, set()).add(key)
        watches = {at: Watch(store, followed.get(id(store.target), ())) for at, store, _ in self._stores(self.kept)}
        devices = [each.device for each in tensors]
        device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
        needs_gradient = [at for at, each in enumerate(tensors) if each.requires_grad and torch.is_grad_enabled()]
        self.pinned |= {id(x): x for _, x in packed.references if id(x) in self.kept and _holds_state(x)}
        self.pinned |= {id(each.store.target): each.store.target for each in places}
        call = Call(name, title, packed, places, self.kept, device, needs_gradient, settings, watches)
        return call, tensors, packer.numbers, holders

    def _surroundings(self, function: Any, given: Any, packer: CallPacker) -> tuple[list[Place], list[Any]]:
        """Return where the model holds the call's tensors, and what the traced code has stored within its reach.

        Those tensors are a module's own, and any other that needs a gradient or has been written to.
        """
        modules = [*function.modules()] if isinstance(function, nn.Module) else []
        own = {id(x) for each in modules for x in (*each._parameters.values(), *each._buffers.values())}
        places, others, presets = [], [], []
        for at, store, before in self._stores(self.kept):
            now = store.read()
            presets += [(store, changes)] if (changes := changes_between(before, now)) else []
            for key, value in now.items():
                if id(value) in own and functional.is_wrapped(value):
                    places.append(Place(store, key, packer.index_of(value)))
                elif (each := self._fake_inputs.get(id(value))) and not isinstance(each.real, nn.Parameter):
                    others += [(at, store, key, value)] if value.requires_grad or each.is_changed() else []
        if presets or others:
            reach = State({"function": function, "given": given}).position
            presets = [(store, changes) for store, changes in presets if id(store.target) in reach]
            for at, store, key, value in (each for each in others if id(each[1].target) in reach):
                places.append(Place(store, key, packer.index_of(value)))
                self._use.read.update(
                    re.findall(r"\w+", f"{self._state.store_paths[at]}.{key}")
                )  # Guards must find it.
        return places, presets

    def within_reach(self, function: Any) -> set[int]:
        """The positions of the stores that a module may write to on a path that no probe took, except hook tables."""
        if not isinstance(function, nn.Module):
            return set()
        with self.unwatched():
            reach, modules = State({"function": function}).position, [vars(each) for each in function.modules()]
        tables = {id(x) for own in modules for name, x in own.items() if name in _TABLES and name != "_buffers"}
        return {
            at
            for at, store, _ in self._stores(self.kept)
            if id(store.target) in reach and id(store.target) not in tables
        }

    @contextlib.contextmanager
    def for_probe(self, call: Call) -> Iterator[dict[int, str]]:
        """In this block, the model is as it is between calls. Yield the paths of its real tensors, by storage id.

        Parameters that are not the call's stay fake tensors, on which it would fail, and so do other modules' buffers.
        """
        stores, placed = self._state.stores, {(id(each.store.target), each.key) for each in call.places}
        now, buffers = [store.read() for store in stores], set(map(id, self._model.buffers()))
        hidden = {id(x.real): x.visible for x in self._fake_inputs.values()}
        hidden = {key: x for key, x in hidden.items() if id(x) in buffers or isinstance(x, nn.Parameter)}
        for at, store, _ in self._stores(self.kept):
            wanted = {
                key: value if (id(store.target), key) in placed else map_tensors(lambda x: hidden.get(id(x), x), value)
                for key, value in self._state.contents[at].items()
            }
            if changes := changes_between(now[at], wanted):
                store.write(changes)
        pairs = zip(self._state.tensors, self._state.tensor_paths, strict=True)
        reals = [(x, x.data, path) for x, path in pairs if is_traceable(x) and not fake.is_wrapper(x) and x.numel()]
        try:
            yield {fake.storage_id(x): path for x, _, path in reals}
        finally:
            for store, contents in zip(stores, now, strict=False):
                if changes := changes_between(store.read(), contents):
                    store.write(changes)
            for tensor, data, _ in reals:
                if fake.storage_id(tensor) != fake.storage_id(data):
                    tensor.data = data

    def note(self, call: Call, function: Any, use: AttributeUse, own_writes: Sequence[tuple[int, Any]]) -> None:
        """Record the probes' writes, and guard the module settings that they read, which may affect the results."""
        self.own_writes.update((id(call.watches[at].store.target), key) for at, key in own_writes)
        self.pinned |= {id(each.store.target): each.store.target for each in call.watches.values()}
        modules = [*function.modules()] if isinstance(function, nn.Module) else []
        with self.unwatched():
            held = [self.as_found(each) for each in modules]
        for name in use.read - {key for _, key in own_writes}:
            is_setting = all(isinstance(each.get(name), int | str | None) for each in held)
            if name.endswith("_hooks") or (is_setting and any(name in each for each in held)):
                self._use.read.add(name)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _holds_state(value: Any) -> bool:
    cls: Any = type(value)
    return holds_state(cls)
