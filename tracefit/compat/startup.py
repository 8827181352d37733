"""Make `import thunder` work on current torch, whether or not tracefit was imported first.

Thunder 0.2.6 reads, while it is imported, attributes that torch has dropped: five named-tensor methods (gone in
2.13) and `Function.apply.__func__` (gone in 2.14). The finder below restores them for the duration of that import.

`startup.pth`, which is installed as `tracefit.pth`, runs this file in every interpreter of the environment.
So it imports only `os` and `sys` at the top, and nothing of tracefit anywhere.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_NAMED_TENSOR_METHODS = ("align_as", "align_to", "has_names", "refine_names", "rename")


def _placeholder(name: str) -> "Callable[..., None]":
    def method(*args: object, **kwargs: object) -> None:
        raise AttributeError(f"This version of torch has no {name}().")

    method.__name__ = method.__qualname__ = name
    return method


def _with_dropped_attributes(action: "Callable[[], None]") -> None:
    import warnings
    from contextlib import ExitStack

    import torch

    # Thunder says this on every import, about an executor that nobody has asked for yet.
    warnings.filterwarnings("ignore", "transformer_engine module not found", module="thunder")
    with ExitStack() as undo:
        for name in _NAMED_TENSOR_METHODS:
            if not hasattr(torch.Tensor, name):
                setattr(torch.Tensor, name, _placeholder(name))
                undo.callback(delattr, torch.Tensor, name)

        function = torch.autograd.Function
        if not hasattr(function.apply, "__func__"):
            own = vars(function).get("apply")
            native = own or next(vars(base)["apply"] for base in function.__mro__ if "apply" in vars(base))

            def apply(cls: type, *args: object, **kwargs: object) -> object:
                return native.__get__(None, cls)(*args, **kwargs)

            type.__setattr__(function, "apply", classmethod(apply))
            if own is None:
                undo.callback(delattr, function, "apply")
            else:
                undo.callback(setattr, function, "apply", own)
        action()


class ThunderFinder:
    """An import finder that lets the other finders locate `thunder`, and restores torch's attributes while it loads."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        """Return the spec of `thunder` with its loader wrapped, or None for any other module."""
        if name != "thunder":
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if not _is_ours(finder))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module
            vars(spec.loader)["exec_module"] = lambda module: _with_dropped_attributes(lambda: execute(module))
        return spec


def _is_ours(finder: object) -> bool:
    # By name, because this file is loaded twice: at start-up and as part of the package.
    return type(finder).__name__ == ThunderFinder.__name__


def install() -> None:
    """Put a `ThunderFinder` first on `sys.meta_path`, unless one is there already."""
    if not any(map(_is_ours, sys.meta_path)):
        sys.meta_path.insert(0, ThunderFinder())


if __name__ == "_tracefit_startup" and os.environ.get("TRACEFIT_NO_IMPORT_HOOK", "") in ("", "0"):
    install()
