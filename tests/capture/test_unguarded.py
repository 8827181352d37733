"""A read that no guard can check makes its submodule run eagerly, or is refused at once."""

import ctypes
import datetime
import decimal
import functools
import importlib
import io
import linecache
import logging
import multiprocessing
import os
import queue
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pandas
import pytest
import safetensors.numpy
import thunder
import torch
from tqdm import tqdm

from tests.capture.test_interpreted import Watch
from tests.integrations.runs import tokenizer
from tests.models import Apply, block
from tests.parity import assert_same, assert_same_step, backward_on, jit, pair, rows
from tracefit import Materialize, Rematerialize, TracefitError
from tracefit.state import code


def ways(folder):
    """For each way to read a number, how to change it."""
    path, event, words = folder / "value", multiprocessing.Event(), tokenizer()
    library, stat = ctypes.CDLL(None), functools.partial(os.stat, path)

    def array(value):
        return numpy.array([value], dtype="f8")

    def in_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: len(path.read_text())).result()

    def write(value):
        path.write_text("1" * value)

    return {
        "text": (lambda: len(path.read_text()), write),
        "fromfile": (lambda: float(numpy.fromfile(str(path))[0]), lambda x: array(x).tofile(path)),
        "loadtxt": (lambda: float(numpy.loadtxt(path)), write),
        "safetensors": (
            lambda: float(safetensors.numpy.load_file(path)["a"][0]),
            lambda x: safetensors.numpy.save_file({"a": array(x)}, path),
        ),
        "torch.load": (lambda: torch.load(path), lambda x: torch.save(x, path)),
        "exists": (lambda: 1 + path.exists(), lambda x: path.touch() if x % 2 else path.unlink(missing_ok=True)),
        "partial": (lambda: stat().st_size, write),
        "event": (lambda: 1 + event.is_set(), lambda x: event.set() if x % 2 else event.clear()),
        "tokenizer": (lambda: len(words), lambda x: words.add_tokens([f"new{x}"])),
        "context": (lambda: decimal.getcontext().prec, lambda x: setattr(decimal.getcontext(), "prec", 27 + x)),
        "ctypes": (lambda: library.access(bytes(path), 0) + 2, lambda x: path.touch() if x % 2 else path.unlink()),
        "thread": (in_thread, write),
    }


NAMES = ["text", "fromfile", "loadtxt", "safetensors", "torch.load", "exists", "partial", "event", "tokenizer"]
NAMES += ["context", "ctypes", "thread"]


def scaled_by(read):
    return lambda self, x: self.linear(x).tanh() * read()


@pytest.mark.parametrize("name", NAMES)
def test_the_submodule_runs_eagerly_and_the_outermost_forward_is_refused(name, tmp_path):
    read, write = ways(tmp_path)[name]
    write(1)
    with pytest.raises(TracefitError, match=r"at .*test_unguarded\.py:\d+(?s:.*)no guard can check(?s:.*)argument"):
        jit(Apply(scaled_by(read)), Materialize())(rows())
    eager, jitted = pair(block(scaled_by(read)))
    with pytest.warns(UserWarning, match=r"blocks\.0 \(Apply\) runs eagerly.*no guard can check"):
        jitted(rows())
    for value in (2, 3, 4):
        write(value)
        assert_same_step(eager, jitted, backward_on(rows()))
    assert thunder.cache_misses(jitted) == 1


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_it_is_not_read_again_for_the_backward_pass(tmp_path):
    read, write = ways(tmp_path)["text"]

    def run(model):
        write(2)
        loss = model(rows()).square().sum()
        write(5)
        loss.backward()

    assert_same_step(*pair(block(scaled_by(read)), Rematerialize()), run)


def test_what_a_read_uses_up_is_refused_and_left_as_it_was(tmp_path):
    (path := tmp_path / "lines").write_text("1\n2\n")
    (waiting := queue.Queue()).put(1)
    with path.open() as file:
        for read in (waiting.get, lambda: float(file.readline())):
            with pytest.raises(TracefitError, match="no guard can check"):
                jit(block(scaled_by(read)))(rows())
        assert (waiting.qsize(), file.readline()) == (1, "1\n")
        with pytest.raises(TracefitError, match=r"TextIOWrapper\.__next__"):
            jit(block(scaled_by(lambda: float(next(file)))))(rows())


def exists(path):
    try:
        path.stat()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    "read",
    [
        lambda: exists(Path(__file__)),
        lambda: len(linecache.updatecache(__file__)),
        lambda: len([*io.FileIO(__file__)]),
        lambda: len([*map(os.stat, [__file__])]),
        lambda: pandas.Timestamp.now().year,
        lambda store=torch.distributed.HashStore(): store.num_keys(),  # noqa: B008
        lambda lock=threading.Lock(): lock.locked(),  # noqa: B008
        lambda text=io.StringIO("12"): len(text.getvalue()),  # noqa: B008
    ],
)
def test_a_read_by_a_detour_is_refused(read):
    with pytest.raises(TracefitError, match="no guard can check"):
        jit(Apply(scaled_by(read)), Materialize())(rows())


@pytest.mark.parametrize("read", [time.perf_counter_ns, lambda: datetime.datetime.now().microsecond])
def test_a_result_that_follows_the_clock_is_refused(read):
    with pytest.raises(TracefitError, match=r"no guard can check(?s:.*)differ from one run to the next"):
        jit(block(scaled_by(lambda: 1 + read() % 10**5)))(rows())


def test_the_model_cannot_catch_the_refusal():
    def read():
        try:
            return time.time()
        except BaseException:
            return 1

    with pytest.raises(TracefitError, match=r"time\.time"):
        jit(Apply(scaled_by(read)), Materialize())(rows())


def test_the_interpreter_refuses_it_too(tmp_path):
    with pytest.raises(TracefitError, match=r"posix\.stat.*no guard can check"):
        jit(Apply(scaled_by(lambda: 1 + os.path.exists(__file__))), Materialize(), Watch())(rows())


def test_messages_locks_and_pure_functions_are_traced(tmp_path, capsys):
    log, lock, sent = logging.getLogger(__name__), threading.Lock(), queue.Queue()

    def read():
        print("traced", flush=True)
        print("also here", file=file, end=io.StringIO("!").getvalue())
        log.warning("at %s", "this time")
        warnings.warn("once", stacklevel=1)
        sent.put(1)
        with lock:
            return sum(tqdm([numpy.linalg.norm([3, 4]), int(datetime.date(2, 1, 1).year), len(os.path.join("a", "b"))]))

    with warnings.catch_warnings(record=True) as caught, open(tmp_path / "log", "w+") as file:
        assert_same_step(
            *pair(Apply(lambda self, x: self.linear(x) * float(read())), Materialize()), backward_on(rows())
        )
    assert not any("eagerly" in str(each.message) for each in caught) and "traced" in capsys.readouterr().out


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Makes a module that counts as installed."""

    def make(source):
        (folder := tmp_path / "site-packages").mkdir()
        (folder / f"{(name := 'library_' + tmp_path.name)}.py").write_text(source)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setattr(code, "_INSTALLED", (*code._INSTALLED, str(folder)))
        return importlib.import_module(name)

    return make


@pytest.mark.parametrize(
    "body",
    [
        "global COUNT; COUNT += 1; return COUNT",
        "STATE.inner.count += 1; return STATE.inner.count",
        "SEEN.append(1); return len(SEEN)",
        "first = 'a' not in TABLE; TABLE['a'] = 1; return 1 + first",
    ],
)
def test_a_librarys_own_counter_goes_on(body, library):
    header = "from types import SimpleNamespace as S\nCOUNT, SEEN, TABLE, STATE = 0, [], {}, S(inner=S(count=0))\n"
    module, found = library(f"{header}def read():\n    {body}\n"), []
    model = Apply(scaled_by(lambda: module.read()))
    for each in (model, jit(model, Materialize())):
        importlib.reload(module)
        found.append([each(rows()) for _ in range(4)])
    assert_same(*found)


def test_a_librarys_read_of_a_file_and_its_large_table(library):
    module = library(
        "TABLE = dict.fromkeys(range(999), 1)\ndef entry(): return TABLE[7]\n"
        "def size(): return len(open(__file__).read())"
    )
    with pytest.raises(TracefitError, match=r"io\.open"):
        jit(Apply(scaled_by(module.size)), Materialize())(rows())
    eager, jitted = pair(Apply(scaled_by(module.entry)), Materialize())
    for module.TABLE[7] in (2, 3):
        assert_same(jitted(rows()), eager(rows()))


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_a_setting_of_precision_that_holds_for_a_while():
    def forward(self, x):
        torch.set_default_dtype(torch.float64)
        third = torch.ones(4) / 3
        torch.set_default_dtype(torch.float32)
        return self.linear(x) * third

    assert_same_step(*pair(block(forward)), backward_on(rows()), rtol=1e-12, atol=0)
    with pytest.raises(TracefitError, match="settings of precision"):
        jit(Apply(forward), Materialize())(rows())


def test_a_profiler_is_put_back_after_a_refusal():
    sys.setprofile(hook := lambda *_: None)
    try:
        with pytest.raises(TracefitError):
            jit(Apply(scaled_by(time.time)), Materialize())(rows())
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(None)
