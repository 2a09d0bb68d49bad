"""How many processes a data loader should start."""

import math
import os
from pathlib import Path

import lightning as L

MOST_WORKERS = 32
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def default_workers(trainer: L.Trainer | None) -> int:
    """This rank's share of the usable cores, at most 32."""
    ranks_on_this_node = trainer.num_devices if trainer else 1
    return min(usable_cores() // ranks_on_this_node, MOST_WORKERS)


def usable_cores() -> int:
    """A scheduler or a container often grants fewer cores than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = map(int, CPU_QUOTA.read_text().split())
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return cores
    return min(cores, math.ceil(quota / period))
