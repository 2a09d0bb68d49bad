"""`SwapModelParallelStrategy`."""

import os
from typing import Any

import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_swap.optim.optimizer import convert, engine_of
from lightning_swap.optim.options import MasterWeights, SwapOptions, SwapTo
from lightning_swap.optim.ranks.dtensors import DTensorSharding
from lightning_swap.optim.ranks.peers import GlooPeers, Peers
from lightning_swap.strategies.npu_support import NPUSupport
from lightning_swap.strategies.swap_support import SwapSupport


class SwapModelParallelStrategy(SwapSupport, NPUSupport, ModelParallelStrategy):
    """For a model that `configure_model` splits with `fully_shard`, tensor or expert parallelism.

    Each rank swaps the optimizer state of its own shards to host memory or disk. Weights and state get the same bits
    as under `ModelParallelStrategy`. Muon and other optimizers that need whole tensors give the unsharded result.

    Args:
        swap_to: "host" (pinned memory), "disk" or "none". "auto" is host on an accelerator, and disk on a CPU or
            when swap_dir is given.
        swap_dir: The folder for the swap file. By default, a local one that is really on disk.
        swap_times: The device's buffers hold at most 1/swap_times of this rank's state. 0 or 1 sets no bound.
        master_weights: "fp32" (and "auto") gives 16-bit weights an fp32 master and fp32 state. "remainder" keeps only
            the 16 bits that a bf16 weight lacks. "none" steps the weights themselves, as plain Lightning does.
        swap_gradients: Sends each gradient's shard to the store as backward finishes it.
        resident_fraction: The share of the state that stays on the device.
        **kwargs: What ModelParallelStrategy takes.
    """

    def __init__(
        self,
        *,
        swap_to: SwapTo = "auto",
        swap_dir: str | os.PathLike | None = None,
        swap_times: int = 16,
        master_weights: MasterWeights = "auto",
        swap_gradients: bool = False,
        resident_fraction: float = 0.0,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("overlap"):
            raise ValueError(
                "SwapModelParallelStrategy has no overlap, since FSDP2 gathers weights ahead of their use, where no "
                "guard sees it. Leave overlap out, or use SwapStrategy."
            )
        super().__init__(**{name: value for name, value in kwargs.items() if name != "overlap"})
        self.swap_options = SwapOptions(
            swap_to=swap_to,
            swap_dir=swap_dir,
            swap_times=swap_times,
            master_weights=master_weights,
            swap_gradients=swap_gradients,
            resident_fraction=resident_fraction,
        )
        self._peers = Peers()
        self._world: Any = None

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        if self._world is not dist.group.WORLD:
            self._peers, self._world = GlooPeers(self._timeout), dist.group.WORLD

    @override
    def _convert(self, optimizer: Optimizer) -> Optimizer:
        engine = engine_of(optimizer)
        cls = engine.cls if engine else type(optimizer)
        assert self.model is not None
        names = {parameter: name for name, parameter in self.model.named_parameters()}

        def name(parameter: Tensor) -> str:
            return names.get(parameter, str(parameter.shape))

        return convert(optimizer, self.swap_options, DTensorSharding(self._peers, cls, self.root_device, name))
