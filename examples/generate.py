"""Generate text with a Hugging Face model that is split over the ranks.

torchrun --nproc-per-node 2 examples/generate.py --prompt "The capital of France is"
"""

import argparse
import os
import sys
import time

import thunder
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tracefit
from tracefit import Materialize, TensorParallel

IS_FIRST = os.environ.get("RANK", "0") == "0"


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=positive, default=32, help="the most tokens to add")
    parser.add_argument("--sample", action="store_true", help="sample instead of taking the likeliest token")
    return parser.parse_args()


def main(arguments):
    try:
        config, tokenizer = AutoConfig.from_pretrained(arguments.model), AutoTokenizer.from_pretrained(arguments.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot open the model {arguments.model!r}: {str(error).splitlines()[0]}")
    inputs = tokenizer(arguments.prompt, return_tensors="pt")
    if not (length := inputs["input_ids"].size(1)):
        sys.exit("The prompt is empty. Give some text.")

    with tracefit.meta_init():
        dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model = thunder.jit(model.eval(), transforms=[TensorParallel(), Materialize(arguments.model)])

    start = time.perf_counter()
    tokens = model.generate(**inputs.to(model.device), max_new_tokens=arguments.tokens, do_sample=arguments.sample)[0]
    if IS_FIRST:
        print(tokenizer.decode(tokens, skip_special_tokens=True))
        print(
            f"{len(tokens) - length} tokens in {time.perf_counter() - start:.1f} s, compiling included.",
            file=sys.stderr,
        )


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except tracefit.TracefitError as error:
        sys.exit(str(error))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
