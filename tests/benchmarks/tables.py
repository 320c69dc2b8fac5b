"""The benchmark's figures as Markdown, with each target marked met or missed."""

import statistics

from tests.benchmarks.parts import MALLOCS, SETTINGS
from tests.benchmarks.systems import STAGES, SYSTEMS

GROWTH = 10
WRAP_SECONDS = 1.0
TRAFFIC_TOLERANCE = 0.02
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
        text = f"{median:.2f} ({low:.2f} to {high:.2f})"
        target = SETTINGS[setting].targets.get(system)
        return text if target is None else f"{text}; {target:.2f} {_verdict(median <= target)}"

    def baseline(column):
        steps = [step for figures in column.values() for step in figures["ddp_seconds"]]
        return f"{statistics.median(steps) * 1e3:.0f} ms"

    rows = [["DDP's step, in fp32", *map(baseline, columns.values())]]
    for name, system in SYSTEMS.items():
        if any(name in column for column in columns.values()):
            rows.append([system.label, *(cell(setting, name) for setting in columns)])
    return _table(
        "**Step time**, where DDP's is 1: the median, its quartiles, and our target.",
        [SETTINGS[name].title for name in columns],
        rows,
    )


def memory(results):
    peaks = results.get("memory", {})

    def cell(name, malloc):
        text, stage = f"{peaks[name][malloc] / MIB:.0f}", SYSTEMS[name].stage
        peers = [n for n, s in SYSTEMS.items() if s.stage == stage and s.maker != "distopt"]
        if name not in STAGES[1:] or not peaks.keys() & peers:
            return text
        if any(peaks[name][malloc] >= peaks[peer][malloc] for peer in peers if peer in peaks):
            return f"{text}; {_verdict(False)}"
        return f"{text}; {_verdict(True) if peaks.keys() >= set(peers) else 'not all peers ran'}"

    rows = [
        [system.label, system.stage, *(cell(name, malloc) for malloc in MALLOCS)]
        for name, system in SYSTEMS.items()
        if name in peaks
    ]
    return _table(
        "**Peak memory** of a rank, in MiB. The target is less than every peer at the same stage.",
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
                growth = run[large][measure] / run[small][measure]
                cells.append((f"{growth:.1f}", growth <= GROWTH))
        wrap = run["deep"]["wrap_seconds"]
        cells.append((f"{wrap:.2f} s", wrap < WRAP_SECONDS))
        return [f"{text}; {_verdict(met)}" if name in STAGES else text for text, met in cells]

    sizes = next(iter(runs.values()))
    narrow, wide = (sizes[size]["parameters"] / 1e6 for size in ("narrow", "wide"))
    shallow, deep = (sizes[size]["tensors"] for size in ("shallow", "deep"))
    return _table(
        f"**Growth** from {narrow:.3g}M to {wide:.3g}M parameters, and from {shallow:,} to "
        f"{deep:,} small tensors. The targets are at most {GROWTH} times, and under "
        f"{WRAP_SECONDS:g} s to wrap.",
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
        shares = [sent[source] / sent["formula"] for source in ("counted", "written")]
        met = all(abs(share - 1) <= TRAFFIC_TOLERANCE for share in shares)
        return f"{shares[0]:.3f}, {shares[1]:.3f}; {_verdict(met)}"

    return _table(
        "**Traffic** of a rank in a step, where the formula is 1: by `traffic()`, and by the "
        f"kernel's count with gloo forced. The target is within {TRAFFIC_TOLERANCE:.0%}.",
        [f"{ranks} ranks" for ranks in worlds],
        [
            [SYSTEMS[name].label, *(cell(runs[name].get(ranks)) for ranks in worlds)]
            for name in STAGES
            if name in runs
        ],
    )


def _verdict(met):
    return "met" if met else "**missed**"


def _table(caption, titles, rows):
    if not rows:
        return ""
    lines = [["", *titles], ["---"] * (1 + len(titles)), *rows]
    cells = [["" if cell is None else str(cell) for cell in line] for line in lines]
    return caption + "\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in cells)
