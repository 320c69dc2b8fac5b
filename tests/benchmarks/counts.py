"""What a warm step costs a rank beyond the bare model, in counts that don't depend on the machine.

python -m tests.benchmarks.counts
python -m tests.benchmarks.counts --narrow --systems stage3 --breakdown
    python -m tests.benchmarks.counts --page docs/performance.md
"""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path

import torch

import distopt
from tests.benchmarks import counters, llama, pages
from tests.benchmarks.llama import BARE, LABELS, PEERS

#: The model's width. Its buckets scale with it, so a narrow one has the same counts, sooner.
WIDTH, NARROW = 256, 64
#: A short model is counted without and with these, which are seven more tensors a layer.
BIASES = {"attention_bias": True, "mlp_bias": True}
SHORT_LAYERS = 3
BUCKET_MB = 2.5
RANKS = 2
# The first steps also compare the ranks' weights.
WARM_UP = 2
TOKENS = 8
SYSTEMS = [name for name in LABELS if name != BARE]
TITLES = {
    "kernels": "kernels",
    "bytes": "bytes moved a parameter",
    "calls": "Python calls",
    "handshakes": "handshakes",
    "waits": "waits for the device",
}


def shape_of(width: int) -> dict:
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "vocab_size": 2 * width}
    return {"num_hidden_layers": 24, "num_attention_heads": 4, **sizes}


def count_step(system: str, shape: dict, bucket_mb: float, everything: bool) -> dict:
    """Each counter gets a step of its own, so that none counts another's work."""
    model = llama.build(shape, torch.device("cpu"))
    sizes = [param.numel() for param in model.parameters()]
    step = llama.wrap(system, model, bucket_mb=bucket_mb)
    tokens = torch.arange(TOKENS)[None] + distopt.rank()
    operators, calls, handshakes = counters.Operators(tokens), Counter(), Counter()
    for _ in range(WARM_UP):
        step(tokens)
    if everything:
        with operators:
            step(tokens)
        with counters.python_calls() as calls:
            step(tokens)
        with counters.handshakes() as handshakes:
            step(tokens)
    else:
        step(tokens)
    with operators.counting():
        step(tokens)
    return {
        "parameters": sum(sizes),
        "tensors": len(sizes),
        "buckets": sum(n for op, n in operators.collectives.items() if "reduce_scatter" in op),
        "kernels": operators.kernels,
        "bytes": {op: size / sum(sizes) for op, size in operators.bytes.items()},
        "waits": operators.waits,
        "calls": calls,
        "handshakes": handshakes,
    }


def count_extra(systems: list[str], shape: dict, bucket_mb: float, everything: bool) -> dict:
    bare = count_step(BARE, shape, bucket_mb, everything)
    extra = {system: count_step(system, shape, bucket_mb, everything) for system in systems}
    for counts in extra.values():
        for kind in TITLES:
            counts[kind] = Counter(counts[kind])
            counts[kind].subtract(bare[kind])
            counts[kind] = {name: n for name, n in counts[kind].items() if n}
    return extra


def on_rank(systems: list[str], shape: dict) -> dict:
    os.environ["DISTOPT_TRANSPORT"] = "native"
    os.environ["KINETO_LOG_LEVEL"] = "6"  # or the profiler announces each start and stop
    # No counter sees into a compiled loop. Without numba, its work is done by operators.
    sys.modules["numba"] = None
    bucket_mb = BUCKET_MB * (shape["hidden_size"] / WIDTH) ** 2
    figures = count_extra(systems, shape, bucket_mb, everything=True)
    ours = [system for system in systems if system in PEERS]
    short = shape | {"num_hidden_layers": SHORT_LAYERS}
    for name, variant in {"short": short, "biased": short | BIASES}.items():
        # A bucket has room for the whole model, so the biases need no further one.
        extra = count_extra(ours, variant, 2 * SHORT_LAYERS * bucket_mb, everything=False)
        for system, counts in extra.items():
            figures[system][name] = {key: counts[key] for key in ("tensors", "buckets", "kernels")}
    return figures


def measure(systems: list[str] = SYSTEMS, width: int = WIDTH) -> dict:
    """Rank 0's counts for each system. Those in ``TITLES`` are by operator or by function."""
    return distopt.launch(on_rank, systems, shape_of(width), world_size=RANKS, device="cpu")[0]


def total(counts: dict, kind: str) -> float:
    return sum(counts[kind].values())


def kernels_a_tensor(counts: dict) -> float:
    """How many kernels one more parameter adds, in the same buckets."""
    short, biased = counts["short"], counts["biased"]
    added = total(biased, "kernels") - total(short, "kernels")
    return added / (biased["tensors"] - short["tensors"])


def rows(figures: dict) -> list[list[str]]:
    def cell(system, kind):
        number = total(figures[system], kind)
        text = f"{number:.1f}" if kind == "bytes" else f"{number:,}"
        if kind in ("kernels", "calls") and PEERS.get(system) in figures:
            text += f" ({number / total(figures[PEERS[system]], kind):.2f})"
        return text

    growth = [f"{kernels_a_tensor(c):.2f}" if "biased" in c else "" for c in figures.values()]
    return [
        ["reduce-scatters", *(str(counts["buckets"]) for counts in figures.values())],
        *([title, *(cell(system, kind) for system in figures)] for kind, title in TITLES.items()),
        ["kernels for one more tensor", *growth],
    ]


def markdown(figures: dict) -> str:
    first = next(iter(figures.values()))
    caption = (
        f"torch {torch.__version__}. {first['parameters'] / 1e6:.3g}M parameters in "
        f"{first['tensors']} tensors, on {RANKS} ranks. In brackets, FSDP2's count is 1."
    )
    return pages.table(caption, [LABELS[system] for system in figures], rows(figures))


def breakdown(figures: dict, lines: int) -> str:
    text = []
    for system, counts in figures.items():
        for kind, title in TITLES.items():
            largest = sorted(counts[kind].items(), key=lambda item: -abs(item[1]))[:lines]
            text += [f"\n{LABELS[system]}: {title}"] if largest else []
            text += [f"{round(number, 2):>10,}  {name}" for name, number in largest]
    return "\n".join(text)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks.counts",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    add("--breakdown", nargs="?", type=int, const=25, metavar="LINES", help="by op and function")
    add("--narrow", action="store_const", const=NARROW, default=WIDTH, dest="width", help="quicker")
    add("--page", type=Path, metavar="FILE", help="put the table into this page")
    options = parser.parse_args(arguments)
    figures = measure(options.systems, options.width)
    for title, *cells in [["", *(LABELS[system] for system in figures)], *rows(figures)]:
        print(f"{title:<28}", *(f"{cell:>21}" for cell in cells))
    if options.breakdown:
        print(breakdown(figures, options.breakdown))
    if options.page:
        pages.fill(options.page, "counts", markdown(figures))


if __name__ == "__main__":
    main(sys.argv[1:])
