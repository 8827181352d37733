"""Python state that the forward reads, in whatever way, never leaves a trace stale."""

import array
import collections
import configparser
import ctypes
import enum
import functools
import logging
import multiprocessing
import operator
import os
import queue
import sys
import types
import weakref
from typing import NamedTuple, TypeVar

import numpy
import pandas
import pytest
import thunder
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.models import Apply
from tests.parity import assert_same, assert_same_step, backward_on, jit, pair, rows
from tracefit import Materialize, TracefitError
from tracefit.state.watch.namespaces import watching_environment

pytestmark = pytest.mark.filterwarnings("ignore:.* compiles, ")
HERE = sys.modules[__name__]
COMPUTED = IN_TUPLE = IN_INIT = IN_OPERATOR = IN_ENUM = IN_CACHE = IN_GLOBALS = IN_VARS = 1.0
VARIABLE = "_".join(["TRACEFIT", "TEST", "SCALE"])


class Point(NamedTuple):
    x: int

    def scale(self):
        return IN_TUPLE


class Made:
    def __init__(self):
        self.scale = IN_INIT

    def __float__(self):
        return float(IN_OPERATOR)


class Colour(enum.Enum):
    RED = 1

    def scale(self):
        return IN_ENUM


class Slotted:
    __slots__ = ("__weakref__", "value")


class Numbers:
    first = 1.0


@functools.cache
def cached():
    return IN_CACHE


def setting(name):
    return functools.partial(setattr, HERE, name)


def ways():
    """For each way to read a number, how to change it."""
    parser, shared, typed = configparser.ConfigParser(), multiprocessing.Value("d", 1), array.array("d", [1])
    double, raw, slotted, table = ctypes.c_double(1), bytearray([1]), Slotted(), {"scale": 1}
    chain, proxy, logger, log = (
        collections.ChainMap({}, {"a": 1}),
        weakref.proxy(slotted),
        logging.Logger("a", 1),
        Exception(1),
    )
    view, weak, namespace = (
        types.MappingProxyType(hidden := {"a": 1}),
        weakref.WeakKeyDictionary({slotted: 1}),
        types.ModuleType("settings"),
    )
    getter, records, waiting = table.get, numpy.ones(1, dtype=[("scale", "f8")]), queue.Queue()
    parser["train"], slotted.value, namespace.scale = {"scale": "1"}, 1, 1
    series, dispatched = pandas.Series({"a": 1.0}), functools.singledispatch(lambda _: 1)
    variable, window = TypeVar("variable"), memoryview(behind := bytearray([1]))
    variable.scale, boxed = 1, numpy.array([{"scale": 1}])
    waiting.put(int(series["a"]))  # The first look makes its index.
    return {
        "computed name": (lambda: getattr(HERE, "computed".upper()), setting("COMPUTED")),
        "globals()": (lambda: globals()["in_globals".upper()], setting("IN_GLOBALS")),
        "vars()": (lambda: vars(HERE)["in_vars".upper()], setting("IN_VARS")),
        "environment": (lambda: float(os.environ[VARIABLE]), lambda x: os.environ.update({VARIABLE: str(x)})),
        "ConfigParser": (lambda: parser.getfloat("train", "scale"), lambda x: parser.set("train", "scale", str(x))),
        "shared value": (lambda: shared.value, lambda x: setattr(shared, "value", x)),
        "NamedTuple": (lambda: Point(1).scale(), setting("IN_TUPLE")),
        "__init__": (lambda: Made().scale, setting("IN_INIT")),
        "operator": (lambda: float(Made()), setting("IN_OPERATOR")),
        "enum": (lambda: Colour.RED.scale(), setting("IN_ENUM")),
        "cache": (cached, lambda x: (setattr(HERE, "IN_CACHE", x), cached.cache_clear())),
        "array": (lambda: typed[0], functools.partial(typed.__setitem__, 0)),
        "ctypes": (lambda: double.value, lambda x: setattr(double, "value", x)),
        "bytearray": (lambda: raw[0], functools.partial(raw.__setitem__, 0)),
        "weak proxy": (lambda: proxy.value, lambda x: setattr(slotted, "value", x)),
        "weak dict": (lambda: weak[slotted], functools.partial(weak.__setitem__, slotted)),
        "ChainMap": (lambda: chain["a"], functools.partial(chain.__setitem__, "a")),
        "dict view": (lambda: view["a"], functools.partial(hidden.__setitem__, "a")),
        "memoryview": (lambda: window[0], functools.partial(behind.__setitem__, 0)),
        "TypeVar": (lambda: variable.scale, lambda x: setattr(variable, "scale", x)),
        "TypeVar, later": (lambda: getattr(variable, "later", 1), lambda x: setattr(variable, "later", x)),
        "bound builtin": (lambda: getter("scale"), functools.partial(table.__setitem__, "scale")),
        "attrgetter": (lambda: operator.attrgetter("first")(Numbers), lambda x: setattr(Numbers, "first", x)),
        "logger": (lambda: logger.getEffectiveLevel(), logger.setLevel),
        "exception": (lambda: log.args[0], lambda x: setattr(log, "args", (x,))),
        "module object": (lambda: namespace.scale, lambda x: setattr(namespace, "scale", x)),
        "records": (lambda: float(records["scale"][0]), lambda x: records["scale"].fill(x)),
        "queue": (lambda: waiting.queue[0], functools.partial(waiting.queue.__setitem__, 0)),
        "library": (lambda: transformers.utils.TEST_SCALE, lambda x: setattr(transformers.utils, "TEST_SCALE", x)),
        "pandas": (lambda: float(series["a"]), functools.partial(series.__setitem__, "a")),
        "dispatch": (lambda: dispatched(1), lambda x: dispatched.register(int, lambda _: x)),
        "object array": (lambda: boxed[0]["scale"], functools.partial(boxed[0].__setitem__, "scale")),
        "recursion limit": (lambda: sys.getrecursionlimit() % 10, lambda x: sys.setrecursionlimit(3000 + x)),
    }


NAMES = [*ways()]


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setenv(VARIABLE, "1")
    monkeypatch.setattr(transformers.utils, "TEST_SCALE", 1, raising=False)
    limit = sys.getrecursionlimit()
    yield
    sys.setrecursionlimit(limit)


def reading(*reads):
    model = Apply(
        lambda self, x: self.linear(x) * sum(10**at * read() for at, read in enumerate(self.reads)), reads=reads
    )
    return model, jit(model, Materialize())


@pytest.mark.parametrize("name", NAMES)
def test_a_change_is_seen_and_no_change_costs_no_compile(name):
    read, write = ways()[name]
    model, jitted = reading(read)
    for count, value in enumerate([2, 3, 4], 1):
        write(value)
        for _ in range(3):
            assert_same(jitted(rows()), model(rows()))
        assert thunder.cache_misses(jitted) == count


def test_the_environment_is_watched_in_the_thousandth_capture_too():
    read, names = ways()["environment"][0], []
    for _ in range(1000):
        assert sum(read() for _ in range(100)) == 100  # Python specialises the code for the unwatched class.
        with watching_environment(lambda frame, namespace, name: names.append(name)):
            read()
    assert names == [VARIABLE] * 1000


def test_any_changes_to_any_state():
    @settings(derandomize=True, deadline=None, max_examples=10)
    @given(st.lists(st.sampled_from(NAMES), min_size=2, max_size=4, unique=True), st.data())
    def check(names, data):
        reads, writes = zip(*map(ways().get, names), strict=True)
        model, jitted = reading(*reads)
        changes = st.tuples(st.integers(0, len(names)), st.integers(1, 3))
        for at, value in data.draw(st.lists(changes, min_size=4, max_size=8)):
            for write in writes[at : at + 1]:
                write(value)
            assert_same(jitted(rows()), model(rows()))

    check()


def test_a_patch_of_what_torchs_own_layers_call(monkeypatch):
    model = nn.Sequential(nn.Conv1d(3, 3, 1), nn.GELU())
    jitted = jit(model, Materialize())
    for change in [
        (nn.functional, "gelu", lambda x, approximate: x * 2),
        (nn.Conv1d, "_conv_forward", lambda _, x, *y: x),
    ]:
        jitted(rows())
        monkeypatch.setattr(*change)
        assert_same(jitted(rows()), model(rows()))


def test_torchs_own_settings_and_new_attributes(monkeypatch):
    model, jitted = reading(lambda: torch.backends.cudnn.benchmark, lambda: getattr(torch, "test_scale", 1))
    for change in (torch.backends.cudnn, "benchmark", True), (torch, "test_scale", 2):
        for _ in range(3):
            jitted(rows())
        monkeypatch.setattr(*change, raising=False)
        assert_same(jitted(rows()), model(rows()))


class Net(Apply):
    temperature = 1


def test_the_root_is_among_the_modules():
    eager, jitted = pair(Net(lambda self, x: self.linear(x) / self.temperature), Materialize())
    for temperature in (1, 2):
        for each in (*eager.modules(), *jitted.modules()):
            if isinstance(each, Net):
                each.temperature = temperature
        assert_same_step(eager, jitted, backward_on(rows()))


def test_a_global_hook_runs_once_on_the_root():
    eager, jitted = pair(Net(lambda self, x: self.linear(x)), Materialize())
    with nn.modules.module.register_module_forward_hook(lambda module, args, result: result * 2):
        assert_same_step(eager, jitted, backward_on(rows()))


def test_a_cache_keyed_on_a_version_is_refused():
    def forward(self, x):
        if self.version != self.linear.weight._version:
            self.version, self.transposed = self.linear.weight._version, self.linear.weight.detach().T.clone()
        return x @ self.transposed

    with pytest.raises(TracefitError, match=r"reads self\.linear\.weight\._version"):
        jit(Apply(forward, version=None), Materialize())(rows())
