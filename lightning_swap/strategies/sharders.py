"""How `SwapStrategy` shares an optimizer among ranks: one small class for each value of `sharding`."""

import difflib
import inspect
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_swap.optim import torch_internals
from lightning_swap.optim.engine import Engine
from lightning_swap.optim.errors import SwapError
from lightning_swap.optim.optimizer import convert, engine_of
from lightning_swap.optim.ranks.peers import Groups, Peers
from lightning_swap.optim.ranks.sharding import Sharding, ZeroSharding
from lightning_swap.optim.state import state_dicts

if TYPE_CHECKING:
    from lightning_swap.strategies.swap import SwapStrategy

log = logging.getLogger(__name__)


class Sharder:
    """One device."""

    def __init__(self, strategy: "SwapStrategy") -> None:
        self.strategy = strategy
        self.peers = Peers()

    def wrap_model(self) -> None:
        """Called on several ranks only, before the optimizers exist."""

    def convert(self, optimizer: Optimizer) -> Optimizer:
        return convert(optimizer, self.strategy.swap_options, self._sharding())

    def engine_of(self, optimizer: Optimizer) -> Engine | None:
        return engine_of(optimizer)

    def after_optimizers(self) -> None: ...

    def before_batch(self) -> None: ...

    def before_backward(self, loss: Tensor) -> None: ...

    def after_backward(self) -> None: ...

    def teardown(self) -> None: ...

    def state_dict(self, optimizer: Optimizer, engine: Engine) -> dict[str, Any]:
        """With stand-ins for the bulk, valid until the engine's snapshot is closed."""
        return state_dicts.to_state_dict(engine, engine.snapshot())

    def load_state_dict(self, optimizer: Optimizer, engine: Engine, state: dict[str, Any], **observers: Any) -> None:
        state_dicts.load_state_dict(engine, state, **observers)

    def _sharding(self) -> Sharding:
        return Sharding()


class RankSharder(Sharder):
    """Several ranks."""

    def __init__(self, strategy: "SwapStrategy") -> None:
        super().__init__(strategy)
        if strategy.swap_options.swap_gradients:
            raise SwapError(
                "swap_gradients=True saves nothing on several ranks, which must hold the gradients to average them. "
                "Pass swap_gradients=False, or shard the model with SwapModelParallelStrategy, which supports it."
            )
        self.groups = Groups(strategy._timeout)
        self.peers = self.groups.peers()

    def _gradients_are_spent(self) -> bool:
        """Whether Lightning will drop the gradients, unseen, right after the coming forward pass."""
        module = self.strategy.lightning_module
        assert module is not None
        trainer: Any = module.trainer
        starts_afresh = trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0
        starts_afresh &= not trainer.fit_loop._skip_backward  # as in the last epoch of StochasticWeightAveraging
        is_watched = any(is_overridden("on_before_zero_grad", each) for each in (module, *trainer.callbacks))
        return starts_afresh and lightning_resets_gradients(module) and not is_watched


class DDPSharder(RankSharder):
    """`sharding="none"`: DDP averages the gradients, and every rank updates everything."""

    def __init__(self, strategy: "SwapStrategy") -> None:
        super().__init__(strategy)
        self.replicated: set[Tensor] = set()
        self._accounted_for: set[Tensor] = set()
        self._buckets_may_move = False
        self._bucket_views: list[tuple[Tensor, Tensor]] = []
        self.gradients_are_averaged = False
        """By the latest backward pass."""

    def wrap_model(self) -> None:
        module = self.strategy.lightning_module
        assert module is not None
        given = self.strategy._ddp_kwargs
        self.strategy._ddp_kwargs = {"gradient_as_bucket_view": self._may_use_bucket_views(), **given}
        try:
            DDPStrategy.configure_ddp(self.strategy)
        finally:
            self.strategy._ddp_kwargs = given
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        self.replicated.update(parameter for name, parameter in module.named_parameters() if name not in ignored)
        self._accounted_for = {p for p in module.parameters() if p.requires_grad or p not in self.replicated}
        self._buckets_may_move, self.gradients_are_averaged = True, False

    def before_batch(self) -> None:
        self._reattach_bucket_views()
        if self._newly_trainable():
            # DDP only averages what was trainable when it was built, and lets the rest drift apart without a word.
            if self.strategy.is_global_zero:
                log.info("lightning_swap: parameters were unfrozen or added; their gradients are averaged from now on.")
            self.strategy._wait()
            self.unwrap_model()
            self.wrap_model()
        elif self._buckets_may_move and self.gradients_are_averaged and self._gradients_are_spent():
            # DDP rebuilds its buckets in the next forward pass. Gradients would keep the old ones alive.
            self._buckets_may_move = False
            for optimizer in self.strategy.optimizers:
                optimizer.zero_grad()
            self.strategy._wait()

    def before_backward(self, loss: Tensor) -> None:
        if self._newly_trainable():
            raise late_unfreezing_error()
        self.gradients_are_averaged = bool(getattr(self.strategy.model, "require_backward_grad_sync", False))
        self._reattach_bucket_views()
        if self.gradients_are_averaged and getattr(self.strategy.model, "gradient_as_bucket_view", False):
            torch_internals.after_backward(loss, self._note_bucket_views)

    def teardown(self) -> None:
        self._bucket_views = []

    def unwrap_model(self) -> None:
        assert isinstance(self.strategy.model, DistributedDataParallel)
        torch_internals.detach_ddp(self.strategy.model)
        self.strategy.model = self.strategy.lightning_module

    def _sharding(self) -> Sharding:
        return Sharding(self.groups.peers())

    def _note_bucket_views(self) -> None:
        self._bucket_views = [(p.grad, p.grad.detach()) for p in self.replicated if p.grad is not None]

    def _reattach_bucket_views(self) -> None:
        """`p.grad` is DDP's own view, so after `p.grad.data = x` DDP would never average that gradient again."""
        while self._bucket_views:
            gradient, in_bucket = self._bucket_views.pop()
            if not gradient.is_sparse and gradient.data_ptr() != in_bucket.data_ptr():
                gradient.data = in_bucket.copy_(gradient)

    def _newly_trainable(self) -> bool:
        groups = (group for optimizer in self.strategy.optimizers for group in optimizer.param_groups)
        new = {p for group in groups for p in group["params"] if p.requires_grad and p not in self._accounted_for}
        if not new:
            return False
        assert self.strategy.lightning_module is not None
        in_module = new.intersection(self.strategy.lightning_module.parameters())
        self._accounted_for |= new - in_module  # as under DDP, each rank keeps its own
        return bool(in_module)

    def _may_use_bucket_views(self) -> bool:
        """DDP divides a gradient that is a bucket view, but multiplies any other by the reciprocal.

        The bits are the same only for a power of two, or if gradients are dropped before each reduction.
        """
        world_size = self.strategy.world_size
        return world_size & (world_size - 1) == 0 or lightning_resets_gradients(self.strategy.lightning_module)


class ZeroSharder(DDPSharder):
    """`sharding="zero"`: DDP averages the gradients, and each rank updates its share and sends it on."""

    def __init__(self, strategy: "SwapStrategy") -> None:
        super().__init__(strategy)
        if isinstance(strategy._ddp_comm_state, PostLocalSGDState) or "process_group" in strategy._ddp_kwargs:
            raise SwapError(
                "With post-local SGD or a process_group of its own, DDP lets ranks hold different weights, so they "
                "cannot share one optimizer step. Pass sharding='none'."
            )
        self._is_in_backward = False
        self._hooks: dict[Tensor, RemovableHandle] = {}

    def wrap_model(self) -> None:
        super().wrap_model()
        for parameter in self.replicated:
            if parameter.requires_grad and parameter not in self._hooks:
                self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(self._note_gradient)

    def before_backward(self, loss: Tensor) -> None:
        super().before_backward(loss)
        self._is_in_backward = True

    def after_backward(self) -> None:
        self._is_in_backward = False

    def teardown(self) -> None:
        super().teardown()
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _note_gradient(self, parameter: Tensor) -> None:
        """DDP does not average what a bare `loss.backward()` adds."""
        self.gradients_are_averaged &= self._is_in_backward

    def _sharding(self) -> Sharding:
        # An overlapped update sends weights while the forward pass may run collectives of its own.
        group = self.groups.next() if self.strategy.swap_options.overlap else None
        return _CheckedZeroSharding(self, self.groups.peers(), group)


class _CheckedZeroSharding(ZeroSharding):
    def __init__(self, sharder: ZeroSharder, peers: Peers, group: Any) -> None:
        super().__init__(peers, sharder.replicated, group)
        self._sharder = sharder

    def check_agreement(self, optimizer: Optimizer, has_gradient: Mapping[Tensor, bool]) -> None:
        super().check_agreement(optimizer, has_gradient)
        if any(has_gradient.values()) and not self._sharder.gradients_are_averaged:
            raise unaveraged_error()


def late_unfreezing_error() -> SwapError:
    return SwapError(
        "A parameter was unfrozen inside training_step, too late for its gradient to be averaged over the ranks. "
        "Unfreeze it in on_train_batch_start or on_train_epoch_start."
    )


def unaveraged_error() -> SwapError:
    return SwapError(
        "The gradients of this step were not averaged over the ranks, so the ranks cannot share the step. Make the "
        "last backward pass before it a `self.manual_backward(loss)` outside no_sync and sync_grad=False, or pass "
        "sharding='none'."
    )


def non_default_ddp_arguments(arguments: Mapping[str, Any], strategy_class: type) -> dict[str, Any]:
    """A saved config spells out every default. A misspelt option is refused here, since one device builds no DDP."""
    ddp = inspect.signature(DistributedDataParallel).parameters
    for name in arguments.keys() - ddp.keys():
        known = [*ddp, *inspect.signature(strategy_class).parameters, *inspect.signature(DDPStrategy).parameters]
        hint = "".join(f" Did you mean {nearest!r}?" for nearest in difflib.get_close_matches(name, known, 1))
        raise TypeError(f"SwapStrategy has no option {name!r}.{hint}")
    return {name: value for name, value in arguments.items() if value != ddp[name].default}


def lightning_resets_gradients(module: Any) -> bool:
    """Whether Lightning's own code sets every gradient to None between a step and the next backward pass."""
    hooks = ("optimizer_zero_grad", "optimizer_step", "backward")
    return module.automatic_optimization and not any(is_overridden(hook, module) for hook in hooks)
