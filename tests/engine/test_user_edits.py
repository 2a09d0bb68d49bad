"""The ways in which people reset, back up and rebuild an optimizer between steps."""

import copy
import gc
import weakref
from collections import defaultdict

import pytest
from torch import nn

from lightning_swap import SwapError
from tests.support.comparing import assert_same
from tests.support.parity import adamw, engine, outcome, train


def set_state(model, optimizer, kept):
    optimizer.__setstate__({"state": defaultdict(dict)})


def construct_again(model, optimizer, kept):
    optimizer.__init__(model.parameters(), lr=0.05)


def keep_a_part(model, optimizer, kept):
    optimizer.state = defaultdict(dict, {p: optimizer.state[p] for p in model.experts.parameters()})


def roll_back(model, optimizer, kept):
    states = kept.setdefault("states", list(copy.deepcopy(optimizer.state).values()))
    for parameter, state in zip(list(optimizer.state), copy.deepcopy(states), strict=False):
        if state["exp_avg"].shape == parameter.shape:
            optimizer.state[parameter] = state


def replace_a_weight(model, optimizer, kept):
    old = model.norm.weight
    new = model.norm.weight = nn.Parameter(old.detach() * 2)
    for group in optimizer.param_groups:
        group["params"] = [new if p is old else p for p in group["params"]]
    optimizer.state[new] = optimizer.state.pop(old)
    kept.setdefault("old", []).append(weakref.ref(old))


def edited(edit, swap):
    kept = {}
    return *train(adamw, swap, steps=5, between=lambda *run: run[2] in (2, 3) and edit(*run[:2], kept)), kept


@pytest.mark.parametrize("swap", [{}, {"swap_gradients": True, "overlap": True}], ids=str)
@pytest.mark.parametrize("edit", [set_state, construct_again, keep_a_part, roll_back, replace_a_weight])
def test_same_bits(edit, swap):
    model, optimizer, _ = edited(edit, swap)
    assert_same(outcome(model, optimizer), outcome(*edited(edit, None)[:2]))
    assert engine(optimizer).traffic.bytes_read > 0
    assert not model.norm.weight.equal(train(steps=5)[0].norm.weight)


def test_a_replaced_weight_is_let_go():
    _model, _optimizer, kept = edited(replace_a_weight, {})
    gc.collect()
    assert [old() for old in kept["old"]] == [None, None]


def test_its_class_builds_a_plain_optimizer():
    model, optimizer = train(adamw, {})
    assert type(type(optimizer)(model.parameters(), lr=0.5)) is type(adamw(model))


def test_state_kept_past_a_step_is_refused():
    model, optimizer = train(adamw, {})
    state = optimizer.state[model.norm.weight]
    optimizer.step()
    with pytest.raises(SwapError, match="again after each step"):
        state["exp_avg"].zero_()


def test_state_kept_past_its_replacement_is_refused():
    model, optimizer = train(adamw, {})
    old, optimizer.state = optimizer.state, {}
    with pytest.raises(SwapError, match=r"take dict\(optimizer.state\) first"):
        old[model.norm.weight]
