"""Ascend NPUs can keep a weight in a tiled layout of their own, whose memory cannot be sliced or viewed."""

import torch

_PLAIN_FORMATS = frozenset({"ND", "NC", "NCL", "NCHW", "NHWC", "NCDHW"})


def refuse_private_format(parameter: torch.Tensor, *, name: str | None = None) -> None:
    """Raises if the parameter is on an NPU, in a private format such as FRACTAL_NZ."""
    if parameter.device.type != "npu":
        return
    import torch_npu

    local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
    format_name = torch_npu.get_npu_format(local).name
    if format_name not in _PLAIN_FORMATS:
        subject = f"The parameter {name!r}" if name else f"A parameter of shape {tuple(parameter.shape)}"
        raise ValueError(
            f"{subject} is in the NPU's private format {format_name}, which cannot be swapped or sharded. "
            "Set `torch.npu.config.allow_internal_format = False` before the model moves to the NPU, "
            "and do not call `torch_npu.npu_format_cast` on weights that train."
        )
