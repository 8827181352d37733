"""The public transforms. Each is a frozen request, and all are read at once, so their order does not matter."""

import os
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any, NoReturn, TypeVar

import torch
from thunder.core.transform_common import Transform
from torch.distributed.device_mesh import DeviceMesh

from tracefit.compat.functional import can_be_recorded
from tracefit.compat.private import OpOverload, OpOverloadPacket
from tracefit.errors import TracefitError
from tracefit.executors.quantized.formats import TARGETS
from tracefit.transforms.budget import parse_bytes
from tracefit.transforms.selection import Selection, selectors_of
from tracefit.transforms.sharding.custom import Gather

SCALINGS = "rowwise", "tensorwise"


class Request(Transform):
    """The base of tracefit's transforms. `runtime.setup` takes over a model that is jitted with one."""

    def transform_traces_pre_prologue(self, *traces: Any, **options: Any) -> NoReturn:
        """Raise, because the transform was not given to `thunder.jit` from the start."""
        # Thunder calls this only if the set-up has not taken the call over.
        raise TracefitError(f"{type(self).__name__} must be in the `transforms` of thunder.jit from the start.")


@dataclass(frozen=True)
class FSDP(Request):
    """Shard parameters and gradients over data-parallel ranks, as ZeRO-3 and torch's `fully_shard` do.

        model = thunder.jit(model, transforms=[FSDP(param_dtype=torch.bfloat16)])
        optimizer = torch.optim.AdamW(model.parameters())  # Make it afterwards, so that it gets the shards.

    Each weight is gathered just before its use.

    Args:
        mesh: The ranks to shard over, by default all of them. A mesh of two dimensions is (replicate, shard).
        reshard_after_forward: Whether a gathered weight is freed after its use, and gathered again in the backward
            pass. If False, it stays until then.
        param_dtype: The dtype in which the model computes, for mixed precision. The shards keep the model's own dtype.
        reduce_dtype: The dtype in which gradients are averaged, by default the one in which the model computes.
        gather: A `Gather`, such as `Float8Gather()`, that changes the format in which chosen weights are sent.
    """

    mesh: DeviceMesh | None = None
    _: KW_ONLY
    reshard_after_forward: bool = True
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    gather: Gather | None = None

    def __post_init__(self) -> None:
        _check_mesh(self, 2, "Pass one, or two for (replicate, shard): `mesh[a, b]`.")
        for name in ("param_dtype", "reduce_dtype"):
            if (dtype := getattr(self, name)) not in (None, torch.bfloat16, torch.half, torch.float, torch.double):
                raise TracefitError(
                    f"{name} must be torch.bfloat16, float16, float32 or float64, not {dtype!r}. "
                    "To send weights as float8, pass gather=Float8Gather()."
                )
        if not isinstance(self.gather, Gather | None):
            raise TracefitError(
                f"`gather` takes an instance of a tracefit.Gather, such as Float8Gather(), not {self.gather!r}."
            )
        if not isinstance(self.reshard_after_forward, bool):
            raise TracefitError(f"reshard_after_forward must be True or False, not {self.reshard_after_forward!r}.")


@dataclass(frozen=True)
class TensorParallel(Request):
    """Shard each layer's features across ranks, by columns and rows as in Megatron-LM.

        model = thunder.jit(model, transforms=[TensorParallel(example_inputs={"input_ids": ids})])

    All ranks must be given the same batch. The layers to shard are found in a trace, so no list of names is needed.

    Args:
        mesh: The ranks to shard across, by default all of them. It has one dimension, as `mesh["tp"]` has.
        example_inputs: The call to trace: a dict of keyword arguments, or a tuple of positional ones. The default is
            the model's `dummy_inputs`.
        plan: Overrides what was found, as `{glob: "column" or "row" or "replicate"}`. A glob names modules or
            parameters.
    """

    mesh: DeviceMesh | None = None
    _: KW_ONLY
    example_inputs: Mapping[str, Any] | tuple[Any, ...] | None = field(default=None, compare=False, repr=False)
    plan: Mapping[str, str] | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        _check_mesh(self, 1, 'Pass one of them: `mesh["tp"]`.')
        if not isinstance(self.example_inputs, Mapping | tuple | list | None):
            raise TracefitError(
                "example_inputs is a dict of keyword arguments or a tuple of positional ones, "
                f"not a {type(self.example_inputs).__name__}. For one argument, write `(x,)`."
            )
        strategies = "column", "row", "replicate"
        pairs = self.plan.items() if isinstance(self.plan, Mapping) else [] if self.plan is None else [(None, None)]
        if not all(
            isinstance(glob, str) and isinstance(strategy, str) and strategy in strategies for glob, strategy in pairs
        ):
            raise TracefitError(f'`plan` maps globs on names to "column", "row" or "replicate", but is {self.plan!r}.')


@dataclass(frozen=True)
class ContextParallel(Request):
    """Shard each sequence across ranks, so that each rank holds the activations of only some tokens.

        model = thunder.jit(model, transforms=[ContextParallel(), FSDP(), ChunkedLoss()])

    All ranks must be given the same batch. For attention they exchange tokens for heads, as Ulysses does, or else
    gather the keys and values. Each rank holds all weights, unless `FSDP` shards them over the same ranks or over more.

    Args:
        mesh: The ranks that share a sequence, by default all of them. It has one dimension, as `mesh["cp"]` has.
    """

    mesh: DeviceMesh | None = None

    def __post_init__(self) -> None:
        _check_mesh(self, 1, 'Pass one of them: `mesh["cp"]`.')


@dataclass(frozen=True)
class ExpertParallel(Request):
    """Give each rank some of the experts, and send each token to the ranks that have its experts.

        model = thunder.jit(model, transforms=[ExpertParallel(), FSDP(), ChunkedLoss()])

    The ranks take different batches, and no token is dropped. Each rank holds all other weights, unless `FSDP` shards
    them over the same ranks.

    Args:
        mesh: The ranks among which the experts are divided, by default those that `FSDP` shards over, or else all.
    """

    mesh: DeviceMesh | None = None

    def __post_init__(self) -> None:
        _check_mesh(self, 1, 'Pass one of them: `mesh["ep"]`.')


Parallel = FSDP | TensorParallel | ContextParallel | ExpertParallel


def _check_mesh(request: Parallel, most_dims: int, advice: str) -> None:
    mesh, name = request.mesh, type(request).__name__
    if not isinstance(mesh, DeviceMesh | None):
        raise TracefitError(f"{name}'s mesh must be a DeviceMesh or None, not {type(mesh).__name__}.")
    if mesh is not None and mesh.ndim > most_dims:
        raise TracefitError(f"{name}'s mesh has {mesh.ndim} dimensions. {advice}")


@dataclass(frozen=True)
class Rematerialize(Request):
    """Activation checkpointing: recompute the activations of some modules in the backward pass, instead of saving them.

        model = thunder.jit(model, transforms=[Rematerialize("*.mlp", keep=torch.ops.aten.mm)])

    Args:
        modules: A class, a glob on module names, a predicate on a module, or a list of those. None means the model's
            blocks: the children of its outermost `ModuleList`s or `Sequential`s.
        keep: The aten ops whose results are saved all the same, as in selective activation checkpointing.
    """

    modules: Selection = None
    _: KW_ONLY
    keep: Iterable[OpOverload | OpOverloadPacket] | OpOverload | OpOverloadPacket = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "modules", selectors_of(self.modules))
        is_single = isinstance(self.keep, OpOverload | OpOverloadPacket | str) or not isinstance(self.keep, Iterable)
        ops: Any = [self.keep] if is_single else self.keep
        object.__setattr__(self, "keep", tuple(overload for op in ops for overload in _overloads(op)))


def _overloads(op: object) -> list[OpOverload]:
    if not isinstance(op, OpOverload | OpOverloadPacket):
        raise TracefitError(f"`keep` takes operators such as torch.ops.aten.mm, but got {op!r}.")
    overloads = [op] if isinstance(op, OpOverload) else [getattr(op, name) for name in op.overloads()]
    if not any(map(can_be_recorded, overloads)):
        raise TracefitError(
            f"{op} never appears in a trace, because torch replaces it by other operators: linear and matmul become "
            "mm, addmm or bmm. `thunder.last_traces(model)[0]` shows the ones to keep."
        )
    return overloads


@dataclass(frozen=True)
class Offload(Request):
    """Move the activations that some modules save for the backward pass to host memory or to disk.

        model = thunder.jit(model, transforms=[Offload(to="scratch")])

    They are copied back ahead of their use. Tensors under 64 KiB stay on the device.

    Args:
        modules: The modules, selected as for `Rematerialize`. None means the model's blocks.
        to: A folder, or else None or "cpu" for host memory.
        parameters: Whether the modules' weights are stored there too: all of the model's, if no `modules` are named.
        pinned_limit: The most host memory to pin, in bytes or as text such as "8GiB".
    """

    modules: Selection = None
    _: KW_ONLY
    to: str | os.PathLike[str] | None = None
    parameters: bool = False
    pinned_limit: int | float | str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "modules", selectors_of(self.modules))
        _check_place("to", self.to)
        if not isinstance(self.parameters, bool):
            raise TracefitError(f"`parameters` must be True or False, not {self.parameters!r}. `modules` chooses them.")
        if self.pinned_limit is not None:
            parse_bytes(self.pinned_limit, "pinned_limit", least=0)


def _check_place(name: str, place: object) -> None:
    if place is not None and not (isinstance(place, str | os.PathLike) and os.fspath(place)):
        raise TracefitError(f'`{name}` takes a folder, or "cpu" for host memory, not {place!r}.')


@dataclass(frozen=True)
class Materialize(Request):
    """Build a meta-device model straight into this rank's shards, from `checkpoint` or else as its constructor would.

        with tracefit.meta_init():
            model = MyModel()
        model = thunder.jit(model, transforms=[FSDP(), Materialize("model.safetensors")])

    Args:
        checkpoint: A file, a folder or a Hugging Face Hub name.
        device: Where the model computes. The default is this rank's GPU where there is one.
        seed: Takes the place of the generator state that the constructor started from.
        allow_missing: Globs on the names of tensors that are initialised if the checkpoint lacks them, or has them in
            another shape.
        revision: As in `from_pretrained`. The default is the revision of the model's config.
        subfolder: As in `from_pretrained`.
        variant: As in `from_pretrained`.
    """

    checkpoint: str | os.PathLike[str] | None = None
    _: KW_ONLY
    device: torch.device | str | int | None = None
    seed: int | None = None
    allow_missing: Iterable[str] = ()
    revision: str | None = None
    subfolder: str | None = None
    variant: str | None = None

    def __post_init__(self) -> None:
        for name in ("revision", "subfolder", "variant"):
            if (value := getattr(self, name)) is not None and (not isinstance(value, str) or self.checkpoint is None):
                raise TracefitError(f"Materialize's {name} must be a string, and needs a checkpoint. It is {value!r}.")
        globs: Any = self.allow_missing
        globs = tuple(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else (globs,)
        if not all(isinstance(glob, str) for glob in globs):
            raise TracefitError(f'allow_missing takes globs such as ["score.*"], not {self.allow_missing!r}.')
        object.__setattr__(self, "allow_missing", globs)
        if self.seed is not None and not (isinstance(self.seed, Integral) and -(2**63) <= int(self.seed) < 2**64):
            raise TracefitError(f"Materialize's seed must be an integer of 64 bits, not {self.seed!r}.")
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise TracefitError(
                f"Materialize takes the path or Hub name of a checkpoint, not a {type(self.checkpoint).__name__}."
            )
        if self.device is not None:
            try:
                object.__setattr__(self, "device", torch.device(self.device))
            except (RuntimeError, TypeError) as error:
                raise TracefitError(f"Materialize cannot use the device {self.device!r}: {error}") from None


@dataclass(frozen=True)
class Quantize(Request):
    """Store the frozen matrices of the model's blocks, and its stacks of experts, in 4 or 8 bits, as QLoRA does.

        model = thunder.jit(peft.get_peft_model(model, lora), transforms=[Quantize("nf4"), Materialize(name)])

    Each is dequantized just before its use. Embeddings, the head and routers stay as they are.

    Args:
        to: "nf4" or "int8".
        skip: Modules to leave as they are, selected as for `Rematerialize`.
    """

    to: str = "nf4"
    _: KW_ONLY
    skip: Selection = ()

    def __post_init__(self) -> None:
        if not (isinstance(self.to, str) and self.to in TARGETS):
            raise TracefitError(f'Quantize stores weights as "nf4" or "int8", not as {self.to!r}.')
        object.__setattr__(self, "skip", _selectors_or_none(self.skip))


def _selectors_or_none(skip: Selection) -> Selection:
    is_empty = skip is None or (isinstance(skip, Sized) and not isinstance(skip, str) and not skip)
    return () if is_empty else selectors_of(skip, "skip")


@dataclass(frozen=True)
class Float8Matmul(Request):
    """Run the large matmuls of the model's blocks in float8, forward and backward. This changes the numbers.

        model = thunder.jit(model, transforms=[Float8Matmul(), FSDP(), ChunkedLoss(), Fit()])

    The weights and their gradients keep their dtype. The head, routers, adapters and small matmuls stay as they are.

    Args:
        scaling: "rowwise" gives each row a scale of its own, and "tensorwise" has one for each tensor.
        skip: Modules to leave as they are, selected as for `Rematerialize`.
    """

    scaling: str = "rowwise"
    _: KW_ONLY
    skip: Selection = ()

    def __post_init__(self) -> None:
        if not (isinstance(self.scaling, str) and self.scaling in SCALINGS):
            raise TracefitError(f'Float8Matmul\'s scaling is "rowwise" or "tensorwise", not {self.scaling!r}.')
        object.__setattr__(self, "skip", _selectors_or_none(self.skip))


@dataclass(frozen=True)
class ChunkedLoss(Request):
    """Compute the output projection and its cross entropy in chunks, so that the full logits are never in memory.

        model = thunder.jit(model, transforms=[ChunkedLoss()])
        model(input_ids=ids, labels=ids).loss.backward()

    The model then returns its logits as None. A call that computes no loss returns its logits as usual.
    """


@dataclass(frozen=True)
class Fit(Request):
    """Choose the fastest plan of saving, recomputing and offloading whose peak memory stays within a budget.

        model = thunder.jit(model, transforms=[ChunkedLoss(), Fit("20GiB", optimizer=torch.optim.AdamW)])

    On a GPU, ops are also fused.

    Args:
        budget: The most memory for one rank's step, in bytes or as text such as "20GiB". On a GPU the default is all
            that the device can safely give.
        optimizer: A class, or a function of the parameters, whose state and step must fit too.
        offload_to: "cpu" or a folder, to which saved tensors may also move.
    """

    budget: int | float | str | None = None
    _: KW_ONLY
    optimizer: Callable[..., torch.optim.Optimizer] | None = None
    offload_to: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        _check_place("offload_to", self.offload_to)
        if self.budget is not None:
            parse_bytes(self.budget)
        if self.optimizer is not None and not callable(self.optimizer):
            raise TracefitError(
                f"Fit's optimizer is a class such as torch.optim.AdamW, not a {type(self.optimizer).__name__}. "
                "For its options, use functools.partial."
            )


def budget_of(fit: Fit | None) -> int | None:
    """The budget in bytes, or None if there is no `Fit` or it names no budget."""
    return None if fit is None or fit.budget is None else parse_bytes(fit.budget)


R = TypeVar("R", bound=Request)


def first_of(transforms: Iterable[object], kind: type[R]) -> R | None:
    """The first of the transforms that is an instance of `kind`, or None."""
    return next((each for each in transforms if isinstance(each, kind)), None)
