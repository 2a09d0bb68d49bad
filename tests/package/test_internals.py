"""The private APIs whose moving would change results without raising. Any other fails on import, or at first use."""

import inspect

import pytest
import torch
from fairscale.nn import ShardedDataParallel
from fairscale.nn.misc import ParamBucket
from fairscale.optim import OSS
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from lightning_swap.analysis.memory.tracing import internals
from lightning_swap.analysis.memory.tracing.structure import is_compiled
from lightning_swap.optim import torch_internals
from tests.support import processes
from tests.support.parity import make_trainer

OVERRIDDEN = {
    DDPStrategy: ["_configure_launcher", "_setup_model", "_register_ddp_hooks"],
    LightningCLI: ["_parse_ckpt_path", "_run_subcommand"],
    OSS: ["_setup_flat_buffers", "_broadcast_params"],
    ParamBucket: ["_add_param_as_view"],
    ShardedDataParallel: ["_get_reduce_fn"],
}


@pytest.mark.parametrize(("cls", "name"), [(cls, name) for cls, names in OVERRIDDEN.items() for name in names])
def test_an_overridden_method_is_still_there(cls, name):
    assert inspect.isfunction(getattr(cls, name))


def test_the_attributes_that_the_strategies_set():
    trainer = make_trainer(DDPStrategy())
    written = {"_ddp_kwargs", "_optimizers", "_checkpoint_io", "_precision_plugin", "_process_group_backend"}
    assert {*written, "_start_method"} <= vars(trainer.strategy).keys()
    assert trainer._accelerator_connector.use_distributed_sampler is True


def test_an_optimizers_hook_tables_are_all_known():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    assert {name for name in vars(optimizer) if name.endswith("_hooks")} == set(torch_internals.ALL_HOOKS)


def test_a_step_can_be_taken_without_hooks_and_a_schedulers_wrapper_is_recognised():
    weight, calls = nn.Parameter(torch.ones(1)), []
    weight.grad, optimizer = torch.ones(1), torch.optim.SGD([weight], lr=1)
    optimizer.register_step_pre_hook(lambda *_: calls.append(None))
    torch_internals.step_without_hooks(optimizer)
    assert (weight.item(), calls) == (0, [])
    assert not torch_internals.is_scheduler_wrapper(optimizer.step)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert torch_internals.is_scheduler_wrapper(optimizer.step)


def test_aliases_are_counted():
    tensor = torch.ones(4)
    assert torch_internals.count_aliases(tensor) == 0
    view = tensor[1:]
    assert torch_internals.count_aliases(tensor) == torch_internals.count_aliases(view) == 1


def test_written_arguments():
    first, second = torch.ones(1), torch.ones(1)
    assert torch_internals.written_arguments(torch.ops.aten.add.Tensor, (first, second), {}) == []
    assert torch_internals.written_arguments(torch.ops.aten.add_.Tensor, (first, second), {})[0] is first


def compile_once():
    events = [torch_internals.has_compiled_code()]
    with torch_internals.before_compiling(lambda: events.append(torch_internals.compile_lock()._is_owned())):
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    return [*events, torch_internals.has_compiled_code()]


def test_compiling_is_announced_under_its_lock_and_remembered():
    assert processes.run_in_process(compile_once) == [False, True, True]


def test_nodes_are_numbered_in_order_and_known_while_they_run():
    seen, first = [], internals.next_node_number()
    result = torch.ones(1, requires_grad=True).exp()
    result.grad_fn.register_hook(lambda *_: seen.append(internals.running_node_number()))
    result.backward()
    assert seen == [first] == [internals.next_node_number() - 1]
    assert internals.running_node_number() is None


def test_hook_tables():
    assert all(name in vars(nn.Module()) for name in internals.HOOK_TABLES)
    assert all(isinstance(getattr(nn.modules.module, name), dict) for name in internals.GLOBAL_HOOK_TABLES)


def test_compiled_modules_are_recognised():
    module = nn.Linear(1, 1)
    assert not is_compiled(module)
    assert is_compiled(torch.compile(module, backend="eager"))
    module.compile(backend="eager")
    assert is_compiled(module)


def test_transformers_still_asks_this_function_whether_it_is_traced(monkeypatch):
    from transformers.utils import import_utils

    monkeypatch.setattr(import_utils, "is_fake_tensor", lambda _: True)
    assert import_utils.is_tracing(torch.zeros(1))
