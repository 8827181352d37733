"""Trace transforms for Lightning Thunder that fit a PyTorch model to your hardware."""

from tracefit.compat import collector as _collector  # First, because `compat` is what lets Thunder import.

with _collector.rare_collections():
    from tracefit.errors import TracefitError
    from tracefit.integrations.hooks import hook_into_trainers as _hook_into_trainers
    from tracefit.materialize.export import export
    from tracefit.materialize.load import load
    from tracefit.materialize.record import meta_init
    from tracefit.materialize.save import save
    from tracefit.materialize.state_dict import full_state_dict
    from tracefit.report.dry_run import plan
    from tracefit.report.explain import explain
    from tracefit.runtime.setup import hook_into_jit as _hook_into_jit
    from tracefit.runtime.updates.attach import attach
    from tracefit.transforms.requests import (
        FSDP,
        ChunkedLoss,
        ContextParallel,
        ExpertParallel,
        Fit,
        Float8Matmul,
        Materialize,
        Offload,
        Quantize,
        Rematerialize,
        TensorParallel,
    )
    from tracefit.transforms.sharding.custom import Float8Gather, Gather

_hook_into_jit(on_set_up=_hook_into_trainers)

__all__ = [
    "FSDP",
    "ChunkedLoss",
    "ContextParallel",
    "ExpertParallel",
    "Fit",
    "Float8Gather",
    "Float8Matmul",
    "Gather",
    "Materialize",
    "Offload",
    "Quantize",
    "Rematerialize",
    "TensorParallel",
    "TracefitError",
    "attach",
    "explain",
    "export",
    "full_state_dict",
    "load",
    "meta_init",
    "plan",
    "save",
]
