"""Total and active parameters of dense and mixture-of-experts models."""

from lightning_swap.analysis.counting.count import count_parameters
from lightning_swap.analysis.counting.experts import describe_experts
from lightning_swap.analysis.counting.result import LayerCounts, ParameterCounts

__all__ = ["LayerCounts", "ParameterCounts", "count_parameters", "describe_experts"]
