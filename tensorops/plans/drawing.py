"""Drawing a plan with matplotlib. Loaded by the first plot."""

import os
from collections import defaultdict
from pathlib import Path

import cotengra
import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tensorops.base.errors import InvalidTypeError, InvalidValueError, PlanFileError
from tensorops.base.options import Engine
from tensorops.plans.chart import Chart, Point

_STEPS_NAMED = 5
_LAYOUT_ITERATIONS = 50
_LARGEST_TREE = 500
"""A tree with more operands than this is not drawn, as its layout is slow and the picture unreadable."""


def draw(chart: Chart, file: str | os.PathLike[str] | None) -> Figure:
    panels = 2 if len(chart.network.terms) > 2 else 1
    figure = (pyplot.figure if file is None else Figure)(figsize=(6.5 * panels, 5.5), layout="constrained")
    figure.suptitle(_shortened(chart.title, 70 * panels), fontsize="medium", parse_math=False)
    _draw_roofline(figure.add_subplot(1, panels, 1), chart)
    if panels == 2:
        _draw_tree(figure.add_subplot(1, panels, 2), chart)
    if file is not None:
        _save(figure, file)
    return figure


def _draw_roofline(axes: Axes, chart: Chart) -> None:
    points = [point for point in chart.points if point.flops]
    ridge = chart.flops_per_second / chart.bytes_per_second
    shown = [ridge, *(point.intensity for point in points)]
    corners = np.array([min(shown) / 4, ridge, max(shown) * 4])
    roof = np.minimum(corners * chart.bytes_per_second, chart.flops_per_second) / 1e9
    axes.loglog(corners, roof, color="black", label="the cost model's roofline")
    groups = defaultdict[tuple[str, bool], list[Point]](list)
    for point in points:
        groups[point.engine, point.timed].append(point)
    for (engine, timed), group in groups.items():
        colour = f"C{list(Engine).index(Engine(engine))}"
        axes.scatter(
            [point.intensity for point in group],
            [point.gigaflops for point in group],
            edgecolors=colour,
            facecolors=colour if timed else "none",
            label=f"{engine}, {'timed' if timed else 'estimated'}",
        )
    costliest = sorted(points, key=lambda point: -point.seconds)[:_STEPS_NAMED]
    for rank, point in enumerate(costliest):
        axes.annotate(
            f"{_shortened(point.name, 30)}: {point.seconds * 1e3:.3g} ms",
            (point.intensity, point.gigaflops),
            xytext=(0.98, 0.03 + 0.055 * (len(costliest) - 1 - rank)),
            textcoords="axes fraction",
            horizontalalignment="right",
            fontsize="small",
            arrowprops={"arrowstyle": "-", "color": "0.75", "linewidth": 0.6, "relpos": (0, 0.5)},
            parse_math=False,
        )
    axes.set(title=chart.device, xlabel="flops per byte", ylabel="Gflop/s")
    axes.grid(alpha=0.25)
    axes.legend(loc="upper left", fontsize="small")


def _draw_tree(axes: Axes, chart: Chart) -> None:
    network = chart.network
    axes.set_axis_off()
    if len(network.terms) > _LARGEST_TREE:
        axes.set_title(f"a tree of over {_LARGEST_TREE:,} operands is not drawn")
        return
    symbol = cotengra.get_symbol
    tree = cotengra.ContractionTree.from_path(
        [tuple(map(symbol, term)) for term in network.terms],
        tuple(map(symbol, network.output)),
        {symbol(mode): max(extent, 1) for mode, extent in enumerate(network.extents)},
        path=chart.path,
    )
    tree.plot_ring(ax=axes, iterations=_LAYOUT_ITERATIONS, edge_colormap="viridis_r", node_colormap="plasma_r")
    axes.set(title="operands on the ring; darker is larger or costlier", aspect="equal")


def _save(figure: Figure, file: object) -> None:
    if not isinstance(file, str | os.PathLike):
        raise InvalidTypeError(f"a picture is named by a path, not by {type(file).__name__}")
    try:
        path = Path(file).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, format=path.suffix[1:] or "png")
    except OSError as error:
        raise PlanFileError(f"the picture cannot be written to {file}: {error.strerror}") from error
    except (ValueError, RuntimeError) as error:
        raise InvalidValueError(f"the picture cannot be written to {file}: {error}") from error


def _shortened(text: str, length: int) -> str:
    half = length // 2
    return text if len(text) <= length else f"{text[:half]}…{text[-half:]}"
