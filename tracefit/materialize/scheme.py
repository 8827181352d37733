"""Initialising tensors whose construction was not recorded, by recording the model's own initialisation methods.

Those methods, such as `reset_parameters` and `_init_weights`, are called the model's scheme here.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import nn

from tracefit.errors import TracefitError, listing
from tracefit.integrations.peft import layers as peft
from tracefit.integrations.transformers import pretrained
from tracefit.materialize.record import recording
from tracefit.materialize.slots import Slot
from tracefit.state.walk import State

Scheme = Callable[[nn.Module], object]


def initialised_by_scheme(model: nn.Module, fresh: Sequence[Slot], blank: Sequence[Slot]) -> dict[Slot, torch.Tensor]:
    """For each slot, a recorded meta tensor that the model's initialisation methods have written in its place.

    The model stays as it is. The `fresh` slots have no record, and the `blank` ones have a record that only allocates
    them.
    """
    state = State({"self": model}, code=False)
    blanks = {id(tensor): _blank(tensor) for tensor in state.tensors}
    with state.restoring():
        state.substitute(lambda tensor: blanks.get(id(tensor), tensor))
        with recording([]), torch.no_grad():
            modules = _children_first(model, "", None, set())
            # As in construction: a layer's own values, then the model's, and then those of adapters added later.
            for name, module, _ in modules:
                _run(name, module, _reset)
            writes = {key: each._version for key, each in blanks.items()}
            for name, module, scheme in modules:
                if scheme is not None:
                    _run(name, module, scheme)
            peft.initialise_adapters(model)
        found = {slot: _now_in_place_of(slot, blanks) for slot in (*fresh, *blank)}
    if pretrained.find(model)[1] is None:  # On the meta device, transformers leaves out its own scheme.
        writes = {key: each._version for key, each in blanks.items()}
    _check_writes([slot for slot in fresh if slot.is_parameter], writes, peft.writes_by_construction(model))
    return found


def _check_writes(slots: Sequence[Slot], by_scheme: Mapping[int, int], by_peft: Mapping[int, Collection[int]]) -> None:
    """Raise if a tensor has had writes that the model's methods do not repeat, since those would be lost.

    A tensor's version counts the writes to it.
    """
    expected = {slot: by_peft.get(id(slot.tensor), range(1 + by_scheme[id(slot.tensor)])) for slot in slots}
    if lost := [slot.name for slot in slots if slot.tensor._version not in expected[slot]]:
        raise TracefitError(
            f"Something other than the model's reset_parameters and _init_weights has written to {listing(lost, 3)}, "
            "and the meta device has dropped that. Build, initialise and load the model inside "
            "`with tracefit.meta_init():`."
        )


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank


def _children_first(
    module: nn.Module, name: str, scheme: Scheme | None, seen: set[int]
) -> list[tuple[str, nn.Module, Scheme | None]]:
    """Each module in post-order, with its name and the `_init_weights(module)` of the nearest module that has one.

    That is the module itself or one of its ancestors.
    """
    seen.add(id(module))
    scheme = module._init_weights if _takes(module, "_init_weights", 1) else scheme  # type: ignore[assignment]
    found = []
    for child_name, child in module.named_children():
        if id(child) not in seen:
            found += _children_first(child, f"{name}.{child_name}".lstrip("."), scheme, seen)
    return [*found, (name, module, scheme)]


def _takes(module: nn.Module, method: str, count: int) -> bool:
    """Whether the module has this method, and it accepts `count` arguments.

    It looks at the class, because wrappers pass on the attributes of what they wrap.
    """
    if not callable(getattr(type(module), method, None)):
        return False
    try:
        inspect.signature(getattr(module, method)).bind(*range(count))
    except TypeError:
        return False
    return True


def _reset(module: nn.Module) -> None:
    for method in ("reset_parameters", "_reset_parameters", "_init_weights"):
        if _takes(module, method, 0):
            getattr(module, method)()
            return


def _run(name: str, module: nn.Module, scheme: Scheme) -> None:
    try:
        scheme(module)
    except Exception as error:
        raise TracefitError(
            f"The model's own initialisation fails for {name or type(module).__name__} ({error}). "
            "Build the model inside `with tracefit.meta_init():` instead."
        ) from error


def _now_in_place_of(slot: Slot, blanks: dict[int, torch.Tensor]) -> torch.Tensor:
    """The tensor that is now where the slot's was. A method may assign a new one instead of writing to the old."""
    values = (store.read().get(key) for store, key in slot.places)
    fitting = (each for each in values if isinstance(each, torch.Tensor) and each.shape == slot.tensor.shape)
    return next(fitting, blanks[id(slot.tensor)])
