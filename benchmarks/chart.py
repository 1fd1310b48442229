"""Times the whole-stream workloads on one device, and draws the README's chart again.

docs/speed.json keeps the figures of each machine that has been measured, under its `--label`.
"""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from streams import compare
from workloads import WORKLOADS

from aclflow.devices import catalog

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = {"pinned": "#1f6feb", "ordinary arrays": "#9cc3f8"}
INK = "#24292f"


def measure(device, seconds, rounds):
    figures = {}
    for name in WORKLOADS:
        rows = compare(name, device=device, seconds=seconds, rounds=rounds)
        print(*rows, sep="\n", flush=True)
        figures[name] = {row.runner: {"rate": round(row.rate), "ratio": round(row.ratio, 2)} for row in rows}
    return figures


def draw(machines, path):
    matplotlib.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "text.color": INK, "font.size": 9}
    )
    figure = Figure((4.6 * len(machines), 3.4), layout="constrained")
    for axes, (label, figures) in zip(
        figure.subplots(1, len(machines), squeeze=False)[0], machines.items(), strict=True
    ):
        for shift, (runner, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
            rows = [each[runner] for each in figures.values()]
            places = [number + shift for number in range(len(rows))]
            bars = axes.barh(places, [row["ratio"] for row in rows], 0.38, color=colour, label=runner)
            axes.bar_label(
                bars, [f"{row['ratio']:.1f}x, {row['rate']:,} frames/s" for row in rows], padding=3, size=8
            )
        axes.axvline(1, color=INK, linewidth=0.8, linestyle=":")
        axes.set_yticks(range(len(figures)), [name.replace("_", " ") for name in figures])
        axes.set(title=label, xlabel="times OpenCV's rate at 1080p")
        axes.margins(x=0.6)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--label", help="the panel's title; by default the device's description")
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    backend, stored = catalog.resolve(options.device), DOCS / "speed.json"
    machines = json.loads(stored.read_text()) if stored.exists() else {}
    machines[options.label or backend.description] = measure(backend.name, options.seconds, options.rounds)
    stored.write_text(json.dumps(machines, indent=1) + "\n")
    draw(machines, DOCS / "speed.svg")


if __name__ == "__main__":
    main()
