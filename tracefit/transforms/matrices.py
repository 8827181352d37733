"""Which of a model's parameters are its blocks' matrices and stacks of experts, judged before there is a trace."""

from collections.abc import Iterator

from torch import nn

from tracefit.errors import TracefitError, listing
from tracefit.executors.quantized.formats import TARGET_BLOCK, Packing, as_weight, packing_of
from tracefit.integrations import quantized
from tracefit.integrations.peft import layers as peft
from tracefit.materialize.slots import transposed_parameters
from tracefit.transforms.requests import Quantize
from tracefit.transforms.selection import Selection, blocks_of, select

_NO_MATMULS = nn.Embedding, nn.EmbeddingBag, nn.modules.conv._ConvNd
_LEAST_BARE = 32  # A narrower matrix that is no layer's `weight`, such as a state-space model's decay, is no matmul's.
_LEAST_EXPERT = 8
_ROUTERS = "Router", "Gate", "Gating"


def _parameters(model: nn.Module) -> Iterator[tuple[str, nn.Module, nn.Parameter]]:
    """Each parameter with its owner and the name that it has without peft. Adapters are left out."""
    in_base = peft.base_names(model)
    for path, module in model.named_modules():
        for name, each in module.named_parameters(recurse=False):
            if not in_base or id(each) in in_base:
                yield in_base[id(each)][0] if in_base else f"{path}.{name}".lstrip("."), module, each


def _is_stack(owner: nn.Module, parameter: nn.Parameter) -> bool:
    shape = as_weight(parameter).shape
    return len(shape) == 3 and shape[0] > 1 and min(shape[1:]) >= _LEAST_EXPERT and not isinstance(owner, _NO_MATMULS)


def stacks_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that have a matrix for each expert, by name."""
    found = {id(each) for _, owner, each in _parameters(model) if _is_stack(owner, each)}
    return {name: each for name, each in model.named_parameters() if id(each) in found}


def matrices_of(model: nn.Module) -> dict[str, nn.Parameter]:
    """The matrices and stacks of the model's blocks, by name, without embeddings, routers and what is tied to others.

    A router, like the experts' biases, is a matrix with an entry for each expert, in the module that holds the experts.
    Some have further entries, and are known by the name that the model gives them.
    """
    blocks, owned = [*blocks_of(model)], [*_parameters(model)]
    inside = {id(module) for block in blocks or [model] for module in block.modules()}
    counts = {(_above(name, up), len(x)) for name, owner, x in owned if _is_stack(owner, x) for up in (1, 2)}
    lists = ((path, each) for path, each in peft.base_modules(model) if isinstance(each, nn.ModuleList))
    counts |= {
        (_above(path, 2), len(each)) for path, each in lists if not any(each[0:1] and x is each[0] for x in blocks)
    }
    head = getattr(model, "get_output_embeddings", lambda: None)()
    outside = {id(x) for _, owner, x in owned if id(owner) not in inside or isinstance(owner, _NO_MATMULS)}
    outside |= set(map(id, head.parameters())) if isinstance(head, nn.Module) else set()
    routers = {id(x) for each in model.modules() if type(each).__name__.endswith(_ROUTERS) for x in each.modules()}

    def is_matrix(name: str, owner: nn.Module, shape: tuple[int, ...]) -> bool:
        is_router = any((_above(name, up), size) in counts for up in (1, 2, 3) for size in {shape[0], min(shape)})
        is_router |= id(owner) in routers or "router" in name.split(".")
        least = 2 if name.endswith("weight") else _LEAST_BARE
        return min(shape) >= least and not is_router and "Norm" not in type(owner).__name__

    found = {
        id(each)
        for name, owner, each in owned
        if _is_stack(owner, each) or (each.dim() == 2 and is_matrix(name, owner, as_weight(each).shape))
    }
    tied = {name for pair in transposed_parameters(model).items() for name in pair}
    return {name: x for name, x in model.named_parameters() if id(x) in found - outside and name not in tied}


def _above(name: str, levels: int) -> str:
    return ".".join(name.split(".")[:-levels])


def skipped_by(skip: Selection, model: nn.Module) -> set[int]:
    """The ids of the parameters in the modules that a transform's `skip` selects."""
    skipped = select(model, skip) if skip else ()  # type: ignore[arg-type]
    return {id(x) for name, each in model.named_modules() if name in skipped for x in each.parameters(recurse=False)}


def packings_for(request: Quantize, model: nn.Module) -> dict[str, Packing]:
    """How each parameter that `Quantize` takes is to be packed, by its name. It raises if there is none."""
    kept = skipped_by(request.skip, model)
    matrices = {name: each for name, each in matrices_of(model).items() if id(each) not in kept}
    frozen = {name: each for name, each in matrices.items() if not each.requires_grad}
    plain = {name: x for name, x in frozen.items() if x.is_floating_point() and x.itemsize > 1}
    found = {
        name: Packing(request.to, TARGET_BLOCK, each.dtype, each.size(-1))
        for name, each in plain.items()
        if not quantized.is_packed(each)
    }
    if found or any(map(packing_of, frozen.values())):
        return found
    if matrices and not frozen:
        raise TracefitError(
            f"Quantize stores only frozen weights in fewer bits, and {listing(matrices, 2)} are all trained. Add "
            "adapters with peft's get_peft_model before thunder.jit, or freeze the weights with requires_grad_(False)."
        )
    raise TracefitError(
        f"Quantize finds no frozen matrix in the blocks of {type(model).__name__} that is neither skipped nor "
        "quantized already. Shorten `skip`, or leave Quantize out."
    )
