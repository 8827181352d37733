"""A job's private subfolder. It is locked while the job lives, which is how a later job knows a dead one's."""

import contextlib
import hashlib
import os
import re
import shutil
import socket
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from tracefit.errors import TracefitError

_NAME = re.compile(r"tracefit-offload-([0-9a-f]{8})-([0-9a-f]{8})-\w{8}")


@contextlib.contextmanager
def naming(action: str, path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `TracefitError` that names the action and the path."""
    try:
        yield
    except OSError as error:
        raise TracefitError(
            f"Offload cannot {action} {path}: {error.strerror or error}. "
            "It needs a folder with free space, in which nothing else changes its files."
        ) from None


def _machine() -> tuple[str, ...]:
    """Digests of the host's name and of its boot ID, which mark the folders that were made on this host.

    Locks may not reach across hosts. A host keeps its name over a reboot, and containers share its boot.
    """
    boot = Path("/proc/sys/kernel/random/boot_id")
    marks = socket.gethostname(), boot.read_text() if boot.exists() else socket.gethostname()
    return tuple(hashlib.blake2b(each.encode(), digest_size=4).hexdigest() for each in marks)


def _locked(folder: Path) -> int | None:
    """A descriptor that holds the lock, or None if another has it, or the file system has no locks."""
    import fcntl  # Not every system has it, and only this tier needs it.

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


def _remove(folder: Path, lock: int | None, owner: int) -> None:
    if os.getpid() == owner:  # A forked data loader has a copy of every object.
        shutil.rmtree(folder, ignore_errors=True)
        if lock is not None:
            os.close(lock)


class PrivateFolder:
    """A new, locked subfolder of `parent`, which is removed when this object is collected, or at exit.

    Making one also removes the folders that dead jobs on this host have left there.
    """

    def __init__(self, parent: Path) -> None:
        host, boot = _machine()
        with naming("write to", parent):
            parent.mkdir(parents=True, exist_ok=True)
            for path in parent.iterdir():
                if (match := _NAME.fullmatch(path.name)) and (match[1] == host or match[2] == boot):
                    with contextlib.suppress(OSError):  # It is another user's, or has just gone.
                        if (lock := _locked(path)) is not None:
                            _remove(path, lock, os.getpid())
            # It gets the name that other jobs look for only once it is locked.
            new = Path(tempfile.mkdtemp(prefix=f".tracefit-offload-{host}-{boot}-", dir=parent))
            self.path = parent / new.name.removeprefix(".")
            weakref.finalize(self, _remove, self.path, _locked(new), os.getpid())
            new.rename(self.path)
