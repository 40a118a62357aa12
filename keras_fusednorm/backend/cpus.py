"""How many CPUs this process may really use."""

import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

# By controller, which is empty for cgroup v2: the files that hold a quota and its period.
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


@functools.cache
def available(root: Path = Path("/")) -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cpus, quota(root))


@functools.cache
def quota(root: Path = Path("/")) -> int:
    """The limit that holds whichever cores the process may run on."""
    return min([*_quotas(root), *_fast_cores(root)], default=sys.maxsize)


def _fast_cores(root: Path) -> Iterator[int]:
    """How many cores have at least half the speed of the fastest, where the system tells.

    Each thread gets several tasks, and takes over those of a slower one. But a core that is slower
    still would be in the middle of one task long after the others have done all the rest.
    """
    if sys.platform == "darwin":
        count, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
        answer = ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0)
        if ctypes.CDLL(None).sysctlbyname(b"hw.perflevel0.logicalcpu", *answer) == 0:
            yield count.value
    files = (root / "sys/devices/system/cpu").glob("cpu*/cpu_capacity")
    if speeds := [int(file.read_text()) for file in files]:
        yield sum(2 * speed >= max(speeds) for speed in speeds)


def _quotas(root: Path) -> Iterator[int]:
    """A quota on any cgroup above the process's own binds it too."""
    membership = root / "proc/self/cgroup"
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = {c: path for _, cs, path in (n.split(":", 2) for n in lines) for c in cs.split(",")}
    for controller, files in _QUOTA_FILES.items():
        own = Path(groups.get(controller, "/").lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controller / group
            try:
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
            except (OSError, ValueError):  # No such controller, or a quota of "max".
                continue
            if quota > 0:
                yield math.ceil(quota / period)
