"""A disk cache of Inductor's generated code, keyed by the graph that it was compiled from.

Inductor's own cache is consulted only after AOTAutograd has traced the graph twice more, and after seconds of imports
that running the code does not need. This cache is in the same folder, and the same settings turn it off.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

_IMPORT = re.compile(r"^from torch\._inductor\S* import (?:\w+ as )?(\w+)\n", re.MULTILINE)


class Code(NamedTuple):
    """The `source` of a module that Inductor has generated, valid for the sizes that satisfy the expression `guards`.

    Its kernels assume that the inputs at the positions `realigned` are aligned, and write to those at the positions
    `written`.
    """

    source: str
    guards: str
    realigned: list[int]
    written: list[int]

    @staticmethod
    def of(graph: Any, guards: str) -> "Code":
        """Extract the code from a result of `compile_fx_inner`, without the Inductor imports that it does not use."""
        source, written = graph.source_code, [*graph.mutated_input_idxs]
        source = _IMPORT.sub(lambda line: line[0] * (len(re.findall(rf"\b{line[1]}\b", source)) > 1), source)
        aligns_itself = getattr(graph, "_defers_input_alignment", False)  # Since torch 2.12, for read-only inputs.
        return Code(source, guards, [at for at in graph.inputs_to_check if at in written or not aligns_itself], written)

    def load(self) -> Callable[[list[Any]], Sequence[torch.Tensor]]:
        """Import the source, and return its entry point, wrapped to copy the inputs that are not aligned."""
        from torch._inductor.codecache import PyCodeCache
        from torch._inductor.utils import align_inputs_from_check_idxs

        written: Any = set(self.written)
        return align_inputs_from_check_idxs(PyCodeCache.load(self.source).call, self.realigned, written)


class GraphCache:
    """The cache entries of one graph, which iterating yields. Create it while Inductor's settings are in force."""

    def __init__(self, graph: torch.fx.GraphModule, inputs: object) -> None:
        from torch._inductor import config
        from torch._inductor.runtime.cache_dir_utils import cache_dir

        self._folder: Path | None = None
        is_on = config.fx_graph_cache and not config.force_disable_caches
        if is_on and not graph.graph.find_nodes(op="get_attr"):  # The values of constants are not in its text.
            values = tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
            devices = dict.fromkeys(each.device for each in values if isinstance(each, torch.Tensor))
            settings = config.get_config_copy(), torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
            facts = graph.code, inputs, settings, [*map(_describe, devices)], _versions(), os.getenv("TRITON_INTERPRET")
            self._folder = Path(cache_dir(), "tracefit", _digest(json.dumps(facts, default=_as_text)))

    def __iter__(self) -> Iterator[Code]:
        for path in sorted(self._folder.glob("*.json")) if self._folder else ():
            with contextlib.suppress(OSError, ValueError):  # The cache is being cleared, so the code is recompiled.
                if _digest(text := path.read_text()) == path.stem:
                    yield Code(*json.loads(text))

    def add(self, code: Code) -> None:
        """Write `code` to disk atomically, unless caching is off for this graph."""
        from torch._inductor.codecache import write_atomic

        if self._folder is not None:
            text = json.dumps(code)
            write_atomic(str(self._folder / f"{_digest(text)}.json"), text, make_dirs=True)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _as_text(value: object) -> object:
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)


def _describe(device: torch.device) -> object:
    if device.type != "cuda":
        return device, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads(), _instruction_sets()
    own = torch.cuda.get_device_properties(device)
    return device, own.name, own.major, own.minor, own.multi_processor_count


@functools.cache
def _instruction_sets() -> str:
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    return str(pick_vec_isa())


@functools.cache
def _versions() -> object:
    """Return the versions of torch and Triton, and a digest of this file, since it decides what is stored."""
    triton = next((each.version for each in metadata.distributions(name="triton")), None)
    return torch.__version__, torch.version.git_version, triton, _digest(Path(__file__).read_text())
