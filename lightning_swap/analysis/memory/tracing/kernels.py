"""Where real kernels differ from fake ones: inputs that only the real one takes, and memory used inside a kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_swap.analysis.memory.tracing.target import Target

aten = torch.ops.aten


def _grouped_mm(left: Tensor, right: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    """The fake kernel insists on bf16."""
    groups = offs.shape[:1] if left.dim() == right.dim() == 2 else left.shape[:1] if left.dim() == right.dim() else ()
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]), dtype=out_dtype or left.dtype)


STAND_INS: dict[Any, Callable[..., Any]] = {aten._grouped_mm.default: _grouped_mm}


def workspace(target: Target, operator: Any, args: Any, results: list[Tensor]) -> int:
    """The bytes that the kernel holds beside its inputs and results."""
    return 0
