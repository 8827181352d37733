"""A training job for a Hugging Face model, as the command line describes it."""

import dataclasses
import functools
import importlib.util
import inspect
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tracefit.errors import TracefitError, listing, printable
from tracefit.executors.quantized.formats import as_weight
from tracefit.executors.rules.device import Device
from tracefit.integrations import quantized
from tracefit.planner.capacity import safe_bytes_of
from tracefit.planner.refusal import NoPlan
from tracefit.report.axes import RankCounts
from tracefit.report.configs import few_modules, first_line, read_config
from tracefit.report.dry_run import Attach, dry_run
from tracefit.report.explain import Report
from tracefit.report.frozen import (
    Adapters,
    describe_adapters,
    pack_as_stored,
    quantization_of,
    stored_format,
    with_adapters,
)
from tracefit.transforms import requests
from tracefit.transforms.matrices import stacks_of


def _from_library(module: str, name: str) -> tuple[Any, str]:
    """An optimizer whose library is imported only if it is chosen."""
    return lambda parameters: getattr(importlib.import_module(module), name)(parameters), f"{module}.{name}"


# As they are written in Python.
OPTIMIZERS: dict[str, tuple[Any, str]] = {
    "adamw": (torch.optim.AdamW, "torch.optim.AdamW"),
    "adamw-fused": (
        functools.partial(torch.optim.AdamW, fused=True),
        "functools.partial(torch.optim.AdamW, fused=True)",
    ),
    "adamw-8bit": _from_library("bitsandbytes.optim", "AdamW8bit"),
    "adamw-8bit-torchao": _from_library("torchao.optim", "AdamW8bit"),
    "sgd": (torch.optim.SGD, "torch.optim.SGD"),
    "none": (None, "None"),
}
_SPARE_POSITIONS = 8  # Some tables start at an offset.
_NO_CACHE = "This plan is without a cache of keys and values. Pass use_cache=False, or the model returns one."


def meta_model(
    name: str, dtype: torch.dtype | None, adapters: Adapters | None, in_4_bits: bool = False
) -> tuple[nn.Module, list[str]]:
    """The model on the meta device, built from its config alone, with notes on how it differs from that.

    `dtype` is by default the config's.
    """
    try:
        import transformers
    except ImportError:
        raise TracefitError("`tracefit plan` needs transformers. Run `pip install transformers`.") from None
    config = read_config(name)
    if dtype is None and quantization_of(config) and not (in_4_bits or stored_format(config)):
        raise TracefitError(
            f"{name!r} is quantized. Pass --dtype to plan for plain weights, or --qlora for bitsandbytes' 4-bit ones."
        )
    # An encoder also has a causal class, and an encoder-decoder has one that is only its decoder.
    makers = [transformers.AutoModelForMaskedLM, transformers.AutoModelForCausalLM]
    if getattr(config, "is_encoder_decoder", False):
        makers = [transformers.AutoModelForSeq2SeqLM]
    elif getattr(config, "is_decoder", False):
        makers.reverse()
    makers.append(transformers.AutoModelForSeq2SeqLM)
    classes = {each: each._model_mapping[type(config)] for each in makers if type(config) in each._model_mapping}
    if not classes:
        raise TracefitError(
            f"{name!r} is a {config.model_type}, not a language model of only text. tracefit.plan takes any."
        )
    maker = next((x for x, cls in classes.items() if cls.__name__ in (config.architectures or ())), next(iter(classes)))
    usual = torch.bfloat16 if stored_format(config) else torch.float32
    cached = [each for each in (config, config.get_text_config()) if getattr(each, "use_cache", False)]
    for each in cached:
        each.use_cache = False
    try:
        with torch.device("meta"), few_modules(name):
            model = maker.from_config(config, dtype=dtype or config.dtype or usual)
            notes = [
                *_differences(config, model, in_4_bits),
                *[_NO_CACHE] * bool(cached),
            ]
            if in_4_bits:
                quantized.quantize_meta_model(model)
            if adapters is not None:
                model = with_adapters(model, adapters)
                notes.append(describe_adapters(model))
            return model.train(), [*notes, *([] if in_4_bits else pack_as_stored(model, config))]
    except TracefitError:
        raise
    except Exception as error:
        raise TracefitError(f"No model can be built from the config of {name!r}: {first_line(error)}") from error


def takes_positions(model: Any) -> bool:
    """Whether the model, or the one inside its adapters, has the argument `position_ids`."""
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    return "position_ids" in inspect.signature(inner.forward).parameters


def check_installed(library: str, option: str) -> None:
    """Refuse `option` if the library that it needs is missing."""
    if importlib.util.find_spec(library) is None:
        raise TracefitError(f"{option} needs {library}: pip install {library}")


def _differences(config: Any, model: nn.Module, in_4_bits: bool) -> Iterator[str]:
    if config.architectures and (built := type(model).__name__) not in config.architectures:
        yield f"This plan is for a {built}, and the config names {printable(listing(config.architectures))}."
    if config.get_text_config() is not config:
        yield "The step has only text. Images or sound need more memory; tracefit.plan takes any inputs."
    if in_4_bits and stacks_of(model):
        yield "bitsandbytes leaves the stacked experts unquantized. --lora with --quantize nf4 packs them too."
    if quantization_of(config) and not (in_4_bits or stored_format(config)):
        yield "This plan is for plain weights. Materialize needs a checkpoint that is not quantized."


def _positions(model: Any) -> tuple[int | None, bool]:
    """The most positions that the model's config names, and whether a table has a row for each."""
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(most, int) or most <= 0:
        return None, False
    words = len(model.get_input_embeddings().weight)
    tables = {each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)} - {words}
    return most, any(most <= rows <= most + _SPARE_POSITIONS for rows in tables)


@dataclass(frozen=True)
class Job:
    """A model, its batch, its ranks and its transforms.

    `batch` is that of each rank. `offload` is "cpu" or a folder.
    """

    name: str
    model: nn.Module
    notes: list[str]
    device: Device
    ranks: int
    tensor_ranks: int
    context_ranks: int
    batch: int
    length: int
    budget: str | None
    param_dtype: torch.dtype | None
    optimizer: str
    chunks_loss: bool
    offload: str | None
    offloads_parameters: bool
    executors: list[str] | None
    in_backward: bool
    documents: int | None = None  # The length of the documents that each row is packed with.
    quantize: str | None = None
    expert_ranks: int = 1
    float8: str | None = None

    @property
    def attach(self) -> Attach:
        """How the job's optimizer is attached, if at all."""
        may_move = self.offload is not None and self.budget is not None and self.optimizer != "none"
        return Attach.IN_BACKWARD if self.in_backward else Attach.YES if may_move else Attach.NO

    @property
    def batch_ranks(self) -> int:
        """The number of ranks that work on one batch together."""
        return self.tensor_ranks * self.context_ranks

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the model's weights."""
        return as_weight(next(self.model.parameters())).dtype

    @property
    def longest(self) -> int | None:
        """The longest sequence that the model's table of positions allows, or None if it has no such table."""
        most, has_table = _positions(self.model)
        return most if has_table and self.documents is None else None

    def check_length(self) -> list[str]:
        """Refuse or remark on a sequence beyond the model's positions, which a capture without values cannot see."""
        most, has_table = _positions(self.model)
        if most is None or min(self.length, self.documents or self.length) <= most:
            return []
        if has_table:
            raise TracefitError(f"--seq is {self.length}, and the model has a table of only {most} positions.")
        return [f"--seq is beyond the {most} positions in the model's config, so the real step may fail."]

    @property
    def usable_bytes(self) -> int | None:
        """The device's memory without what kernels and the allocator reserve, or None if it is unknown."""
        return safe_bytes_of(self.device, self.ranks > 1)

    @property
    def builds_on_tier(self) -> bool:
        """Whether the weights must be built offloaded, as the device could not hold them until `Fit`'s first call.

        `Fit` itself builds frozen weights on its tier as needed, and moves them once the optimizer is attached.
        """
        held = (each for each in self.model.parameters() if each.requires_grad or self.attach is Attach.NO)
        size, usable = sum(each.nbytes for each in held) // self.ranks, self.usable_bytes
        return self.offloads_parameters or (self.offload is not None and usable is not None and size > usable)

    def run(self) -> Report | NoPlan:
        """The result of a dry run of this job."""
        ids = torch.zeros(self.batch, self.length, dtype=torch.long)
        transforms = [getattr(requests, name)(*args, **kwargs) for name, args, kwargs in self._requests()]
        inputs, optimizer = {"input_ids": ids, "labels": ids}, OPTIMIZERS[self.optimizer][0]
        if self.documents is not None:
            positions = (torch.arange(self.length) % self.documents).repeat(self.batch, 1)
            inputs |= {"position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
        return dry_run(
            self.model,
            inputs,
            transforms,
            RankCounts(
                self.ranks, self.tensor_ranks, self.context_ranks, self.expert_ranks if self.expert_ranks > 1 else None
            ),
            self.device,
            optimizer,
            self.executors,
            self.attach,
        )

    def smallest(self) -> NoPlan:
        """The job's smallest plan, which a dry run with a budget of one byte describes."""
        result = dataclasses.replace(self, budget="1").run()
        assert isinstance(result, NoPlan)
        return result

    def _requests(self) -> list[tuple[str, tuple[Any, ...], dict[str, Any]]]:
        fit = {"optimizer": OPTIMIZERS[self.optimizer][0], "offload_to": self.offload}
        offload = {"to": self.offload, "parameters": self.builds_on_tier or None}
        chosen: list[tuple[Any, str, tuple[Any, ...], dict[str, Any]]] = [
            (self.ranks > self.tensor_ranks or self.param_dtype, "FSDP", (), {"param_dtype": self.param_dtype}),
            (self.tensor_ranks > 1, "TensorParallel", (), {}),
            (self.context_ranks > 1, "ContextParallel", (), {}),
            (self.expert_ranks > 1, "ExpertParallel", (), {}),
            (self.quantize, "Quantize", (self.quantize,), {}),
            (self.float8, "Float8Matmul", (self.float8,), {}),
            (not any(map(quantized.is_packed, self.model.parameters())), "Materialize", (self.name,), {}),
            (self.chunks_loss, "ChunkedLoss", (), {}),
            (self.builds_on_tier or (self.offload and not self.budget), "Offload", (), offload),
            (self.budget, "Fit", (self.budget,), fit),
        ]
        return [
            (name, args, {key: value for key, value in kwargs.items() if value is not None})
            for is_wanted, name, args, kwargs in chosen
            if is_wanted
        ]

    def after_jit(self) -> list[str]:
        """The advice to call `attach`, if the job needs that."""
        if self.attach is Attach.NO:
            return []
        option = ", in_backward=True" * self.in_backward
        return [f"Then, with the optimizer made from its parameters: tracefit.attach(model, optimizer{option})"]

    def code(self) -> list[str]:
        """The Python that sets this job up. The last line has the arguments of `thunder.jit`."""
        calls, texts = self._requests(), []
        lines, meshes = self._meshes({name for name, _, _ in calls})
        for name, args, kwargs in calls:
            named = (f"{key}={_literal(value)}" for key, value in kwargs.items())
            texts.append(f"{name}({', '.join([*filter(None, [meshes.get(name)]), *map(_literal, args), *named])})")
        executors = f", executors={json.dumps(self.executors)}" * bool(self.executors)
        return [*lines, f"transforms=[{', '.join(texts)}]{executors}"]

    def _meshes(self, names: Collection[str]) -> tuple[list[str], dict[str, str]]:
        """The lines that make the meshes, and each transform's mesh. FSDP shards over context-parallel ranks too."""

        def line(name: str, **sizes: int) -> str:
            dims = ", ".join(f'"{each}"' for each in sizes)
            return f'{name} = init_device_mesh("{self.device.type}", {(*sizes.values(),)}, mesh_dim_names=({dims}))'

        data, context, tensor = self.ranks // self.batch_ranks, self.context_ranks, self.tensor_ranks
        lines, meshes = [], dict[str, str]()
        if tensor > 1 and "FSDP" in names:
            lines.append(line("mesh", dp=data * context, tp=tensor))
            meshes |= {"FSDP": 'mesh["dp"]', "TensorParallel": 'mesh["tp"]', "ContextParallel": 'mesh["dp"]'}
        if 1 < self.expert_ranks < data * context:
            sizes = {"dp": data * context // self.expert_ranks, "ep": self.expert_ranks}
            lines[:] = [line("mesh", **sizes, **{"tp": tensor} if tensor > 1 else {})]
            meshes |= {"FSDP": 'mesh["dp", "ep"]', "ExpertParallel": 'mesh["ep"]'}
        if context > 1 and data > 1:
            lines.append(line("parts", dp=data, cp=context, **{"tp": tensor} if tensor > 1 else {}))
            meshes["ContextParallel"] = 'parts["cp"]'
        return lines, meshes


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else ascii(value)
    return next((text for each, text in OPTIMIZERS.values() if each is value), repr(value))
