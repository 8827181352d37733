"""What `modules=` means: a class, a glob on module names, a predicate, a list of those, or None for the blocks."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from tracefit.errors import TracefitError, listing

Selector = type[nn.Module] | str | Callable[[nn.Module], bool]
Selection = Selector | Sequence[Selector] | None

_CONTAINERS = (nn.ModuleList, nn.Sequential)


def selectors_of(selection: Selection, argument: str = "modules") -> tuple[Selector, ...] | None:
    """Check a `modules=` argument and return it as a tuple. None, which means the model's blocks, stays None."""
    if selection is None:
        return None
    selectors = tuple(selection) if isinstance(selection, list | tuple | set | frozenset) else (selection,)
    for selector in selectors:
        if isinstance(selector, nn.Module) or not (isinstance(selector, str) or callable(selector)):
            raise TracefitError(
                f"`{argument}` takes a class, a glob on module names, a predicate on a module, or a list of those, "
                f"but got an instance of {type(selector).__name__}."
            )
    if not selectors:
        raise TracefitError("`modules` is empty. Name some modules, or leave it out to select the model's blocks.")
    return selectors


def select(model: nn.Module, selectors: Sequence[Selector] | None) -> frozenset[str]:
    """The names of the selected modules and of all modules inside them. A shared module has its first name."""
    named = list(model.named_modules(remove_duplicate=False))
    if selectors is None:
        chosen = list(blocks_of(model))
        if not chosen:
            raise TracefitError(
                f"{type(model).__name__} has no ModuleList or Sequential to take its blocks from. "
                f"Name the modules, by class or by name: {listing(name for name, _ in named[1:]) or 'it has none'}. "
                'The name "" is the whole model.'
            )
    else:
        chosen = []
        for selector in selectors:
            if not (found := [module for name, module in named if _matches(selector, name, module)]):
                raise TracefitError(_no_match(model, selector))
            chosen += found
    inside = {id(module) for outer in chosen for module in outer.modules()}
    return frozenset(name for name, module in model.named_modules() if id(module) in inside)


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The children of the outermost `ModuleList`s and `Sequential`s in `module`."""
    if isinstance(module, _CONTAINERS):
        yield from module.children()
    else:
        for child in module.children():
            yield from blocks_of(child)


def _matches(selector: Selector, name: str, module: nn.Module) -> bool:
    if isinstance(selector, str):
        # The root has no name, so "*" means its children.
        return name == selector or (name != "" and fnmatchcase(name, selector))
    return isinstance(module, selector) if isinstance(selector, type) else bool(selector(module))


def _no_match(model: nn.Module, selector: Selector) -> str:
    start = f"No module of {type(model).__name__} matches"
    if isinstance(selector, str):
        names = [name for name, _ in model.named_modules() if name]
        close = [name for name in names if fnmatchcase(name, f"*{selector}")]
        close = close or difflib.get_close_matches(selector, names) or names
        return f"{start} {selector!r}. A glob must match a whole name, such as {listing(close, 3)}."
    classes = dict.fromkeys(type(module).__name__ for module in model.modules())
    return f"{start} {getattr(selector, '__name__', selector)}. Its modules are of the classes {listing(classes, 16)}."
