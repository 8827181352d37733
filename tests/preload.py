"""The slow imports, which the process that forks the ranks does once."""

import gc
import importlib

for name in (
    *("peft", "tests.models", "tests.parity", "tests.ranks", "torch._dynamo", "torch.distributed.checkpoint"),
    *("tracefit.runtime.setup", "transformers.models.llama.modeling_llama", "transformers.trainer"),
):
    importlib.import_module(name)
gc.freeze()  # A collection in a rank would otherwise copy all of their pages.
