"""The same bits as `ModelParallelStrategy`."""

import pytest
import torch

from tests.model_parallel import models
from tests.model_parallel.models import Model, assert_same, fit, outcome, parent, swapped, world_size
from tests.model_parallel.ranks import on_ranks

OPTIMIZERS = {
    "fused AdamW": lambda m: torch.optim.AdamW(m.parameters(), lr=0.01, fused=True),
    "foreach Adam": lambda m: torch.optim.Adam(m.parameters(), lr=0.01, amsgrad=True, foreach=True),
    "SGD": lambda m: torch.optim.SGD(m.parameters(), lr=0.01, momentum=0.9),
    "Adagrad": lambda m: torch.optim.Adagrad(m.parameters(), initial_accumulator_value=0.1),
}


def assert_parity(build, options=None, tp=1, **flags):
    """Returns the swapped run's trainer."""
    expected = outcome(fit(build(), parent(tp), **flags))
    trainer = fit(build(), swapped(tp, **options or {}), **flags)
    if (options or {}).get("swap_to") != "none":
        assert all(engine.traffic.bytes_read > 0 for engine in trainer.strategy.engines)
    assert_same(outcome(trainer), expected)
    return trainer


@on_ranks(2, 3)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fully_shard(name):
    trainer = assert_parity(lambda: Model(optimizer=OPTIMIZERS[name]))
    (engine,) = trainer.strategy.engines
    assert len(engine.shelf.layout.chunks) > 1
    assert (trainer.model.net.head.weight.to_local().numel() == 0) == (trainer.global_rank > 0)


@on_ranks(2)
@pytest.mark.parametrize("split", [models.tensor_parallel, models.sequence_parallel])
@pytest.mark.parametrize("swap_gradients", [False, True])
def test_tensor_and_expert_parallelism(split, swap_gradients):
    assert_parity(lambda: Model(split), {"swap_gradients": swap_gradients}, tp=world_size())


@on_ranks(4)
@pytest.mark.parametrize("split", [models.two_dimensional, models.hybrid])
def test_a_mesh_of_two_dimensions(split):
    assert_parity(lambda: Model(split), {"swap_gradients": True}, tp=2)


@on_ranks(2, 3)
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_swapped_gradients(algorithm):
    flags = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": algorithm, "accumulate_grad_batches": 2}
    assert_parity(Model, {"swap_gradients": True}, **flags)
