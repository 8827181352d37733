"""Tracking the changes to a model from `meta_init` that its tensors do not show: loads, merges and new tokens.

On the meta device, `load_state_dict` even drops the values that it is given. So each such module has a `History`, with
hooks on its loads, until `Materialize` has built the model. No other module is affected.
"""

import copy
import functools
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from tracefit.compat.fake import is_plain
from tracefit.compat.functional import is_in_dispatch_mode, without_callers_hooks
from tracefit.integrations.peft import layers as peft
from tracefit.integrations.transformers import pretrained

_HISTORY, _RESIZE = "_tracefit_history", "resize_token_embeddings"
watched: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class Loaded(NamedTuple):
    """The record of one `load_state_dict` into a `tensor`.

    If `tensor` is None, the load applies to whichever tensor the module has under that name. `value` keeps the loaded
    value where a meta tensor would drop it.
    """

    tensor: torch.Tensor | None
    version: int
    value: torch.Tensor | None
    is_from_meta: bool
    is_recorded: bool  # Whether `meta_init` has recorded the load.
    constructing: "weakref.WeakSet[nn.Module]"  # The modules whose constructors have made the load.


class History:
    """One module's loads, adapter merges and vocabulary resizes. A copy of the module has them too."""

    def __init__(self, module: nn.Module) -> None:
        self._module: Any = weakref.ref(module)
        self.loads: dict[str, Loaded] = {}
        self.resizes: list[tuple[torch.Tensor, torch.Tensor]] = []  # Each with a meta tensor for what it was before.
        self.is_merged = self.was_pickled = False
        self._loading: tuple[Any, str] | None = None
        watched.add(module)

    def __getstate__(self) -> tuple[Any, ...]:
        loads = {name: (tensor, each.value, each.is_from_meta, each.is_recorded) for name, tensor, each in self.valid()}
        return self._module(), loads, self.resizes, self.is_merged

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        History.__init__(self, state[0])
        loads, self.resizes, self.is_merged = state[1:]
        self.was_pickled = True
        for name, (tensor, value, is_from_meta, is_recorded) in loads.items():
            self.loads[name] = Loaded(tensor, _version(tensor), value, is_from_meta, is_recorded, weakref.WeakSet())

    def __deepcopy__(self, memo: dict[int, Any]) -> "History":
        """The copy shares the loaded values, which nothing writes to."""
        memo.update((id(each.value), each.value) for each in self.loads.values())
        twin = memo[id(self)] = History.__new__(History)
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin.was_pickled = self.was_pickled
        return twin

    def valid(self) -> Iterator[tuple[str, torch.Tensor, Loaded]]:
        """The name, tensor and record of each load whose tensor the module still has.

        If the tensor has been written to since the load, the record's `value` is None.
        """
        own = tensors_of(self._module())
        for name, each in self.loads.items():
            if name in own and (each.tensor is None or each.tensor is own[name]):
                has_changed = each.tensor is not None and _version(each.tensor) != each.version
                yield name, own[name], each._replace(value=None) if has_changed else each

    def before_load(self, state_dict: Any, prefix: str, *_: Any) -> None:
        """The `load_state_dict` pre-hook, which remembers the state dict and starts a history for each child."""
        self._loading = state_dict, prefix
        for child in getattr(self._module(), "children", tuple)():  # An adapter's may be built outside `meta_init`.
            watch(child)

    def after_load(self, module: nn.Module, _: Any) -> None:
        """The `load_state_dict` post-hook, which records a load for each tensor that had a matching entry."""
        loading, self._loading, callers = self._loading, None, list[FrameType]()
        if loading is None or module is not self._module():  # A shallow copy shares the hooks.
            return
        state_dict, prefix = loading
        for name, tensor in tensors_of(module).items():
            value = state_dict.get(prefix + name)
            if is_plain(value) and not nn.parameter.is_lazy(tensor) and value.shape == tensor.shape:
                callers = callers or [frame for frame, _ in traceback.walk_stack(None)]
                self.loads[name] = _loaded(tensor, value, callers)

    def resize(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model's `resize_token_embeddings`, and record what the resized tensors were before."""
        model = self._module()
        before, first = pretrained.vocabulary_of(model), {id(new): old for new, old in self.resizes}
        with without_callers_hooks():
            olds = [first.get(id(x), x.detach() if x.is_meta else torch.empty_like(x, device="meta")) for x in before]
        loads = {id(tensor): each for tensor, each in loaded_into(model)}
        if any(each.is_meta for each in before) and not is_in_dispatch_mode():  # Nothing knows the values yet.
            args, kwargs = args[:2], kwargs | {"mean_resizing": False}
        result = getattr(type(model), _RESIZE)(model, *args, **kwargs)
        if len(olds) == len(after := pretrained.vocabulary_of(model)):
            self.resizes = [*zip(after, olds, strict=True)]
            pairs = zip(before, after, olds, strict=True)
            grown = {id(new): loads[id(x)] for x, new, old in pairs if id(x) in loads and new.shape != old.shape}
            for module, (name, tensor) in ((x, item) for x in model.modules() for item in tensors_of(x).items()):
                if id(tensor) in grown:
                    watch(module).loads[name] = grown[id(tensor)]._replace(
                        tensor=tensor, version=_version(tensor), value=None
                    )
        return result


def watch(module: nn.Module) -> History:
    """Return the module's history. If it has none, start one and install its hooks."""
    if (history := vars(module).get(_HISTORY)) is None:
        history = vars(module)[_HISTORY] = History(module)
        for table, hook in zip(_hooks_of(module), (history.before_load, history.after_load), strict=True):
            table[_HISTORY] = hook
        if hasattr(type(module), _RESIZE):
            vars(module)[_RESIZE] = functools.partial(History.resize, history)
    return history


def forget(model: nn.Module) -> None:
    """Remove the histories and their hooks from a model that has got its real tensors."""
    for module, _ in [*_histories(model)]:
        watched.discard(module)
        for table in (vars(module), *_hooks_of(module)):
            table.pop(_HISTORY, None)
        vars(module).pop(_RESIZE, None)


def _hooks_of(module: nn.Module) -> tuple[dict[Any, Any], dict[Any, Any]]:
    return module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """The module's own parameters and buffers by name, without those of its children."""
    return {name: each for name, each in (module._parameters | module._buffers).items() if each is not None}


def note_use_of_data(caller: FrameType) -> None:
    """Record a merge or an unmerge if `caller`, which accesses a tensor's `.data`, is peft's code for one.

    peft merges an adapter into a weight, and takes it out again, through the weight's `.data`.
    """
    if merge := peft.merge_in(caller):
        layer, is_merged = merge
        watch(layer).is_merged = is_merged


def loaded_into(model: nn.Module) -> Iterator[tuple[torch.Tensor, Loaded]]:
    """Each tensor that `load_state_dict` has set, with the record of that load."""
    return ((tensor, each) for _, history in _histories(model) for _, tensor, each in history.valid())


def merged_into(model: nn.Module) -> set[int]:
    """The ids of the weights that an adapter has been merged into, and not taken out again."""
    layers = [*peft.merged_layers(model), *(module for module, history in _histories(model) if history.is_merged)]
    return {id(tensor) for each in layers for tensor in tensors_of(each).values()}


def resized_in(model: nn.Module) -> dict[int, torch.Tensor]:
    """For the id of each tensor that `resize_token_embeddings` has resized, a meta tensor for what it was before."""
    return {id(new): old for _, each in _histories(model) for new, old in each.resizes if new.shape != old.shape}


def with_lost_records(model: nn.Module) -> set[int]:
    """The ids of the parameters that have been through a pickle, which does not hold what `meta_init` recorded."""
    return {id(x) for module, each in _histories(model) if each.was_pickled for x in module.parameters(recurse=False)}


def _histories(model: nn.Module) -> Iterator[tuple[nn.Module, History]]:
    return ((x, history) for x in model.modules() if isinstance(history := vars(x).get(_HISTORY), History))


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _loaded(tensor: torch.Tensor, value: torch.Tensor, callers: list[FrameType]) -> Loaded:
    is_by_peft = any(each.f_code.co_name == "set_peft_model_state_dict" for each in callers)
    owners = (x.f_locals.get("self") for x in callers if x.f_code.co_name == "__init__" and not is_by_peft)
    constructing = weakref.WeakSet(each for each in owners if isinstance(each, nn.Module))
    # peft moves an adapter that it has assigned to its base layer's device, and so may drop its values.
    may_move = is_by_peft and type(tensor) is nn.Parameter and tensor.device == value.device and not value.is_meta
    with without_callers_hooks():
        is_dropped = tensor.is_meta and not value.is_meta
        is_assigned = may_move and tensor.is_set_to(value)
        kept = value.detach().clone() if is_dropped else value.detach() if is_assigned else None
    target = None if is_assigned else tensor
    return Loaded(target, _version(tensor), kept, value.is_meta, is_in_dispatch_mode(), constructing)
