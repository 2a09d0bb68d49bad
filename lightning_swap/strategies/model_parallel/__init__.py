"""The strategy for models that are split with DTensors, and its checkpoints."""

from lightning_swap.strategies.model_parallel.strategy import SwapModelParallelStrategy

__all__ = ["SwapModelParallelStrategy"]
