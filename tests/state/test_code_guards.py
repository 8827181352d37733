"""Guards on the user's code: they miss no change, and grow only with the code that ran."""

import contextlib
import cProfile
import gc
import importlib
import itertools
import sys
import textwrap
import warnings
import weakref

import pytest
import thunder
import torch

from tests.capture.test_interpreted import Watch
from tests.parity import assert_same
from tracefit import Materialize, TracefitError
from tracefit.capture import tracing
from tracefit.capture.cache import Cache
from tracefit.state import snapshot
from tracefit.state.code import names_in

SETTINGS = "FACTOR = COMPUTED = 1.0"
MODEL = """
import collections, concurrent.futures, contextvars, functools, os, sys, types
import numpy, torch
from . import settings

SCALE = IN_THREAD = IN_ENTER = IN_BACKWARD = BY_STRING = UNUSED = 1.0
TABLE = {"scales": [1.0]}
ORDERED = collections.OrderedDict(a=1.0, b=2.0)
ARRAY, TENSOR = numpy.ones(1), torch.ones(2)
VARIABLE = contextvars.ContextVar("scale", default=1.0)
POOL = concurrent.futures.ThreadPoolExecutor(1)

class Options:
    shared = 1.0
    def method(self): return 1.0

class Other(Options):
    shared = 3.0

class Scope:
    def __enter__(self): return IN_ENTER
    def __exit__(self, *error): pass

class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x.clone()
    @staticmethod
    def backward(ctx, gradient): return gradient * IN_BACKWARD

def make():
    value = 1.0
    def put(new):
        nonlocal value
        value = new
    return lambda: value, put

OPTIONS = Options()
OPTIONS.own = 1.0
closure, put = make()
def helper(a=1.0, *, b=1.0): return a * b * SCALE
def tagged(): pass
tagged.scale = 1.0
def variable(name): return float(os.environ.get(name, 1))
def in_thread(): return IN_THREAD
def idle():
    from . import rest
    return rest.function_0(), UNUSED, IN_ENTER, BY_STRING, settings.COMPUTED, os.getenv("TEST_SCALE")

class Base(torch.nn.Module):
    scale = 1.0
    def method(self): return 1.0

class Model(Base):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))

    def forward(self, x, rare=False):
        return x * self.weight * (idle() if rare else self.read())

    def read(self):
        return helper()

class Detours(Model):
    def forward(self, x):
        return Scaled.apply(super().forward(x)) * TENSOR

    def read(self):
        with Scope() as entered:
            numbers = [entered, helper(), closure(), tagged.scale, self.scale, self.method(), abs(-1.0)]
        numbers += [TABLE["scales"][-1], next(iter(ORDERED.values())), float(ARRAY[0]), VARIABLE.get()]
        numbers += [OPTIONS.own, OPTIONS.shared, OPTIONS.method(), settings.FACTOR, variable("TEST_SCALE")]
        numbers += [getattr(settings, "computed".upper()), getattr(settings, "ADDED", None) and settings.ADDED or 1]
        return sum(numbers) + globals()["BY_" + "string".upper()]

class Threaded(Model):
    def read(self):
        return POOL.submit(in_thread).result()

class Unhooked(Model):
    def read(self):
        hooks = sys.gettrace(), sys.getprofile()
        sys.settrace(None), sys.setprofile(None)
        try:
            return in_thread()
        finally:
            sys.settrace(hooks[0]), sys.setprofile(hooks[1])
"""
_numbers = itertools.count()


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Makes a package outside site-packages, with `size` functions that its model can reach and never runs."""
    monkeypatch.syspath_prepend(tmp_path)
    made = []

    def make(size=2 * tracing.FEW_FUNCTIONS):
        (folder := tmp_path / f"package_{next(_numbers)}").mkdir()
        rest = (f"VALUE_{at} = 1\ndef function_{at}(): return VALUE_{at}, function_{at + 1}()" for at in range(size))
        for name, text in {"__init__": "", "settings": SETTINGS, "model": MODEL, "rest": "\n".join(rest)}.items():
            (folder / f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        importlib.import_module(f"{folder.name}.rest")
        made.append(importlib.import_module(f"{folder.name}.model"))
        return made[-1]

    yield make
    for module in made:
        module.POOL.shutdown()
        for name in [name for name in sys.modules if name.partition(".")[0] == module.__package__]:
            del sys.modules[name]


@pytest.fixture
def work(monkeypatch):
    """For the last call that found a trace: the values that it walked, and those that it compared."""
    counts, find = {}, Cache.find

    def counting(cache, roots):
        if found := find(cache, roots):
            counts.update(walked=sum(map(len, found[1].contents)), compared=cache._entries[-1].snapshot.size)
        return found

    monkeypatch.setattr(Cache, "find", counting)
    return counts


def jit(model, *transforms):
    return thunder.jit(model, transforms=[*transforms, Materialize()])


def assert_agree(model, jitted):
    seen = []
    for each in (model, jitted):
        result = each(torch.ones(2))
        seen.append((result, torch.autograd.grad(result.sum(), model.weight)))
    assert_same(seen[1], seen[0])


CHANGES = """
SCALE = 2.0
IN_ENTER = 2.0
IN_BACKWARD = 2.0
BY_STRING = 2.0
TABLE["scales"].append(2.0)
TABLE["scales"][-1] = 3.0
TABLE["scales"] = [4.0]
ORDERED.move_to_end("a")
ARRAY[0] = 2
TENSOR = 2.0
VARIABLE.set(2.0)
OPTIONS.own = 2.0
OPTIONS.__dict__ = {"own": 3.0}
Options.shared = 2.0
Options.method = lambda self: 2.0
OPTIONS.__class__ = Other
Other.method = lambda self: 3.0
Base.scale = 2.0
Model.scale = 3.0
Model.method = lambda self: 2.0
put(2.0)
tagged.scale = 2.0
helper.__defaults__ = (2.0,)
helper.__kwdefaults__["b"] = 2.0
helper.__code__ = (lambda a=1.0, *, b=1.0: a + b + SCALE).__code__
helper = lambda: 0.5
abs = float
settings.FACTOR = 2.0
settings.COMPUTED = 2.0
settings.ADDED = 2.0
os.environ["TEST_SCALE"] = "2"
""".strip().splitlines()


@pytest.mark.parametrize("size", [1, 2 * tracing.FEW_FUNCTIONS])
def test_each_change_costs_one_compile(package, monkeypatch, work, size):
    monkeypatch.setenv("TEST_SCALE", "1")
    module = package(size)
    jitted = jit(model := module.Detours())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* compiles, ")
        for count, change in enumerate(["", *CHANGES], 1):
            exec(change, vars(module))
            for _ in range(2):
                assert_agree(model, jitted)
            assert thunder.cache_misses(jitted) == count, change
            assert work["compared"] < 500


@pytest.mark.parametrize("transforms", [(), (Watch(),)], ids=["native", "interpreted"])
def test_a_guard_does_not_grow_with_code_that_did_not_run(package, work, transforms):
    counts = []
    for size in (200, 600):
        module = package(size)
        jitted = jit(model := module.Model(), *transforms)
        for module.UNUSED in (1.0, 2.0):
            assert_agree(model, jitted)
        assert thunder.cache_misses(jitted) == 1
        counts.append(dict(work))
        module.SCALE = 2.0
        assert_agree(model, jitted)
    assert counts[0] == counts[1]
    assert counts[0]["walked"] < 20 and counts[0]["compared"] < 200


def test_a_branch_that_runs_later_is_guarded_from_then_on(package):
    module = package()
    exec("def idle(): return UNUSED if SCALE else function_0()\nfrom .rest import function_0", vars(module))
    jitted = jit(model := module.Model())
    for rare, module.UNUSED in [(False, 1.0), (True, 1.0), (True, 2.0), (False, 2.0)]:
        assert_same(jitted(torch.ones(2), rare), model(torch.ones(2), rare))
    assert thunder.cache_misses(jitted) == 3


@pytest.mark.parametrize("name", ["Threaded", "Unhooked"])
def test_code_that_would_run_unseen_is_refused(package, name):
    with pytest.raises(TracefitError, match="no guard can check"):
        jit(getattr(package(), name)())(torch.ones(2))


@contextlib.contextmanager
def debugger():
    calls, before = [], sys.gettrace()
    sys.settrace(hook := lambda frame, *_: calls.append(frame.f_code.co_name))
    try:
        yield
        assert sys.gettrace() is hook and "helper" in calls
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("tools", [[debugger], [cProfile.Profile], [debugger, cProfile.Profile]])
def test_a_debugger_and_a_profiler_go_on_working(package, work, tools):
    module = package()
    jitted = jit(model := module.Model())
    with contextlib.ExitStack() as stack:
        for tool in tools:
            stack.enter_context(tool())
        hooks = sys.gettrace(), sys.getprofile()
        jitted(torch.ones(2))
        assert (sys.gettrace(), sys.getprofile()) == hooks
    for module.SCALE in (1.0, 2.0):
        assert_agree(model, jitted)
    assert work["compared"] < 200


def test_a_compile_at_a_debuggers_prompt(package):
    module = package()
    jitted, before = jit(model := module.Model()), sys.gettrace()

    def prompt(*_):
        jitted(torch.ones(2))

    sys.settrace(prompt)
    try:
        module.tagged()
    finally:
        sys.settrace(before)
    assert thunder.cache_misses(jitted) == 1
    module.SCALE = 2.0
    assert_agree(model, jitted)


def test_equal_values_cost_no_compile_and_equal_numbers_no_walk(package, monkeypatch):
    module = package()
    jitted = jit(model := module.Detours())
    for module.SCALE in (1.0, 2.0):
        assert_agree(model, jitted)
    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "_Description", None)
        for text in ("1", "2", "1"):
            module.SCALE, module.OPTIONS.own, module.TENSOR = float(text), float("1"), torch.rand(2)
            assert_agree(model, jitted)
    module.TABLE = {"scales": [1.0]}
    assert_agree(model, jitted)
    assert thunder.cache_misses(jitted) == 2
    module.TABLE["scales"][0] = 2.0
    assert_agree(model, jitted)


def test_a_new_closure_in_each_call_costs_no_compile(package):
    module = package()
    exec("Model.forward = lambda self, x, then: then(x * self.weight) if x.dim() else idle()", vars(module))
    jitted = jit(module.Model())
    for shift in torch.rand(3, 2):
        assert_same(jitted(torch.ones(2), lambda x: x + shift), 1 + shift)  # noqa: B023
    assert thunder.cache_misses(jitted) == 1


def test_a_global_tensor_may_change_its_size_and_is_not_kept_alive(package):
    module = package()
    exec("def helper(): return TABLE['tensor'].sum()", vars(module))
    jitted = jit(model := module.Model())
    for size in range(2, 6):
        module.TABLE = {"tensor": torch.rand(size)}
        assert_agree(model, jitted)
    assert thunder.cache_misses(jitted) == 2
    tensor = weakref.ref(module.TABLE["tensor"])
    module.TABLE = None
    gc.collect()
    assert tensor() is None


def test_the_interpreter_leaves_the_order_of_a_set_alone(package):
    module = package(1)
    module.UNUSED = set(range(100))
    for each in {*range(100)} - {1, 64}:
        module.UNUSED.remove(each)
    jitted = jit(model := module.Model(), Watch())
    for _ in range(2):
        assert_agree(model, jitted)
    assert (list(module.UNUSED), thunder.cache_misses(jitted)) == ([1, 64], 1)


def test_traces_share_a_walk_though_the_first_ran_more_code(package, monkeypatch):
    module = package()
    exec("once = functools.cache(helper)\nModel.read = lambda self: once() or helper()", vars(module))
    jitted = jit(module.Model())
    for rows in (2, 3):
        jitted(torch.ones(rows, 2))
    checked, holds = [], snapshot.Snapshot.holds
    monkeypatch.setattr(snapshot.Snapshot, "holds", lambda self: checked.append(self) or holds(self))
    jitted(torch.ones(4, 2))
    assert (len(checked), thunder.cache_misses(jitted)) == (1, 2)


def test_messages_name_the_global_and_the_line(package):
    module = package()
    jitted = jit(module.Model())
    with pytest.warns(UserWarning, match="a change in SCALE"):
        for module.SCALE in range(8):
            jitted(torch.ones(2))
    module.Model.read = lambda self: module.helper(None)
    with pytest.raises(TracefitError, match=r"model\.py:\d+: `def helper"):
        jitted(torch.ones(2))


def test_names_beyond_the_first_256():
    names = [f"name_{at}" for at in range(300)]
    source = f"""
    def function(x):
        {", ".join(f"x.{name}, {name.upper()}" for name in names)}
        import last
    """
    exec(textwrap.dedent(source), scope := {})
    found = names_in(scope["function"].__code__)
    assert (found.globals, found.imports) == (tuple(map(str.upper, names)), ("last",))
