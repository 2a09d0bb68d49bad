"""The charts of the README and of docs/benchmarks.md."""

from typing import Any

from benchmarks.tables import DOCS

OURS, PEERS = "#1f77b4", "#b0b0b0"


def peak_memory(peaks: dict[str, float]) -> None:
    axes = _axes(height=2.4)
    bars = axes.barh(list(peaks), list(peaks.values()), color=[OURS if "Swap" in name else PEERS for name in peaks])
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.invert_yaxis()
    axes.set(xlabel="peak bytes per parameter", title="201M parameters, fp32, AdamW, on a CPU")
    axes.figure.savefig(DOCS / "peak-memory.png", dpi=120)


def slowdown(curves: dict[str, dict[int, float]]) -> None:
    axes = _axes(height=3.4)
    for name, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker="o", label=name)
    axes.axhline(1, color=PEERS, linestyle="--", label="plain fused AdamW")
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(curve), map(str, curve))
    axes.set(xlabel="tokens per step", ylabel="time of an iteration, relative", title="State on disk, on a CPU")
    axes.figure.legend(frameon=False, loc="outside lower center", ncols=3)
    axes.figure.savefig(DOCS / "slowdown.png", dpi=120)


def _axes(height: float) -> Any:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes
