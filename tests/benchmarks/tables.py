"""The benchmark's figures as Markdown."""

import statistics

from tests.benchmarks.pages import table
from tests.benchmarks.parts import MALLOCS, SETTINGS
from tests.benchmarks.systems import STAGES, SYSTEMS

MIB = 2**20


def markdown(results):
    sections = [section(results) for section in (times, memory, scaling, traffic)]
    return "\n\n".join([heading(results), *filter(None, sections)])


def heading(results):
    had = results["conditions"]
    deepspeed = f", DeepSpeed {results['deepspeed']}" if "deepspeed" in results else ""
    return (
        f"{had['hardware']}; torch {had['torch']}{deepspeed}. {had['parameters'] / 1e6:.3g}M "
        f"parameters on {had['ranks']} ranks; threads a rank: {had['threads']}; tokens a rank: "
        f"{had['tokens']}."
    )


def ratios(figures):
    """The quartiles of a system's steps, each divided by DDP's of the same round."""
    pairs = zip(figures["seconds"], figures["ddp_seconds"], strict=True)
    each = [ours / theirs for ours, theirs in pairs]
    return statistics.quantiles(each, method="inclusive") if len(each) > 1 else each * 3


def times(results):
    columns = {name: results[name] for name in SETTINGS if name in results}
    if not columns:
        return ""

    def cell(setting, system):
        if system not in columns[setting]:
            return ""
        low, median, high = ratios(columns[setting][system])
        return f"{median:.2f} ({low:.2f} to {high:.2f})"

    def baseline(column):
        steps = [step for figures in column.values() for step in figures["ddp_seconds"]]
        return f"{statistics.median(steps) * 1e3:.0f} ms"

    rows = [["DDP's step, in fp32", *map(baseline, columns.values())]]
    for name, system in SYSTEMS.items():
        if any(name in column for column in columns.values()):
            rows.append([system.label, *(cell(setting, name) for setting in columns)])
    return table(
        "**Step time**, where DDP's is 1: the median, and its quartiles.",
        [SETTINGS[name].title for name in columns],
        rows,
    )


def memory(results):
    peaks = results.get("memory", {})
    rows = [
        [system.label, system.stage, *(f"{peaks[name][malloc] / MIB:.0f}" for malloc in MALLOCS)]
        for name, system in SYSTEMS.items()
        if name in peaks
    ]
    return table(
        "**Peak memory** of a rank, in MiB.",
        ["stage", *(f"{malloc} malloc" for malloc in MALLOCS)],
        rows,
    )


def scaling(results):
    runs = results.get("scaling", {})
    if not runs:
        return ""

    def row(name):
        run, cells = runs[name], []
        for small, large in (("narrow", "wide"), ("shallow", "deep")):
            for measure in ("seconds", "peak_bytes"):
                cells.append(f"{run[large][measure] / run[small][measure]:.1f}")
        return [*cells, f"{run['deep']['wrap_seconds']:.2f} s"]

    sizes = next(iter(runs.values()))
    narrow, wide = (sizes[size]["parameters"] / 1e6 for size in ("narrow", "wide"))
    shallow, deep = (sizes[size]["tensors"] for size in ("shallow", "deep"))
    return table(
        f"**Growth** from {narrow:.3g}M to {wide:.3g}M parameters, and from {shallow:,} to "
        f"{deep:,} small tensors.",
        [
            *(
                f"more {n}: {what}"
                for n in ("parameters", "tensors")
                for what in ("time", "memory")
            ),
            f"wrapping {deep:,} tensors",
        ],
        [[system.label, *row(name)] for name, system in SYSTEMS.items() if name in runs],
    )


def traffic(results):
    runs = results.get("traffic", {})
    worlds = sorted({ranks for run in runs.values() for ranks in run}, key=int)

    def cell(sent):
        if sent is None:
            return ""
        return ", ".join(f"{sent[by] / sent['formula']:.3f}" for by in ("counted", "written"))

    return table(
        "**Traffic** of a rank in a step, where the formula is 1: by `traffic()`, and by the "
        "kernel's count with gloo forced.",
        [f"{ranks} ranks" for ranks in worlds],
        [
            [SYSTEMS[name].label, *(cell(runs[name].get(ranks)) for ranks in worlds)]
            for name in STAGES
            if name in runs
        ],
    )
