"""Replacing several files of a folder atomically.

Each file first becomes a symbolic link to its old contents, through one shared link. Pointing that shared link at the
new files is the atomic step. Then the links become ordinary files again.
"""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import socket
import tempfile
import time
import warnings
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

import psutil

from tracefit.materialize.save import sync

_WORK = re.compile(r"\.export-(\d+)-(?:([0-9a-f]{8})-)?\w+")
_OLD, _NEW, _CURRENT, _SPARE = "old", "new", "current", "spare"
_ABANDONED_SECONDS = 24 * 3600  # For the drafts of another host, whose processes cannot be seen.


@contextlib.contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder inside `folder`, for the files that `publish` will then move into place.

    It first clears away what killed exports have left.
    """
    folder.mkdir(parents=True, exist_ok=True)
    host = f"{zlib.crc32(socket.gethostname().encode()):08x}"
    with _locked(folder):
        for path in folder.iterdir():
            if match := _WORK.fullmatch(path.name):
                is_old = time.time() - path.stat().st_mtime > _ABANDONED_SECONDS
                if is_old or (match[2] in (host, None) and not psutil.pid_exists(int(match[1]))):
                    _finalize(path)
    work = Path(tempfile.mkdtemp(prefix=f".export-{os.getpid()}-{host}-", dir=folder))
    try:
        work.chmod(folder.stat().st_mode)
        (work / _NEW).mkdir()
        yield work / _NEW
    finally:
        _finalize(work)


def publish(draft: Path, weights: re.Pattern[str]) -> None:
    """Move the draft's files into the folder that it was made in, atomically if the file system has links.

    If the draft has top-level files whose names match `weights`, all of the folder's old files that match are removed.
    Exports to the same folder take turns.
    """
    with _locked(folder := draft.parent.parent):
        has_weights = any(map(weights.fullmatch, os.listdir(draft)))
        try:
            _replace(draft, [name for name in os.listdir(folder) if has_weights and weights.fullmatch(name)])
        finally:
            _finalize(draft.parent)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold an exclusive lock on the folder, which works within one host.

    Locking the folder itself leaves no file in it, and the lock ends with its process.
    """
    handle = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems lock only files.
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def _replace(draft: Path, stale: Collection[str]) -> None:
    work, folder = draft.parent, draft.parent.parent
    files = [path.relative_to(draft) for path in draft.rglob("*") if path.is_file()]
    names = {*files, *map(Path, stale)}
    for name in files:
        sync(draft / name)
        (folder / name).parent.mkdir(exist_ok=True)
    try:
        _keep_old(work, names)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            raise
        if stale:
            warnings.warn(
                f"{folder} cannot hold links ({error.strerror}), so its files are replaced one by one. If that is cut "
                "short, no model opens there.",
                stacklevel=2,
            )
        for each in stale:
            (folder / each).unlink(missing_ok=True)
        for name in sorted(files, key=lambda name: ".safetensors" in name.name):
            (draft / name).replace(folder / name)
        return
    for name in names:
        _link(os.path.relpath(work / _CURRENT / name, (folder / name).parent), folder / name, work)
    sync(folder)
    _link(_NEW, work / _CURRENT, work)
    sync(work)


def _keep_old(work: Path, names: Collection[Path]) -> None:
    (work / _OLD).mkdir()
    (work / _CURRENT).symlink_to(_OLD)
    (probe := work / "probe").touch()
    os.link(probe, work / _OLD / ".probe")
    for name in names:
        if (present := work.parent / name).exists():
            (kept := work / _OLD / name).parent.mkdir(exist_ok=True)
            is_foreign = present.is_symlink() and not _WORK.search(os.readlink(present))
            kept.symlink_to(present.resolve()) if is_foreign else os.link(present.resolve(), kept)
    sync(work / _OLD)


def _link(target: str, path: Path, work: Path) -> None:
    (work / _SPARE).symlink_to(target)
    (work / _SPARE).replace(path)


def _finalize(work: Path) -> None:
    """Turn each link into `work` into the file that it now points to, and remove `work`."""
    folder, current = work.parent, work / _CURRENT
    names = {x.relative_to(work / side) for side in (_OLD, _NEW) for x in (work / side).rglob("*")}
    for name in names if current.is_symlink() else ():
        if (path := folder / name).is_symlink() and work.name in Path(os.readlink(path)).parts:
            if os.path.lexists(current / name):
                (work / _SPARE).unlink(missing_ok=True)
                os.link(current / name, work / _SPARE, follow_symlinks=False)
                (work / _SPARE).replace(path)
            else:
                path.unlink()
    sync(folder)
    shutil.rmtree(work, ignore_errors=True)
