"""Draws the speeds in a file from `python -m bench --json` as bars."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path, help="an .svg or .png file")
    arguments = parser.parse_args()
    rows = json.loads(arguments.figures.read_text())["comparisons"]
    models = list(dict.fromkeys(row["model"] for row in rows))
    counts = sorted({row["threads"] for row in rows})

    figure = Figure(figsize=(7, 1 + 0.4 * len(models)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(counts)
    for number, threads in enumerate(counts):
        chosen = [row for row in rows if row["threads"] == threads]
        places = [models.index(row["model"]) - 0.4 + height * (number + 0.5) for row in chosen]
        label = f"{threads} thread{'s' * (threads > 1)}"
        bars = axes.barh(places, [row["speed"] for row in chosen], height, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(models)), models)
    axes.invert_yaxis()
    axes.set_xlabel("nnopt's speed over the faster of onnxruntime and OpenVINO")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nnopt"}):
        figure.savefig(arguments.picture)


if __name__ == "__main__":
    main()
