"""A candidate as a config that `fit --config` runs."""

import copy
import dataclasses
import inspect
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace

from lightning_swap.analysis.search.candidates import Candidate
from lightning_swap.cli import strategy_config
from lightning_swap.cli.plan.subject import Subject
from lightning_swap.strategies.model_parallel import SwapModelParallelStrategy
from lightning_swap.strategies.swap import SwapStrategy

# Any of Lightning's distributed strategies takes these.
_COMMON_ARGUMENTS = ("process_group_backend", "timeout")
_DDP_ARGUMENTS = ("find_unused_parameters", "static_graph", "bucket_cap_mb", "start_method", *_COMMON_ARGUMENTS)


class Configs:
    """The planned command's own config, with a candidate's choices put in."""

    def __init__(self, parser: ArgumentParser, subject: Subject) -> None:
        self._subject = subject
        given, defaults = _dump(parser, subject.config), _dump(parser, parser.get_defaults())
        trainer = _without(given["trainer"], defaults["trainer"])
        self._given = _without(given, {k: v for k, v in defaults.items() if v is None}) | {"trainer": trainer}
        self._class, self._arguments = strategy_config.class_and_arguments(subject.config)
        if isinstance(subject.config.get(strategy_config.KEY), Namespace):
            dumped = given["trainer"]["strategy"]
            self._class_path, self._arguments = dumped["class_path"], dumped.get("init_args", {})
        else:
            self._class_path = "lightning_swap.SwapStrategy"

    def of(self, candidate: Candidate) -> dict[str, Any]:
        config, job = copy.deepcopy(self._given), self._subject.job
        trainer = config["trainer"]
        # Spelled out, so that the plan means the same on the machine that runs it.
        if self._subject.config.get("trainer.accelerator") == "auto":
            trainer["accelerator"] = job.device_type
        if self._subject.config.get("trainer.devices") in ("auto", "-1", -1):
            trainer["devices"] = job.devices
        trainer["accumulate_grad_batches"] = candidate.accumulate_grad_batches
        trainer["strategy"] = self._strategy(candidate)
        if self._subject.batch_size_key is not None:
            *parents, last = self._subject.batch_size_key.split(".")
            section = config
            for parent in parents:
                section = section.setdefault(parent, {})
            section[last] = candidate.micro_batch_size
        return config

    def _strategy(self, candidate: Candidate) -> dict[str, Any]:
        is_fsdp = candidate.setting.sharding == "fsdp"
        cls, class_path, given = self._class, self._class_path, self._arguments
        if not strategy_config.swaps(cls) or strategy_config.shards_the_model(cls) != is_fsdp:
            cls = SwapModelParallelStrategy if is_fsdp else SwapStrategy
            class_path = f"lightning_swap.{cls.__name__}"
            given = {key: given[key] for key in (_COMMON_ARGUMENTS if is_fsdp else _DDP_ARGUMENTS) if key in given}
        assert cls is not None
        chosen = dataclasses.asdict(candidate.setting.swap) | {"sharding": candidate.setting.sharding}
        chosen["swap_dir"] = chosen["swap_dir"] and str(chosen["swap_dir"])
        accepted = ArgumentParser()
        accepted.add_class_arguments(cls, fail_untyped=False)
        # All of the searched options are written, so that the plan also wins over a preset that is named beside it.
        own = {key: value for key, value in chosen.items() if key in inspect.signature(cls).parameters}
        others = _without({k: v for k, v in given.items() if k not in chosen}, _dump(accepted, accepted.get_defaults()))
        mesh = {"data_parallel_size": self._subject.job.world_size, "tensor_parallel_size": 1} if is_fsdp else {}
        return {"class_path": class_path, "init_args": own | others | mesh}


def _dump(parser: ArgumentParser, config: Namespace) -> dict[str, Any]:
    return yaml.safe_load(parser.dump(config, skip_none=False, skip_validation=True, format="yaml"))


def _without(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """By `repr`, since Lightning tells 1 from 1.0 and from True."""
    return {key: value for key, value in values.items() if key not in defaults or repr(value) != repr(defaults[key])}
