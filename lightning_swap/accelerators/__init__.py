"""Ascend NPU support."""

from lightning.pytorch.accelerators import AcceleratorRegistry

from lightning_swap.accelerators.npu import NPUAccelerator

__all__ = ["NPUAccelerator", "register"]


def register() -> None:
    """Makes `Trainer(accelerator="npu")` known to Lightning."""
    NPUAccelerator.register_accelerators(AcceleratorRegistry)
