"""What a warm step costs a rank beyond the bare model, in counts that don't depend on the machine.

python -m tests.benchmarks.counts
python -m tests.benchmarks.counts --narrow --systems stage3 --breakdown
"""

import argparse
import os
import sys
from collections import Counter

import torch

import distopt
from tests.benchmarks import counters, llama
from tests.benchmarks.llama import BARE, LABELS, PEERS

#: The model's width. Its buckets scale with it, so a narrow one has the same counts, sooner.
WIDTH, NARROW = 256, 64
#: Seven more tensors a layer, too small to need another bucket.
BIASES = {"attention_bias": True, "mlp_bias": True}
BUCKET_MB = 2.5
RANKS = 2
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
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "vocab_size": 4 * width}
    return {"num_hidden_layers": 24, "num_attention_heads": 4, **sizes}


def count_step(system: str, shape: dict, everything: bool = True) -> dict:
    """Each counter gets a step of its own, so that none counts another's work."""
    model = llama.build(shape, torch.device("cpu"))
    sizes = [param.numel() for param in model.parameters()]
    step = llama.wrap(system, model, bucket_mb=BUCKET_MB * (shape["hidden_size"] / WIDTH) ** 2)
    tokens = torch.arange(TOKENS)[None] + distopt.rank()
    operators, calls, handshakes = counters.Operators(tokens), Counter(), Counter()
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


def count_extra(systems: list[str], shape: dict, everything: bool = True) -> dict:
    bare = count_step(BARE, shape, everything)
    extra = {system: count_step(system, shape, everything) for system in systems}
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
    figures = count_extra(systems, shape)
    if ours := [system for system in systems if system in PEERS]:
        for system, biased in count_extra(ours, shape | BIASES, everything=False).items():
            figures[system]["biased"] = {k: biased[k] for k in ("tensors", "buckets", "kernels")}
    return figures


def measure(systems: list[str] = SYSTEMS, width: int = WIDTH) -> dict:
    """Rank 0's counts for each system. Those in ``TITLES`` are by operator or by function."""
    return distopt.launch(on_rank, systems, shape_of(width), world_size=RANKS, device="cpu")[0]


def total(counts: dict, kind: str) -> float:
    return sum(counts[kind].values())


def kernels_a_tensor(counts: dict) -> float:
    """How many kernels one more parameter adds, in the same buckets."""
    biased = counts["biased"]
    added = total(biased, "kernels") - total(counts, "kernels")
    return added / (biased["tensors"] - counts["tensors"])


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
    options = parser.parse_args(arguments)
    figures = measure(options.systems, options.width)
    for title, *cells in [["", *(LABELS[system] for system in figures)], *rows(figures)]:
        print(f"{title:<28}", *(f"{cell:>21}" for cell in cells))
    if options.breakdown:
        print(breakdown(figures, options.breakdown))


if __name__ == "__main__":
    main(sys.argv[1:])
