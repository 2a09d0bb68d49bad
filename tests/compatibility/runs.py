"""Runs one case, under our strategy or under Lightning's own."""

import contextlib
import copy
import os
import time
import warnings
from collections import Counter
from datetime import timedelta
from unittest import mock

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from lightning_swap import SwapStrategy
from lightning_swap.optim.state.state_dicts import EXTRAS
from lightning_swap.optim.step.gradients import StoredGradient
from tests.compatibility.master_reference import with_masters
from tests.support.ranks import RunningRanks

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
TIMEOUT = timedelta(seconds=30)


class Run:
    """What a case gets: Trainers with the strategy under test."""

    def __init__(self, setup, is_reference):
        self.setup, self.is_reference = setup, is_reference
        self.ranks = setup.ranks
        self.fits = []
        self.evidence = Counter()

    def trainer(self, ddp=None, **flags):
        """`ddp` holds DDP's arguments, for several ranks."""
        defaults = {} if flags.get("barebones") else {**QUIET, "num_sanity_val_steps": 0}
        if self.setup.master_weights != "auto":
            defaults["precision"] = "bf16-true"
        flags = {"max_epochs": 2, **defaults, **flags}
        return L.Trainer(accelerator="cpu", devices=self.ranks, strategy=self._strategy(ddp or {}), **flags)

    def fit(self, module, ckpt_path=None, **flags):
        trainer = self.trainer(**flags)
        trainer.fit(module, ckpt_path=ckpt_path)
        return self.record(trainer)

    def record(self, trainer):
        """Notes all that must have the same bits, and what went through the store."""
        module = trainer.lightning_module
        fit = {
            "weights": module.state_dict(),
            "optimizers": [plain_state(optimizer) for optimizer in trainer.optimizers],
            "seen": module.seen,
            "steps": trainer.global_step,
            "random_state": torch.get_rng_state(),
        }
        self.fits.append(copy.deepcopy(fit))
        if not self.is_reference:
            engines = trainer.strategy.engines
            self.evidence["unswapped_optimizers"] += len(trainer.optimizers) - len(engines)
            for engine in engines:
                self.evidence["bytes_read"] += engine.traffic.bytes_read
                self.evidence["bytes_written"] += engine.traffic.bytes_written
                self.evidence["resident_bytes"] += engine.shelf.layout.resident_bytes
                self.evidence["seconds_stalled"] += engine.traffic.stalled.seconds
        return trainer

    def _strategy(self, ddp):
        ddp = {**ddp, "timeout": TIMEOUT, "cluster_environment": RunningRanks()} if self.ranks > 1 else {}
        if not self.is_reference:
            return SwapStrategy(swap_dir="swap", **self.setup.options, **ddp)
        cls = DDPStrategy if self.ranks > 1 else SingleDeviceStrategy
        return (cls if self.setup.master_weights == "auto" else with_masters(cls, self.setup.master_weights))(**ddp)


def plain_state(optimizer):
    return {key: value for key, value in optimizer.state_dict().items() if key != EXTRAS}


def outcome(case, setup, is_reference, folder):
    """Returns what must equal the reference's, and the evidence that the options took effect."""
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    torch.compiler.reset()  # any compiled code in the process turns overlap off
    torch.manual_seed(0)
    run = Run(setup, is_reference)
    note_contents = StoredGradient.note_contents

    def count_gradient(*args):
        run.evidence["swapped_gradients"] += 1
        note_contents(*args)

    with (
        mock.patch.object(StoredGradient, "note_contents", count_gradient),
        slow_disk() if setup.overlap else contextlib.nullcontext(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        returned = case(run)
    return {"fits": run.fits, "returned": returned}, run.evidence


def slow_disk():
    """A tiny update would be over before anything could read a stale weight."""
    preadv = os.preadv

    def read(*args):
        time.sleep(0.002)
        return preadv(*args)

    return mock.patch.object(os, "preadv", read)
