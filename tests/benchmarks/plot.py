"""One picture of the benchmark: each system's step time and memory, grouped by stage."""

from distopt import viz
from distopt.viz.style import INK
from tests.benchmarks.parts import SETTINGS
from tests.benchmarks.systems import BASELINE, SYSTEMS
from tests.benchmarks.tables import MIB, ratios

OURS, THEIRS = viz.COLORS[0], "#BBBBBB"
GAP = 0.6


def draw(results):
    """Return the figure, or ``None`` if no step time and no memory has been measured."""
    panels = {}
    for part in ("host", "link"):
        if part in results:
            spreads = {name: ratios(figures) for name, figures in results[part].items()}
            title = f"Step time, {SETTINGS[part].title}"
            panels[title] = ({BASELINE: [1, 1, 1], **spreads}, "DDP = 1", "{:.2f}")
    if "memory" in results:
        peaks = {name: [peak["default"] / MIB] * 3 for name, peak in results["memory"].items()}
        panels["Peak memory"] = (peaks, "MiB a rank", "{:.0f}")
    if not panels:
        return None

    places = _places({name for values, _, _ in panels.values() for name in values})
    size = (2.4 + 2.3 * len(panels), 1.2 + 0.27 * max(places.values()))
    fig, _ = viz.figure(1, len(panels), size=size, sharey=True)
    for ax, (title, (values, unit, style)) in zip(fig.axes, panels.items(), strict=True):
        _bars(ax, values, places, style)
        ax.set_title(title, loc="left", fontsize=11, fontweight="bold", color=INK)
        ax.set_xlabel(f"{unit}; less is better", fontsize=9)
    first = fig.axes[0]
    first.set_yticks(list(places.values()), [_label(name) for name in places], fontsize=9)
    for label, name in zip(first.get_yticklabels(), places, strict=True):
        label.set_color(OURS if _is_ours(name) else INK)
    first.invert_yaxis()
    return fig


def _places(names):
    """Each system's height in the picture: by stage, with a gap between stages."""
    stages = {name: -1 if s.stage is None else s.stage for name, s in SYSTEMS.items()}
    ordered = sorted((name for name in SYSTEMS if name in names), key=stages.get)
    return {name: row + GAP * (stages[name] + 1) for row, name in enumerate(ordered)}


def _bars(ax, values, places, style):
    for name, (low, median, high) in values.items():
        ax.barh(places[name], median, 0.8, color=OURS if _is_ours(name) else THEIRS)
        ax.hlines(places[name], low, high, color=INK, linewidth=1)
        ax.annotate(
            style.format(median),
            (high, places[name]),
            (3, 0),
            textcoords="offset points",
            va="center",
            fontsize=8,
            bbox={"facecolor": "white", "linewidth": 0, "pad": 0.5},
        )
    if BASELINE in values:
        ax.axvline(values[BASELINE][1], color=INK, linewidth=0.8, linestyle=":", zorder=1)
    ax.set_xlim(0, 1.18 * max(high for _, _, high in values.values()))
    ax.tick_params(axis="y", length=0)
    ax.grid(visible=False)


def _is_ours(name):
    return SYSTEMS[name].maker == "distopt"


def _label(name):
    label = SYSTEMS[name].label
    return f"distopt {label.removeprefix('our ')}" if _is_ours(name) else label
