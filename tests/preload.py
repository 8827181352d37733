"""The slow imports, which each worker does first, and so does the process that forks the ranks."""

import atexit
import gc
import importlib

for name in (
    *("peft", "tests.models", "tests.parity", "tests.ranks", "torch._dynamo", "torch.distributed.checkpoint"),
    *("peft.tuners.lora.bnb", "torch.export._trace"),
    *("tracefit.runtime.setup", "transformers.models.llama.modeling_llama", "transformers.trainer"),
):
    importlib.import_module(name)
gc.freeze()  # Each measurement of memory collects garbage, and would walk all of these modules.
atexit.register(gc.unfreeze)  # Or Triton reports its objects as leaked.
