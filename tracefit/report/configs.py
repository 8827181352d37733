"""Reading a model's config for a dry run, within limits that keep the answer quick."""

import contextlib
import itertools
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook

from tracefit.errors import TracefitError
from tracefit.materialize.formats.files import read_json

_MOST_BYTES, _MOST_LAYERS, _MOST_MODULES = 10**7, 512, 100_000
_MOST = {"num_labels": 10**6}  # transformers makes a name for each.
_DEPTH = re.compile(r"(num_|n_|\w+coder_)(\w+_)?(layers?|blocks)|depth")
_COUNT = re.compile(r"(num|n)_(hidden_)?layers?|\w+coder_layers|num_\w+coder_layers|depth")
_MOST_STEPS = 10**7 // 2  # Lines of Python. A million labels take two million.


def read_config(name: str) -> Any:
    """The transformers config of a folder or a Hub name. One that would take too long to build is refused."""
    import transformers

    path = Path(os.path.expanduser(name))
    if path.is_dir() and not (path / "config.json").is_file():
        if (path / "adapter_config.json").is_file():
            base = read_json(path / "adapter_config.json").get("base_model_name_or_path")
            raise TracefitError(f"{name!r} holds an adapter. Plan its base model, {base!r}, with --lora.")
        raise TracefitError(f"The folder {name!r} has no config.json.")
    if not os.path.exists(path) and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise TracefitError(f"There is no folder {name!r}.")
    try:
        if os.path.exists(path):
            _check_file(path / "config.json" if path.is_dir() else path)
        _check_depth(transformers.PreTrainedConfig.get_config_dict(os.path.expanduser(name))[0])
        with _few_steps():
            return transformers.AutoConfig.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
    except Exception as error:  # They differ by cause, and by the version of transformers.
        is_found = os.path.exists(path) or isinstance(error, TracefitError)
        what = "has a config that cannot be read" if is_found else "is no folder, nor a model on the Hub"
        raise TracefitError(f"{name!r} {what}: {first_line(error)}") from error


def _check_file(path: Path) -> None:
    if (size := path.stat().st_size) > _MOST_BYTES:
        raise TracefitError(f"It takes {size:,} bytes, and the limit is {_MOST_BYTES:,}.")
    json.loads(path.read_text(encoding="utf-8"))  # transformers' own error does not say what is wrong with the file.


def _check_depth(settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if isinstance(value, dict):
            _check_depth(value)
        elif type(value) is int and (most := _MOST_LAYERS if _DEPTH.fullmatch(key) else _MOST.get(key, value)) < value:
            raise TracefitError(f"Its {key} is {value:,}, and the limit is {most:,}. tracefit.plan takes any model.")
        elif type(value) is int and value < 0 and _COUNT.fullmatch(key):
            raise TracefitError(f"Its {key} is {value:,}, and a count cannot be negative.")


@contextlib.contextmanager
def _few_steps() -> Iterator[None]:
    """Limit the lines that a config's constructor runs, since a setting may make it repeat a pattern without end."""
    steps, earlier = itertools.count(), sys.gettrace()

    def step(frame: FrameType, *_: Any) -> Any:
        if next(steps) > _MOST_STEPS:
            raise TracefitError(f"One of its settings makes {frame.f_code.co_name} repeat something without end.")
        return step

    sys.settrace(lambda frame, *_: step if "configuration_" in frame.f_code.co_filename else None)
    try:
        yield
    finally:
        sys.settrace(earlier)


@contextlib.contextmanager
def few_modules(name: str) -> Iterator[None]:
    """Refuse the model `name` if too many modules are built inside this block."""
    count = itertools.count(1)

    def note(*_: Any) -> None:
        if next(count) > _MOST_MODULES:
            raise TracefitError(f"{name!r} has more than {_MOST_MODULES:,} modules, which is the limit.")

    with register_module_module_registration_hook(note):
        yield


def first_line(error: Exception) -> str:
    """The start of an error's message, on one line."""
    return " ".join(str(error).split())[:200] or type(error).__name__
