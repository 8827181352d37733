"""A profile hook that records which Python code runs during a capture, what it reads, and what it calls.

The reads are those that go beyond the objects that the code names, such as environment variables.
"""

import concurrent.futures
import dis
import functools
import gc
import inspect
import os
import queue
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any, NoReturn, Protocol

import thunder
from thunder.core import interpreter

from tracefit.capture import unguarded
from tracefit.compat import calls
from tracefit.state import natives
from tracefit.state.checks import PLAIN
from tracefit.state.code import Author, author_of, author_of_module, is_users_file, is_users_module, names_in
from tracefit.state.nearby import Value, class_stores, stores_near
from tracefit.state.reads import Reached, Reads
from tracefit.state.stores import Contents, Items, Store, changes_between
from tracefit.state.watch import namespaces, profiling

# The hook sees one thread. These are how code starts work on another, or waits for its result.
_HANDOVERS = {
    each.__code__: f"{each.__module__}.{each.__qualname__}"
    for each in (threading.Thread.start, threading.Condition.wait, concurrent.futures.Future.result, queue.Queue.get)
}
# Thunder's interpreter runs each function through the first, whose argument `frame` has the function's code, and
# calls native ones from the second.
_INTERPRETS, _DISPATCHES = interpreter._run_frame.__code__, interpreter._call_dispatch.__code__
_THUNDER = os.path.dirname(thunder.__file__) + os.sep
# Nothing inside these functions counts. They import, show messages, read source code or clean up.
_ASIDE = re.compile(
    r"(importlib(?!\.resources)|_frozen_importlib\w*|traceback|inspect|platform|sysconfig|bdb|pdb"
    r"|tqdm|rich|loguru|absl|structlog)\..*"
    r"|.*\._?Lazy\w*Module\.__getattr__|logging\.Logger\._log|warnings\._showwarnmsg|weakref\.finalize\.__call__|.*\.__del__"
)
_GETTER = re.compile(r"(torch[\w.]*\.((get|is|are)_\w+|initial_seed|device_count|current_device)|sys\.get\w+)")
# torch's Python functions that read a file or the state of a device.
_IMPURE = re.compile(
    r"torch\.(serialization\.load|hub\.\w+|(cuda|accelerator)\.memory\.\w*mem\w*|cuda\.streams\.\w+\.(query|elapsed_time)"
    r"|cuda\.(utilization|memory_usage|device_memory_used|temperature|power_draw|clock_rate))"
)
_CACHE, _POP_TOP = dis.opmap["CACHE"], dis.opmap["POP_TOP"]
_MODELS = Author.USER, Author.LIBRARY, Author.LAYER


class Listener(Protocol):
    """The callbacks by which `Executed` reports to the tracer."""

    def entering(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Prepare for one of the model's functions, which is about to run for the first time."""

    def unguarded(self, name: str) -> BaseException:
        """Return the exception to raise in the place of a call whose result no guard could check."""

    def has_set_precision(self) -> None:
        """Note that the model has just set one of torch's global precision settings."""


class Executed:
    """Watches the Python code of one capture, and stops it before a call whose result no guard can check.

    `reads` collects what the code has read. `unseen_calls` maps each function that may use native code without an event
    for the hook to the name of that native code.
    """

    def __init__(self, interpreted: bool, listener: Listener, unseen_calls: dict[CodeType, str]) -> None:
        self.reads, self.is_in_backward = Reads(), False
        self._is_interpreted, self._listener = interpreted, listener
        self._unseen_calls = {id(code): name for code, name in unseen_calls.items()}
        self._seen: dict[int, CodeType] = {}  # Hashing code is slow.
        self._is_aside: dict[int, bool] = {}
        self._thunders: set[int] = set()  # Nearly all events of an interpreted call are from Thunder's own code.
        self._aside: tuple[FrameType, tuple[str, ...]] | None = None  # Until this frame has one of these events.
        self._is_paused = self._is_collecting = False
        self._found: list[tuple[Store, Contents]] = []  # Near each of a library's functions that writes, as it began.
        self._stop: BaseException | None = None
        self._hook = self._note

    @property
    def code(self) -> frozenset[CodeType]:
        """The code objects that have run, natively or in Thunder's interpreter."""
        return frozenset(self._seen.values())

    def run(self, function: Callable[[], Any], modules: Iterable[ModuleType]) -> Any:
        """Call `function` under the profile hook, and return its result.

        The attributes that it reads are noted for the user's Python modules, and for the libraries among `modules`.
        """
        with self._watching(modules):
            try:
                return profiling.run_with(self._hook, function)
            finally:
                self.reads.changed = _changed_since(self._found)
                self._aside, self._found = None, []
                if self._stop is not None:  # Even if the model has caught it.
                    stop, self._stop = self._stop, None
                    raise stop

    @contextmanager
    def _watching(self, modules: Iterable[ModuleType]) -> Iterator[None]:
        users = (each for name, each in list(sys.modules.items()) if is_users_module(name))
        libraries = (each for each in modules if author_of_module(each.__name__) is Author.LIBRARY)
        watched = [each for each in (*users, *libraries) if isinstance(each, ModuleType)]
        with ExitStack() as stack:
            stack.enter_context(namespaces.watching_environment(self._asked))
            if not self._is_interpreted:  # It tells modules and builtins by their identity.
                stack.enter_context(namespaces.watching_modules(watched, self._asked, is_users_file))
            gc.callbacks.append(self._collecting)
            stack.callback(gc.callbacks.remove, self._collecting)
            yield

    def unseen(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` with the hook paused, since the hook halves its speed.

        This is for code that is not the model's, such as a fake kernel.
        """
        if self._is_paused:
            return function(*args)
        # From Python 3.12 on, each switch rewrites all bytecode that runs afterwards.
        put = sys.setprofile if sys.version_info < (3, 12) and sys.getprofile() is self._hook else lambda hook: None
        put(None)
        self._is_paused = True
        try:
            return function(*args)
        finally:
            self._is_paused = False
            put(self._hook)

    def _collecting(self, phase: str, _: Any) -> None:
        self._is_collecting = phase == "start"

    def _note(self, frame: FrameType, event: str, argument: Any) -> None:
        if id(frame.f_code) in self._thunders or self._is_paused or self._is_collecting:
            return
        if self._aside is not None:
            if frame is self._aside[0] and event in self._aside[1]:
                self._aside = None
        elif event == "call":
            self._entered(frame)
        elif event == "c_call":
            self._called(argument, frame)
        elif event == "c_return" and unguarded.sets_precision(argument):
            self._listener.has_set_precision()

    def _entered(self, frame: FrameType) -> None:
        code, namespace = frame.f_code, frame.f_globals
        if code is _INTERPRETS:
            inner = frame.f_locals["frame"]
            code, namespace = inner.code, getattr(inner.globals, "value", inner.globals)
        if (is_aside := self._is_aside.get(id(code))) is None:
            self._seen[id(code)] = code
            # `torch.tensor(...)` runs real kernels. One that is written in Python is no more the model's than another.
            is_kernel = author_of(code.co_filename) in _MODELS and calls.is_device_kernel(frame)
            is_aside = self._is_aside[id(code)] = is_kernel or bool(_ASIDE.fullmatch(_name_of(code, namespace)))
            if (
                not is_aside
                and code is frame.f_code
                and code is not _DISPATCHES
                and code.co_filename.startswith(_THUNDER)
            ):
                self._thunders.add(id(code))
        if is_aside or (code.co_name in ("write", "flush") and _is_of_standard_output(frame)):
            self._aside = frame, ("return",)
        elif (author := author_of(code.co_filename)) in _MODELS:
            self._ran(code, namespace, frame)
        elif author is Author.PYTHON:
            if code in _HANDOVERS and (code is not frame.f_code or _model_behind(frame) is not None):
                self._refuse(_HANDOVERS[code])
            if id(code) not in self.reads.helpers and _is_result_used(_model_behind(frame)):
                self.reads.helpers[id(code)] = code
        elif frame.f_back is not None and author_of(frame.f_back.f_code.co_filename) in _MODELS:
            self._entered_torch(frame)

    def _ran(self, code: CodeType, namespace: dict[str, Any], frame: FrameType) -> None:
        if id(code) in self._unseen_calls:
            self._refuse(self._unseen_calls[id(code)])
        is_function = bool(code.co_flags & inspect.CO_NEWLOCALS)
        if id(code) not in self.reads.functions:
            self.reads.functions[id(code)] = code, namespace
            if is_function:
                self.unseen(self._listener.entering, code, namespace)
            if is_function and names_in(code).may_write and author_of(code.co_filename) is Author.LIBRARY:
                self._found += self.unseen(lambda: [(x, x.read()) for x in _stores_for(code, namespace, frame)])
        if self.is_in_backward and is_function:
            self._reached(self.unseen(_stores_for, code, namespace, frame), code)

    def note_attribute(self, module: Any, name: str, frame: FrameType) -> None:
        """Record that `frame` reads an attribute of an `nn.Module`, if it is the model's code in the backward pass."""
        if self.is_in_backward and not self._is_paused and author_of(frame.f_code.co_filename) in _MODELS:
            self._reached(self.unseen(_stores_of_attribute, module, name, frame.f_code), frame.f_code)

    def _reached(self, stores: Iterable[Store], code: CodeType) -> None:
        is_users = author_of(code.co_filename) is Author.USER
        for each in stores:
            self.reads.in_backward[Reached.of(each, is_users)] = each.target if isinstance(each, Value) else None

    def _entered_torch(self, frame: FrameType) -> None:
        code, name = frame.f_code, _name_of(frame.f_code, frame.f_globals)
        if _IMPURE.fullmatch(name) and _is_result_used(frame.f_back):
            self._refuse(name)
        if _GETTER.fullmatch(name) and callable(getter := frame.f_globals.get(code.co_name)):
            arguments = [*map(frame.f_locals.get, code.co_varnames[: code.co_argcount])]
            if all(type(each) in PLAIN for each in arguments):
                self.reads.getters[f"{name}({repr(arguments)[1:-1]})"] = functools.partial(getter, *arguments)

    def _called(self, function: Any, frame: FrameType) -> None:
        author = author_of(frame.f_code.co_filename)
        if author is Author.FRAMEWORK and frame.f_code is not _DISPATCHES:
            return
        if function is print:
            self._aside = frame, ("c_return", "c_exception")
            return
        name = natives.name_of(function)
        if natives.is_understood(name):
            owner = function.__self__
            if author in _MODELS and name.count(".") == 1 and _GETTER.fullmatch(name):
                self.reads.getters[f"{name}()"] = function
            elif name.count(".") == 2 and not (name.startswith(("builtins.", "torch.")) or isinstance(owner, type)):
                self.reads.receivers.setdefault(id(owner), name) if _is_result_used(_model_behind(frame)) else None
        elif author is Author.FRAMEWORK:
            self._refuse(name)
        elif (caller := _model_behind(frame)) is not None:
            # A statement that calls Python's library, such as `queue.put(x)`, is an effect, unless it looks at a file.
            is_effect = caller is not frame and not (_is_result_used(caller) or name.startswith(("io.", "posix.")))
            if not (is_effect or (name.endswith("Lock.acquire") and not _is_result_used(frame))):
                self._refuse(name)

    def _refuse(self, name: str) -> NoReturn:
        self._stop = self._listener.unguarded(name)
        raise self._stop

    def _asked(self, frame: FrameType, namespace: Any, name: Any) -> None:
        if self._is_paused or self._aside is not None:
            return
        if self._is_interpreted or _model_behind(frame) is not None:
            names = self.reads.variables if namespace is os.environ else self.reads.names_read_from(namespace)
            names.add(name)
            if self.is_in_backward and name is not None:
                self.reads.in_backward[Reached.of(Items(namespace, [name]), True)] = None


def _name_of(code: CodeType, namespace: dict[str, Any]) -> str:
    return f"{namespace.get('__name__')}.{code.co_qualname}"


def _is_of_standard_output(frame: FrameType) -> bool:
    owner = frame.f_locals.get("self")
    return owner is sys.stdout or owner is sys.stderr


def _stores_for(code: CodeType, namespace: dict[str, Any], frame: FrameType) -> list[Store]:
    own = Items(namespace, names_in(code).globals)
    variables = frame.f_locals.values() if frame.f_code is code else ()
    return [own, *stores_near([*own.read().values(), *variables], code)]


def _stores_of_attribute(module: Any, name: str, code: CodeType) -> list[Store]:
    own = object.__getattribute__(module, "__dict__")
    stores: list[Store] = [
        *(Items(each, [name]) for each in (own, own["_buffers"])),
        *class_stores(type(module), [name]),
    ]
    values = [own] if name == "__dict__" else [value for each in stores for value in each.read().values()]
    return [*stores, *stores_near(values, code)]


def _changed_since(found: Iterable[tuple[Store, Contents]]) -> set[int]:
    """The ids of the store targets whose contents differ from their first snapshot in `found`.

    Later snapshots do not count, since a flag may have been set and reset.
    """
    first: dict[tuple[int, Any], Contents] = {}
    changed = set()
    for store, old in found:
        now, identity = store.read(), id(store.target)
        for key in [None] if (names := getattr(store, "names", None)) is None else names:
            if first.setdefault((identity, key), old) is old:
                is_same = not changes_between(old, now) if key is None else old.get(key) is now.get(key)
                changed |= set() if is_same else {identity}
    return changed


def _model_behind(inner: FrameType) -> FrameType | None:
    """This frame if it is the model's, or else the model's frame for which Python's own library is working."""
    frame: FrameType | None = inner
    while frame is not None and author_of(frame.f_code.co_filename) is Author.PYTHON:
        frame = frame.f_back
    return frame if frame is not None and author_of(frame.f_code.co_filename) in _MODELS else None


def _is_result_used(frame: FrameType | None) -> bool:
    """Whether the frame uses the result of the call that it is making, judged by its next bytecode instruction."""
    if frame is None:
        return False
    following = frame.f_code.co_code[frame.f_lasti + 2 : frame.f_lasti + 42 : 2]
    return next((op for op in following if op != _CACHE), None) != _POP_TOP
