"""Makes whoever touches a parameter, or its gradient, wait for its pending update.

A guarded parameter has a subclass for the time being, whose `__torch_function__` sees every torch call on it, inside
its module or not. The first call that needs the values waits, and gives the parameter its own class back.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_swap.optim import torch_internals
from lightning_swap.optim.tensors import leaves

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_leaf", "is_cuda", "is_meta")
# Not `size`: it is all that `vmap` asks of a tensor before it reads it unseen.
_METHODS = ("dim", "numel", "stride", "element_size", "is_contiguous", "is_floating_point", "requires_grad_")
NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in (*_METHODS, "__hash__", "__len__")),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
}

_waits = WeakIdKeyDictionary()  # weak, since a guarded gradient must still be freed


class Guarded:
    __slots__ = ()
    own_class: type[Tensor]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.own_class(*args, **kwargs)  # `deepcopy` builds a `type(parameter)`

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        guarded = [] if function in NEED_NO_VALUES else list(leaves((args, kwargs), Guarded))
        for parameter in guarded:
            release(parameter)
        if guarded:
            return function(*args, **(kwargs or {}))
        if function not in NEED_NO_VALUES:  # the parameter is in some container that cannot be searched
            for wait in list(_waits.values()):
                wait()
        with torch_internals.no_torch_function():
            return function(*args, **(kwargs or {}))


def guard(parameter: Tensor, wait: Callable[[], None]) -> None:
    _waits[parameter] = wait
    parameter.__class__ = _guarded_class(type(parameter))


def release(parameter: Tensor) -> None:
    """Waits for the parameter's update, if one is pending."""
    if wait := _waits.get(parameter):
        wait()
        unguard(parameter)


def unguard(parameter: Tensor) -> None:
    if isinstance(parameter, Guarded):
        parameter.__class__ = parameter.own_class  # type: ignore[assignment]
    _waits.pop(parameter, None)


@functools.cache
def _guarded_class(cls: type[Tensor]) -> type[Tensor]:
    # The tensor class must come first for `__class__` to be assignable, so the overrides are named again.
    overrides = {name: vars(Guarded)[name] for name in ("__new__", "__torch_function__")}
    return type(cls.__name__, (cls, Guarded), {"__slots__": (), "own_class": cls, **overrides})
