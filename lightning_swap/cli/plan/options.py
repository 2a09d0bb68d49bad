"""The options that `plan` takes beyond those of `fit`."""

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields

from lightning_swap.cli.command_line import StrictParser
from lightning_swap.cli.errors import UsageError, suggestion
from lightning_swap.cli.sizes import parse_size
from lightning_swap.cli.yaml_files import Document

_SIZES = {
    "memory": "the memory of one device, such as 80GiB",
    "host-memory": "the host memory that the swap may take on one node (default: no limit)",
    "disk": "the disk space that the swap may take on one node (default: no limit)",
    "headroom": "the part of --memory to leave for the runtime and fragmentation (default: as in MemoryForecast)",
}


@dataclass(frozen=True)
class PlanOptions:
    memory: int
    host_memory: int | None
    disk: int | None
    headroom: int | None
    batch_size_key: str | None
    output: str | None
    plot: str | None
    json: bool

    @classmethod
    def take_from(cls, flags: list[str], sections: Sequence[Document]) -> tuple["PlanOptions", list[str]]:
        """Also returns the other flags, which are those of `fit`.

        Args:
            sections: The `plan:` sections of presets and config files, lowest first. Flags win over them.
        """
        parser = _with_options(StrictParser())
        options = parser.parse_args([])
        for section in sections:
            _apply(section, parser, options)
        options, others = parser.parse_known_args(_with_units_joined(flags), options)
        if not options.memory:
            raise UsageError("plan needs the memory of one device, such as --memory 80GiB.")
        if (options.headroom or 0) >= options.memory:
            raise UsageError("--headroom leaves nothing of --memory. Make it smaller.")
        for name in ("output", "plot"):
            _check_destination(name, getattr(options, name))
        return cls(**vars(options)), others

    @classmethod
    def names(cls) -> set[str]:
        return {field.name.replace("_", "-") for field in fields(cls)}


def _apply(section: Document, parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    for key, value in section.values.items():
        name = str(key).replace("-", "_")
        if name not in vars(options):
            hint = suggestion(name, vars(options))
            raise UsageError(f"{section.place((key,))}: unknown key {f'plan.{key}'!r}. {hint}")
        if value is False:
            setattr(options, name, parser.get_default(name))
        elif value is not None:
            try:
                parser.parse_args([f"--{name}" if value is True else f"--{name}={value}"], options)
            except UsageError as error:
                raise UsageError(f"{section.place((key,))}: plan.{key}: {str(error).partition(': ')[2]}") from error


def _with_units_joined(flags: list[str]) -> list[str]:
    """Without quotes, the shell splits `--memory 80 GiB`."""
    size_flags = "|".join(spelling for name in _SIZES for spelling in _spellings(name))
    joined: list[str] = []
    for flag in flags:
        follows_a_number = re.search(rf"(^| )({size_flags})[= ][\d.,]+$", " ".join(joined[-2:]))
        if follows_a_number and re.fullmatch(r"(?i)[kmgt]i?b?|b", flag):
            joined[-1] += flag
        else:
            joined.append(flag)
    return joined


def plan_help_parser(program: str) -> argparse.ArgumentParser:
    return _with_options(
        argparse.ArgumentParser(
            prog=program,
            usage="%(prog)s --memory SIZE [options] [the arguments of fit]",
            description="Finds the micro-batch size, sharding and swap settings with which `fit` fits, without "
            "allocating the model or needing its devices. Name them with --trainer.accelerator, --trainer.devices "
            "and --trainer.num_nodes. The exit status is 1 if nothing fits.",
            epilog="Sizes are binary: 80GiB, 80GB and 80g are the same. A preset or a config file may hold these "
            "options in a `plan:` section.",
        )
    )


def _with_options(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    for name, summary in _SIZES.items():
        parser.add_argument(*_spellings(name), type=_size, metavar="SIZE", help=summary)
    parser.add_argument(
        *_spellings("batch-size-key"),
        metavar="KEY",
        help="the option that sets the micro-batch size (default: data.batch_size or model.batch_size)",
    )
    parser.add_argument("--output", metavar="FILE", help="write the best plan as a config for `fit --config`")
    parser.add_argument(
        "--plot", nargs="?", const="plan.png", metavar="FILE", help="draw memory over one step (default: plan.png)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the table")
    return parser


def _spellings(name: str) -> list[str]:
    """With underscores too, as all of Lightning's options have them."""
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]))


def _size(text: str) -> int:
    try:
        return 0 if text.strip() == "0" else parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _check_destination(name: str, path: str | None) -> None:
    """Before the search, so that its work is not lost."""
    if path is not None and (not path or os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or ".")):
        raise UsageError(f"--{name} {path!r} cannot be written. Name a file in a folder that exists.")
