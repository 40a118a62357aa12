"""How many CPUs this process may really use."""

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
    """The limit that a container sets, whichever cores the process may run on."""
    return min(_quotas(root), default=sys.maxsize)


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
