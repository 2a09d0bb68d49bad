"""Measures one process: peak memory, times, and the bytes that really reach the disk."""

import statistics
import time
from collections import defaultdict

import torch

WARM_UP_STEPS = 2


def proc(file: str, key: str) -> int:
    with open(f"/proc/self/{file}") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(key))


class Meter:
    """Construct it after the imports: memory is counted from there."""

    def __init__(self, parameters: int, accelerator: str) -> None:
        self.parameters = parameters
        self.device = None if accelerator == "cpu" else torch.get_device_module(accelerator)
        self.baseline = proc("status", "VmRSS") * 1024
        self.marks: dict[str, list[float]] = defaultdict(list)
        self.extra: dict[str, float] = {}

    def now(self) -> float:
        if self.device is not None:
            self.device.current_stream().synchronize()
        return time.perf_counter()

    def mark(self, name: str) -> None:
        """The marks of an iteration are "start", "update" and "end"."""
        self.marks[name].append(self.now())
        if name == "start":
            self.marks["read"].append(proc("io", "read_bytes"))
            self.marks["written"].append(proc("io", "write_bytes"))

    def figures(self) -> dict[str, float]:
        marks = self.marks
        host = proc("status", "VmHWM") * 1024 - self.baseline
        peak = host if self.device is None else self.device.max_memory_allocated()
        figures = {"peak": peak / self.parameters, "host_peak": host / self.parameters, **self.extra}
        for name, since, until, scale in [
            ("iteration", marks["start"], marks["start"][1:], 1),
            ("step", marks["update"], marks["end"], 1),
            ("forward", marks["start"], marks["backward"], 1),
            ("read", marks["read"], marks["read"][1:], self.parameters),
            ("written", marks["written"], marks["written"][1:], self.parameters),
        ]:
            spans = [(end - start) / scale for start, end in zip(since, until, strict=False)]
            if spans:
                figures[name] = statistics.median(spans[WARM_UP_STEPS:] or spans[-1:])
        return figures
