"""What a step keeps or advances outside its modules. The forecast runs first, so that it meets cold caches."""

import functools
import gc
import itertools

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn
from torch.utils.data import DataLoader

from lightning_swap import MemoryForecast, SwapError
from tests.forecast.support import Tiny, make_trainer
from tests.support import simulated_npu
from tests.support.comparing import assert_same


class Scaled(Tiny):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor
        self.batches = iter(DataLoader(torch.rand(64)))
        self.cycle = itertools.cycle([1.0, 2.0, 3.0])
        self.visits = np.zeros(200_000)

    def configure_optimizers(self):
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        self.schedulers = [torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)]
        return [self.optimizer], self.schedulers

    def training_step(self, batch, batch_idx):
        return (super().training_step(batch, batch_idx) * self.factor(self)).sum()


class Counting(LightningDataModule):
    calls = 0

    def train_dataloader(self):
        return DataLoader(torch.rand(32, 64), batch_size=8)

    def count(self):
        self.calls += 1
        return self.calls


def halve(optimizer):
    optimizer.param_groups[0]["lr"] /= 2
    return 1


def advance(scheduler):
    scheduler.step()
    return 1


def visit(module):
    module.visits[0] += 1
    return float(module.visits[0])


TRACED = {
    "bounded cache": lambda: functools.lru_cache(lambda _: torch.arange(3.0)),
    "unbounded cache": lambda: (lambda table: lambda _: table()["a"][0])(
        functools.cache(lambda: {"a": [torch.ones(3)]})
    ),
    "kept scheduler": lambda: lambda module: advance(module.schedulers[0]),
    "trainer's scheduler": lambda: lambda module: advance(module.trainer.lr_scheduler_configs[0].scheduler),
    "kept optimizer": lambda: lambda module: halve(module.optimizer),
    "trainer's optimizer": lambda: lambda module: halve(module.optimizers()),
    "data module": lambda: lambda module: module.trainer.datamodule.count(),
}
UNTRACED = {
    "second loader": lambda: lambda module: next(module.batches),
    "cycle": lambda: lambda module: next(module.cycle),
    "large array": lambda: visit,
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("name", [*TRACED, *UNTRACED])
def test_the_run_is_unchanged(name):
    def fit(*callbacks):
        torch.manual_seed(0)
        model = Scaled({**TRACED, **UNTRACED}[name]())
        make_trainer(*callbacks).fit(model, datamodule=Counting())
        return model.state_dict()

    assert_same(fit(forecast := MemoryForecast()), fit())
    assert (forecast.estimate.untraced is None) == (name in TRACED), forecast.estimate.untraced


def test_a_traced_tensor_in_a_closure_stops_the_run_before_any_step():
    cache = {}
    trainer = make_trainer(MemoryForecast())
    with pytest.raises(SwapError, match="kept it outside the model"):
        trainer.fit(Scaled(lambda _: cache.setdefault("mask", torch.ones(3))))
    assert trainer.global_step == 0


def test_it_forecasts_again_when_layers_are_unfrozen():
    class Thaws(Tiny):
        def on_train_epoch_start(self):
            self.blocks[1:].requires_grad_(self.current_epoch > 0)

        def on_train_epoch_end(self):
            estimates.append(forecast.estimate)

    forecast, estimates = MemoryForecast(), []
    make_trainer(forecast, max_epochs=3).fit(Thaws(depth=4))
    assert "Frozen weights stay frozen." in estimates[0].assumptions
    assert estimates[1].static["gradients"] == 4 * estimates[0].static["gradients"]
    assert estimates[2] is estimates[1]


def test_a_lazy_module_is_forecast_once_it_has_its_shape():
    model, forecast = Tiny(), MemoryForecast()
    model.blocks[0] = nn.LazyLinear(64)
    make_trainer(forecast).fit(model)
    assert forecast.estimate.untraced is None


def fit_beside_an_average(device):
    def fit(*callbacks):
        make_trainer(*callbacks, accelerator="npu", strategy="npu", max_steps=2).fit(Tiny(width=256, depth=4))

    fit(forecast := MemoryForecast())
    device.cap = int(1.1 * forecast.estimate.peak_bytes)
    gc.collect()
    fit(MemoryForecast(headroom=0, stop=True))
    gc.collect()
    with pytest.raises(SwapError, match="does not fit"):
        fit(WeightAveraging(device="npu:0"), MemoryForecast(headroom=0, stop=True))


def test_memory_that_a_callback_holds_is_not_available():
    simulated_npu.run(fit_beside_an_average)
