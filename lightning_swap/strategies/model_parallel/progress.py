"""Saves the state of a tensor whose shards have not all taken the same number of steps.

Experts that were idle on one rank leave that shard with a lower step count, or with no state at all, and a checkpoint
has room for one value. So all ranks save the entry of one that has state, with zeros for the shards that they lack.
The extras keep each shard's own *outline*: its state, with a dtype in place of each DTensor.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_swap.optim.ranks.peers import Peers
from lightning_swap.optim.ranks.shards import as_shard_of, box_of, local_shard
from lightning_swap.optim.tensors import leaves, map_leaves, same_bits

Outlines = dict[str, dict[str, Any]]
"""By parameter name, then by shard. None: that shard has no entry."""


def level(
    entries: Mapping[str, Any], parameters: Mapping[str, Tensor], peers: Peers, filler: Callable[[DTensor], Tensor]
) -> tuple[dict[str, Any], Outlines]:
    """The same entries in the same order on every rank, and the outlines of those that differed."""
    sharded = {name: parameter for name, parameter in parameters.items() if isinstance(parameter, DTensor)}
    own = {name: (_shard_key(parameter), _outline(entries.get(name))) for name, parameter in sharded.items()}
    by_rank = peers.exchange("saving the optimizer's state", own)
    levelled, uneven = dict(entries), {}
    for name, parameter in sharded.items():
        by_shard = dict(outlines[name] for outlines in by_rank if name in outlines)
        outline = next((outline for outline in by_shard.values() if outline is not None), None)
        if not all(same_bits(other, outline) for other in by_shard.values()):
            uneven[name] = by_shard
            fillers = (as_shard_of(parameter, filler(parameter).to(dtype)) for dtype in leaves(outline, torch.dtype))
            levelled[name] = _fill(outline, leaves(entries[name], DTensor) if name in entries else fillers)
    return {**{name: levelled[name] for name in parameters if name in levelled}, **levelled}, uneven


def unlevel(entries: Mapping[str, Any], parameters: Mapping[str, Tensor], uneven: Outlines) -> dict[str, Any]:
    """Gives a shard its own outline back. One that is cut differently from when it was saved keeps the common one."""
    entries = dict(entries)
    for name, by_shard in uneven.items():
        parameter = parameters[name]
        if name in entries and isinstance(parameter, DTensor) and _shard_key(parameter) in by_shard:
            tensors = [tensor for tensor in leaves(entries.pop(name)) if tensor.shape == parameter.shape]
            if (outline := by_shard[_shard_key(parameter)]) is not None:
                entries[name] = _fill(outline, tensors)
        elif name in entries:
            warnings.warn(
                f"The shards of {name} had taken different numbers of steps, and are now cut differently. All resume "
                "with one step count, and those that never stepped with state of zero. The saved mesh resumes exactly.",
                stacklevel=2,
            )
    return entries


def zeros(parameter: DTensor) -> Tensor:
    return torch.zeros(local_shard(parameter).shape, device="cpu")


def weights(parameter: DTensor) -> Tensor:
    return local_shard(parameter).detach().cpu()


def _outline(entry: Any) -> Any:
    # Whole tensors belong to optimizers that gather, which step all shards together.
    return map_leaves(lambda t: t.dtype if isinstance(t, DTensor) else t.cpu() if t.dim() == 0 else None, entry)


def _fill(outline: Any, tensors: Iterable[Tensor]) -> Any:
    rest = iter(tensors)
    return map_leaves(lambda _: next(rest), outline, torch.dtype)


def _shard_key(parameter: DTensor) -> str:
    return ",".join(f"{side.start}:{side.stop}" for side in box_of(parameter))
