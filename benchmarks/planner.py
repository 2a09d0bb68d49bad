"""Time and memory of `lightning-swap plan` for Mixtral-8x7B on 8 x 80 GiB: `python -m benchmarks.planner`.

The whole command is measured, imports included, in a fresh process. Nothing is downloaded: the model is built from
transformers' default `MixtralConfig`, which is the 8x7B.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET_SECONDS = 60
TARGET_BYTES = 1.5e9

ARGUMENTS = [
    "--model=examples.fine_tuning.CausalLM",
    "--model.recompute=true",
    "--data=examples.text_data.TextData",
    "--data.sequence_length=4096",
    "--data.batch_size=16",
    "--trainer.accelerator=cuda",
    "--trainer.devices=8",
    "--trainer.precision=bf16-true",
    "--trainer.gradient_clip_val=1.0",
    "--memory=80GiB",
]


def measure(*extra: str) -> tuple[str, float, int]:
    """What the command prints, its seconds, and its peak resident bytes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"model_type": "mixtral"}))
        command = [sys.executable, "-m", "lightning_swap", "plan", *ARGUMENTS, f"--model.name={folder}", *extra]
        start = time.perf_counter()
        with subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True) as process:
            printed = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"{printed}\nThe planner failed, or found nothing that fits.")
    return printed, seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    printed, seconds, peak = measure(*sys.argv[1:])
    print(printed)
    print("| Planning Mixtral-8x7B for 8 × 80 GiB, on a CPU | Measured | Target |\n|---|---|---|")
    print(f"| Time | {seconds:.0f} s | under {TARGET_SECONDS} s |")
    print(f"| Peak resident memory | {peak / 1e9:.2f} GB | under {TARGET_BYTES / 1e9} GB |")


if __name__ == "__main__":
    main()
