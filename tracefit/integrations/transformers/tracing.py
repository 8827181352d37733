"""What capture must know about transformers: its caches, its custom operators, and the attention path that it takes.

While it is traced, transformers does not look at a mask's values, and so passes attention a dense mask where eager mode
passes `is_causal`. That costs memory and time, and on CUDA it rules out flash attention. The wrappers here inspect the
values instead: a mask that hides nothing, or positions that pack no sequences, become a guard on the trace. Any other
batch gets the dense mask, in a trace that is correct for all values, and `Fit` then leaves that mask out.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from tracefit.patching import replaced

Assume = Callable[[torch.Tensor, Callable[[], bool]], bool]

_KERNELS = "transformers.integrations.hub_kernels"

# Its matmuls for experts, and their sharding rules.
GROUPED_FORWARD, GROUPED_BACKWARD = "transformers::grouped_mm_fallback", "transformers::grouped_mm_fallback_backward"
MATMUL_FORMULAS = {GROUPED_FORWARD: "mk,_kn,e->mn", GROUPED_BACKWARD: "mk,_kn,e,mn->mk,_kn"}


def cached_tensors(objects: Iterable[object]) -> list[torch.Tensor]:
    """Return the keys and values of the dynamic cache layers among `objects`. They grow along dimension -2."""
    layer = getattr(sys.modules.get("transformers.cache_utils"), "DynamicLayer", ())
    tensors = (tensor for each in objects if isinstance(each, layer) for tensor in (each.keys, each.values))
    return [each for each in tensors if isinstance(each, torch.Tensor) and each.dim() > 2]


def _without_full_mask(original: Callable[..., bool], assume: Assume) -> Callable[..., bool]:
    @functools.wraps(original)
    def can_ignore(padding_mask: torch.Tensor | None, *args: Any, **kwargs: Any) -> bool:
        if padding_mask is None:
            return original(None, *args, **kwargs)
        return assume(padding_mask.all(), lambda: original(None, *args, **kwargs))

    return can_ignore


def _without_single_sequence(original: Callable[..., Any], assume: Assume) -> Callable[..., Any]:
    @functools.wraps(original)
    def find(*args: Any, **kwargs: Any) -> torch.Tensor | None:
        indices = original(*args, **kwargs)
        return None if indices is None or assume((indices == 0).all(), lambda: True) else indices

    return find


_WRAPPERS = {
    "_ignore_causal_mask_sdpa": _without_full_mask,
    "_ignore_bidirectional_mask_sdpa": _without_full_mask,
    "find_packed_sequence_indices": _without_single_sequence,
}


@contextlib.contextmanager
def eager_attention_masks(assume: Assume) -> Iterator[None]:
    """In this block, let transformers drop an attention mask while it is traced, wherever it would in eager mode.

    `assume(condition, useful)` must return true, and guard the trace, if `condition` holds in this call and `useful()`
    is true.
    """
    masking = sys.modules.get("transformers.masking_utils")
    with contextlib.ExitStack() as stack:
        for name, wrapper in _WRAPPERS.items():
            if hasattr(masking, name):
                stack.enter_context(replaced(masking, name, wrapper(getattr(masking, name), assume)))
        yield


@contextlib.contextmanager
def without_reading_addresses() -> Iterator[None]:
    """In this block, experts on a CPU use the fallback matmul, which works at any address.

    Before torch 2.11, transformers chooses their matmul by the tensors' alignment.
    """
    experts = sys.modules.get("transformers.integrations.moe")
    original = getattr(experts, "_can_use_grouped_mm", None)
    if original is None or torch.__version__ >= "2.11":
        yield
        return

    def can_use(input: torch.Tensor, weight: torch.Tensor, *args: Any) -> bool:
        return weight.device.type != "cpu" and original(input, weight, *args)

    with replaced(experts, "_can_use_grouped_mm", can_use):
        yield


def missing_package(frames: Iterable[FrameType]) -> str | None:
    """The package whose kernel transformers would call instead of the reference code that runs in these frames."""
    for each in frames:
        if each.f_globals.get("__name__") == _KERNELS and (package := each.f_locals.get("package")):
            return each.f_globals.get("_PACKAGE_TO_DISTRIBUTION", {}).get(package, package)
    return None


def _configs_of(modules: Iterable[Any]) -> Collection[Any]:
    return {id(x): x for each in modules if hasattr(x := vars(each).get("config"), "to_dict")}.values()


def switches_among(modules: Iterable[Any], names: Collection[str]) -> list[str]:
    """The settings that turn off what the modules' configs turn on under these names: switches, or else rates."""
    own = [(key, value) for config in _configs_of(modules) for key, value in vars(config).items() if key in names]
    rates = (f"{key}=0" for key, value in own if type(value) is float and value)
    return [*dict.fromkeys([f"{key}=False" for key, value in own if value is True] or rates)]


def settings_behind(modules: Iterable[Any], attributes: Collection[str], path: str) -> list[str]:
    """Return the config settings that would turn off a branch which reads `attributes` in the source file `path`.

    Each is either a rate set to 0, such as `layerdrop=0`, or the setting that avoids the loop over experts.
    """
    configs = _configs_of(modules)
    rates = (
        f"{key}=0"
        for config in configs
        for key, value in vars(config).items()
        if type(value) is float and value and any(f"_{key}".endswith(f"_{name}") for name in attributes)
    )
    loops = any(getattr(each, "_experts_implementation", None) == "eager" for each in configs)
    is_experts = loops and "nonzero" in attributes and f"{os.sep}transformers{os.sep}" in path
    return [*dict.fromkeys(rates), *['experts_implementation="grouped_mm"'] * is_experts]
