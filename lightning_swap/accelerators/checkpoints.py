"""Takes NPU tensors out of a checkpoint: a file that names the device does not load on a machine without one."""

import copy
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection


def without_npu_tensors(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy with its plain NPU tensors on the CPU, in the ordinary format. Tied weights are still saved once."""
    copies: dict[tuple, torch.Tensor] = {}

    def convert(value: Any) -> Any:
        if isinstance(value, dict):
            result = copy.copy(value)  # keeps the `_metadata` of a state dict
            for key, item in value.items():
                result[key] = apply_to_collection(
                    item, (dict, torch.Tensor, torch.nn.Module), convert, allow_frozen=True
                )
            return result
        if isinstance(value, torch.nn.Module):  # `save_hyperparameters` keeps one that was an argument
            moved = {id(t): convert(t) for t in value.buffers()}
            moved.update({id(p): torch.nn.Parameter(convert(p), p.requires_grad) for p in value.parameters()})
            return copy.deepcopy(value, moved)
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.device.type != "npu":
            return value
        view = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
        if view not in copies:
            copies[view] = value.detach().cpu()
        return copies[view]

    return convert(checkpoint)
