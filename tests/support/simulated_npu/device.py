"""What a test can read from the simulated device, and set on it."""

import threading

# Guards all bookkeeping. Re-entrant, because the garbage collector may free a block at any point.
LOCK = threading.RLock()


class SimulatedDevice:
    def __init__(self):
        self.races = []  # one sentence for each
        self.collectives = []  # the c10d operators called on device tensors, such as "allreduce_"
        self.allocated = 0  # bytes, rounded as torch_npu rounds them
        self.peak = 0
        self.cap = None  # an allocation that would pass this many bytes raises torch.OutOfMemoryError
        self.pinned_bytes = 0  # each allocation rounded up to a power of two, as torch does
        self.count = 2
        self.name = "Ascend910B2"  # "Ascend910A" has neither bf16 nor inf/nan
        self.installed = False
        self.initialized_in = None  # the id of the process that first used the device

    def reset_peak(self):
        self.peak = self.allocated

    def watching_cpu_ops(self):
        """A context in which this thread's CPU operators on pinned memory are checked for races too. Slow."""
        from .host_access import CpuOpWatch

        return CpuOpWatch()


DEVICE = SimulatedDevice()
