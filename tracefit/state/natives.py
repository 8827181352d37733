"""The list of native (compiled) functions that the guards understand.

A function is understood if its results follow from its arguments, or from state that the guards compare. Any other may
read a file, the clock or a state of its own, and a trace would keep the value that it returned once.
"""

import functools
import re
import sys
from collections.abc import Collection, Iterator
from io import IOBase
from types import FunctionType, ModuleType
from typing import Any

_PURE_PYTHON = (
    "abc array ast binascii bisect blake2 builtins cmath codecs collections contextvars copyreg csv ctypes datetime "
    "functools hashlib heapq itertools json math md5 operator pickle random re sha1 sha2 sha256 sha3 sha512 sre "
    "statistics string struct symtable thread tokenize types typing unicodedata warnings weakref zlib"
)
_PURE_LIBRARIES = "numpy scipy pandas pyarrow regex optree pydantic_core yaml wrapt torch triton thunder sympy tracefit"
_PURE = frozenset(f"{_PURE_PYTHON} {_PURE_LIBRARIES} pybind11_builtins".split())
# The exceptions in those packages.
_IMPURE = re.compile(
    r"builtins\.input|datetime\.\w+\.(now|utcnow|today)|thread\.(start_\w+|\w+\.locked)|ctypes\.(dlopen|call_\w+)"
    r"|pyarrow\..*(read|open|memory_map|File|Reader|Dataset).*"
    r"|pandas\..*\.(now|utcnow|today)|numpy\.(fromfile|_load_from_filelike)|torch\.(\w+\.)?(from_file|_cuda_\w*([mM]em|Stats)\w*)"
)
# What is understood in other packages. Output is not repeated, and neither are locks or pauses.
_HARMLESS = re.compile(
    r"sys\.(_getframe\w*|exc_info|exception|intern|get\w+|audit|is_finalizing|breakpointhook)|gc\.(collect|enable|disable)"
    r"|(posix|nt)\.(fspath|_path_\w+|getpid|cpu_count|putenv|unsetenv)|time\.sleep|stat\..*|imp\..*"
    r"|io\.(\w+\.(write\w*|flush|isatty|fileno)|(String|Bytes)IO\.\w+|text_encoding)"
    r"|c10d\.(rank|size|name|_get_backend\w*)|multiprocessing\.SemLock\.(release|__enter__|__exit__)|decimal\.Decimal\.\w+"
)
# Each call of these functions uses up what it returns.
_CONSUMES = re.compile(r".*\.(read(?!link)\w*|recv\w*|get|get_nowait|fetch\w*|accept|input|__next__)")
_HEAP_TYPE = 1 << 9
# Python calls these without an event for a profiler.
_SLOTS = (
    *("__call__", "__len__", "__getitem__", "__contains__", "__iter__", "__next__", "__bool__", "__int__"),
    *("__float__", "__index__", "__array__", "__getattr__", "__add__", "__mul__", "__rmul__", "__lt__", "__gt__"),
)


def name_of(function: Any) -> str:
    """A native function's package, class and name, as in `io.TextIOWrapper.read`."""
    owner, name = getattr(function, "__self__", None), function.__name__
    if function.__module__ or owner is None or isinstance(owner, ModuleType):
        return f"{_package(function.__module__ or getattr(owner, '__name__', 'builtins'))}.{name}"
    return _name_of_method(owner if isinstance(owner, type) else type(owner), name)


@functools.lru_cache(maxsize=4096)
def _name_of_method(cls: type, name: str) -> str:
    natives = (base for base in cls.__mro__ if type(vars(base).get(name, _package)) is not FunctionType)
    base = next(natives, type)
    return f"{_package_of(base)}.{base.__name__}.{name}"


def _package_of(cls: type) -> str:
    """The package that a class comes from, or "extension" for one that falsely claims to be a builtin.

    An extension's class, such as one from Rust, may claim that. Python's own classes are all static types.
    """
    is_posing = cls.__module__ == "builtins" and cls.__flags__ & _HEAP_TYPE
    return "extension" if is_posing else _package(cls.__module__)


def _package(module: str) -> str:
    return "c10d" if module.endswith("_c10d") else module.partition(".")[0].lstrip("_")


@functools.lru_cache(maxsize=4096)
def is_understood(name: str) -> bool:
    """Whether a capture may call this native function, since it is pure or harmless. `name` is from `name_of`."""
    return not _IMPURE.fullmatch(name) if name.partition(".")[0] in _PURE else bool(_HARMLESS.fullmatch(name))


def consumes(name: str) -> bool:
    """Whether a call of this native function uses up what it returns, as `read`, `recv` and `__next__` do."""
    return bool(_CONSUMES.fullmatch(name))


def unseen_use_of(value: Any, names: Collection[str]) -> str | None:
    """The name of a native method by which code could read this object unseen by guards and profilers, or None.

    `names` are the names that the code mentions.
    """
    cls = type(value)
    if isinstance(value, IOBase):
        is_input = value is not sys.stdin and not value.closed and value.readable() and not value.writable()
        return f"io.{cls.__name__}.__next__" if is_input else None
    if isinstance(value, Iterator):
        return f"{_package(cls.__module__)}.{cls.__name__}.__next__"
    if "cython_function" in cls.__name__ or cls.__name__ in ("nb_func", "nb_method", "nb_bound_method"):
        name = f"{_package(value.__module__ or '')}.{value.__name__}"
        return None if is_understood(name) else name
    for base in cls.__mro__:
        if (package := _package_of(base)) not in _PURE or base.__name__ == "CFuncPtr":
            own = vars(base)
            hidden = (name for name, x in own.items() if name in names and _is_compiled_method(x))
            slots = (name for name in _SLOTS if name in own and _is_native(own[name]))
            if member := next(slots, None) or next(hidden, None):
                return f"{package}.{base.__name__}.{member}"
    return None


def unseen_use_of_class(cls: type, names: Collection[str]) -> str | None:
    """Like `unseen_use_of`, for a class, whose instances can be made without an event for a profiler."""
    for base in cls.__mro__:
        named = (
            name for name, x in vars(base).items() if name in names and _is_compiled_method(getattr(x, "__func__", x))
        )
        slots = (name for name in ("__next__", "__getitem__") if _is_native(vars(base).get(name)))
        uses = (f"{_package_of(cls)}.{cls.__name__}.{name}" for name in (*named, *slots))
        if found := next((each for each in uses if not is_understood(each)), None):
            return found if _package_of(cls) == _package_of(base) else None
    return None


def _is_native(member: Any) -> bool:
    return _is_compiled_method(member) or type(member).__name__ in ("wrapper_descriptor", "instancemethod")


def _is_compiled_method(member: Any) -> bool:
    return "cython_function" in type(member).__name__ or type(member).__name__ == "nb_method"
