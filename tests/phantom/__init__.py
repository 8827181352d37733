"""The phantom GPU, which runs torch's real CUDA build on a machine without one. See docs/phantom.md.

This file imports no torch, since the launcher runs it, and so does torch while it is being imported.
"""

import os

IS_ACTIVE = "PHANTOM_SCRATCH" in os.environ
HAS_VALUES = IS_ACTIVE and bool(os.environ.get("PHANTOM_VALUES"))

_libraries = []  # Their kernels are registered for as long as they live.


def start():
    """torch calls this as it is imported, since the launcher lists it as a backend."""
    import torch

    torch.cuda._lazy_call(_install)


def _install():
    from tests.phantom import kernels, ops

    _libraries.append(ops.install())
    kernels.install()
