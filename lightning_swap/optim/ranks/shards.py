"""Between a DTensor, its local shard and the whole tensor. What is private about DTensor is used here alone."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate

from lightning_swap.optim.state.stand_in import StandIn, resolve

Box = tuple[slice, ...]
"""A block of a tensor: one slice for each dimension."""


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's memory of a DTensor. Any other tensor is its own shard."""
    if not isinstance(tensor, DTensor):
        return tensor
    local = tensor._local_tensor
    return local.trigger_wait() if hasattr(local, "trigger_wait") else local  # the result of a collective under way


def as_shard_of(like: DTensor, local: Tensor) -> DTensor:
    """A DTensor that is laid out as `like` is. Unlike `from_local`, this neither moves nor reads `local`."""
    assert like._spec.tensor_meta is not None
    meta = like._spec.tensor_meta._replace(dtype=local.dtype)
    spec = like._spec if local.dtype == like.dtype else dataclasses.replace(like._spec, tensor_meta=meta)
    return DTensor(local, spec, requires_grad=False)


def box_of(tensor: DTensor) -> Box:
    """Where this rank's shard lies in the whole tensor."""
    (chunk,) = tensor.__create_chunk_list__()
    return box_at(chunk.offsets, chunk.sizes)


def box_at(offsets: Sequence[int], sizes: Sequence[int]) -> Box:
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))


def cut_out(whole: Tensor, like: DTensor) -> Tensor:
    """This rank's shard of a whole tensor. Of a stand-in, no more is read than its source must."""
    shape = local_shard(like).shape
    if 0 in shape:
        return torch.empty(shape, dtype=whole.dtype, device=whole.device)
    return whole.source.part(box_of(like)) if isinstance(whole, StandIn) else whole[box_of(like)]


def split_dimensions(tensor: Tensor) -> set[int]:
    """The dimensions along which the ranks hold different parts."""
    if not isinstance(tensor, DTensor):
        return set()
    dimensions = (_split_dimension(p) for axis, p in enumerate(tensor.placements) if tensor.device_mesh.size(axis) > 1)
    return {dimension for dimension in dimensions if dimension is not None}


@torch.no_grad()
def gather(like: DTensor, local: Tensor, leave_split: int | None = None) -> Tensor:
    """Joins the shards of a tensor that is laid out as `like` is, in every dimension but `leave_split`."""
    mesh = like.device_mesh
    stays = [leave_split is not None and _split_dimension(placement) == leave_split for placement in like.placements]
    placements = [placement if stay else Replicate() for placement, stay in zip(like.placements, stays, strict=True)]
    shards = as_shard_of(like, resolve(local).detach().to(mesh.device_type).contiguous())
    return local_shard(shards.redistribute(mesh, placements)).contiguous()


def _split_dimension(placement: Placement) -> int | None:
    return getattr(placement, "dim", None)  # FSDP2 over tensor parallelism has a class of its own, which is no Shard
