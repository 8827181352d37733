"""A progress bar on the first rank."""

import threading

from tqdm import tqdm

from tracefit.transforms.sharding.layout import Layout


class _Bar(tqdm):
    monitor_interval = 0  # No thread of its own.


_Bar.set_lock(threading.RLock())  # The default lock spans processes, and outlives a rank that is killed.


def progress(what: str, total_bytes: int, layout: Layout) -> tqdm:
    hidden = {} if layout.is_first and total_bytes else {"disable": True}  # Left unset, TQDM_DISABLE decides.
    return _Bar(desc=what, total=total_bytes, unit="B", unit_scale=True, unit_divisor=1024, **hidden)
