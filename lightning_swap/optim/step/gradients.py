"""Where the update finds gradients: on the device, or in the store, where backward has sent them."""

import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_swap.optim import torch_internals
from lightning_swap.optim.errors import SwapError
from lightning_swap.optim.planning.layout import Piece
from lightning_swap.optim.state.stand_in import Source, StandIn, resolve
from lightning_swap.optim.step.traffic import Traffic
from lightning_swap.optim.storage.shelf import Shelf
from lightning_swap.optim.storage.stores import Span, Store
from lightning_swap.optim.tensors import as_bytes, dense, from_bytes, leaves, map_leaves, piece_of
from lightning_swap.optim.units import BLOCK, round_up

aten = torch.ops.aten
Edit = Callable[[Tensor], Any]

ELEMENTWISE_EDITS = {
    *(aten.mul_, aten.div_, aten.clamp_, aten.clamp_min_, aten.clamp_max_, aten.zero_, aten.nan_to_num_),
    *(aten._foreach_mul_, aten._foreach_div_, aten._foreach_clamp_min_, aten._foreach_clamp_max_, aten._foreach_zero_),
}
"""With scalar arguments these give the same bits on a slice, so they can wait until the slice is loaded anyway."""


class HeldGradient:
    """An ordinary gradient, as one step sees it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property
    def norm(self) -> Tensor:
        return torch.linalg.vector_norm(self.tensor.coalesce().values() if self.tensor.is_sparse else self.tensor)

    def spans(self, piece: Piece, slot_offset: int) -> list[Span]:
        return []

    def lend(self, piece: Piece, slot: Tensor | None, slot_offset: int) -> Tensor:
        return piece_of(self.tensor, piece)


class StoredGradient(Source):
    """A gradient in the store. Its stand-in is `p.grad`, so clipping and the scaler work on it as they always do."""

    def __init__(self, swap: "GradientSwap", store: Store, address: int, like: Tensor) -> None:
        super().__init__(like.dtype, tuple(like.shape), like.stride(), like.device)
        # Weak: the swap leads to the parameter, and Python's collector cannot follow a cycle through `p.grad`.
        self.swap = weakref.ref(swap)
        self._store = store
        self.address = address
        self.is_overwritten = False
        self.note_contents(like)

    def note_contents(self, tensor: Tensor) -> None:
        self.kept = None
        self.edits: list[Edit] = []
        self.norm = torch_internals.norm_as_in_clipping(tensor, 2.0)
        """Before any clipping."""
        self._norm_is_current = True

    def read(self) -> Tensor:
        if self.is_overwritten:
            raise SwapError(
                "This gradient is from an earlier backward pass, and swap_gradients has since reused its place. "
                "Keep `p.grad.clone()` instead of `p.grad`."
            )
        nbytes = math.prod(self.shape) * self.dtype.itemsize
        if swap := self.swap():
            swap.before_reading(nbytes)
        data = self._store.read(self.address, nbytes).to(self.device)
        return self._edited(from_bytes(data, self.dtype, self.shape, self.stride))

    def spans(self, piece: Piece, slot_offset: int) -> list[Span]:
        start, stop = (position * self.dtype.itemsize for position in (piece.start, piece.stop))
        start -= start % BLOCK
        return [Span(self.address + start, slot_offset, round_up(stop - start, BLOCK))]

    def lend(self, piece: Piece, slot: Tensor | None, slot_offset: int) -> Tensor:
        assert slot is not None
        start = slot_offset + piece.start * self.dtype.itemsize % BLOCK
        flat = slot[start : start + piece.numel * self.dtype.itemsize].view(self.dtype)
        return self._edited(flat.as_strided(self.shape, self.stride) if piece.is_whole else flat.view(piece.shape))

    def shortcut(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        subject, *rest = args
        if isinstance(subject, list) and not any(isinstance(argument, list) for argument in rest):
            return self._one_by_one(operator, subject, rest, kwargs)
        if getattr(subject, "source", None) is not self or self.kept is not None:
            return NotImplemented
        if operator is aten.linalg_vector_norm.default and len(rest) <= 1 and not kwargs:
            return self._norm(*rest)
        if operator.overloadpacket in ELEMENTWISE_EDITS and _are_scalars(rest, kwargs):
            rest, kwargs = map_leaves(torch.clone, (rest, kwargs))
            self._postpone(lambda part: operator(part, *rest, **kwargs))
            return subject
        return NotImplemented

    def _one_by_one(self, operator: Any, tensors: list[Tensor], rest: list[Any], kwargs: dict[str, Any]) -> Any:
        """A list operator must not bring all gradients to the device at once."""
        if "foreach" not in str(operator):
            return NotImplemented
        results = []
        for tensor in tensors:
            source = getattr(tensor, "source", None)
            if not isinstance(source, StoredGradient) or source.kept is not None:
                results.append(operator([resolve(tensor)], *resolve(rest), **kwargs))
            else:
                results.append(source._apply_list_operator(operator, resolve(rest), kwargs))
        return None if results[0] is None else [result[0] for result in results]

    def _apply_list_operator(self, operator: Any, rest: list[Any], kwargs: dict[str, Any]) -> Any:
        packet = operator.overloadpacket
        if packet is aten._foreach_norm and len(rest) <= 1 and not kwargs:
            return [self._norm(*rest)]
        if packet is aten._amp_foreach_non_finite_check_and_unscale_:
            return self._unscale(operator, *rest)
        if packet in ELEMENTWISE_EDITS and _are_scalars(rest, kwargs):
            rest, kwargs = map_leaves(torch.clone, (rest, kwargs))
            return self._postpone(lambda part: operator([part], *rest, **kwargs))
        return operator([self.keep() if str(packet).endswith("_") else self.value()], *rest, **kwargs)

    def _unscale(self, operator: Any, found_inf: Tensor, inverse_scale: Tensor) -> None:
        # The check for overflow cannot wait, so this costs one more read. The norm is taken on the way.
        unscaled = self.value()
        operator([unscaled], found_inf, inverse_scale)
        ignored, inverse_scale = torch.zeros_like(found_inf), inverse_scale.clone()
        self._postpone(lambda part: operator([part], ignored, inverse_scale))
        self.norm, self._norm_is_current = torch_internals.norm_as_in_clipping(unscaled, 2.0), True

    def _norm(self, order: float = 2.0) -> Tensor:
        if order == 2 and self._norm_is_current:
            return self.norm.clone()
        return torch_internals.norm_as_in_clipping(self.value(), order)

    def _postpone(self, edit: Edit) -> None:
        if swap := self.swap():
            swap.wait()  # an overlapped update must not see edits made after its step
        self.edits.append(edit)
        self._norm_is_current = False

    def _edited(self, part: Tensor) -> Tensor:
        for edit in self.edits:
            edit(part)
        return part


Gradient = HeldGradient | StoredGradient


class GradientSwap:
    """Sends each gradient to the store as backward finishes it."""

    def __init__(self, shelf: Shelf, traffic: Traffic, wait: Callable[[], None]) -> None:
        self.wait = wait
        self._shelf = shelf
        self._traffic = traffic
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._addresses: dict[Tensor, int] = {}
        self._latest: dict[Tensor, weakref.ref[StoredGradient]] = {}
        self._maybe_in_flight: set[Tensor] = set()
        self._slots = itertools.cycle(range(shelf.layout.slot_count))
        weakref.finalize(self, _remove_hooks, self._hooks)
        weakref.finalize(self, shelf.rest).atexit = False  # a gradient that outlives this must be whole in the store

    def watch(self) -> None:
        """Hooks the placed parameters that can have a gradient by now."""
        send = weakref.WeakMethod(self._send)  # the model must not keep a dropped optimizer's store alive
        for parameter in self._shelf.parameters:
            if parameter.requires_grad and parameter not in self._hooks:
                self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(lambda p: send()(p))  # type: ignore[misc]

    def stop(self) -> None:
        _remove_hooks(self._hooks)

    def before_reading(self, nbytes: int) -> None:
        self.wait()
        self._shelf.synchronize()
        self._traffic.bytes_read += nbytes

    @torch.no_grad()
    def _send(self, parameter: Tensor) -> None:
        self.wait()
        if parameter.grad is None or not self._shelf.suits(parameter):
            return
        if (gradient := self._shelf.sharding.gradient_to_swap(parameter)) is None:
            return
        source = getattr(gradient, "source", None)
        if isinstance(source, StoredGradient) and source.swap() is self and source.kept is not None:
            gradient = source.kept  # autograd has added to the stored gradient
        if type(gradient) is not Tensor or gradient.is_sparse or gradient.requires_grad or not gradient.numel():
            return
        gradient = dense(gradient)
        address = self._write(parameter, as_bytes(gradient))
        if isinstance(source, StoredGradient):
            source.note_contents(gradient)
            return
        if parameter in self._latest and (earlier := self._latest[parameter]()) is not None:
            earlier.is_overwritten = True
        assert self._shelf.store is not None
        source = StoredGradient(self, self._shelf.store, address, gradient)
        self._latest[parameter] = weakref.ref(source)
        self._shelf.sharding.set_gradient(parameter, StandIn(source))

    def _write(self, parameter: Tensor, data: Tensor) -> int:
        assert self._shelf.store is not None
        if parameter not in self._addresses:
            self._addresses[parameter] = self._shelf.store.allocate(len(data))
        address, ring = self._addresses[parameter], self._shelf.ring()
        if parameter in self._maybe_in_flight:  # two writes to one place must not overtake each other
            ring.flush()
            self._maybe_in_flight.clear()
        self._maybe_in_flight.add(parameter)
        size = len(ring.slots[0])
        for offset in range(0, len(data), size):
            part, slot = data[offset : offset + size], next(self._slots)
            ring.load(slot, [])
            ring.take(slot)[: len(part)].copy_(part)
            ring.store(slot, [Span(address + offset, 0, round_up(len(part), BLOCK))])
        self._traffic.bytes_written += len(data)
        return address


def capture(gradient: Tensor, swap: GradientSwap | None) -> Gradient:
    source: Any = getattr(gradient, "source", None)
    is_stored = isinstance(source, StoredGradient) and source.kept is None and not source.is_overwritten
    if is_stored and swap is not None and source.swap() is swap:
        return source
    return HeldGradient(resolve(gradient).detach())


def _are_scalars(*arguments: Any) -> bool:
    return all(tensor.dim() == 0 and not isinstance(tensor, StandIn) for tensor in leaves(arguments))


def _remove_hooks(hooks: dict[Tensor, RemovableHandle]) -> None:
    while hooks:
        hooks.popitem()[1].remove()
