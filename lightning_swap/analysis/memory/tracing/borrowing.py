"""Lends a model to a fake run, and takes it back untouched.

Each module gets a temporary `__dict__`, in which tensors are fake and containers are copies. Its own is never written
to. A copy of the module would not do: closures, hooks and compiled wrappers would still reach the original.
"""

import contextlib
import copy
import enum
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from torch import Tensor, nn

from lightning_swap.analysis.memory.tracing import internals
from lightning_swap.analysis.memory.tracing.values import Untraceable

DEEPEST_HELPER = 3
LONGEST_SEARCH = 10_000
"""A longer container is data. It is copied, but its items are not."""

_SHARED_LIBRARIES = {"torch", "lightning", "pytorch_lightning", "lightning_swap", *sys.stdlib_module_names}
_SHARDING_HOOKS = ("torch.distributed.fsdp", "torch.distributed.tensor")

Faker = Callable[[Tensor], Tensor]


@contextlib.contextmanager
def borrowed(model: nn.Module, fake: Faker) -> Iterator["Loan"]:
    loan = Loan(fake)
    try:
        for weight in (*model.parameters(), *model.buffers()):  # TorchScript keeps its own out of `__dict__`
            loan.copy(weight)
        loan.copy(model)
        yield loan
    finally:
        loan.give_back()


class Loan:
    def __init__(self, fake: Faker) -> None:
        self._fake = fake
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._originals: list[tuple[nn.Module, dict[str, Any]]] = []

    def copy(self, value: Any, depth: int = 0) -> Any:
        """What the fake run sees in place of `value`."""
        if value is None or isinstance(value, str | int | float | type | enum.Enum):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, nn.Module):
            return self._borrow(value)
        if isinstance(value, Tensor):
            return self._note(value, self._fake(value))
        if isinstance(value, dict | list | set | deque | tuple):
            return self._copy_container(value, depth)
        if isinstance(value, types.MethodType) and _is_helper(value.__self__):
            return types.MethodType(value.__func__, self.copy(value.__self__, depth))
        if isinstance(value, random.Random) or _is_small_numpy_object(value):
            return self._note(value, copy.deepcopy(value))
        if isinstance(value, Iterator):
            return _Withheld(type(value).__name__)
        if isinstance(value, np.ndarray):  # too large to copy
            view = value.view()
            view.flags.writeable = False
            return view
        return self._copy_helper(value, depth) if depth < DEEPEST_HELPER and _is_helper(value) else value

    def copy_data(self, value: Any) -> Any:
        """For what is no part of the model. Its tensors stay real, or they would count as weights."""
        fake, self._fake = self._fake, lambda tensor: tensor
        try:
            return self.copy(value)
        finally:
            self._fake = fake

    def twin_of(self, tensor: Tensor) -> Tensor | None:
        return self._copies.get(id(tensor), (None, None))[1]

    def give_back(self) -> None:
        for module, attributes in self._originals:
            object.__setattr__(module, "__dict__", attributes)

    def _note(self, value: Any, copied: Any) -> Any:
        self._copies[id(value)] = value, copied  # holds the original, so that its id stays its own
        return copied

    def _borrow(self, module: nn.Module) -> nn.Module:
        self._note(module, module)
        own = vars(module)
        attributes = {name: self.copy(value) for name, value in own.items()}
        for table in (attributes.get(name, {}) for name in internals.HOOK_TABLES):
            # The twins are whole. What gathering them costs is added when the trace is replayed.
            for key in [key for key, hook in table.items() if _module_of(hook).startswith(_SHARDING_HOOKS)]:
                del table[key]
        self._originals.append((module, own))
        object.__setattr__(module, "__dict__", attributes)
        return module

    def _copy_container(self, value: Any, depth: int) -> Any:
        if isinstance(value, tuple):
            items = [self.copy(item, depth) for item in value] if len(value) <= LONGEST_SEARCH else value
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return value._make(items) if hasattr(value, "_make") else type(value)(items)
        try:
            copied = self._note(value, copy.copy(value))
        except Exception:  # a frozen container, which the step cannot change either
            return value
        if len(value) <= LONGEST_SEARCH and not isinstance(value, set):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if (new := self.copy(item, depth)) is not item:
                    with contextlib.suppress(TypeError):
                        copied[key] = new
        return copied

    def _copy_helper(self, value: Any, depth: int) -> Any:
        base = types.SimpleNamespace if isinstance(value, types.SimpleNamespace) else object
        try:
            copied = self._note(value, base.__new__(type(value)))
        except TypeError:  # part of it is written in C
            return value
        vars(copied).update({name: self.copy(item, depth + 1) for name, item in vars(value).items()})
        return copied


class _Withheld:
    """In place of an iterator or a file, which the real run would find further on."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __iter__(self) -> "_Withheld":
        return self

    def __next__(self) -> NoReturn:
        raise Untraceable(f"it uses a {self._kind} of its own, which a trace must not advance")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return next(self)


def _is_helper(value: Any) -> bool:
    """A plain object of the user's, such as a running average, whose state the step may change."""
    cls = type(value)
    if cls.__name__ in ("SimpleNamespace", "Namespace"):
        return True
    is_plain = not hasattr(cls, "__del__") and not any(getattr(base, "__slots__", ()) for base in cls.__mro__)
    is_own = cls.__module__.partition(".")[0] not in _SHARED_LIBRARIES
    return is_own and is_plain and not isinstance(value, nn.Module | type) and bool(getattr(value, "__dict__", None))


def _is_small_numpy_object(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "numpy" and getattr(value, "nbytes", 0) <= 2**20


def _module_of(hook: Any) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""
