"""A plain function as a module, so that the rest of tracefit has one kind of thing to work on."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from tracefit.state.walk import State


class Function(nn.Module):
    """An `nn.Module` whose forward calls a plain function.

    Its children are the modules that the function can reach when it is jitted, and those that a call passes to it.
    """

    function: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self)["function"] = function
        state = State({"function": function})
        paths = {id(store.target): path for store, path in zip(state.stores, state.store_paths, strict=True)}
        found = [(paths.get(id(vars(each)), ""), each) for each in state.objects if isinstance(each, nn.Module)]
        self._reached = _outermost(found)
        self.adopt((), {})

    def adopt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Make the modules among a call's arguments children, in the place of those from the previous call."""
        given = [*((f"args_{at}", each) for at, each in enumerate(args)), *kwargs.items()]
        given = [(name, each) for name, each in given if isinstance(each, nn.Module)]
        self._modules.clear()
        self._modules.update(_outermost([*self._reached.items(), *given]) if given else self._reached)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function."""
        return self.function(*args, **kwargs)


def as_module(function: Callable[..., Any]) -> Function:
    """Wrap a function in a module. Its class has the function's name, since messages name a model by its class."""
    return type(getattr(function, "__name__", type(function).__name__), (Function,), {"__module__": __name__})(function)


def _outermost(modules: Iterable[tuple[str, nn.Module]]) -> dict[str, nn.Module]:
    """The distinct modules that are not inside another of them, each under a name that `get_submodule` can follow."""
    distinct = {id(module): (path, module) for path, module in reversed(list(modules))}
    inner = {id(each) for _, module in distinct.values() for each in module.modules() if each is not module}
    named: dict[str, nn.Module] = {}
    for path, module in reversed(distinct.values()):
        if id(module) not in inner:
            name = path.rpartition(".")[2] or "module"
            while name in named or hasattr(Function, name):
                name += "_"
            named[name] = module
    return named
