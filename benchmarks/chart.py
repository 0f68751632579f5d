"""`python -m benchmarks.chart` draws docs/throughput.svg from the last run of `throughput`."""

import json
from statistics import median

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.report import BUILD


def draw() -> None:
    rates = json.loads((BUILD / "results/throughput.json").read_text())
    names = sorted((name for name in rates if "max_lora" not in name), key=lambda name: median(rates[name]))
    middles = [median(rates[name]) for name in names]
    below = [middle - min(rates[name]) for name, middle in zip(names, middles, strict=True)]
    above = [max(rates[name]) - middle for name, middle in zip(names, middles, strict=True)]
    figure = Figure((7.5, 2.8), layout="constrained")
    axes = figure.subplots()
    colours = ["#1f6fb2" if name.startswith("lorahost") else "#a6a6a6" for name in names]
    axes.bar_label(axes.barh(names, middles, xerr=[below, above], color=colours), fmt="%.0f", padding=4)
    axes.set_xlabel("Tokens a second: median, lowest and highest")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(BUILD.parents[1] / "docs/throughput.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw()
