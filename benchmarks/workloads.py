"""The models that figures are measured on: float32 Llamas with a vocabulary of 8192."""

import functools
from dataclasses import dataclass

import torch
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 8192


@dataclass(frozen=True)
class Workload:
    layers: int
    hidden: int
    heads: int
    feed_forward: int
    batch_shape: tuple[int, int]

    def model(self):
        torch.manual_seed(0)
        config = LlamaConfig(
            vocab_size=VOCABULARY,
            num_hidden_layers=self.layers,
            hidden_size=self.hidden,
            num_attention_heads=self.heads,
            num_key_value_heads=self.heads // 2,
            intermediate_size=self.feed_forward,
            use_cache=False,
        )
        return LlamaForCausalLM(config).train()

    def step(self, model, seed=0):
        ids = torch.randint(VOCABULARY, self.batch_shape, generator=torch.Generator().manual_seed(seed))
        model.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()


LONG = Workload(layers=8, hidden=256, heads=4, feed_forward=704, batch_shape=(2, 1024))
WIDE = Workload(layers=4, hidden=512, heads=8, feed_forward=1408, batch_shape=(1, 256))


def checkpointed(model):
    for layer in model.model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    return model
