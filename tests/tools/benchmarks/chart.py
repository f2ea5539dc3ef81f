"""One image, with a panel of bars for each set of rates."""

from matplotlib.figure import Figure

OURS = "same host", "TCP", "CURVE"
LIMITS = "plain copy", "bare ZeroMQ", "memory", "disk", "disk, one thread"


def draw(panels, path):
    """`panels` has each title's rates, by contender. A release is no peer, and is left out."""
    panels = {
        title: {name: rate for name, rate in rates.items() if not name.startswith("released")}
        for title, rates in panels.items()
    }
    heights = [len(rates) + 2 for rates in panels.values()]
    figure = Figure(figsize=(7, 0.24 * sum(heights)), layout="constrained")
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, rates) in zip(column, panels.items(), strict=True):
        names = sorted(rates, key=rates.get)
        labels, colours = zip(*map(_look, names), strict=True)
        bars = axes.barh(labels, [rates[name] / 1000 for name in names], color=colours)
        axes.bar_label(bars, fmt=lambda value: f"{value:,.{0 if value >= 10 else 1}f}", padding=3)
        axes.set_title(f"{title}: thousands a second", loc="left", fontsize=10, weight="bold")
        axes.margins(x=0.1, y=0.02)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _look(name):
    if name in OURS:
        return f"shardfeed, {name}", "#1f6fb2"
    if name in LIMITS:
        return f"limit: {name}", "#c9ced4"
    return name, "#6b7580"
