"""Named configurations: those in users' files, and the built-in ones."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jsonargparse import Namespace

from lightning_swap.analysis.tables import plain_text
from lightning_swap.cli import devices, strategy_config
from lightning_swap.cli.errors import UsageError, suggestion
from lightning_swap.cli.yaml_files import Document, read_file

SHARED_PART_PREFIXES = (".", "_", "x-")
"""A name that starts with one of these only holds anchors, and is not listed."""


@dataclass(frozen=True)
class BuiltInPreset:
    """Swap options, of which a run gets those that its strategy, devices and precision allow."""

    options: dict[str, Any]

    def allowed_options(self, config: Namespace) -> dict[str, Any]:
        """Those to add to a config that is otherwise complete. What it already sets is left alone."""
        cls, given = strategy_config.class_and_arguments(config)
        if cls is None or not strategy_config.swaps(cls):
            return {}
        plain = {name: value for name, value in given.items() if name in (*SWAP_OPTIONS, "sharding")}
        return {
            name: value
            for name, value in self.options.items()
            if name not in given and _suits_the_run(name, cls, config["trainer"]) and _takes(cls, plain, name, value)
        }


BUILT_IN = {
    "speed": BuiltInPreset({"overlap": True, "resident_fraction": 0.5, "swap_times": 4}),
    "balanced": BuiltInPreset({"overlap": True}),
    "memory": BuiltInPreset({"swap_gradients": True, "master_weights": "remainder", "swap_times": 64}),
}
TRADED_OPTIONS = frozenset(name for preset in BUILT_IN.values() for name in preset.options)
SWAP_OPTIONS = TRADED_OPTIONS | {"swap_to"}


def choose(files: Sequence[str], names: Sequence[str]) -> list[Document | BuiltInPreset]:
    """The presets of these names. A later file's wins over an earlier one's, and any file's over a built-in."""
    homes = {name: document for document in map(read_file, files) for name in document.values}
    listed = [name for name in homes if not name.startswith(SHARED_PART_PREFIXES)]
    known = f"Known presets: {', '.join(map(plain_text, dict.fromkeys([*listed, *BUILT_IN])))}."
    if files and not names:
        raise UsageError(f"--presets needs a --preset NAME that picks one. {known}")
    for name in names:
        if name not in homes and name not in BUILT_IN:
            hint = suggestion(name, [*listed, *BUILT_IN])
            hint = f" {hint}" if hint.endswith("?") else "" if files else " Name your own file with --presets FILE."
            raise UsageError(f"Unknown preset {name!r}.{hint} {known}")
    return [homes[name].section(name) if name in homes else BUILT_IN[name] for name in names]


def _suits_the_run(name: str, cls: type, trainer: Namespace) -> bool:
    if name == "swap_gradients":
        return strategy_config.shards_the_model(cls) or devices.world_size(trainer) == 1
    if name == "master_weights":
        return trainer.get("precision") == "bf16-true"
    return True


def _takes(cls: type, given: dict[str, Any], name: str, value: Any) -> bool:
    """Asks the strategy, which knows what contradicts what."""
    if name not in inspect.signature(cls).parameters:
        return False
    try:
        cls(**given, **{name: value})
    except (ValueError, TypeError):
        return False
    return True
