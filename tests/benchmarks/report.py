"""From the benchmark's JSON file to its tables and plot, and into a page of the docs."""

import sys

from tests.benchmarks import pages, plot, results, tables
from tests.benchmarks.parts import SETTINGS

# The most that a loss may differ from DDP's in any step, as a share of it, by whether it is bf16.
LOSS_TOLERANCE = {False: 1e-4, True: 1e-3}
PICTURE = "_static/performance.png"


def publish(path, page=None):
    figures = results.load(path)
    if not figures:
        sys.exit(f"{path} holds no figures yet. Run a part of the benchmark first.")
    text = tables.markdown(figures)
    print(text)
    if wrong := disagreements(figures):
        sys.exit("\n".join(["\nThese figures don't count:", *wrong]))
    path.with_suffix(".md").write_text(text + "\n")
    if picture := plot.draw(figures):
        picture.savefig(path.with_suffix(".png"), dpi=150, metadata={"Software": None})
    print(f"\nThe figures, the tables and the plot are in {path.parent}.")
    if page:
        fill(page, text, path.with_suffix(".png").read_bytes() if picture else None)


def disagreements(figures):
    return [
        f"{part}: the loss of {system} is {run['loss_gap']:.1e} away from DDP's, relatively."
        for part, setting in SETTINGS.items()
        for system, run in figures.get(part, {}).items()
        # Written so that NaN fails.
        if system != "alone" and not run["loss_gap"] <= LOSS_TOLERANCE[setting.bf16]
    ]


def fill(page, text, picture):
    if picture:
        text = f"![The step time and the peak memory of each system]({PICTURE})\n\n{text}"
    pages.fill(page, "benchmark", text)
    if picture:
        (page.parent / PICTURE).parent.mkdir(exist_ok=True)
        (page.parent / PICTURE).write_bytes(picture)
