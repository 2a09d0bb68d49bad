"""fairscale's ShardedDataParallel, made right where it silently is not."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from fairscale.nn import ShardedDataParallel
from torch import Tensor, nn

from lightning_swap.optim import torch_internals
from lightning_swap.optim.errors import SwapError
from lightning_swap.optim.ranks.peers import Peers
from lightning_swap.optim.state.stand_in import StandIn
from lightning_swap.strategies.oss.optimizer import SwappedOSS
from lightning_swap.strategies.oss.remote_gradient import RemoteGradient


class OrderedShardedDataParallel(ShardedDataParallel):
    """Reduces each gradient to its owner, in one fixed order on every rank.

    fairscale reduces in the order of each rank's own backward pass. If an expert is idle on one rank, that adds up
    gradients of different parameters. It also reduces only the first backward pass after a forward pass.
    """

    training: bool
    _grad_to_be_reduced: list[bool]

    def __init__(self, module: nn.Module, optimizers: list[SwappedOSS], peers: Peers, **options: Any) -> None:
        # With reduce buffers, a gradient that zero_grad has set to None is silently left out.
        super().__init__(module, optimizers, reduce_buffer_size=0, auto_refresh_trainable=False, **options)
        self._peers = peers
        self._reducers: dict[Tensor, Callable[[], None]] = {}
        self._queue: deque[Tensor] = deque()
        self._ready: set[Tensor] = set()
        self._reduced: list[Tensor] = []
        self._reduced_earlier: dict[Tensor, None] = {}
        self.is_reduced = True
        self._buffers_are_due = True
        self.refresh_trainable()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Sends rank 0's buffers when DDP would: after a forward pass whose gradients were averaged."""
        if self._enable_broadcast_buffers and self._buffers_are_due:
            self.sync_buffers(blocking=True)
        output = self.module(*inputs, **kwargs)
        is_synced = self.module.automatic_optimization and not self._should_accumulate_grads
        self._buffers_are_due = is_synced and torch.is_grad_enabled()
        return output

    def is_outdated(self) -> bool:
        """Whether a parameter has been unfrozen or added."""
        return any(p.requires_grad and p not in self._reducers for p in self._parameters_to_reduce())

    def refresh_trainable(self) -> None:
        self._all_params = self._parameters_to_reduce()
        if not set(self._all_params).issubset(self.module.parameters()):
            raise SwapError(
                "With sharding='oss', each of the optimizers' parameters must be in the module: DDP would leave any "
                "other to each rank alone. Make it an attribute of the module, or pass sharding='zero'."
            )
        self._reducers, self._grad_to_be_reduced = {}, []
        was_training, self.training = self.training, True
        super().refresh_trainable()
        self.training = was_training
        place = {parameter: number for number, parameter in enumerate(self.module.parameters())}
        self._order = sorted(self._reducers, key=place.__getitem__, reverse=True)

    def begin_backward(self, loss: Tensor) -> None:
        self._take_back_reduced_gradients()
        self.is_reduced = False
        if self._should_accumulate_grads:
            return
        self._grad_to_be_reduced = [True] * len(self._trainable_params)
        self._bucket_flush_callback_set = True  # `_end_backward` does the flushing
        self._queue = deque(parameter for parameter in self._order if parameter.requires_grad)
        self._ready, self._reduced = set(), []

        torch_internals.after_backward(loss, self._end_backward)

    def remove_hooks(self) -> None:
        while self._grad_hooks:
            self._grad_hooks.pop().remove()

    def detach(self) -> None:
        self.remove_hooks()
        for parameter in self._all_params:
            parameter.grad = None
            parameter.data = parameter.data.clone()  # out of the flat buffers, which safetensors would refuse

    def _parameters_to_reduce(self) -> list[Tensor]:
        return [parameter for optimizer in self._sharded_optimizers for parameter in optimizer.parameters()]

    def _get_reduce_fn(self, index: int, param: Tensor, dst_rank: int) -> Callable[..., None]:
        self._reducers[param] = super()._get_reduce_fn(index, param, dst_rank)
        return lambda *_: self._on_gradient(param)

    def _on_gradient(self, parameter: Tensor) -> None:
        if self._should_accumulate_grads:
            return
        if parameter in self._ready or not self._queue:
            raise SwapError(
                "With sharding='oss', each parameter must get its gradient once in a backward pass that Lightning "
                "starts. Use `self.manual_backward(loss)`, and use_reentrant=False for activation checkpointing."
            )
        self._ready.add(parameter)
        while self._queue and self._queue[0] in self._ready:
            self._reduce(self._queue.popleft())

    def _reduce(self, parameter: Tensor) -> None:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        self._reducers[parameter]()
        self._reduced.append(parameter)

    def _end_backward(self) -> None:
        used = set(self._used_on_any_rank(self._order, set(self._reduced)))
        while self._queue:
            if (parameter := self._queue.popleft()) in used:  # one that is idle on all ranks keeps no gradient
                self._reduce(parameter)
        self._consume_work_handles()
        self._share_norms()
        self._average_the_rest()
        self._reduced_earlier.update(dict.fromkeys(self._reduced))
        self.is_reduced = True

    @torch.no_grad()
    def _average_the_rest(self) -> None:
        """A gradient that is in no optimizer still counts in `clip_grad_norm_(self.parameters())`."""
        rest = [p for p in self.module.parameters() if p.requires_grad and p not in self._reducers]
        for parameter in self._used_on_any_rank(rest, ()) if rest else ():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad.mul_(self._world_size_scaling))

    def _used_on_any_rank(self, parameters: list[Tensor], done: Collection[Tensor]) -> list[Tensor]:
        used = bytes(parameter in done or parameter.grad is not None for parameter in parameters)
        everywhere = zip(*self._peers.exchange("reducing gradients", used), strict=True)
        return list(itertools.compress(parameters, map(any, everywhere)))

    @torch.no_grad()
    def _share_norms(self) -> None:
        if not self._reduced:
            return
        first = self._reduced[0]
        norms = torch.zeros(
            len(self._reduced), 2, dtype=torch.promote_types(first.dtype, torch.float32), device=first.device
        )
        for row, parameter in zip(norms, self._reduced, strict=True):
            if parameter.grad is not None and parameter.numel():
                row[0], row[1] = (torch.linalg.vector_norm(parameter.grad, order) for order in (2, math.inf))
        dist.all_reduce(norms)
        for row, parameter in zip(norms, self._reduced, strict=True):
            if parameter.grad is None:
                parameter.grad = StandIn(RemoteGradient(parameter, row))

    @torch.no_grad()
    def _take_back_reduced_gradients(self) -> None:
        """A gradient that is added to must be whole on every rank again, or the owner's would be divided twice."""
        for parameter in [p for p in self._reduced_earlier if p.requires_grad]:
            del self._reduced_earlier[parameter]
            if parameter.grad is not None:
                if isinstance(parameter.grad, StandIn):
                    parameter.grad = torch.empty_like(parameter)
                dist.broadcast(parameter.grad, self._trainable_param_to_rank[parameter])
