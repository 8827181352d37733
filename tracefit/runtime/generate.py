"""`generate` on a model that has a budget, or whose weights only its traces can use.

The model's own method runs unchanged. While it runs, each call of the model or of a submodule goes to a trace.
"""

from typing import Any

import torch

from tracefit.compat import dtensor
from tracefit.integrations.transformers import generation
from tracefit.ir import Random
from tracefit.mesh.claims import Claim
from tracefit.mesh.ranks import Ranks
from tracefit.runtime.routes import Routes
from tracefit.runtime.same_batch import SameBatch

_ADVICE = "Every rank must call generate, with the same options."


def generate(routes: Routes, batch: SameBatch, device: torch.device | None, args: Any, kwargs: Any) -> Any:
    """Run the model's own `generate` through traces, and keep the ranks in step until all have finished.

    `device` is where offloaded weights are used, or None if there are none.
    """
    model: Any = routes.model
    traced = routes.call()
    assert traced is not None

    def call(entry: Any, args: Any, kwargs: Any) -> Any:
        with generation.symbolic_counters([*args, *kwargs.values()]):
            return traced(entry, args, kwargs)

    ranks, group = batch.layout.ranks, batch.layout.data_group
    with ranks.together(_ADVICE) as vote:
        vote.claim = Claim(["a call of generate"])
    devices = {each.device for each in model.parameters()} | {torch.device("cpu"), device or torch.device("cpu")}
    batch.share_generators(map(Random, sorted(devices, key=str)))

    # Under FSDP a rank that has finished goes on calling the model, since the others need its shards.
    is_sharded, is_split = group is not None and group.size() > 1, len(ranks.batch_group) > 1
    any_unfinished = (lambda x: not _on_all(ranks, "the end of a step of generate", x)) if is_sharded else None
    any_late = (lambda x: not _on_all(ranks, "a time limit in generate", not x)) if is_split else None
    with ranks.together(_ADVICE) as vote:
        with (
            routes.all_through(call),
            dtensor.among_plain_tensors(),
            generation.synced(model, any_unfinished, any_late) as options,
        ):
            result = model.generate(*args, **kwargs | options)
        vote.claim = Claim(["the end of generate"])
    return result


def _on_all(ranks: Ranks, when: str, holds: bool) -> bool:
    with ranks.together(_ADVICE) as vote:
        vote.claim = Claim([when])
    return bool(ranks.least(int(holds)))
