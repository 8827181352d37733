"""Fine-tune a Hugging Face language model that no rank ever holds whole.

python examples/finetune.py
torchrun --nproc-per-node 2 examples/finetune.py --model distilbert/distilgpt2 --data notes.txt --steps 50
torchrun --nproc-per-node 2 examples/finetune.py --lora --output adapter
python examples/finetune.py --steps 5 --output tuned && python examples/finetune.py --steps 10 --output tuned --resume
"""

import argparse
import codecs
import os
import resource
import sys
import time
import warnings
from pathlib import Path

import thunder
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tracefit
from tracefit import FSDP, ChunkedLoss, Fit, Materialize, Rematerialize

LENGTH = 96  # Tokens for each rank in a step.
LEARNING_RATE, LORA_LEARNING_RATE = 1e-4, 1e-3
BOMS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

TEXT = """\
The ferry to the island carries twelve cars, and the harvest fills forty. So the farmers load it in parts. The first \
crossing takes the apples, which bruise if they wait. The second takes the pears and the empty crates. Nobody brings \
the ladders back, because it is quicker to build new ones on the other side than to find room for them on deck.

The pilot keeps a list of everything aboard, and of the moment when each thing will next be needed. What is needed \
soon stands near the ramp. What is needed late stays on the quay, and a boy runs for it one crossing ahead. In thirty \
years the ferry has never been overloaded, and it has never sailed half empty.

Visitors ask why the island does not buy a larger boat. The pilot answers that the harvest would only grow to match \
it. A small boat and a good list, she says, will move any harvest that there is time to move. Then she rings the \
bell, counts the crates once more, and takes the ferry out past the lighthouse.
"""


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    parser.add_argument("--data", type=Path, help="a UTF-8 text file (default: a short story)")
    parser.add_argument("--steps", type=int, default=10, help="optimizer steps in all (default: %(default)s)")
    parser.add_argument("--budget", help="the most memory for tensors on a rank, such as 2GiB (default: all of a GPU)")
    parser.add_argument("--fuse", action=argparse.BooleanOptionalAction, help="compile kernels (default: on a GPU)")
    parser.add_argument(
        "--lora", nargs="?", const=8, type=int, metavar="R", help="train adapters of this rank (8) only"
    )
    parser.add_argument("--output", type=Path, help="a folder for the model, and for a checkpoint to resume from")
    parser.add_argument("--resume", nargs="?", const=True, type=Path, help="an earlier --output (default: this one)")
    arguments = parser.parse_args()
    if arguments.resume is True and arguments.output is None:
        parser.error("--resume needs a folder, or --output")
    arguments.resume = arguments.output if arguments.resume is True else arguments.resume
    if arguments.output is not None and arguments.output.is_file():
        parser.error(f"--output takes a folder, and {arguments.output} is a file")
    other = "config.json" if arguments.lora is not None else "adapter_config.json"
    if arguments.output is not None and (arguments.output / other).exists():
        parser.error(
            f"{arguments.output} already holds {'a model' if arguments.lora else 'an adapter'}. Name another --output"
        )
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if arguments.lora is not None and arguments.lora < 1:
        parser.error("--lora takes a rank of at least 1")
    return arguments


def with_adapters(model, rank):
    try:
        import peft
    except ImportError:
        sys.exit("--lora needs peft: pip install peft")
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    with tracefit.meta_init(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it by itself.
        return peft.get_peft_model(model, config)


def read_text(path):
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}. --data takes a UTF-8 text file.")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        sys.exit(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def sequences_of(text, tokenizer, config):
    """The text in pieces of one length. The last piece overlaps the one before it."""
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(ids) < 2 or not text.strip():
        sys.exit("The text is too short to learn from: it needs at least two tokens.")
    length = min(LENGTH, len(ids), getattr(config, "max_position_embeddings", LENGTH))
    return [ids[min(start, len(ids) - length) :][:length] for start in range(0, len(ids), length)]


def from_all_ranks(value):
    values = [value] * RANKS
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def say(line):
    if RANK == 0:
        print(line, flush=True)


def mebibytes(own_bytes):
    return " + ".join(f"{each / 2**20:.0f}" for each in from_all_ranks(own_bytes)) + " MiB"


def peak_bytes(device):
    """Of the GPU's tensors, or of the whole process, which is more than the tensors that a budget counts."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    arguments = parse_arguments()
    text = TEXT if arguments.data is None else read_text(arguments.data)
    say(f"Loading {arguments.model} onto {RANKS} rank{'s' * (RANKS > 1)}")
    for path in Path(arguments.model).glob("*.json"):
        with path.open("rb") as file:
            if path.name != "generation_config.json" and "index" not in path.name and file.read(3).startswith(BOMS):
                sys.exit(f"{path} starts with a BOM, which transformers cannot read. Save it as plain UTF-8.")
    try:
        config = AutoConfig.from_pretrained(arguments.model)
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        with tracefit.meta_init():
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"--model {arguments.model} is not a causal language model with a config and a tokenizer: {error}")
    if arguments.lora:
        model = with_adapters(model, arguments.lora)
    sequences = sequences_of(text, tokenizer, config)

    fitted = arguments.budget is not None or torch.cuda.is_available()
    memory = [ChunkedLoss(), Fit(arguments.budget, optimizer=torch.optim.AdamW)] if fitted else [Rematerialize()]
    executors = {None: None, True: ["torchcompile"], False: ["torch"]}[arguments.fuse]
    model = thunder.jit(model, transforms=[FSDP(), Materialize(arguments.model), *memory], executors=executors)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LORA_LEARNING_RATE if arguments.lora else LEARNING_RATE)

    shards = [each.to_local() if isinstance(each, DTensor) else each for each in model.parameters()]
    device = shards[0].device
    say(f"Weights by rank: {mebibytes(sum(each.nbytes for each in shards))}. The first step also compiles.")
    model.train()
    torch.manual_seed(RANK)
    done = 0
    if arguments.resume is not None:
        tracefit.load(arguments.resume / "checkpoint", model, optimizer)
        done = max(int(state["step"]) for state in optimizer.state.values())
        say(f"Resumed after step {done}" + ". Raise --steps to train further." * (done >= arguments.steps))

    for step in range(done, arguments.steps):
        start = time.perf_counter()
        ids = sequences[(step * RANKS + RANK) % len(sequences)][None].to(device)
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        say(
            f"step {step + 1}/{arguments.steps}  loss {sum(from_all_ranks(loss.item())) / RANKS:.4f}  "
            f"{time.perf_counter() - start:.1f} s  peak memory by rank {mebibytes(peak_bytes(device))}"
        )
        if step == done:
            say(tracefit.explain(model))

    if arguments.output is not None:
        tracefit.save(arguments.output / "checkpoint", model, optimizer)
        tracefit.export(arguments.output, model)
        say(f"Saved {'the adapter ' * bool(arguments.lora)}to {arguments.output}, which from_pretrained opens.")


if __name__ == "__main__":
    try:
        main()
    except tracefit.TracefitError as error:
        sys.exit(str(error))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
