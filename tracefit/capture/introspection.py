"""Introspection that could tell a fake tensor or a symbolic size from a real one: it works as in eager, or raises."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tracefit.capture.inputs import FakeInput
from tracefit.capture.lists import class_of_list
from tracefit.capture.recorder import Recorder
from tracefit.compat import calls, encoder, functional, private
from tracefit.errors import Unsupported
from tracefit.executors.symbols import Operator
from tracefit.ir import Tag
from tracefit.patching import all_replaced
from tracefit.state.code import is_model_file, is_users_file

# These choose code that can be traced if they are told of a compiler, and the tests compare that with eager.
_KNOW_COMPILERS = {"torch", "transformers", "peft", "accelerate", "trl", "diffusers", "kernels", "bitsandbytes"}
_KNOW_COMPILERS |= {"torchao", "liger_kernel", "thunder"}
_NUMBERS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def _callers_file() -> str:
    return sys._getframe(2).f_code.co_filename


def class_of(value: Any, real: dict[int, torch.Tensor]) -> type:
    """What `type(value)` would give in eager. `real` maps the id of each fake input to its real tensor."""
    if not functional.is_wrapped(value):
        return _NUMBERS.get(type(value)) or class_of_list(value)
    if (own := real.get(id(value))) is not None and not isinstance(own, DTensor):
        return type(own)
    return nn.Parameter if isinstance(value, nn.Parameter) else torch.Tensor


def posing_tensors(real: dict[int, torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """In this block, the user's code sees the class that `class_of` gives as a fake tensor's `__class__`.

    This slows every read of a tensor's attributes.
    """

    def get(tensor: torch.Tensor, name: str) -> Any:
        is_asked = name == "__class__" and is_users_file(_callers_file())
        return class_of(tensor, real) if is_asked else object.__getattribute__(tensor, name)

    return all_replaced((functional.FunctionalTensor, "__getattribute__", get))


def in_inference_mode(is_inference: bool) -> contextlib.AbstractContextManager[None]:
    """If `is_inference`, make `torch.is_inference_mode_enabled` return True to the model's code in this block.

    Otherwise nothing is patched: the model calls torch's own function, and the guards then do too.
    """
    usual = torch.is_inference_mode_enabled
    return all_replaced(*[(torch, usual.__name__, lambda: is_model_file(_callers_file()) or usual())] * is_inference)


def _is_told_of_compiler(frame: FrameType) -> bool:
    while frame.f_back is not None and _wraps_is_compiling(frame):
        frame = frame.f_back
    is_encoder = frame.f_globals is vars(nn.modules.transformer)
    return _package_of(frame) in _KNOW_COMPILERS and not is_encoder


def _wraps_is_compiling(frame: FrameType) -> bool:
    """Whether the frame only wraps `is_compiling`. torch and transformers have several aliases, some deprecated."""
    code, is_deprecation = frame.f_code, _package_of(frame) in ("typing_extensions", "warnings")
    return code.co_name.endswith("_compiling") or code.co_filename == calls.__file__ or is_deprecation


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _require_all(valid: torch.Tensor, message: str) -> None:
    if not valid.all():
        raise ValueError(message)


_validate = Operator("validate", _require_all)


@contextlib.contextmanager
def eager_introspection(fake_inputs: Sequence[FakeInput], recorder: Recorder, is_compiling: bool) -> Iterator[None]:
    """In this block, the model's code sees symbolic sizes as plain numbers, and no compiler, as it would in eager.

    If `is_compiling`, only the libraries that support compilers are told that one is running. The checks of
    `torch.distributions` become ops. Reading an input's `.grad` or `._version` raises `Unsupported`.
    """
    paths = {id(each.visible): each.path for each in fake_inputs}
    grad, version = (private.TENSOR_DESCRIPTORS[name] for name in ("grad", "_version"))
    is_all_true = private.is_all_true

    def validate(valid: torch.Tensor) -> Any:
        """Record a distribution's check of its arguments or samples as an op, so that it happens as the trace runs."""
        frame = sys._getframe(1)
        if frame.f_globals is not vars(torch.distributions.distribution) or not functional.is_wrapped(valid):
            return is_all_true(valid)
        own = frame.f_locals if "self" in frame.f_locals else sys._getframe(2).f_locals  # torch 2.16 has a helper.
        what = f"parameter {own['param']}" if "param" in own else "value argument"
        message = (
            f"Expected {what} of distribution {type(own['self']).__name__} to satisfy the constraint "
            f"{type(own.get('constraint', own.get('support'))).__name__.lstrip('_')}, but found invalid values."
        )
        recorder.emit(_validate.bind((recorder.proxy(functional.unwrap(valid)), message), None, [Tag.EFFECT]))
        return True

    def tell(*_: Any) -> bool:
        return is_compiling and _is_told_of_compiler(sys._getframe(1))

    def posing_as(number: type) -> Callable[[Any, str], Any]:
        """A `__getattribute__` that gives `number` as the `__class__`, on which `isinstance` falls back."""
        return lambda x, name: (
            number if name == "__class__" and is_model_file(_callers_file()) else object.__getattribute__(x, name)
        )

    def as_text(size: torch.SymInt, spec: str = "") -> str:
        """Format a symbolic size. In the user's code this specializes on the size, since the text may be a key.

        Libraries only put sizes into messages.
        """
        return format(int(size), spec) if size.node.hint is not None and is_users_file(_callers_file()) else repr(size)

    def get_grad(tensor: torch.Tensor) -> Any:
        if id(tensor) in paths and is_model_file(_callers_file()):
            raise Unsupported(f"It reads {paths[id(tensor)]}.grad. Read that outside, and pass it as an argument.")
        return grad.__get__(tensor)

    def get_version(tensor: torch.Tensor) -> int:
        if id(tensor) in paths and is_model_file(_callers_file()):
            raise Unsupported(
                f"It reads {paths[id(tensor)]}._version, as a cache of what it makes of that tensor would. "
                "A trace cannot see that change. Compute the value in each call."
            )
        return version.__get__(tensor)

    with (
        all_replaced(
            (torch.SymInt, "__getattribute__", posing_as(int)),
            (torch.SymFloat, "__getattribute__", posing_as(float)),
            (torch.SymInt, "__str__", as_text),
            (torch.SymInt, "__format__", as_text),
            (torch, "_is_all_true", validate),
            *((type(each.visible), "grad", property(get_grad, grad.__set__)) for each in fake_inputs[:1]),
            *((type(each.visible), "_version", property(get_version)) for each in fake_inputs[:1]),
        ),
        calls.function_through(torch.compiler.is_compiling, tell),
        encoder.dense_fast_path(),
    ):
        yield
