"""Which Python code runs during a capture, and what it asks for beyond the objects that it can name."""

import concurrent.futures
import contextlib
import dis
import inspect
import itertools
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from thunder.core import interpreter

from tracefit.capture.origins import Line
from tracefit.compat import namespaces
from tracefit.compat.calls import MODULE_CALL
from tracefit.state.code import Author, author_of, author_of_module, is_own_file, is_users_file, is_users_module
from tracefit.state.reads import Reads

# The first also sees calls of C functions.
_HOOKS: tuple[tuple[Any, Any], ...] = (sys.getprofile, sys.setprofile), (sys.gettrace, sys.settrace)
# The hook sees one thread. These are how code starts work on another, or waits for its result.
_HANDOVERS = frozenset(
    each.__code__
    for each in (
        threading.Thread.start,
        threading.Thread.join,
        threading.Event.wait,
        threading.Condition.wait,
        threading.Condition.notify,
        concurrent.futures.Future.result,
    )
)
# Thunder's interpreter runs each function through this one, whose argument `frame` has the function's code.
_INTERPRETS = getattr(getattr(interpreter, "_run_frame", None), "__code__", None)
# The C functions by which a process learns of the world around it.
_WORLD = re.compile(
    r"(time|_socket|select|_sqlite3|_posixsubprocess|resource)\..*|(posix|nt)\.(?!fspath|_path).*"
    r"|_?io\.open|builtins\.input|datetime\.(now|utcnow|today)"
)
# The standard library's modules whose C functions read only their arguments, or nothing that a model computes with.
_PURE = re.compile(
    r"_?(abc|binascii|bisect|builtins|c?math|codecs|collections|contextvars|datetime|functools|gc|hashlib|heapq"
    r"|itertools|json|nt|operator|pickle|posix|struct|sys|thread|unicodedata|warnings|weakref|zlib)\..*"
)
_GETTER = re.compile(r"(torch[\w.]*\.(get_\w+|is_\w+|initial_seed)|sys\.get\w+)")
_CACHE, _POP_TOP = dis.opmap["CACHE"], dis.opmap["POP_TOP"]
_MODELS = Author.USER, Author.LIBRARY, Author.LAYER


class Executed:
    """`code` is all that ran, natively or in Thunder's interpreter. It is None unless that is known for sure.

    `entering` is told of each of the user's functions before it first runs.
    """

    def __init__(self, interpreted: bool, entering: Callable[[CodeType, dict[str, Any]], None]) -> None:
        self.code: frozenset[CodeType] | None = None
        self.reads = Reads()
        self._is_interpreted, self._entering = interpreted, entering
        self._seen: dict[int, CodeType] = {}  # Hashing code is slow.
        self._interpreted: list[CodeType | None] = []
        self._importing: FrameType | None = None
        self._is_paused = False
        self._switch: tuple[Any, Any] | None = None
        self._hook = self._note

    @contextlib.contextmanager
    def watching(self, modules: Iterable[ModuleType]) -> Iterator[None]:
        """Uses whichever of Python's two hooks is free, so a debugger, a profiler or coverage goes on working.

        The attributes that code asks of the user's modules are noted, and of the libraries among `modules`.
        """
        users = (each for name, each in list(sys.modules.items()) if is_users_module(name))
        libraries = (each for each in modules if author_of_module(each.__name__) is Author.LIBRARY)
        watched = [each for each in (*users, *libraries) if isinstance(each, ModuleType)]
        with contextlib.ExitStack() as stack:
            stack.enter_context(namespaces.watching_environment(self._asked))
            if not self._is_interpreted:  # It tells modules and builtins by their identity.
                stack.enter_context(namespaces.watching_modules(watched, self._asked, is_users_file))
            self._switch = next(((get, put) for get, put in _HOOKS if get() is None), None)
            if self._switch is None:
                yield
                return
            get, put = self._switch
            put(self._hook)
            try:
                _probe()
                yield
            finally:
                if undisturbed := get() is self._hook:  # A `breakpoint()` takes the hook over.
                    put(None)
                self._switch = self._importing = None
        code = frozenset([*self._seen.values(), *filter(None, self._interpreted)])
        saw_interpreter = bool(self._interpreted) and all(self._interpreted)
        if undisturbed and _is_complete(code, put.__name__) and (saw_interpreter or not self._is_interpreted):
            self.code = code

    def unseen(self, function: Callable[..., Any], *args: Any) -> Any:
        """For code that is not the model's, such as a fake kernel. With the hook it runs half as fast."""
        if self._is_paused:
            return function(*args)
        # From Python 3.12 on, each switch rewrites all bytecode that runs afterwards.
        is_own = self._switch is not None and self._switch[0]() is self._hook and sys.version_info < (3, 12)
        put = self._switch[1] if self._switch and is_own else lambda hook: None
        put(None)
        self._is_paused = True
        try:
            return function(*args)
        finally:
            self._is_paused = False
            put(self._hook)

    def _note(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._is_paused:
            return None
        if self._importing is not None:
            if frame is self._importing and event == "return":
                self._importing = None
        elif event == "call":
            code = self._seen[id(frame.f_code)] = frame.f_code
            if (author := author_of(code.co_filename)) in _MODELS:
                self._ran(code, frame.f_globals)
            elif author is Author.PYTHON:
                if code.co_name == "_find_and_load":
                    self._importing = frame
                    return self._hook
                if id(code) not in self.reads.helpers and _reader(frame) is not None:
                    self.reads.helpers[id(code)] = code
            elif code is _INTERPRETS:
                inner = frame.f_locals.get("frame")
                self._interpreted.append(interpreted := getattr(inner, "code", None))
                if inner is not None and interpreted and author_of(interpreted.co_filename) in _MODELS:
                    self._ran(interpreted, getattr(inner.globals, "value", inner.globals))
            elif not code.co_argcount and _is_users_call_of_getter(frame):
                self.reads.getters[code.co_name] = frame.f_globals.get(code.co_name)
        elif event == "c_call" and argument is open:
            if (reader := _user_behind(frame)) is not None:
                self.reads.unguarded.setdefault(Line(reader.f_code.co_filename, reader.f_lineno), "io.open()")
        elif event == "c_call" and author_of(frame.f_code.co_filename) in (Author.USER, Author.PYTHON):
            self._called(argument, frame)
        return None

    def _ran(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if id(code) not in self.reads.functions:
            self.reads.functions[id(code)] = code, namespace
            if code.co_flags & inspect.CO_NEWLOCALS and author_of(code.co_filename) is Author.USER:
                self._entering(code, namespace)

    def _called(self, function: Any, frame: FrameType) -> None:
        owner = function.__self__
        if type(owner).__module__ == "builtins" and not (owner is None or isinstance(owner, type | ModuleType)):
            return
        if (reader := _reader(frame)) is None or author_of(reader.f_code.co_filename) is not Author.USER:
            return
        line = Line(reader.f_code.co_filename, reader.f_lineno)
        name = f"{owner.__module__ if isinstance(owner, type) else function.__module__}.{function.__name__}"
        if not (owner is None or isinstance(owner, type | ModuleType)):
            self.reads.receivers.setdefault(id(owner), line)
        elif _WORLD.fullmatch(name):
            self.reads.unguarded.setdefault(line, f"{name}()")
        elif reader is frame and _GETTER.fullmatch(name):
            self.reads.getters[function.__name__] = function
        elif reader is frame and name.partition(".")[0] in sys.stdlib_module_names and not _PURE.fullmatch(name):
            self.reads.unguarded.setdefault(line, f"{name}()")

    def _asked(self, frame: FrameType, namespace: Any, name: Any) -> None:
        if self._is_paused or self._importing is not None:
            return
        asker = _outside_python(frame)
        if self._is_interpreted or (asker is not None and author_of(asker.f_code.co_filename) in _MODELS):
            names = self.reads.variables if namespace is os.environ else self.reads.asked_of(namespace)
            names.add(name)


def _is_users_call_of_getter(frame: FrameType) -> bool:
    is_users = frame.f_back is not None and author_of(frame.f_back.f_code.co_filename) is Author.USER
    return is_users and bool(_GETTER.fullmatch(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"))


def _outside_python(frame: FrameType | None) -> FrameType | None:
    while frame is not None and author_of(frame.f_code.co_filename) is Author.PYTHON:
        frame = frame.f_back
    return frame


def _reader(inner: FrameType) -> FrameType | None:
    """The model's frame for which the standard library is working, unless it drops the result, as of a log message."""
    if (frame := _outside_python(inner)) is None or author_of(frame.f_code.co_filename) not in _MODELS:
        return None
    following = frame.f_code.co_code[frame.f_lasti + 2 : frame.f_lasti + 42 : 2]
    return None if next((op for op in following if op != _CACHE), None) == _POP_TOP else frame


def _user_behind(inner: FrameType) -> FrameType | None:
    """The user's frame that has called a library's function, such as `numpy.load`. A library's model is not one."""
    frames = (frame for frame, _ in traceback.walk_stack(inner))
    inside = itertools.takewhile(
        lambda x: x.f_code is not MODULE_CALL and not is_own_file(x.f_code.co_filename), frames
    )
    outer = next((each for each in inside if author_of(each.f_code.co_filename) is Author.USER), None)
    return None if outer is None else _reader(outer)


def _probe() -> None:
    """Python calls no hook from inside another, as at a debugger's prompt. Then this call goes unseen."""


def _is_complete(code: frozenset[CodeType], setter: str) -> bool:
    """Code that names the hook's `setter` may have taken it away for a while, and `torch.compile` inlines calls."""
    hides_calls = (setter in each.co_names or each.co_name == "compile_wrapper" for each in code)
    return _probe.__code__ in code and code.isdisjoint(_HANDOVERS) and not any(hides_calls)
