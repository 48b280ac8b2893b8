"""Draw each case's speed over the best peer: `python -m bench.plot PICTURE FIGURES.json...`."""

import argparse
import io
import json
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

from bench.compare import best_peer


def draw(tables: list[dict]) -> Figure:
    by_suite: dict[str, list[dict]] = {}
    for table in tables:
        by_suite.setdefault(table["suite"], []).append(table)
    figure = Figure(figsize=(11, 3.6 * len(by_suite)), layout="constrained")
    for axes, (suite, own) in zip(figure.subplots(len(by_suite), squeeze=False)[:, 0], by_suite.items(), strict=True):
        for table, marker in zip(own, "osD^vP", strict=False):
            ours = list(table["summary"])
            speeds = [best_peer(case, ours) / case["seconds"][ours[0]] for case in table["cases"]]
            axes.plot([case["name"] for case in table["cases"]], speeds, marker, markersize=4, label=table["dtype"])
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}x")
        axes.set(title=suite, ylabel="speed over the best peer")
        axes.tick_params("x", rotation=90, labelsize=8)
        axes.grid(alpha=0.25)
        axes.legend(ncols=6, fontsize=8)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.plot", description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("figures", type=Path, nargs="+")
    arguments = parser.parse_args()
    tables = [table for path in arguments.figures for table in json.loads(path.read_text())["tables"]]
    draw(tables).savefig(drawn := io.BytesIO(), format="png")
    Image.open(drawn).convert("RGB").quantize(32, Image.Quantize.FASTOCTREE).save(arguments.picture, optimize=True)
