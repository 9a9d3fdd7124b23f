"""The chart of the throughput ratios."""

import matplotlib as mpl
from matplotlib.figure import Figure


def draw(results, path):
    figure = Figure(figsize=(10, 0.34 * len(results) + 1), layout="constrained")
    axes = figure.subplots()
    for place, result in enumerate(results):
        colour = "#1b6ca8" if result.median >= 1 else "#c0571b"
        axes.barh(place, result.median - 1, left=1, height=0.6, color=colour)
        axes.plot([result.ratios[0], result.ratios[-1]], [place, place], color="black", lw=1)
        axes.text(max(1, result.ratios[-1]) * 1.08, place, f"{result.median:.2f}", va="center")
    axes.set_yticks(
        range(len(results)), [f"{r.title} | {r.peer}".replace("`", "") for r in results]
    )
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.12, y=0.01)
    axes.invert_yaxis()
    axes.axvline(1, color="grey", lw=1)
    axes.set_xlabel("aioflow's throughput over the peer's: median and range")
    axes.spines[["top", "right"]].set_visible(False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "aioflow"}):
        figure.savefig(path, metadata={"Date": None})
