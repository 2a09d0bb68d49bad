"""The private APIs whose moving would change figures without raising."""

import torch
from torch import nn

from lightning_swap.analysis.memory.tracing import internals
from lightning_swap.analysis.memory.tracing.structure import is_compiled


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
