"""Files of a model on the Hugging Face Hub, through its client and that client's cache."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from tracefit.errors import TracefitError, listing


class Unreachable(TracefitError):
    """The error for a file when the Hub has not answered, and the cache does not say whether the file exists."""


@dataclass(frozen=True)
class Repository:
    """A model on the Hub, at a revision and in a subfolder. A `revision` of None stands for the main branch."""

    name: str
    revision: str | None = None
    subfolder: str = ""

    def __str__(self) -> str:
        return f"{PurePosixPath(self.name, self.subfolder)}{f' at {self.revision}' if self.revision else ''}"

    def fetch(self, file: str, is_from_cache: bool = False) -> Path | None:
        """The local path of a file, which is downloaded if necessary, or None if the model has no such file."""
        file = str(PurePosixPath(self.subfolder, file))
        with self._client() as hub:
            try:
                return Path(
                    hub.hf_hub_download(self.name, file, revision=self.revision, local_files_only=is_from_cache)
                )
            except hub.errors.LocalEntryNotFoundError as error:
                cause = error.__cause__
            except hub.errors.EntryNotFoundError:
                return None
            is_missing = getattr(getattr(cause, "response", None), "status_code", None) == 404  # From a mirror.
            if is_missing or hub.try_to_load_from_cache(self.name, file, revision=self.revision) is not None:
                return None
        raise Unreachable(
            f"Neither the Hugging Face Hub nor its cache gave {file} of {self}, and the Hub has not said that it is "
            f"missing. Check the name and the connection. ({_first_line(cause) if cause else 'The client is offline.'})"
        )

    def first_of(self, files: Sequence[str]) -> tuple["Repository", str]:
        """This repository pinned to its revision's present commit, and the first of `files` that it has.

        Once the Hub has failed to answer, only the cache is asked.
        """
        outage = None
        for file in files:
            try:
                if path := self.fetch(file, is_from_cache=outage is not None):
                    commit = path.parents[len(PurePosixPath(self.subfolder).parts)].name
                    return dataclasses.replace(self, revision=commit), file
            except Unreachable as error:
                outage = outage or error
        raise outage or TracefitError(
            f"{self} is not a file or folder, and the Hub has none of {listing(files)} for it."
        )

    def fetch_matching(self, globs: Sequence[str]) -> Path:
        """Download the files that match `globs`, and return their local folder.

        If the Hub is unreachable, the folder has the files that are in the cache.
        """
        patterns = [str(PurePosixPath(self.subfolder, each)) for each in globs]
        with self._client() as hub:
            return Path(
                hub.snapshot_download(self.name, revision=self.revision, allow_patterns=patterns), self.subfolder
            )

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        try:
            import huggingface_hub.errors
        except ImportError:
            raise TracefitError(
                f"{self} is not a file or folder. To load it from the Hugging Face Hub, install tracefit's `hf` extra."
            ) from None
        try:
            yield huggingface_hub
        except Exception as error:  # The client's errors share no base class.
            raise TracefitError(
                f"{self} is not a file or folder, and could not be fetched from the Hugging Face Hub. "
                f"Check the name, and log in if the model is gated. ({_first_line(error)})"
            ) from error


def revision_of(config: Any, name: str) -> str | None:
    """The commit of the Hub model `name` that a config has come from. None stands for the main branch.

    A config knows its commit only if it was read inside `meta_init`. Otherwise it is one of those in the Hub's cache.
    """
    from huggingface_hub import constants, try_to_load_from_cache

    if config.name_or_path != name or os.path.exists(name):
        return None
    if commit := getattr(config, "_commit_hash", None):
        return commit
    folder = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    commits = [each.parent.name for each in folder.glob("snapshots/*/config.json")]
    if len(commits) < 2:
        return next(iter(commits), None)
    advice = "Give Materialize the `revision`, or read the config inside meta_init()."
    if not isinstance(try_to_load_from_cache(name, "config.json"), str):
        raise TracefitError(f"The config of {name} has come from one of {len(commits)} revisions. {advice}")
    if others := sorted({each.name for each in folder.glob("refs/*") if each.is_file()} - {"main"}):
        warnings.warn(f"{name} is taken from main, though the cache also has {listing(others)}. {advice}", stacklevel=2)
    return None


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]


def is_offline() -> bool:
    """Whether the Hub's client is in offline mode, as set by `HF_HUB_OFFLINE`."""
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE
