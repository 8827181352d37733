"""The disk tier: background threads write and read while the trace computes."""

import contextlib
import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from tracefit.errors import TracefitError
from tracefit.executors.offload.copier import Copier
from tracefit.executors.offload.files import Bytes, MappedFile, SavedFile, whole_pages
from tracefit.executors.offload.folder import PrivateFolder
from tracefit.executors.offload.pinned import PinnedPool
from tracefit.executors.offload.tier import Tier

_THREADS = 2
_LARGEST_SHARED_FILE = 2**32


class DiskTier(Tier):
    """A GPU's tensors pass through pinned memory."""

    def __init__(self, name: str, copier: Copier, pool: PinnedPool, parent: Path) -> None:
        super().__init__(name, copier, pool, parent)
        self._parent, self._folder = parent, PrivateFolder(parent)
        # By process, because a fork copies an executor without its threads.
        self._threads = defaultdict[int, ThreadPoolExecutor](lambda: ThreadPoolExecutor(_THREADS, "tracefit-offload"))
        self._numbers = itertools.count()
        self._mapped: list[MappedFile] = []

    def drain(self) -> None:
        super().drain()
        if not os.path.isdir(self._folder.path):  # That has been reported. The next call may start afresh.
            with contextlib.suppress(TracefitError):  # The next call says so. Other channels must still drain.
                self._folder = PrivateFolder(self._parent)

    def start_out(self, source: torch.Tensor) -> Callable[[], Any]:
        file, host = SavedFile(self._folder, f"saved-{os.getpid()}-{next(self._numbers)}"), self._on_host(source)
        copy = None if host is source else self.copier.start(host, source, self.copier.now())

        def write(data: Bytes) -> SavedFile:
            if copy is not None:
                copy.synchronize()
            file.write(data)
            return file

        return self._in_background(functools.partial(write, host.numpy()))

    def start_in(self, target: torch.Tensor, stored: Any) -> Callable[[], None]:
        return self._start_read(target, stored.read)

    def _house(self, data: torch.Tensor) -> torch.Tensor:
        size = whole_pages(len(data))
        if not self._mapped or self._mapped[-1].used + size > self._mapped[-1].size:
            size = max(size, min(sum(each.size for each in self._mapped) // 2, _LARGEST_SHARED_FILE))
            self._mapped.append(MappedFile(self._folder, f"weights-{next(self._numbers)}", whole_pages(size)))
        return self._mapped[-1].add(data.cpu().numpy())

    def start_fetch(self, target: torch.Tensor, housed: torch.Tensor) -> Callable[[], None]:
        for file in self._mapped:
            if (offset := file.offset_of(housed)) is not None:
                return self._start_read(target, functools.partial(file.read, offset=offset))
        return super().start_fetch(target, housed)  # The model has been copied or cast since.

    def maps(self, tensor: torch.Tensor) -> bool:
        return any(file.offset_of(tensor) is not None for file in self._mapped)

    def _on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.is_cpu else self.pool.take(len(tensor))

    def _start_read(self, target: torch.Tensor, read: Callable[[Bytes], None]) -> Callable[[], None]:
        host, free = self._on_host(target), self.copier.now()

        def load(data: Bytes) -> None:
            free.synchronize()  # The host tier shares the pool, and its last copy from this block may still be queued.
            read(data)
            if host is not target:
                with torch.inference_mode():
                    self.copier.start(target, host, free).synchronize()

        return self._in_background(functools.partial(load, host.numpy()))

    def _in_background(self, job: Callable[[], Any]) -> Callable[[], Any]:
        """A thread lets go of its job and its future only after it has reported, so neither may hold a tensor."""
        jobs, outcomes = [job], []

        def run() -> None:
            try:
                outcomes.append(jobs.pop()())
            except Exception as error:
                outcomes.append(error)

        future = self._threads[os.getpid()].submit(run)

        def finish() -> Any:
            future.result()
            if isinstance(outcomes[0], Exception):
                raise outcomes.pop()
            return outcomes.pop()

        return finish
