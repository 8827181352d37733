"""QLoRA of a mixture of experts on one 24 GB card, with adapters on attention and on the experts.

python examples/experts.py --data chats.jsonl --steps 200 --output adapter
python examples/experts.py --tiny                                  # a small random model, which also runs on a CPU
torchrun --nproc-per-node 2 examples/experts.py --tiny             # each rank keeps half of the experts
"""

import argparse
import os
import sys
from pathlib import Path

import thunder
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from sft import CHATS, read_data
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import tracefit
from tracefit import FSDP, ChunkedLoss, ExpertParallel, Fit, Materialize, Quantize

TINY_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="Qwen/Qwen3-30B-A3B", help="a Hub name or a folder (default: %(default)s)")
    parser.add_argument("--tiny", action="store_true", help="train a small random model instead")
    parser.add_argument("--data", type=Path, help='JSON lines with "messages" or "text" (default: a few chats)')
    parser.add_argument("--steps", type=int, default=6, help="optimizer steps (default: %(default)s)")
    parser.add_argument("--budget", help="the most memory for tensors on a rank (default: all of a GPU, or 3GiB)")
    parser.add_argument("--output", type=Path, help="a folder for the adapter")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if arguments.output is not None and arguments.output.is_file():
        parser.error(f"--output takes a folder, and {arguments.output} is a file")
    return arguments


def main():
    arguments, has_gpu = parse_arguments(), torch.cuda.is_available()
    data = Dataset.from_dict({"messages": CHATS}) if arguments.data is None else read_data(arguments.data)
    adapters = LoraConfig(
        r=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        task_type="CAUSAL_LM",
    )
    try:
        tokenizer = AutoTokenizer.from_pretrained(TINY_TOKENIZER if arguments.tiny else arguments.model)
        with tracefit.meta_init():
            if arguments.tiny:
                config = AutoConfig.for_model("qwen3_moe", vocab_size=len(tokenizer), **TINY)
            else:
                config = AutoConfig.from_pretrained(arguments.model)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if has_gpu else torch.float32)
            model = get_peft_model(model, adapters)
    except (OSError, ValueError) as error:
        sys.exit(f"--model {arguments.model} is not a mixture of experts with a config and a tokenizer: {error}")

    # With its adapters and their optimizer, the 30B model is a little larger than the card. The rest is offloaded.
    fit = Fit(arguments.budget or (None if has_gpu else "3GiB"), offload_to="cpu" if has_gpu else None)
    transforms = [Quantize("nf4"), Materialize(None if arguments.tiny else arguments.model), ChunkedLoss(), fit]
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        transforms += [FSDP(), ExpertParallel()]
    model = thunder.jit(model, transforms=transforms)

    settings = SFTConfig(
        str(arguments.output or "."),
        max_steps=arguments.steps,
        max_length=4096,
        per_device_train_batch_size=1,
        learning_rate=1e-2 if arguments.tiny else 1e-4,
        use_cpu=not has_gpu,
        bf16=False,  # The weights are bfloat16 already.
        save_strategy="no",
        logging_steps=1,
        report_to=[],
    )
    trainer = SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    if arguments.output is not None:
        trainer.save_model()
    if os.environ.get("RANK", "0") == "0":
        print(tracefit.explain(model))
    trainer.accelerator.end_training()


if __name__ == "__main__":
    try:
        main()
    except tracefit.TracefitError as error:
        sys.exit(str(error))
