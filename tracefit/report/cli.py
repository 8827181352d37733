"""`tracefit plan`: whether a training job will fit, without its weights or its machines."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, cast

import torch

from tracefit.compat.collector import rare_collections
from tracefit.errors import InternalError, TracefitError, printable
from tracefit.executors.quantized.formats import TARGETS, as_weight
from tracefit.executors.rules.device import NAMED
from tracefit.integrations import quantized
from tracefit.planner.refusal import NoPlan
from tracefit.report.boundary import MOST_TOKENS, fewest_ranks, largest_batch, longest_sequence
from tracefit.report.devices import device_for, typed_bytes, usable_bytes
from tracefit.report.dry_run import Attach
from tracefit.report.explain import Report, checked_path
from tracefit.report.frozen import Adapters
from tracefit.report.job import OPTIMIZERS, Job, check_installed, meta_model, takes_positions
from tracefit.report.remedies import remedies
from tracefit.report.splits import faster_for_experts, fastest_split
from tracefit.transforms.budget import enough_for
from tracefit.transforms.requests import SCALINGS

NOTHING_FITS, BAD_INPUT, INTERNAL_FAULT = 1, 2, 3
_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
}


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises a `TracefitError` where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise TracefitError(f"{message}. See `{self.prog} --help`.")


def _count(word: str | None = None, most: int = 2**24) -> Callable[[str], int | None]:
    def parse(text: str) -> int | None:
        if text.lower() == word:
            return None
        if not (text.isdecimal() and len(text) < 12 and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from 1 to {most}" + f", nor {word}" * bool(word)
            )
        return int(text)

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tracefit", allow_abbrev=False)
    plan = parser.add_subparsers(dest="command", required=True).add_parser(
        "plan", help="see whether a training job will fit", description=__doc__, allow_abbrev=False
    )
    add = plan.add_argument
    add("model", metavar="MODEL", help="a Hugging Face Hub name, or a folder with a config.json")
    add("--ranks", type=_count("min", 2**16), default=1, metavar="N", help="all ranks, or min for the fewest that fit")
    add(
        "--batch",
        type=_count("max"),
        default=1,
        metavar="B",
        help="sequences on each rank, or max for the most that fit",
    )
    add("--seq", type=_count("max"), required=True, metavar="S", help="tokens in each sequence, or max for the most")
    add("--documents", type=_count(), metavar="LENGTH", help="pack each sequence with documents of this length")
    add("--budget", metavar="X", help="memory for each rank, such as 70GiB (default: nine tenths of a named GPU's)")
    add("--device", help=f"{', '.join(NAMED)}, or a profile's file (default: this machine's kind)")
    add("--tensor-parallel", "--tp", type=_count(), metavar="T", help="ranks that split each layer (default: 1)")
    add(
        "--context-parallel",
        "--cp",
        type=_count("auto"),
        default=1,
        metavar="C",
        help="ranks that split each sequence, or auto for the fastest split of --ranks",
    )
    add(
        "--expert-parallel",
        "--ep",
        type=_count("auto"),
        default=1,
        metavar="E",
        help="ranks among which the experts are divided, or auto for the faster of that and gathering them",
    )
    add("--dtype", choices=_DTYPES, type=str.lower, help="of the weights (default: the config's)")
    add("--param-dtype", choices=_DTYPES, type=str.lower, help="to compute in, as FSDP's param_dtype")
    add("--optimizer", choices=OPTIMIZERS, type=str.lower, default="none", help="whose memory counts (default: none)")
    add("--lora", nargs="?", const=8, type=_count(), metavar="R", help="train only adapters of this rank (8)")
    add("--qlora", nargs="?", const=8, type=_count(), metavar="R", help="the same, on bitsandbytes' 4-bit weights")
    add("--lora-targets", metavar="LIST", help="modules and stacks to adapt, such as q_proj,experts.down_proj")
    add("--quantize", choices=TARGETS, type=str.lower, help="store the frozen weights so, experts included")
    add("--float8", nargs="?", const="rowwise", choices=SCALINGS, type=str.lower, help="multiply in float8")
    add("--offload", nargs="?", const="cpu", metavar="FOLDER", help="move what must to host memory, or a folder")
    add("--host-memory", metavar="X", help="the host memory that each rank may offload to (default: any)")
    add("--offload-parameters", action="store_true", help="keep the weights there too")
    add("--in-backward", action="store_true", help="update each weight inside the backward pass")
    add("--chunked-loss", action=argparse.BooleanOptionalAction, help="never hold the logits (default: with a budget)")
    add("--no-fuse", action="store_true", help="plan for eager's own kernels on a GPU too")
    add("--json", action="store_true", help="print JSON")
    add("--save", metavar="FILE", help="also save the whole report, as .html or .json")
    return parser


def _job(options: argparse.Namespace) -> Job:
    """The job that the options describe. Quick checks come before the model is built."""
    device, budget, across = device_for(options.device), options.budget, options.tensor_parallel or 1
    context = options.context_parallel or 1
    if budget is not None:
        typed_bytes(budget, "--budget")
    elif (usable := usable_bytes(device)) is not None:
        budget = enough_for(usable)
    if options.save is not None:
        checked_path(options.save)
    if options.host_memory is not None:
        device = dataclasses.replace(device, host_memory=typed_bytes(options.host_memory, "--host-memory"))
    if (searches := [options.ranks, options.batch, options.seq].count(None)) > 1:
        raise TracefitError("Either --ranks is min, or --batch or --seq is max. Give the others a number.")
    if options.context_parallel is None and (searches or budget is None):
        raise TracefitError(
            "--context-parallel auto needs numbers for --ranks, --batch and --seq, and a --budget or a --device whose "
            "memory is known."
        )
    if options.expert_parallel != 1 and None in (options.ranks, options.context_parallel):
        raise TracefitError("--expert-parallel needs numbers for --ranks and --context-parallel.")
    if options.expert_parallel is None and searches:
        raise TracefitError("--expert-parallel auto needs numbers for --batch and --seq.")
    if options.expert_parallel not in (None, 1) and options.ranks % (across * options.expert_parallel):
        raise TracefitError(
            f"--ranks must be a multiple of --expert-parallel{' times --tensor-parallel' * (across > 1)}."
        )
    if (options.lora_targets is not None or options.quantize) and options.lora is None and options.qlora is None:
        raise TracefitError("--quantize and --lora-targets need --lora, since only frozen weights are quantized.")
    if options.in_backward and options.optimizer == "none":
        raise TracefitError("--in-backward needs an --optimizer, such as adamw-fused.")
    if budget is None and searches:
        raise TracefitError("To find what fits, give --budget, or a --device whose memory is known.")
    if (options.ranks or 0) % (across * context):
        names = " times ".join(["--tensor-parallel"] * (across > 1) + ["--context-parallel"] * (context > 1))
        raise TracefitError(
            f"--ranks counts all ranks, so it must be a multiple of {names}, which is {across * context}."
        )
    if (options.batch or 1) * (options.seq or 1) > MOST_TOKENS:
        raise TracefitError(f"--batch times --seq is over {MOST_TOKENS} tokens. The batch is that of one rank.")
    if options.offload not in (None, "cpu") and (not options.offload or os.path.isfile(options.offload)):
        raise TracefitError(f"--offload takes a folder, or nothing for host memory, not {options.offload!r}.")
    offload = options.offload or ("cpu" if options.offload_parameters else None)
    if offload == "cpu" and device.type == "cpu":
        raise TracefitError("On a CPU, offloading needs a folder. Pass --offload FOLDER, or name a GPU with --device.")
    if options.qlora is not None:
        if options.lora is not None or across > 1 or options.quantize:
            raise TracefitError("--qlora goes with neither --lora nor --tensor-parallel nor --quantize. Leave one out.")
        check_installed("bitsandbytes", "--qlora")
        options.lora = options.qlora
    if "8bit" in options.optimizer:
        check_installed(OPTIMIZERS[options.optimizer][1].partition(".")[0], f"--optimizer {options.optimizer}")
    targets = None if options.lora_targets is None else options.lora_targets.replace(",", " ").split()
    if targets == []:
        raise TracefitError("--lora-targets is empty. Name some modules, as in q_proj,v_proj.")
    adapters = options.lora and Adapters(options.lora, targets)
    model, notes = meta_model(options.model, _DTYPES.get(options.dtype), adapters, options.qlora is not None)
    if options.documents is not None and not takes_positions(model):
        raise TracefitError(f"--documents needs a model that takes position_ids, and {options.model!r} does not.")
    return Job(
        options.model,
        model,
        notes,
        device,
        options.ranks or across * context,
        across,
        context,
        options.batch or 1,
        options.seq or 1,
        budget and budget.strip(),
        _DTYPES.get(options.param_dtype),
        options.optimizer,
        budget is not None if options.chunked_loss is None else options.chunked_loss,
        offload,
        options.offload_parameters,
        ["torch"] if options.no_fuse else None,
        options.in_backward,
        options.documents,
        options.quantize,
        options.expert_parallel or 1,
        options.float8,
    )


def _refusal(job: Job, failure: NoPlan) -> tuple[list[str], dict[str, object]]:
    found = [*remedies(job, failure)]
    changes = [*map(str, found)] or [
        "No one change that was tried would fit. --ranks min finds the fewest ranks that do."
    ]
    lines = [*failure.message.splitlines()[:2], *failure.notes, *changes]
    sizes = {"smallest_budget_bytes": failure.need, "host_bytes": failure.host_bytes, "disk_bytes": failure.disk_bytes}
    return lines, sizes | {
        "peak_by_kind": dict(failure.kinds),
        "summary": lines,
        "changes": [x._asdict() for x in found],
    }


def _describe(job: Job) -> str:
    count = sum(as_weight(x).numel() * (1 + quantized.is_packed(x)) for x in job.model.parameters())
    team = f"team of {job.batch_ranks} " * (job.context_ranks > 1)
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M"
    return (
        f"{printable(job.name)}: {size} parameters in {_name(job.dtype)}, on {job.ranks} "
        f"rank{'s' * (job.ranks > 1)} of {printable(job.device.name)}, each {team}"
        f"with {job.batch} x {job.length} tokens{f' in documents of {job.documents}' * bool(job.documents)}."
    )


def _notes(job: Job, options: argparse.Namespace) -> Iterator[str]:
    """Remarks on where a real job may need more memory than this plan."""
    yield from (*job.notes, *job.check_length())
    if job.optimizer == "none":
        yield "No optimizer is counted. Most jobs need --optimizer adamw."
    if options.dtype is None and job.dtype.itemsize < 4:
        trained = ", with their gradients and optimizer state" * (options.lora is None)
        yield (
            f"The weights are {_name(job.dtype)}, as in the config{trained}. To keep them in float32, pass "
            f"--dtype float32 --param-dtype {_name(job.dtype)}."
        )
    if options.lora is not None and job.dtype.itemsize < 4 and options.param_dtype is None:
        yield (
            "The adapters are float32, as peft makes them, which is slower and takes more memory. To compute them in "
            f"{_name(job.dtype)}, pass --param-dtype {_name(job.dtype)}."
        )
    if options.qlora is not None and job.ranks > 1:
        yield "Each rank loads all the 4-bit weights before thunder.jit shards them, and keeps all their scales."
    if options.in_backward:
        yield "--in-backward allows no clipping, no GradScaler and no accumulation."
    if None in (options.ranks, options.batch, options.seq):
        yield "The search leaves no memory for a padded batch's mask, or for gradients that accumulate."
    if options.device is None and job.device.type == "cpu":
        yield "This is a plan for CPUs. For GPUs, pass --device."


def _heading(job: Job, options: argparse.Namespace) -> str:
    in_4_bits, targets = options.qlora is not None, 'target_modules="all-linear"'
    if options.lora_targets is not None:
        config = cast(Any, job.model).peft_config["default"]
        named = {name: sorted(getattr(config, name) or ()) for name in ("target_modules", "target_parameters")}
        targets = ", ".join(f"{name}={json.dumps(each)}" for name, each in named.items())
    adapters = f", after get_peft_model with LoraConfig(r={options.lora}, {targets})" * bool(options.lora)
    packing = (
        ' and BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, '
        f"bnb_4bit_compute_dtype={job.dtype})"
    )
    return f"For thunder.jit, on a model built with dtype={job.dtype}{packing * in_4_bits}{adapters}:"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _smaller(job: Job, options: argparse.Namespace) -> Job | None:
    if options.seq is None and job.length > 16:
        return dataclasses.replace(job, length=job.length * 7 // 128 * 16 or 16)
    return dataclasses.replace(job, batch=job.batch * 7 // 8) if options.batch is None and job.batch > 1 else None


def _plan(options: argparse.Namespace) -> int:
    (job := _job(options)).check_length()
    searches = (options.batch, largest_batch), (options.ranks, fewest_ranks), (options.seq, longest_sequence)
    job = next((search(job) for given, search in searches if given is None), job)
    if options.context_parallel is None:
        job, result, splits = fastest_split(job, 1 if options.qlora else options.tensor_parallel)
    elif options.expert_parallel is None:
        job, result, splits = faster_for_experts(job)
    else:
        result, splits = job.run(), []
    # A search only estimates what the host's limit leaves to the device.
    while isinstance(result, NoPlan) and result.is_tier_full and (smaller := _smaller(job, options)):
        result = (job := smaller).run()
    notes = [*map(str, splits), *_notes(job, options)]
    if isinstance(result, Report):
        lines = [
            repr(result),
            "",
            *notes,
            _heading(job, options),
            *job.code(),
            *job.after_jit(),
        ]
        result._add_notes(notes)
        data = result._data(with_steps=False) | {"transforms": job.code()[-1], "code": "\n".join(job.code())}
        data |= {"attach": job.attach is not Attach.NO, "in_backward": job.in_backward}
        if options.save is not None:
            result.save(options.save)
    else:
        notes += ["No report is saved, as there is no plan."] * (options.save is not None)
        lines, data = _refusal(job, result._replace(notes=(*result.notes, *notes)))
    fits = isinstance(result, Report)
    shape = {"ranks": job.ranks, "tensor_ranks": job.tensor_ranks, "batch": job.batch, "seq": job.length}
    shape |= {"context_ranks": job.context_ranks, "expert_ranks": job.expert_ranks}
    data |= {"splits": [each._asdict() for each in splits]} if splits else {}
    if options.json:
        print(
            json.dumps({"fits": fits, **shape, "device": job.device.name, "optimizer": job.optimizer, **data}, indent=1)
        )
    else:
        print(_describe(job), *lines, sep="\n")
    return 0 if fits else NOTHING_FITS


@rare_collections()
def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    try:
        return _plan(_parser().parse_args(arguments))
    except TracefitError as error:
        print(f"tracefit: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return INTERNAL_FAULT if isinstance(error, InternalError) else BAD_INPUT
    except KeyboardInterrupt:
        return 130
