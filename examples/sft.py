"""Fine-tune a Hugging Face language model with TRL's SFTTrainer, from the meta device straight into shards.

python examples/sft.py
torchrun --nproc-per-node 2 examples/sft.py --data chats.jsonl --steps 50 --output tuned
torchrun --nproc-per-node 2 examples/sft.py --lora --output adapter --resume
"""

import argparse
import json
import os
import sys
from pathlib import Path

import thunder
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

import tracefit
from tracefit import FSDP, ChunkedLoss, Fit, Materialize

FORMS = 'All lines are like {"text": "..."}, or all like {"messages": [{"role": "user", "content": "..."}]}.'
CARGO = {"apples": "first", "pears": "second", "crates": "third", "barrels": "fourth", "sheep": "last"}
CHATS = [
    [
        {"role": "user", "content": question.format(cargo)},
        {"role": "assistant", "content": f"The ferry takes the {cargo} on its {crossing} crossing."},
    ]
    for question in ("When do the {} go?", "Which crossing has the {}?", "I am waiting for the {}.", "And the {}?")
    for cargo, crossing in CARGO.items()
]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    parser.add_argument("--data", type=Path, help='JSON lines with "messages" or "text" (default: a few chats)')
    parser.add_argument("--steps", type=int, default=6, help="optimizer steps in all (default: %(default)s)")
    parser.add_argument("--budget", help="the most memory for tensors on a rank (default: all of a GPU, or 3GiB)")
    parser.add_argument("--lora", action="store_true", help="train adapters only")
    parser.add_argument("--output", type=Path, help="a folder for the model, and for a checkpoint to resume from")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --output")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if arguments.output is not None and arguments.output.is_file():
        parser.error(f"--output takes a folder, and {arguments.output} is a file")
    has_checkpoint = (
        arguments.output is not None and arguments.output.is_dir() and get_last_checkpoint(arguments.output)
    )
    if arguments.resume != bool(has_checkpoint):
        parser.error("--output has a checkpoint: pass --resume" if has_checkpoint else "--output has nothing to resume")
    return arguments


def is_text(value):
    return isinstance(value, str) and bool(value.strip())


def is_chat(value):
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(isinstance(each, dict) and {"role", "content"} <= each.keys() for each in turns)


def read_data(path):
    try:
        lines = [(number, x) for number, x in enumerate(path.read_text("utf-8-sig").split("\n"), 1) if x.strip()]
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"--data takes a UTF-8 file of JSON lines, and {path} cannot be read as one: {error}")
    rows = []
    for number, line in lines:
        try:
            row = json.loads(line)
        except ValueError as error:
            sys.exit(f"Line {number} of {path} is not JSON: {error.msg}. {FORMS}")
        rows.append(row if isinstance(row, dict) else {})
    for key, is_right in {"messages": is_chat, "text": is_text}.items():
        if rows and key in rows[0]:
            if wrong := [number for (number, _), row in zip(lines, rows, strict=True) if not is_right(row.get(key))]:
                sys.exit(f'Line {wrong[0]} of {path} has no usable "{key}". {FORMS}')
            return Dataset.from_dict({key: [row[key] for row in rows]})
    sys.exit(f"{path} has nothing to train on. {FORMS}")


def main():
    arguments, has_gpu = parse_arguments(), torch.cuda.is_available()
    data = Dataset.from_dict({"messages": CHATS}) if arguments.data is None else read_data(arguments.data)
    try:
        with tracefit.meta_init():
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(arguments.model), dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"--model {arguments.model} is not a causal language model with a config: {error}")

    fit = Fit(arguments.budget or (None if has_gpu else "3GiB"))
    model = thunder.jit(model, transforms=[FSDP(), Materialize(arguments.model), ChunkedLoss(), fit])

    config = SFTConfig(
        str(arguments.output or "."),
        max_steps=arguments.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-3 if arguments.lora else 1e-4,
        lr_scheduler_type="constant",
        use_cpu=not has_gpu,
        bf16=has_gpu,
        save_strategy="steps" if arguments.output else "no",
        save_total_limit=1,
        logging_steps=1,
        report_to=[],
    )
    adapters = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM") if arguments.lora else None
    trainer = SFTTrainer(model, config, train_dataset=data, peft_config=adapters)
    trainer.train(resume_from_checkpoint=arguments.resume)
    if arguments.output is not None:
        trainer.save_model()
    if os.environ.get("RANK", "0") == "0" and thunder.cache_misses(model):
        print(tracefit.explain(model))
    trainer.accelerator.end_training()


if __name__ == "__main__":
    try:
        main()
    except tracefit.TracefitError as error:
        sys.exit(str(error))
