"""Small instances of real architectures, and batches for them."""

import torch
import transformers as hf
from torch import nn

VOCABULARY = 97
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = TOKENS | LAYERS | {"intermediate_size": 48, "num_key_value_heads": 2, "attention_dropout": 0.1}
DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
# For comparisons between dtypes, which draw other masks. A config ignores the names that it does not have.
WITHOUT_DROPOUT = dict.fromkeys(
    [
        "dropout",
        "dropout_rate",
        "hidden_dropout",
        "attention_dropout",
        "hidden_dropout_prob",
        "attention_probs_dropout_prob",
        "resid_pdrop",
        "embd_pdrop",
        "attn_pdrop",
        "router_jitter_noise",
    ],
    0.0,
)
SEQ2SEQ = TOKENS | {"d_model": 32, "dropout": 0.1, "attention_dropout": 0.1, "decoder_start_token_id": 1}
SEQ2SEQ |= {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}

CAUSAL, CLASSIFIER = hf.AutoModelForCausalLM, hf.AutoModelForImageClassification
ARCHITECTURES = {
    "llama": (CAUSAL, DECODER | {"attention_bias": True}),
    "qwen2": (CAUSAL, DECODER | {"tie_word_embeddings": True}),
    "qwen3": (CAUSAL, DECODER | {"head_dim": 8}),
    "mistral": (CAUSAL, DECODER | {"sliding_window": 6}),
    "gemma2": (CAUSAL, DECODER | {"head_dim": 8, "sliding_window": 6}),
    "phi3": (CAUSAL, DECODER | {"resid_pdrop": 0.1}),
    "mixtral": (CAUSAL, DECODER | {"num_local_experts": 4, "router_jitter_noise": 0.1, "output_router_logits": True}),
    "gpt2": (CAUSAL, TOKENS | LAYERS | {"n_positions": 64}),
    "gpt_neox": (CAUSAL, TOKENS | LAYERS | DROPOUT | {"intermediate_size": 48}),
    "opt": (CAUSAL, TOKENS | LAYERS | {"ffn_dim": 48, "word_embed_proj_dim": 16, "max_position_embeddings": 64}),
    "bloom": (CAUSAL, TOKENS | LAYERS | DROPOUT),
    "falcon": (CAUSAL, TOKENS | LAYERS | DROPOUT),
    "bert": (hf.AutoModelForMaskedLM, TOKENS | LAYERS | {"intermediate_size": 48, "max_position_embeddings": 64}),
    "t5": (hf.AutoModelForSeq2SeqLM, TOKENS | LAYERS | {"d_kv": 8, "d_ff": 48, "decoder_start_token_id": 0}),
    "bart": (hf.AutoModelForSeq2SeqLM, SEQ2SEQ | {"max_position_embeddings": 64}),
    "vit": (
        CLASSIFIER,
        LAYERS | {"intermediate_size": 48, "image_size": 16, "patch_size": 4, "hidden_dropout_prob": 0.1},
    ),
    "resnet": (CLASSIFIER, {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1], "layer_type": "basic"}),
    "whisper": (
        hf.AutoModelForSpeechSeq2Seq,
        SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 64},
    ),
}


def construct_config(name, **changes):
    return hf.AutoConfig.for_model(name, **ARCHITECTURES[name][1] | changes)


def construct(name, **changes):
    return ARCHITECTURES[name][0].from_config(construct_config(name, **changes))


def build(name, seed=0, **changes):
    torch.manual_seed(seed)
    model = construct(name, **changes)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("bias"):
                parameter.normal_(std=0.1)
    return model.train()


def batch(name, seed=0, length=10, size=2):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (size, length), generator=generator)
    if ARCHITECTURES[name][0] is CLASSIFIER:
        return {"pixel_values": torch.randn(size, 3, 16, 16, generator=generator), "labels": ids[:, 0] % 2}
    if name == "whisper":
        return {"input_features": torch.randn(size, 8, 20, generator=generator), "labels": ids}
    return {"input_ids": ids, "labels": ids}


class Apply(nn.Module):
    """A linear layer, other members as given, and `function(self, ...)` as the forward."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        self.linear = nn.Linear(4, 4)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def block(function, **members):
    """`Apply` as the one block of a model, so that `Rematerialize()` selects it."""
    torch.manual_seed(0)
    return Apply(
        lambda self, *args, **kwargs: self.blocks[0](*args, **kwargs),
        blocks=nn.ModuleList([Apply(function, **members)]),
    )


def mlp(blocks=2, width=8):
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)) for _ in range(blocks))
    return nn.Sequential(*layers)


def odd_shapes():
    """5 rows, 1 row, 4 rows (which leave the third rank none), a scalar, an empty one, an unused one, and a tie."""
    torch.manual_seed(0)
    model = Apply(
        lambda self, x: self.one(self.five(self.twin(self.linear(x).tanh())).tanh()) * self.scale + self.empty.sum(),
        five=nn.Linear(4, 5),
        one=nn.Linear(5, 1),
        twin=nn.Linear(4, 4),
        unused=nn.Linear(4, 6),
        scale=nn.Parameter(torch.tensor(1.5)),
        empty=nn.Parameter(torch.zeros(0, 3)),
    )
    model.twin.weight = model.linear.weight
    return model
