"""The disk tier: background threads write and read while the trace computes."""

import contextlib
import functools
import itertools
import os
import shutil
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy
import torch

from tracefit.errors import TracefitError
from tracefit.executors.offload.copier import Copier
from tracefit.executors.offload.files import Bytes, MappedFile, SavedFile
from tracefit.executors.offload.folder import PrivateFolder, naming
from tracefit.executors.offload.host import ranks_on_host
from tracefit.executors.offload.pool import Pool
from tracefit.executors.offload.tier import Tier, memory_of

_THREADS, _ZEROS = 2, 2**20


class DiskTier(Tier):
    """The tier that keeps tensors in files, in a private folder. A GPU's tensors pass through pinned memory."""

    def __init__(self, name: str, copier: Copier, pool: Pool, parent: Path) -> None:
        super().__init__(name, copier, pool, parent)
        self._parent, self._folder = parent, PrivateFolder(parent)
        # By process, because a fork copies an executor without its threads.
        self._threads = defaultdict[int, ThreadPoolExecutor](lambda: ThreadPoolExecutor(_THREADS, "tracefit-offload"))
        self._numbers = itertools.count()
        self._mapped: list[MappedFile] = []
        own: Any = weakref.ref(self)  # Its folder must go as soon as it does.
        self._resident_pool = Pool(sys.maxsize, lambda size: own()._new_file(size))

    def drain(self) -> None:
        super().drain()
        if not os.path.isdir(self._folder.path):  # That has been reported. The next call may start afresh.
            with contextlib.suppress(TracefitError):  # The next call says so. Other channels must still drain.
                self._folder = PrivateFolder(self._parent)

    def start_out(self, source: torch.Tensor) -> Callable[[], Any]:
        file = SavedFile(self._folder, f"saved-{os.getpid()}-{next(self._numbers)}")

        def write(data: Bytes) -> SavedFile:
            file.write(data)
            return file

        return self._start_write(source, write)

    def start_in(self, target: torch.Tensor, stored: Any) -> Callable[[], None]:
        return self._start_read(target, stored.read)

    def start_fetch(self, target: torch.Tensor, relocated: torch.Tensor) -> Callable[[], None]:
        if not self.maps(relocated):  # The model has been copied or cast since.
            return super().start_fetch(target, relocated)
        file, offset = self._location_of(relocated)
        return self._start_read(target, functools.partial(file.read, offset=offset))

    def start_store(self, relocated: torch.Tensor, source: torch.Tensor) -> Callable[[], None]:
        file, offset = self._location_of(relocated)
        return self._start_write(source, functools.partial(file.write, offset=offset))

    def start_add(self, relocated: torch.Tensor, term: torch.Tensor) -> Callable[[], None]:
        def add(data: Bytes) -> None:
            flat = memory_of(relocated).view(relocated.dtype)
            flat.add_(torch.from_numpy(data).view(relocated.dtype))
            self.release(relocated)

        return self._start_write(memory_of(term), add)

    def release(self, relocated: torch.Tensor) -> None:
        file, offset = self._location_of(relocated)
        file.release(offset, relocated.nbytes)

    def capacity(self) -> int:
        """The bytes that this rank's share of the disk can hold, including those that its mapped files hold."""
        with naming("write to", self._parent):
            free = shutil.disk_usage(self._parent).free
        return free // (ranks_on_host() or 1) + sum(each.written() for each in self._mapped)

    def reserve(self, size: int) -> torch.Tensor:
        """Reserve a block by writing zeros to it. The files are sparse, so only a write takes the disk's space."""
        file, offset = self._location_of(block := self._resident_pool.take(size))
        zeros = numpy.zeros(min(size, _ZEROS), numpy.uint8)
        for start in range(0, size, _ZEROS):
            file.write(zeros[: size - start], offset + start)
        return block

    def _new_file(self, size: int) -> torch.Tensor:
        self._mapped.append(MappedFile(self._folder, f"weights-{next(self._numbers)}", size))
        return self._mapped[-1].bytes

    def _location_of(self, relocated: torch.Tensor) -> tuple[MappedFile, int]:
        return next((file, offset) for file in self._mapped if (offset := file.offset_of(relocated)) is not None)

    def _fill(self, relocated: torch.Tensor, data: torch.Tensor) -> None:
        file, offset = self._location_of(relocated)
        file.write(data.cpu().numpy(), offset)

    def _start_write(self, source: torch.Tensor, write: Callable[[Bytes], Any]) -> Callable[[], Any]:
        host = self._on_host(source)
        copy = None if host is source else self.copier.start(host, source, self.copier.now())

        def save(data: Bytes) -> Any:
            if copy is not None:
                copy.synchronize()
            return write(data)

        finish = self._in_background(functools.partial(save, host.numpy()))
        return functools.partial(lambda _: finish(), source)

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
        """Start `job` on a thread, and return the function that waits for its result.

        A thread lets go of its job and its future only after it has reported, so neither may hold a tensor.
        """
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
