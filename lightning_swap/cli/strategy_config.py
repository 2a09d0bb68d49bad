"""The strategy in a parsed config, which is a registered name or a `class_path` with `init_args`."""

import pkgutil
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.strategies import ModelParallelStrategy, StrategyRegistry

from lightning_swap.strategies.swap_support import SwapSupport

KEY = "trainer.strategy"


def class_and_arguments(config: Namespace) -> tuple[type | None, dict[str, Any]]:
    """The class is None where Lightning will choose, or the name is not registered."""
    strategy = config.get(KEY)
    if isinstance(strategy, Namespace):
        return pkgutil.resolve_name(strategy["class_path"]), dict(vars(strategy.get("init_args") or Namespace()))
    if isinstance(strategy, str) and strategy in StrategyRegistry:
        return StrategyRegistry[strategy]["strategy"], dict(StrategyRegistry[strategy]["init_params"])
    return None, {}


def swaps(cls: type | None) -> bool:
    return cls is not None and issubclass(cls, SwapSupport)


def shards_the_model(cls: type | None) -> bool:
    return cls is not None and issubclass(cls, ModelParallelStrategy)


def spelled_out(config: Namespace) -> dict[str, Any] | None:
    """A strategy that was given by name, in the form that takes options. None if it has that form, or has none."""
    name = config.get(KEY)
    if not isinstance(name, str):
        return None
    cls, arguments = class_and_arguments(config)
    if cls is not None:
        return {"class_path": f"{cls.__module__}.{cls.__qualname__}", "init_args": arguments}
    return {"class_path": name} if is_class_name(name, "Strategy") else None


def is_class_name(value: Any, ending: str) -> bool:
    """Lightning's `str | Strategy` and `str | Accelerator` read a bare class name as text, and then refuse it."""
    return isinstance(value, str) and ("." in value or value.endswith(ending))
