"""Running a test on real processes."""

import functools
import importlib
import inspect
import multiprocessing
import os
import socket
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from tests import phantom
from tests.phantom.races import assert_no_races

# Ranks are forked from one process that has done the slow imports.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload"])


def on_ranks(count, *, start_group=True, timeout=None, on_gpu=False):
    """Run the test's body on `count` ranks. Its arguments must be picklable, and `torch.empty` gives NaN.

    Ranks `on_gpu` are not forked, since importing Thunder starts CUDA, and they start their own group.
    """
    context = multiprocessing.get_context("spawn") if on_gpu else _context
    timeout = timeout or (840 if phantom.IS_ACTIVE else 280 if on_gpu else 120)

    def decorate(test):
        @functools.wraps(test)
        def launch(**arguments):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
            pipes = [context.Pipe(duplex=False) for _ in range(count)]
            processes = [
                context.Process(
                    target=_rank_main,
                    args=(test.__module__, test.__name__, arguments, rank, environment, start_group, on_gpu, sender),
                )
                for rank, (_, sender) in enumerate(pipes)
            ]
            try:
                for process, (_, sender) in zip(processes, pipes, strict=True):
                    process.start()
                    sender.close()
                _await_reports({receiver: rank for rank, (receiver, _) in enumerate(pipes)}, timeout)
            finally:
                for process in processes:
                    process.kill()
                    process.join()

        return launch

    return decorate


def _await_reports(waiting, timeout):
    deadline = time.monotonic() + timeout
    while waiting:
        ready = wait(list(waiting), deadline - time.monotonic())
        if not ready:
            pytest.fail(f"Ranks {sorted(waiting.values())} hang.", pytrace=False)
        for receiver in ready:
            rank = waiting.pop(receiver)
            try:
                failure = receiver.recv()
            except EOFError:
                failure = "It crashed."
            if failure:
                pytest.fail(f"Rank {rank} failed. {failure}", pytrace=False)


_report = None


def _rank_main(module, name, arguments, rank, environment, start_group, on_gpu, sender):
    global _report
    _report = sender.send
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True, warn_only=True)  # This is what fills fresh memory with NaN.
    try:
        if on_gpu:
            _take_gpu(rank)
        elif start_group:
            dist.init_process_group("gloo")
        inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)
        assert_no_races()
        _report(None)
    except BaseException:
        _report(traceback.format_exc())
    time.sleep(600)  # Until all have reported, so that no rank loses a connection that it still needs.


def _take_gpu(rank):
    """NCCL lets ranks share a card if they seem to be on different hosts."""
    if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        os.environ.update(LOCAL_RANK="0", NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def die():
    """End this rank as a crash would, without failing the test."""
    _report(None)
    os._exit(1)
