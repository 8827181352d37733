"""Files of a model on the Hugging Face Hub, through its client and that client's cache."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tracefit.errors import TracefitError, listing


@contextlib.contextmanager
def _client(name: str) -> Iterator[Any]:
    try:
        import huggingface_hub.errors
    except ImportError:
        raise TracefitError(
            f"{name} is not a file or folder. To load it from the Hugging Face Hub, install tracefit's `hf` extra."
        ) from None
    try:
        yield huggingface_hub
    except Exception as error:  # The client's errors share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise TracefitError(
            f"{name} is not a file or folder, and could not be fetched from the Hugging Face Hub. "
            f"Check the name, and log in if the model is gated. ({type(error).__name__}: {cause})"
        ) from error


def fetch(name: str, file: str) -> Path | None:
    """None if the model has no such file, or if the Hub is out of reach and the cache has none."""
    with _client(name) as hub:
        try:
            return Path(hub.hf_hub_download(name, file))
        except hub.errors.EntryNotFoundError:
            return None


def fetch_first(name: str, files: Sequence[str]) -> Path:
    for file in files:
        if path := fetch(name, file):
            return path
    raise TracefitError(
        f"{name} is not a file or folder, and neither the Hugging Face Hub nor its cache gave any of {listing(files)} "
        "for it. Check the name and the connection."
    )


def fetch_matching(name: str, globs: Sequence[str]) -> Path:
    """A folder with the model's files that match, or with those that the cache has if the Hub is out of reach."""
    with _client(name) as hub:
        return Path(hub.snapshot_download(name, allow_patterns=list(globs)))
