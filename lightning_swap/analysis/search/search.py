"""Finds the settings that swap least and fit."""

import bisect
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from lightning_swap.analysis.memory import MemoryEstimate, StepTrace
from lightning_swap.analysis.memory.setup import Sharding
from lightning_swap.analysis.search.candidates import Budget, Candidate, Job, Setting
from lightning_swap.analysis.search.peaks import Peaks
from lightning_swap.optim.options import SwapOptions

RESIDENT_FRACTIONS = tuple(tenths / 10 for tenths in range(10))
SMALL_BUFFERS = 64
"""The `swap_times` of the last resort."""

_SECOND_TRACE_AT_MOST = 4  # times the smallest size: far enough for a slope, and the real batch stays small
_MODEL_ERROR = 0.05  # a size that the model rejects by less than this is traced


class Search:
    """One search, and the traces that it made.

    Args:
        trace: Traces one step at a micro-batch size.
        on_progress: Called with what is being done, and the share of the work that is behind.
    """

    def __init__(
        self,
        job: Job,
        budget: Budget,
        trace: Callable[[int], StepTrace],
        on_progress: Callable[[str, float], None] = lambda doing, done: None,
    ) -> None:
        self.job = job
        self.budget = budget
        self._peaks = Peaks(job, trace)
        self._on_progress = on_progress

    @property
    def traces(self) -> dict[int, StepTrace]:
        """By micro-batch size."""
        return self._peaks.traces

    def run(self) -> list[Candidate]:
        """Those that fit, best first: least swapping, then the largest micro-batch. The others follow, likewise."""
        sizes = self.job.micro_batch_sizes
        self._trace(sizes[0], 0.0)
        if len(sizes) > 1:
            self._trace(max(sizes[1], *(size for size in sizes if size <= _SECOND_TRACE_AT_MOST * sizes[0])), 0.25)
        done = 0.5
        while True:
            candidates = self._compare(done, (1 - done) / 2)
            done += (1 - done) / 2
            if (doubtful := self._doubtful_size(candidates[0])) is None:
                return candidates
            self._trace(doubtful, done)

    def estimate(self, candidate: Candidate) -> MemoryEstimate:
        """In full. Traces the candidate's micro-batch size if that was only modelled."""
        self._peaks.trace(candidate.micro_batch_size)
        return self._peaks.estimate(candidate.setting, candidate.micro_batch_size)

    def _trace(self, size: int, done: float) -> None:
        self._on_progress(f"Tracing a micro-batch of {size}", done)
        self._peaks.trace(size)

    def _compare(self, done: float, share: float) -> list[Candidate]:
        candidates: list[Candidate] = []
        for index, sharding in enumerate(self.job.shardings):
            self._on_progress("Comparing settings", done + share * index / len(self.job.shardings))
            candidates += self._worthwhile(self._ladder(sharding))
        # The sort is stable, so a tie goes to the setting that was reached first, which is the plainer one.
        return sorted(candidates, key=lambda each: (not each.fits, each.swapped_bytes, -each.micro_batch_size))

    def _worthwhile(self, ladder: Iterator[Candidate]) -> Iterator[Candidate]:
        """Once a setting fits, swapping more is only worth it for a larger micro-batch."""
        largest = 0
        seen = set()
        for candidate in ladder:
            if candidate.setting not in seen and (not largest or candidate.micro_batch_size > largest):
                seen.add(candidate.setting)
                largest = candidate.micro_batch_size if candidate.fits else largest
                yield candidate
            if largest == self.job.micro_batch_sizes[-1]:
                return

    def _doubtful_size(self, best: Candidate) -> int | None:
        """The best plan stands on a trace, and so does the rejection of the next size where that is close."""
        if not best.fits:
            return None
        if not best.is_traced:
            return best.micro_batch_size
        larger = next((size for size in self.job.micro_batch_sizes if size > best.micro_batch_size), None)
        if larger is None or larger in self.traces:
            return None
        is_close = self._peaks.peak_bytes(best.setting, larger) < self.budget.device * (1 + _MODEL_ERROR)
        return larger if is_close else None

    def _ladder(self, sharding: Sharding) -> Iterator[Candidate]:
        """From no swap to all of it."""
        given = self.job.swap
        compact = "remainder" if self.job.has_bf16_weights and given.master_weights == "auto" else given.master_weights
        for masters in dict.fromkeys([given.master_weights, compact]):
            unswapped = self._candidate(Setting(sharding, SwapOptions(swap_to="none", master_weights=masters)))
            yield unswapped
        if sharding == "none" and len(self.job.shardings) > 1:
            return  # any other sharding swaps less

        def swapping(**options: Any) -> Candidate:
            plain: dict[str, Any] = {"master_weights": compact, "resident_fraction": 0.0, "swap_gradients": False}
            plain["overlap"] = given.overlap and sharding != "fsdp"
            return self._wherever_it_fits(sharding, {**plain, **options})

        def overflows(fraction: float) -> bool:
            return "device" in swapping(resident_fraction=fraction).exceeds

        if not unswapped.fits:
            # Swap only what does not fit. The first share that is too much is listed too.
            too_much = bisect.bisect(RESIDENT_FRACTIONS, False, key=overflows)
            for fraction in reversed(RESIDENT_FRACTIONS[max(too_much - 1, 0) : too_much + 1]):
                yield swapping(resident_fraction=fraction)
        yield swapping()
        swap_times = max(given.swap_times, SMALL_BUFFERS)
        yield swapping(swap_times=swap_times)
        if sharding == "fsdp" or self.job.world_size == 1:
            yield swapping(swap_gradients=True)
            yield swapping(swap_gradients=True, swap_times=swap_times)

    def _wherever_it_fits(self, sharding: Sharding, options: dict[str, Any]) -> Candidate:
        """In host memory if the user and the budget allow, and otherwise on disk."""
        given = self.job.swap
        is_free = given.swap_to in ("auto", "none")
        has_host = self.job.device_type != "cpu" and given.swap_dir is None
        for destination in (["host"] * has_host + ["disk"]) if is_free else [given.swap_to]:
            swap = dataclasses.replace(given, swap_to=destination, **options)  # type: ignore[arg-type]
            candidate = self._candidate(Setting(sharding, swap))
            if "host" not in candidate.exceeds:
                break
        return candidate

    def _candidate(self, setting: Setting) -> Candidate:
        # Not a bisection: the size that needs no accumulation may need less than the one before it.
        peaks = {size: self._peaks.peak_bytes(setting, size) for size in self.job.micro_batch_sizes}
        fitting = [size for size, peak in peaks.items() if peak <= self.budget.device]
        size = max(fitting) if fitting else min(peaks, key=peaks.__getitem__)
        estimate = self._peaks.estimate(setting, size)
        needs = {
            "device": peaks[size],
            "host": estimate.host_bytes * self.job.devices,
            "disk": estimate.disk_bytes * self.job.devices,
        }
        limits = dataclasses.asdict(self.budget)
        return Candidate(
            setting=setting,
            micro_batch_size=size,
            accumulate_grad_batches=self.job.samples_per_step // size,
            peak_bytes=needs["device"],
            host_bytes=needs["host"],
            disk_bytes=needs["disk"],
            swapped_bytes=estimate.swapped_bytes,
            exceeds=tuple(name for name, need in needs.items() if limits[name] is not None and need > limits[name]),
            is_traced=size in self.traces,
        )
