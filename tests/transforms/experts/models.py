"""Small mixtures of experts, with and without adapters."""

import copy

import peft
import torch
import transformers as hf

from tests.models import LAYERS, TOKENS
from tests.parity import jit
from tracefit import full_state_dict

SIZES = TOKENS | LAYERS | {"num_key_value_heads": 2, "head_dim": 8, "num_experts_per_tok": 2, "use_cache": False}
MIXTURES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24, "output_router_logits": True},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 32, "sliding_window": 6},
    "olmoe": {"num_experts": 4, "intermediate_size": 16},
    "mixtral": {"num_local_experts": 7, "intermediate_size": 48},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def config_of(name, **changes):
    return hf.AutoConfig.for_model(name, **SIZES | MIXTURES[name] | changes)


def mixture(name="qwen3_moe", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config_of(name, initializer_range=0.1, **changes), dtype=dtype)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            parameter.normal_(std=0.1) if key.endswith("bias") else None
    return model.train()


def lora(rank=4, on_experts=True):
    stacks = STACKS if on_experts else []
    options = {"target_modules": ["q_proj", "o_proj"], "target_parameters": stacks, "init_lora_weights": False}
    return peft.LoraConfig(r=rank, lora_alpha=3 * rank, **options)


def adapted(model, rank=4, on_experts=True):
    return peft.get_peft_model(model, lora(rank, on_experts))


def rounded_pair(model, *transforms):
    """The jitted model, after an eager copy that has its rounded weights."""
    eager, jitted = copy.deepcopy(model), jit(model, *transforms)
    eager.load_state_dict(full_state_dict(jitted))
    return eager, jitted
