"""Support for Triton kernels: intercepting their launches, and finding from their source which arguments they write.

torch's own analysis compiles the kernel, which needs a GPU and does not work under Triton's interpreter.
"""

import ast
import contextlib
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Callable
from types import FunctionType
from typing import Any

from tracefit.compat.calls import function_through

_WRITES = re.compile(r"store\w*|atomic_\w+|scatter|inline_asm_elementwise|\w+_descriptor_store")
Launch = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], None]  # Takes a kernel, its grid and its arguments.


def _kernel_class() -> Any:
    return getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", None)


def launches_through(launch: Launch) -> contextlib.AbstractContextManager[None]:
    """In this block, `kernel[grid](*args, **kwargs)` calls `launch(kernel, grid, args, kwargs)` instead."""
    if (cls := _kernel_class()) is None:
        return contextlib.nullcontext()

    def indexed(_: object, operands: tuple[Any, ...], __: object) -> Callable[..., None]:
        kernel, grid = operands
        return lambda *args, **kwargs: launch(kernel, grid, args, kwargs)

    # Once a class has been patched 1,000 times, Python 3.13 may keep calling a `__getitem__` that has been replaced.
    return function_through(cls.__getitem__, indexed)


def is_tritons(value: object) -> bool:
    """Whether the class of `value` comes from Triton, as that of a kernel or a `triton.language` dtype does."""
    return type(value).__module__.startswith("triton.")


def function_of(kernel: Any) -> FunctionType:
    """Return the Python function inside a kernel and its `autotune` and `heuristics` wrappers."""
    return kernel if isinstance(kernel, FunctionType) else function_of(kernel.fn)


@functools.cache
def written_by(function: FunctionType) -> frozenset[str]:
    """Return the names of the parameters from which the kernel may compute an address that it writes to."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    sources = {name: {name} for name in inspect.signature(function).parameters}

    def behind(node: ast.AST) -> set[str]:
        if isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", "")) == "load":
            return set()
        if isinstance(node, ast.Attribute) and node.attr in ("dtype", "type", "shape"):
            return set()
        own = sources.get(node.id, set()) if isinstance(node, ast.Name) else set()
        return own.union(*map(behind, ast.iter_child_nodes(node)))

    flows = [
        (name.id, node.iter if isinstance(node, ast.For) else node.value)
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr | ast.For)
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        for name in ast.walk(target)
        if isinstance(name, ast.Name)
    ]
    while new := [(name, x) for name, value in flows if value and (x := behind(value) - sources.get(name, set()))]:
        for name, found in new:
            sources[name] = sources.get(name, set()) | found
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return frozenset(name for call in calls for node in _targets_of(call, function) for name in behind(node))


def _targets_of(call: ast.Call, caller: FunctionType) -> list[ast.expr]:
    given = [*call.args, *(each.value for each in call.keywords)]
    path = ast.unparse(call.func).split(".")
    callee = functools.reduce(lambda x, name: getattr(x, name, None), path[1:], _visible_in(caller).get(path[0]))
    if isinstance(callee, _kernel_class()) and not (inner := function_of(callee)).__module__.startswith("triton."):
        names = [*inspect.signature(inner).parameters][: len(call.args)] + [each.arg for each in call.keywords]
        return given if inner is caller else [x for x, y in zip(given, names, strict=False) if y in written_by(inner)]
    if not _WRITES.fullmatch(getattr(callee, "__name__", path[-1])):
        is_given_function = callee is None and len(path) == 1 and path[0] in inspect.signature(caller).parameters
        return given if is_given_function else []
    if callee is None:  # A descriptor's method.
        return [call.func]
    return given if "asm" in path[-1] else call.args[:1] or given


def _visible_in(function: FunctionType) -> dict[str, Any]:
    return function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
