"""Compiling a function of tensors with Inductor alone, which has no public interface.

Through `torch.compile`, each call of a small kernel would spend longer in Dynamo's guards and AOTAutograd's wrappers
than on the GPU. What those would check is left to the caller: see `Compiled`.
"""

from tracefit.integrations.inductor.functions import (
    Compiled,
    TensorLayout,
    compile_function,
    first_line,
    is_suspended,
    layout_check,
    logsumexp_in_one_pass,
    obstacle,
)

__all__ = [
    "Compiled",
    "TensorLayout",
    "compile_function",
    "first_line",
    "is_suspended",
    "layout_check",
    "logsumexp_in_one_pass",
    "obstacle",
]
