"""Tries an optimizer on tiny twins of its parameters: what state does it keep, and does chunking change the bits?"""

import copy
import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_swap.optim import torch_internals
from lightning_swap.optim.errors import SwapError
from lightning_swap.optim.overlap.default_dtype import PinnedDefaultDtype
from lightning_swap.optim.planning import known
from lightning_swap.optim.planning.layout import CUT_MULTIPLE, Piece, TensorSpec
from lightning_swap.optim.step.stepper import (
    Loan,
    WatchfulStepper,
    apply_changes,
    coupling_error,
    members,
    own_attributes,
)
from lightning_swap.optim.storage.records import State, is_bulk
from lightning_swap.optim.tensors import leaves, map_leaves, piece_of, same_bits, slice_state

TWIN_DIMENSIONS = (2, 2, 2, 2, 5, 3, 12, 28)
"""The last ones differ, so that a dimension of the state can be traced to the parameter's."""

GRADIENT_SCALES = (1.0, 30.0, 0.01, 3.0)
"""One for each trial step: large enough to set off clipping inside an optimizer, and small enough not to."""

IDLE_STEP = 2


@dataclass
class Traits:
    state: dict[Tensor, list[tuple[torch.dtype, tuple[int, ...]]]] = field(default_factory=dict)
    """For each parameter, the bulk of the state that it will probably have."""
    steps_idle: bool = False
    """It also changes parameters that have no gradient."""
    draws_random_numbers: bool = False
    writes_to_groups: bool = False
    follows_default_dtype: bool = False
    """In some way that `PinnedDefaultDtype` does not cover. Tried only for overlap."""


@dataclass
class Probe:
    optimizer: Optimizer
    cls: type[Optimizer]
    device: torch.device
    dtypes: Mapping[Tensor, torch.dtype]
    """The parameters to try, and the dtype in which each is stepped."""
    state: Mapping[Any, Any]
    """State that already exists, which some optimizers cannot do without."""
    for_overlap: bool = False
    tries_idle: bool = True

    def run(self) -> Traits:
        """Raises `SwapError` for an optimizer that cannot be chunked. Changes nothing, the random state included."""
        with warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
            warnings.simplefilter("ignore")
            try:
                return self._observe() if self.cls in known.TRUSTED else self._examine()
            except SwapError:
                raise
            except Exception as error:
                if self.cls not in known.TRUSTED and known.declared_granularity(self.optimizer, self.cls):
                    guess = {p: [(dtype, tuple(p.shape))] * 2 for p, dtype in self.dtypes.items()}
                    return Traits(state=guess, writes_to_groups=True)
                raise self._failure(error) from error

    def _observe(self) -> Traits:
        """One step for one parameter of each kind is enough for a trusted class."""
        group_of = members(self.optimizer)
        kind = {p: (group_of[p].group, dtype, p.dim()) for p, dtype in self.dtypes.items()}
        examples = {value: parameter for parameter, value in kind.items()}
        trial = _Trial(self, list(examples.values()))
        trial.step_whole(0)
        return Traits(state={p: trial.state_for(examples[kind[p]], tuple(p.shape)) for p in self.dtypes})

    def _examine(self) -> Traits:
        parameters = list(self.dtypes)
        whole = _Trial(self, parameters)
        with self._same_random_numbers():
            before = self._random_state()
            for step in range(len(GRADIENT_SCALES)):
                try:
                    whole.step_whole(step)
                except Exception:
                    if step != IDLE_STEP or not self.tries_idle:
                        raise
                    return replace(self, tries_idle=False)._examine()  # it needs every gradient, swapped or not
            traits = Traits(draws_random_numbers=not same_bits(before, self._random_state()))
        traits.state = {p: whole.state_for(p, tuple(p.shape)) for p in parameters}
        traits.follows_default_dtype = self.for_overlap and not same_bits(whole.outcome(), self._beside_bf16_forward())
        for steps_idle in (False, True):
            chunked = _Trial(self, parameters)
            with self._same_random_numbers():
                wrote = [chunked.step_in_pieces(step, steps_idle) for step in range(len(GRADIENT_SCALES))]
            if same_bits(whole.outcome(), chunked.outcome()):
                traits.steps_idle, traits.writes_to_groups = steps_idle, any(wrote)
                return traits
        if known.declared_granularity(self.optimizer, self.cls) == "element":
            raise SwapError(
                f"{self.cls.__name__} has swap_granularity='element', but on test tensors it gives other weights in "
                "slices than whole. Remove swap_granularity, so that it is stepped on whole tensors."
            )
        raise coupling_error(self.cls, "on test tensors it gives other weights in chunks than whole")

    def _beside_bf16_forward(self) -> list[Any]:
        trial, pinned, default = _Trial(self, list(self.dtypes)), PinnedDefaultDtype(), torch.get_default_dtype()
        with self._same_random_numbers():
            trial.step_whole(0)
            try:
                torch.set_default_dtype(torch.bfloat16)
                with pinned:
                    for step in range(1, len(GRADIENT_SCALES)):
                        trial.step_whole(step)
            finally:
                torch.set_default_dtype(default)
        return trial.outcome()

    def _same_random_numbers(self) -> AbstractContextManager[None]:
        if self.device.type == "cpu":
            return torch.random.fork_rng([], device_type="cpu")
        return torch.random.fork_rng([self.device], device_type=self.device.type)

    def _random_state(self) -> Tensor:
        if self.device.type == "cpu":
            return torch.get_rng_state()
        return torch.cat([torch.get_rng_state(), torch.get_device_module(self.device).get_rng_state(self.device)])

    def _failure(self, error: Exception) -> SwapError:
        fix = (
            "Check its options and its state."
            if self.cls in known.TRUSTED
            else "If it updates each tensor by itself, and needs neither a closure nor the parameter objects "
            "themselves, say so with `optimizer.swap_granularity = 'tensor'`. Otherwise train without the swap."
        )
        return SwapError(f"{self.cls.__name__} failed a trial step on small test tensors with {error!r}. {fix}")


class _Trial:
    """A copy of the optimizer over twins. It shares nothing with the real one."""

    def __init__(self, probe: Probe, parameters: Sequence[Tensor]) -> None:
        self._probe = probe
        self._member_of = members(probe.optimizer)
        self._generator = torch.Generator().manual_seed(0)
        self._twins = {parameter: self._twin(parameter) for parameter in parameters}
        # An optimizer may keep its parameters in attributes too: those must lead to twins as well.
        memo: dict[int, Any] = {id(p): self._twins.get(p, torch.empty(0)) for p in self._member_of}
        attributes = copy.deepcopy(own_attributes(probe.optimizer), memo)
        groups = [self._group(group, memo) for group in probe.optimizer.param_groups]
        self._common = {key: copy.deepcopy(v) for key, v in probe.state.items() if not isinstance(key, Tensor)}
        state = defaultdict(dict, {twin: self._seed(p, twin) for p, twin in self._twins.items() if probe.state.get(p)})
        state.update(self._common)
        self._optimizer = torch_internals.bare_optimizer(
            probe.cls, {**attributes, "param_groups": groups, "state": state}
        )
        for name in ("found_inf", "grad_scale"):  # a gradient scaler sets these around a step
            vars(self._optimizer).pop(name, None)
        if callable(train := getattr(self._optimizer, "train", None)):  # schedule-free optimizers insist
            train()
        self._piece_states: dict[Piece, State] = {}

    def step_whole(self, step: int) -> None:
        self._set_gradients(step)
        torch_internals.step_without_hooks(self._optimizer)

    def step_in_pieces(self, step: int, steps_idle: bool) -> bool:
        """Returns whether the optimizer wrote to its groups or attributes."""
        self._set_gradients(step)
        stepper = WatchfulStepper(self._optimizer, self._probe.cls, self._common)
        member_of = members(self._optimizer)
        for twin, piece in self._pieces():
            if twin.grad is None and not steps_idle:
                continue
            weight = piece_of(twin.detach(), piece)
            tensor = torch.nn.Parameter(weight)
            vars(tensor).update(vars(twin))
            tensor.grad = None if twin.grad is None else piece_of(twin.grad, piece)
            seed = slice_state(self._optimizer.state.get(twin, {}), piece)
            loan = Loan(twin, member_of[twin], tensor, self._piece_states.get(piece, seed))
            stepper.update([loan])
            weight.copy_(tensor)
            # Copies, as from a store: state that only works as an alias of something else must show here.
            self._piece_states[piece] = map_leaves(torch.clone, loan.state)
        stepper.update([])
        apply_changes(stepper.changes, self._optimizer, self._common)
        return bool(stepper.changes)

    def outcome(self) -> list[Any]:
        groups = [{**group, "params": None} for group in self._optimizer.param_groups]
        return [[twin.detach() for twin in self._twins.values()], groups]

    def state_for(self, example: Tensor, shape: tuple[int, ...]) -> list[tuple[torch.dtype, tuple[int, ...]]]:
        """The twin's state, scaled up to a parameter of this shape."""
        twin = self._twins[example]
        real = {twin.numel(): math.prod(shape), **dict(zip(twin.shape, shape, strict=True))}
        return [
            (tensor.dtype, shape if tensor.shape == twin.shape else tuple(real.get(n, n) for n in tensor.shape))
            for tensor in leaves(self._optimizer.state.get(twin, {}))
            if is_bulk(tensor)
        ]

    def _pieces(self) -> Iterator[tuple[Tensor, Piece]]:
        is_elementwise = known.declared_granularity(self._probe.optimizer, self._probe.cls) == "element"
        for index, twin in enumerate(self._twins.values()):
            spec = TensorSpec(index, tuple(twin.shape), "element", ())
            if is_elementwise and twin.dim() > 0 and twin.dtype in (torch.float32, torch.float64):
                yield from ((twin, Piece(spec, 0, CUT_MULTIPLE)), (twin, Piece(spec, CUT_MULTIPLE, spec.numel)))
            else:
                yield twin, Piece(spec, 0, spec.numel)

    def _twin(self, parameter: Tensor) -> Tensor:
        rank = parameter.dim()
        shape = (336,) if rank == 1 else ((1,) * rank + TWIN_DIMENSIONS)[len(TWIN_DIMENSIONS) :]
        twin = torch.nn.Parameter(self._random(shape, self._probe.dtypes[parameter]))
        vars(twin).update(marks(parameter))
        return twin

    def _group(self, group: dict[str, Any], memo: dict[int, Any]) -> dict[str, Any]:
        copied = copy.deepcopy(group, memo)
        for key in {"params", "param_names"} & copied.keys():
            copied[key] = [item for item, p in zip(copied[key], group["params"], strict=True) if p in self._twins]
        if isinstance(copied.get("lr"), int | float | Tensor) and copied["lr"] < 1e-4:
            copied["lr"] = copied["lr"] + 1e-3  # at the start of a warm-up, no difference would show
        return copied

    def _seed(self, parameter: Tensor, twin: Tensor) -> State:
        state = self._probe.state[parameter]
        if any(tensor.dim() > 0 and tensor.shape != parameter.shape for tensor in leaves(state)):
            return {}
        group = self._probe.optimizer.param_groups[self._member_of[parameter].group]
        counts_on_device = group.get("fused") or group.get("capturable")

        def shrink(key: Any, tensor: Tensor) -> Tensor:
            if key == "step" or tensor.shape != parameter.shape:
                return tensor.to(twin.device if counts_on_device else tensor.device, copy=True)
            return torch.full_like(twin, 0.5, dtype=twin.dtype if tensor.is_floating_point() else tensor.dtype)

        return {key: map_leaves(functools.partial(shrink, key), value) for key, value in state.items()}

    def _set_gradients(self, step: int) -> None:
        for index, twin in enumerate(self._twins.values()):
            gradient = self._random(tuple(twin.shape), twin.dtype) * GRADIENT_SCALES[step]
            twin.grad = gradient.to_sparse(1) if issubclass(self._probe.cls, torch.optim.SparseAdam) else gradient
            if step == IDLE_STEP and index == 1 and self._probe.tries_idle:
                twin.grad = None

    def _random(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return (
            torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
            .to(dtype)
            .to(self._probe.device)
        )


def marks(parameter: Tensor) -> dict[str, Any]:
    """Plain attributes that the user has set on a parameter, which an optimizer may read."""
    return {name: value for name, value in vars(parameter).items() if not isinstance(value, Tensor)}
