"""Lending a sharded or quantized model its whole weights, so that another library's code can save it."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from tracefit.executors.quantized.formats import as_weight, packing_of
from tracefit.materialize.state_dict import check_not_interrupted, joined, steps_taken, whole
from tracefit.mesh.claims import Claim
from tracefit.mesh.layout import Layout
from tracefit.patching import replaced

T = TypeVar("T")


def has_own_format(model: nn.Module) -> bool:
    """Whether any parameter is a shard or is packed, so that other libraries cannot save it."""
    return any(isinstance(each, DTensor) or packing_of(each) for each in model.parameters())


@contextlib.contextmanager
def gathered(
    model: nn.Module, call: str, everywhere: bool = False, unpacks: bool = True, only: Collection[int] | None = None
) -> Iterator[None]:
    """In this block the model has whole CPU parameters on the first rank, or `everywhere`. Every rank must enter it.

    The other ranks have meta tensors, and so do all for parameters whose ids are not in `only`. `call` names the user's
    call in errors. Writes to the parameters are lost.
    """
    layout, wholes = Layout.of(model), dict[int, nn.Parameter]()
    own = [x for x in model.parameters() if isinstance(x, DTensor) or (unpacks and packing_of(x))]
    with layout.ranks.together(f"Every rank must call {call}.") as vote:
        check_not_interrupted(model)
        vote.claim = Claim([f"a call of {call}", steps_taken(layout)])
    with layout.ranks.signals_held(), layout.ranks.or_closing():
        for each in own:
            is_wanted = only is None or id(each) in only
            value = (
                (whole(each, layout) if unpacks else joined(each, layout).to("cpu", copy=True)) if is_wanted else None
            )
            if value is None or not (everywhere or layout.is_first):
                like = as_weight(each) if unpacks else each
                value = torch.empty(like.shape, dtype=like.dtype, device="meta")
            wholes[id(each)] = nn.Parameter(value, each.requires_grad)
            vars(wholes[id(each)]).update({"packing": packing_of(each)} if packing_of(each) and not unpacks else {})
    places = [(x._parameters, name, own) for x in model.modules() for name, own in x._parameters.items()]
    try:
        for parameters, name, parameter in places:
            parameters[name] = wholes.get(id(parameter), parameter)
        yield
    finally:
        for parameters, name, parameter in places:
            parameters[name] = parameter


def alone() -> contextlib.AbstractContextManager[Any]:
    """A context for a library's code that one rank runs for all. transformers would end its save with a barrier."""
    return replaced(dist, "barrier", lambda *_, **__: None)


def by_first_rank(model: nn.Module, call: str, save: Callable[[], T], only: Collection[int] | None = None) -> T:
    """Run `save` on the first rank while the model is `gathered`, and return its result or raise on every rank."""
    layout, result = Layout.of(model), None
    with gathered(model, call, only=only), layout.ranks.together(), alone():
        result = save() if layout.is_first else None
    return layout.ranks.from_first(result)  # type: ignore[return-value]
