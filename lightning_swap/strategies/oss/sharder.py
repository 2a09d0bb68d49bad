"""The sharder for `sharding="oss"`."""

import logging
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_swap.optim.engine import Engine
from lightning_swap.optim.errors import SwapError
from lightning_swap.optim.optimizer import engine_of
from lightning_swap.strategies.oss.optimizer import SwappedOSS, to_swapped_oss
from lightning_swap.strategies.oss.wrapper import OrderedShardedDataParallel
from lightning_swap.strategies.sharders import RankSharder, late_unfreezing_error, unaveraged_error

if TYPE_CHECKING:
    from lightning_swap.strategies.swap import SwapStrategy

log = logging.getLogger(__name__)

# Idle parameters are always handled, and there are no buckets.
NEEDLESS_DDP_ARGUMENTS = {"find_unused_parameters", "gradient_as_bucket_view", "bucket_cap_mb", "static_graph"}


class OSSSharder(RankSharder):
    """Each rank owns whole parameters. Gradients are reduced to the owner alone, which sends the weights back."""

    def __init__(self, strategy: "SwapStrategy") -> None:
        super().__init__(strategy)
        self._wrapper: OrderedShardedDataParallel | None = None
        unusable = sorted(strategy._ddp_kwargs.keys() - NEEDLESS_DDP_ARGUMENTS - {"broadcast_buffers"})
        unusable += ["ddp_comm_hook"] if strategy._ddp_comm_hook is not None else []
        if getattr(strategy.lightning_module, "_ddp_params_and_buffers_to_ignore", None):
            unusable += ["_ddp_params_and_buffers_to_ignore"]
        if unusable:
            raise SwapError(
                f"sharding='oss' does not use DDP, so it cannot honour {unusable[0]}. Pass sharding='zero'."
            )

    def convert(self, optimizer: Optimizer) -> Optimizer:
        oss = to_swapped_oss(optimizer, self.strategy.swap_options, self.groups.peers())
        oss.broadcast_fp16 = self._broadcasts_fp16(oss)
        return oss

    def after_optimizers(self) -> None:
        module = self.strategy.lightning_module
        assert module is not None
        optimizers = [optimizer for optimizer in self.strategy.optimizers if isinstance(optimizer, SwappedOSS)]
        parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters()]
        if len(parameters) != len(set(parameters)):
            raise SwapError("With sharding='oss' each parameter must be listed once, in one optimizer. Use 'zero'.")
        if self._wrapper is not None:
            self._wrapper.remove_hooks()
        options = {"broadcast_buffers": self.strategy._ddp_kwargs.get("broadcast_buffers", True)}
        self._wrapper = OrderedShardedDataParallel(module, optimizers, self.peers, **options)
        self.strategy.model = self._wrapper
        for optimizer in optimizers:
            optimizer.before_update = self._refuse_unreduced

    def engine_of(self, optimizer: Optimizer) -> Engine | None:
        return engine_of(optimizer.optim) if isinstance(optimizer, SwappedOSS) else None  # none yet if it was refused

    def before_batch(self) -> None:
        self._follow_parameters()
        if self._gradients_are_spent():
            for optimizer in self.strategy.optimizers:
                optimizer.zero_grad()  # torch.compile would ask for the memory of another rank's gradient

    def before_backward(self, loss: Tensor) -> None:
        assert self._wrapper is not None
        if self._wrapper.is_outdated():
            raise late_unfreezing_error()
        self._wrapper.begin_backward(loss)

    def teardown(self) -> None:
        if self._wrapper is not None:
            self._wrapper.detach()
            self._wrapper, self.strategy.model = None, self.strategy.lightning_module

    def state_dict(self, optimizer: Any, engine: Engine) -> dict[str, Any]:
        return optimizer.lazy_state_dict()

    def load_state_dict(self, optimizer: Any, engine: Engine, state: dict[str, Any], **observers: Any) -> None:
        self._follow_parameters()  # a callback may have restored groups that were added during the run
        optimizer.load_state_dict(state, **observers)

    def _follow_parameters(self) -> None:
        if self._wrapper is not None and self._wrapper.is_outdated():
            self._wrapper.refresh_trainable()

    def _refuse_unreduced(self) -> None:
        if self._wrapper is None or not self._wrapper.is_reduced:
            raise unaveraged_error()

    def _broadcasts_fp16(self, oss: SwappedOSS) -> bool:
        asked = self.strategy.broadcast_fp16
        if asked == "auto":
            is_fp16 = self.strategy.precision_plugin.precision == "16-mixed"
            asked = oss.broadcast_fp16 or (is_fp16 and self.strategy.num_nodes > 1)
        # fairscale would turn weights of any other dtype into float32.
        is_on = bool(asked) and all(p.dtype == torch.float32 for p in oss.parameters() if p.requires_grad)
        if asked and self.strategy.is_global_zero:
            lossy = "on, which is lossy: weights are rounded to fp16 after each step. broadcast_fp16=False turns it off"
            log.info(f"lightning_swap: broadcast_fp16 is {lossy if is_on else 'idle, as the weights are not float32'}.")
        return is_on
