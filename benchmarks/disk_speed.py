"""What the disk itself needs to read and write so many bytes at once. Uses none of the package's code."""

import mmap
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

REQUEST = 8 * 2**20


def seconds_to_read_and_write(nbytes: int, folder: str | None = None) -> float:
    """With direct I/O, and the better of one and two threads each way. Each is the median of three passes."""
    offsets = range(0, nbytes, REQUEST)
    with tempfile.TemporaryFile(dir=folder) as file:
        direct = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDWR | os.O_DIRECT)
        try:
            os.posix_fallocate(direct, 0, len(offsets) * REQUEST)
            _timed(direct, [(os.pwritev, offsets)])
            # The writers are half a file away from the readers, so that neither waits for the other's blocks.
            shifted = [*offsets[len(offsets) // 2 :], *offsets[: len(offsets) // 2]]
            plans = [
                [
                    (call, order[n::threads])
                    for call, order in ((os.preadv, offsets), (os.pwritev, shifted))
                    for n in range(threads)
                ]
                for threads in (1, 2)
            ]
            return min(statistics.median(_timed(direct, plan) for _ in range(3)) for plan in plans)
        finally:
            os.close(direct)


def _timed(file: int, plan: list) -> float:
    def work(job: tuple, buffer: mmap.mmap) -> None:
        call, offsets = job
        for offset in offsets:
            call(file, [buffer], offset)

    buffers = [mmap.mmap(-1, REQUEST, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) for _ in plan]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(REQUEST))
    started = time.perf_counter()
    with ThreadPoolExecutor(len(plan)) as threads:
        list(threads.map(work, plan, buffers))
    return time.perf_counter() - started
