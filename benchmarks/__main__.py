"""Measures the tables of docs/benchmarks.md. Run nothing else meanwhile."""

import argparse
import os
import sys
from collections.abc import Callable

import torch

from benchmarks import forecast, planner, simulated, tables, training
from benchmarks.training import Machine

TABLES: dict[str, Callable[[Machine], str]] = {
    "one-device": training.one_device,
    "scaling": training.scaling,
    "two-ranks": training.two_ranks,
    "checkpoints": training.checkpoints,
    "overlap": training.overlap,
    "resident-fraction": training.resident_fraction,
    "three-billion": training.three_billion,
    "simulated": lambda machine: simulated.device_memory(),
    "forecast": lambda machine: forecast.accuracy(machine.accelerator),
    "pipeline": lambda machine: forecast.pipeline_stages(),
    "large-forecasts": lambda machine: forecast.large_models(),
    "planner": lambda machine: planner.mixtral(),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)} (default: all)")
    parser.add_argument("--accelerator", choices=("cpu", "cuda", "npu"), default="cpu")
    parser.add_argument("--deepspeed", metavar="PYTHON", help="the interpreter of an environment with DeepSpeed")
    parser.add_argument("--write", action="store_true", help="put the tables and charts into the docs")
    arguments = parser.parse_args()
    device = arguments.accelerator
    if unknown := set(arguments.names) - set(TABLES):
        parser.error(f"there is no table {min(unknown)!r}. Choose from {', '.join(TABLES)}.")
    if sys.platform != "linux":
        parser.error("the benchmarks read /proc, so they need Linux.")
    if not (hasattr(torch, device) and getattr(torch, device).is_available()):
        parser.error(f"this machine has no {device} device. Leave --accelerator out.")
    if arguments.write and device != "cpu":
        parser.error("the page says that its tables are from a CPU. Leave --write out, and add a section for yours.")

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    machine = Machine(device, arguments.deepspeed, draws_charts=arguments.write)
    has_one_device = device != "cpu" and torch.get_device_module(device).device_count() < 2
    for name in arguments.names or TABLES:
        if has_one_device and name in ("two-ranks", "checkpoints"):
            print(f"## {name}\n\nSkipped: it needs two devices.\n")
            continue
        text = TABLES[name](machine)
        print(f"## {name}\n\n{text}\n", flush=True)
        if arguments.write:
            tables.rewrite(name, text)


if __name__ == "__main__":
    main()
