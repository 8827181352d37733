"""What else `thunder.jit` was given: executors, and other people's transforms."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from thunder.core.trace import TraceCtx
from thunder.core.transform_common import Transform
from thunder.executors.torch_compile import torch_compile_ex
from thunder.extend import Executor, FusionExecutor, get_all_executors, get_executor
from thunder.transforms.cudagraph import CUDAGraphTransform

from tracefit.capture.interpreted import Interpreter
from tracefit.compat import module as thunder_module
from tracefit.errors import TracefitError, listing
from tracefit.integrations import inductor
from tracefit.transforms.fusion.executors import Executors
from tracefit.transforms.fusion.fuser import Fuser
from tracefit.transforms.fusion.inductor import Inductor
from tracefit.transforms.requests import ChunkedLoss, Fit, Float8Matmul, Request, first_of


@dataclass(frozen=True)
class Extensions:
    """What third-party executors and transforms add to capture, fusion and the final traces.

    `finishers` are the transforms that work on final traces.
    """

    interpreter: Interpreter | None = None
    fuser: Fuser | None = None
    fuses_loss: bool = False
    finishers: Sequence[Transform] = ()
    executors: Sequence[Executor] = ()

    def finish(self, traces: list[TraceCtx]) -> None:
        """Apply the `finishers` to the last of `traces`, and append each new trace to that list."""
        for each in self.finishers:
            trace = each.transform_trace_post_optimization(traces[-1], executors_list=self.executors)
            traces += [trace] * (trace is not traces[-1])


def extensions_of(data: Any, is_function: bool, device: torch.device) -> Extensions:
    """Read the `Extensions` from Thunder's compile `data`, and refuse the options and transforms that cannot work."""
    if given := thunder_module.unsupported_options(data):
        raise TracefitError(f"tracefit's transforms do not support thunder.jit's {listing(given)}. Leave it out.")
    foreign = [each for each in data.transforms if not isinstance(each, Request)]
    for each in foreign:
        if not isinstance(each, Transform):
            hint = f"Write {each.__name__}(...)." if isinstance(each, type) else "Remove it."
            raise TracefitError(f"`transforms` takes instances of thunder.Transform, not {each!r}. {hint}")
        if isinstance(each, CUDAGraphTransform):
            raise TracefitError("CUDAGraphTransform keeps the tensors that tracefit's traces must free. Remove it.")
    rewriters = tuple(filter(rewrites_early, foreign))
    chosen = thunder_module.chosen_executors(data)
    replacing = tuple(each for each in chosen if (is_function or rewriters) and each._lookasides)
    others = [each for each in chosen if each not in replacing]
    fuser, fuses_loss = fusion_for(data.transforms, others, thunder_module.names_only_torch(data), device)
    if (isinstance(fuser, Inductor) or fuses_loss) and not _can_compile(device):
        fuser, fuses_loss = None if isinstance(fuser, Inductor) else fuser, False
    return Extensions(
        Interpreter(rewriters, replacing) if rewriters or replacing else None,
        fuser,
        fuses_loss,
        [each for each in foreign if _has(each, "transform_trace_post_optimization")],
        data.executors_list,
    )


def fusion_for(
    transforms: Sequence[object], executors: Sequence[Executor], is_off: bool, device: torch.device
) -> tuple[Fuser | None, bool]:
    """Choose the fuser, if any, and whether a chunked loss is compiled.

    On a GPU both are on by default: the fuser under `Fit` or `Float8Matmul`, and the compiled loss under `ChunkedLoss`.
    """
    is_default, is_named = device.type == "cuda" and not is_off, torch_compile_ex in executors
    fuser: Fuser | None = None
    if any(each is not torch_compile_ex for each in executors):
        fuser = Executors(executors)
    elif is_named or (is_default and any(isinstance(each, Fit | Float8Matmul) for each in transforms)):
        fuser = Inductor()
    return fuser, (is_default or is_named) and first_of(transforms, ChunkedLoss) is not None


@functools.cache
def _can_compile(device: torch.device) -> bool:
    if (reason := inductor.obstacle(device)) is not None:
        needs = "Triton and a C compiler" if device.type == "cuda" else "a C++ compiler"
        warnings.warn(
            f"Nothing is fused on {device}, which is slower and takes more memory. Inductor needs {needs}, and says: "
            f'{reason}. executors=["torch"] runs unfused without this warning.',
            stacklevel=2,
        )
    return reason is None


def refuse_missing_executor(transforms: Sequence[Any], executors: Sequence[Any]) -> None:
    """Raise if tracefit's transforms are used with an executor that is unknown or not installed."""
    if not any(isinstance(each, Request) for each in transforms):
        return
    names = sorted(str(each.name) for each in get_all_executors() if isinstance(each, FusionExecutor))
    for each in executors:
        if each is None or (each == "nvfuser" and each not in names):  # Without it, `thunder.nvfuser_executor` is None.
            raise TracefitError(
                "The nvFuser executor is missing. It needs a GPU and `pip install nvfuser-cu128-torch210`, which is "
                'for torch 2.10. With any torch, use executors=["torchcompile"].'
            )
        if not (isinstance(each, Executor) or (isinstance(each, str) and get_executor(each))):
            fusers = listing([f'"{name}"' for name in names])
            raise TracefitError(f"`executors` is a list, and no executor is called {each!r}. These fuse: {fusers}.")


def rewrites_early(transform: Transform) -> bool:
    """Whether the transform overrides `transform_traces_pre_prologue`, and so needs Thunder's interpreter."""
    return _has(transform, "transform_traces_pre_prologue")


def _has(transform: Transform, hook: str) -> bool:
    return getattr(getattr(transform, hook, None), "__func__", None) is not getattr(Transform, hook)
