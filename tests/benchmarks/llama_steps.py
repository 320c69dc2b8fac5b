"""A Llama's step as rank 0 of 8, on one device: stages 2 and 3 beside the bare model and FSDP2.

    python -m tests.benchmarks.llama_steps 1.2B [--tokens 2048] [--rounds 5]

torch's fake process group plays the other ranks. So this times all that a rank pays except the
wire, and the weights mean nothing. The systems run in turn, and each row is printed at once.
"""

import argparse
import gc
import statistics
import sys
import time
import traceback

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the backend

import distopt
from tests.benchmarks import llama, pages, resident
from tests.benchmarks.llama import BARE, LABELS, PEERS

WARM_UP = 3
#: The device is waited for once a round, so the host runs ahead of it as in training.
STEPS_A_ROUND = 4
MIB = 2**20


def shape(layers, width, inner, heads, key_heads, vocabulary):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
    }


SHAPES = {
    "tiny": shape(2, 32, 64, 2, 1, 64),
    "135M": shape(30, 576, 1536, 9, 3, 49152),
    "1.2B": shape(16, 2048, 8192, 32, 8, 128256),
}


def open_fake_group(ranks):
    dist.init_process_group("fake", rank=0, world_size=ranks, store=dist.HashStore())


def reset_peak(device):
    torch.cuda.reset_peak_memory_stats() if device.type == "cuda" else resident.reset_peak()


def peak(device):
    return torch.cuda.max_memory_allocated() if device.type == "cuda" else resident.own_peak()


def measure(system, options):
    """The seconds of a step in each round, and the peak of bytes in those steps."""
    device, model = distopt.device(), SHAPES[options.model]
    synchronize = torch.get_device_module(device).synchronize
    gc.collect()
    torch.cuda.empty_cache()
    reset_peak(device)
    before = peak(device)
    tokens = torch.randint(model["vocab_size"], (1, options.tokens), device=device)
    step = llama.wrap(system, llama.build(model, device))
    for _ in range(WARM_UP):
        step(tokens)
    synchronize()
    reset_peak(device)
    seconds = []
    for _ in range(options.rounds):
        start = time.perf_counter()
        for _ in range(STEPS_A_ROUND):
            step(tokens)
        synchronize()
        seconds.append((time.perf_counter() - start) / STEPS_A_ROUND)
    return seconds, max(peak(device) - before, 1)


def cells(system, runs):
    def ratios(figure):
        others = BARE, PEERS.get(system)
        return [
            f"{figure(system) / figure(other):.2f}" if other in runs else "" for other in others
        ]

    def median(name):
        return statistics.median(runs[name][0])

    seconds, size = runs[system]
    spread = f"{median(system) * 1e3:.1f} ({min(seconds) * 1e3:.1f} to {max(seconds) * 1e3:.1f})"
    return [spread, *ratios(median), f"{size / MIB:.0f}", *ratios(lambda name: runs[name][1])]


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ranks", type=int, default=8)
    options = parser.parse_args(arguments)
    device = distopt.device()
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    open_fake_group(options.ranks)
    caption = (
        f"A Llama, {options.model}, as rank 0 of {options.ranks}, on {options.tokens} tokens; "
        f"{where}; torch {torch.__version__}."
    )
    ratios = ["bare = 1", "FSDP2 = 1"]
    titles = ["", "ms a step (least to most)", *ratios, "peak MiB", *ratios]
    print(caption, "", pages.row(titles), pages.row(["---"] * len(titles)), sep="\n", flush=True)
    # What torch sets up at first use, such as cuBLAS's workspace, is no system's memory.
    llama.wrap(BARE, llama.build(SHAPES["tiny"], device))(torch.arange(8, device=device)[None])
    runs = {}
    for system, label in LABELS.items():
        try:
            runs[system] = measure(system, options)
            row = cells(system, runs)
        except Exception as error:
            traceback.print_exc()
            row = [f"failed: {type(error).__name__}"]
        print(pages.row([label, *row]), flush=True)
    dist.destroy_process_group()
    return int(len(runs) < len(LABELS))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
