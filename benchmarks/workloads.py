"""The models that figures are measured on: Llamas."""

import functools
from dataclasses import dataclass

import torch
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM


@dataclass(frozen=True)
class Workload:
    layers: int
    hidden: int
    heads: tuple[int, int]  # For queries, and for keys and values.
    feed_forward: int
    batch_shape: tuple[int, int] = (1, 256)
    vocabulary: int = 8192
    is_tied: bool = False

    def config(self):
        return LlamaConfig(
            vocab_size=self.vocabulary,
            num_hidden_layers=self.layers,
            hidden_size=self.hidden,
            num_attention_heads=self.heads[0],
            num_key_value_heads=self.heads[1],
            intermediate_size=self.feed_forward,
            tie_word_embeddings=self.is_tied,
            max_position_embeddings=2**20,
            use_cache=False,
        )

    def model(self):
        torch.manual_seed(0)
        return LlamaForCausalLM(self.config()).train()

    def step(self, model, seed=0):
        ids = torch.randint(self.vocabulary, self.batch_shape, generator=torch.Generator().manual_seed(seed))
        model.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()


LONG = Workload(layers=8, hidden=256, heads=(4, 2), feed_forward=704, batch_shape=(2, 1024))
WIDE = Workload(layers=4, hidden=512, heads=(8, 4), feed_forward=1408)
TINY = Workload(layers=2, hidden=32, heads=(4, 2), feed_forward=88, batch_shape=(2, 16), vocabulary=128)
LOAD = Workload(layers=12, hidden=1024, heads=(16, 4), feed_forward=2816, vocabulary=32000)
DEEP = Workload(layers=16, hidden=256, heads=(4, 2), feed_forward=704, batch_shape=(1, 128), vocabulary=1536)
BROAD = Workload(layers=2, hidden=64, heads=(4, 2), feed_forward=2048, batch_shape=(1, 4096), vocabulary=512)
LLAMA_135M = Workload(30, 576, (9, 3), 1536, batch_shape=(8, 512), vocabulary=49152, is_tied=True)
LLAMA_1B = Workload(16, 2048, (32, 8), 8192, batch_shape=(4, 4096), vocabulary=128256, is_tied=True)
LLAMA_8B = Workload(32, 4096, (32, 8), 14336, batch_shape=(1, 8192), vocabulary=128256)


def checkpointed(model, **options):
    for layer in model.model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False, **options)
    return model
