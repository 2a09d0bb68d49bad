"""Each test holds the update back until someone waits for it, so a read that does not wait sees old weights."""

import copy
import ctypes
import gc
import pickle
import threading

import pytest
import torch
from torch import nn

from lightning_swap import SwapError, SwapOptimizer
from lightning_swap.optim.overlap import schedules
from tests.support import processes
from tests.support.comparing import assert_same
from tests.support.parity import engine


def finish_all_updates():
    for schedule in list(schedules._wait_before_fork()):
        schedule.wait()


@pytest.fixture(autouse=True)
def lazy_update(monkeypatch):
    """The update gets only as far as the last chunk that has been waited for."""
    torch.compiler.reset()
    finish_all_updates()
    pending = schedules._PendingUpdate
    start, wait_for, join, work, on_ready = (
        getattr(pending, name) for name in ("start", "_wait_for", "join", "_work", "_on_ready")
    )

    def open_gates(self, last=None):
        for chunk, gate in self.gates.items():
            gate.set()
            if chunk is last:
                break

    def hold(self, done):
        if (following := next(iter(list(self.gates)[done:]), None)) is not None:
            self.gates[following].wait(30)

    def gated_start(self):
        self.gates = {chunk: threading.Event() for chunk in self._ready}
        start(self)

    monkeypatch.setattr(pending, "start", gated_start)
    monkeypatch.setattr(pending, "_wait_for", lambda self, chunk: (open_gates(self, chunk), wait_for(self, chunk)))
    monkeypatch.setattr(pending, "join", lambda self: (open_gates(self), join(self)))
    monkeypatch.setattr(pending, "_work", lambda self: (hold(self, 0), work(self)))
    monkeypatch.setattr(
        pending, "_on_ready", lambda self, c: (on_ready(self, c), hold(self, list(self.gates).index(c) + 1))
    )
    yield
    finish_all_updates()


def raw_first_element(address):
    return ctypes.c_float.from_address(address).value


class RawKernel(nn.Module):
    """Reads a child's weight behind torch's back, as a C++ binding would."""

    def __init__(self):
        super().__init__()
        self.holder = nn.Linear(90, 90)
        self.seen = []

    def forward(self, x):
        with torch._C.DisableTorchFunction():
            self.seen.append(raw_first_element(self.holder.weight.data_ptr()))
        return x @ self.holder.weight


class Backwards(nn.Module):
    """Runs its layers in the opposite order to that of its parameters."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([RawKernel(), *(nn.Linear(90, 90) for _ in range(4))])
        self.attention = nn.MultiheadAttention(90, 3)

    def forward(self, x):
        x = self.attention(x, x, x)[0]
        for layer in reversed(self.layers):
            x = layer(x)
        return x.pow(2).sum()


def stepped(overlap, steps=2, model=None, **options):
    """The first step makes the state, and is not overlapped."""
    model = model or Backwards()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    if overlap:
        SwapOptimizer(optimizer, overlap=True, **options)
    for _ in range(steps):
        model(torch.ones(2, 90)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    model.optimizer = optimizer
    return model, optimizer


def test_step_returns_before_the_update_and_forward_waits_only_for_what_it_needs():
    model, _ = stepped(overlap=True)
    untouched, _ = stepped(overlap=False, steps=1)

    def is_updated(name):
        with torch._C.DisableTorchFunction():
            return not torch.equal(model.get_parameter(name), untouched.get_parameter(name))

    assert model.layers[4].weight.shape == (90, 90)
    assert not is_updated("layers.4.weight")
    model.layers[4](torch.ones(90))
    assert is_updated("attention.in_proj_weight")
    assert is_updated("layers.4.weight")
    assert not is_updated("layers.1.weight")


def test_raw_kernels_and_schedulers_see_the_same_as_without_overlap():
    model, plain = stepped(True, steps=3)[0], stepped(False, steps=3)[0]
    assert model.layers[0].seen == plain.layers[0].seen
    assert_same(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "read",
    [
        lambda weight: weight.data.clone(),
        lambda weight: torch.cat([weight, weight]),
        lambda weight: torch.add(torch.ones(90), other=weight),
        lambda weight: weight.tolist(),
        lambda weight: weight[0],
        lambda weight: torch.vmap(torch.neg)(weight),
        lambda weight: repr(weight),
        lambda weight: raw_first_element(weight.data_ptr()),
        lambda weight: [type(copied := copy.deepcopy(weight)), copied],
        lambda weight: [type(copied := pickle.loads(pickle.dumps(weight))), copied],
    ],
)
def test_reads_outside_any_module(read):
    assert_same(read(stepped(True)[0].layers[1].weight), read(stepped(False)[0].layers[1].weight))


def test_a_write_is_not_overwritten():
    model, optimizer = stepped(True)
    model.layers[1].weight.data = torch.ones(90, 90)
    engine(optimizer).wait()
    assert model.layers[1].weight.eq(1).all()
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


def test_an_alias_taken_earlier_is_current():
    model = Backwards()
    alias = model.layers[1].weight.data
    stepped(True, model=model)
    assert_same(alias, stepped(False)[0].layers[1].weight)


@pytest.mark.parametrize("take", [lambda p: p.grad, lambda p: p.grad.data], ids=["gradient", "alias"])
def test_a_gradient_taken_before_the_step_may_be_zeroed_after_it(take):
    def run(overlap):
        model, optimizer = stepped(overlap)
        model(torch.ones(2, 90)).backward()
        gradients = [take(p) for p in model.parameters() if p.grad is not None]
        optimizer.step()
        torch._foreach_zero_(gradients)
        return model.state_dict()

    assert_same(run(True), run(False))


def test_what_forward_needs_first_is_resident():
    model, optimizer = stepped(True, resident_fraction=0.4)
    shelf = engine(optimizer).idle_shelf()
    resident = {shelf.parameters[piece.index] for chunk in shelf.layout.resident for piece in chunk.pieces}
    assert model.attention.in_proj_weight in resident
    assert model.layers[1].weight not in resident


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_what_cannot_be_guarded_is_refused():
    scripted = Backwards()
    scripted.layers[2] = torch.jit.script(scripted.layers[2])
    with pytest.raises(SwapError, match=r"Linear is TorchScript.*overlap=False"):
        stepped(True, model=scripted)

    aliased = Backwards()
    aliased.register_buffer("first_row", aliased.layers[1].weight.data[0])
    with pytest.raises(SwapError, match="aliased storage"):
        stepped(True, model=aliased)

    graphed = Backwards()
    graphed.layers[1].forward = lambda x: x
    graphed.layers[1].forward.__qualname__ = "make_graphed_callables.<locals>.make_graphed_forward.<locals>.new_fwd"
    with pytest.raises(SwapError, match="CUDA graph"):
        stepped(True, model=graphed)


@pytest.mark.parametrize("cls", [torch.optim.ASGD, torch.optim.NAdam])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_forward_pass_that_changes_the_default_dtype(cls, dtype):
    def run(overlap):
        model = Backwards()
        optimizer = cls(model.parameters(), lr=0.0123)
        if overlap:
            SwapOptimizer(optimizer, overlap=True)
        for _ in range(4):
            torch.set_default_dtype(dtype)
            try:
                model(torch.ones(2, 90, dtype=torch.float32)).backward()
            finally:
                torch.set_default_dtype(torch.float32)
            optimizer.step()
            optimizer.zero_grad()
        return [model.state_dict(), optimizer.state_dict()]

    assert_same(run(True), run(False))


def test_a_dropped_optimizer_leaves_no_hook_behind():
    model, optimizer = stepped(True)
    assert nn.modules.module._global_forward_pre_hooks
    schedule = engine(optimizer).schedule
    del model.optimizer, optimizer
    gc.collect()
    model(torch.ones(2, 90))
    assert all(
        getattr(hook, "__self__", None) is not schedule for hook in nn.modules.module._global_forward_pre_hooks.values()
    )


def compile_while_an_update_is_pending():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def run(overlap):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(400, 400) for _ in range(4)))
        optimizer = torch.optim.AdamW(model.parameters())
        if overlap:
            SwapOptimizer(optimizer, overlap=True)
        compiled = torch.compile(lambda x: model(x), backend=backend, fullgraph=True) if overlap else model
        for step in range(6):
            (compiled if step > 1 else model)(torch.ones(400)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    assert_same(run(True), run(False))
    return len(graphs)


def test_compiled_code_is_right_and_compiled_once():
    assert processes.run_in_process(compile_while_an_update_is_pending) == 1
