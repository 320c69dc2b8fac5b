"""What 8-bit state, 24-bit masters and bf16 gradients save, and what they cost.

    python -m tests.benchmarks.low_bit [steps] [memory] [accumulation] [pretraining] [finetuning]

Each part prints a table. "steps" also times torchao and bitsandbytes, if they are installed.
"finetuning" needs transformers, and downloads a model.
"""

import argparse
import copy
import importlib
import importlib.util
import statistics

import torch
from torch import nn

import distopt
from distopt.examples import GPT, TextData, help_text
from tests.benchmarks import fused_steps, resident
from tests.benchmarks.pages import table

BF16 = torch.bfloat16
#: The bits of the state, and the options of the wrapper.
FORMATS = {
    "fp32 masters, state and gradients": (32, {"dtype": BF16}),
    "bf16 gradients": (32, {"dtype": BF16, "grad_dtype": BF16}),
    "all three": (8, {"dtype": BF16, "grad_dtype": BF16, "master_bits": 24}),
}
PEERS = {"torchao": "torchao.optim", "bitsandbytes": "bitsandbytes.optim"}
SEEDS = range(3)
PRETRAINED = "distilbert/distilgpt2"


def wrap(model, name, lr=1e-3, **more):
    bits, options = FORMATS[name]
    optimizer = distopt.AdamW(model.parameters(), lr, fused=True, state_bits=bits)
    return distopt.ZeroOptimizer(model, optimizer, **options, **more)


def steps(arguments):
    device, lengths = distopt.device(), [arguments.elements // 1024 * 256] * 4

    def plain(kind, **options):
        return fused_steps.Contender(kind(fused_steps.parameters(lengths, device), **options).step)

    def under_zero(name):
        model = nn.ParameterList(torch.randn(n, device=device) for n in lengths)
        optimizer = wrap(model, name)
        torch.autograd.backward(list(model), [torch.randn_like(param) for param in model])
        return fused_steps.Contender(optimizer.step)

    contenders = {
        "fused, 32 bits": plain(distopt.AdamW, fused=True),
        "fused, 8 bits": plain(distopt.AdamW, fused=True, state_bits=8),
        "foreach, 8 bits": plain(distopt.AdamW, state_bits=8),
        **{f"under ZeroOptimizer: {name}": under_zero(name) for name in FORMATS},
    }
    for name, module in PEERS.items():
        if importlib.util.find_spec(name):
            contenders[f"{name}, 8 bits"] = plain(importlib.import_module(module).AdamW8bit)
    times = fused_steps.time_in_turns(contenders, device, arguments.rounds)
    rows = []
    for name, seconds in times.items():
        ratios = [mine / ours for mine, ours in zip(seconds, times["fused, 8 bits"], strict=True)]
        spread = "{1:.2f} ({0:.2f} to {2:.2f})".format(*statistics.quantiles(ratios))
        rows.append([name, f"{1e3 * statistics.median(seconds):.1f}", spread])
    where = f"{torch.get_num_threads()} threads" if device.type == "cpu" else "a GPU"
    caption = f"AdamW's step on {sum(lengths):,} elements, on {where}:"
    return table(caption, ["ms", "fused in 8 bits = 1"], rows)


def bytes_of(name, layers):
    """Held after a step, and at the peak of the next ones. A rank's own process."""
    device = distopt.device()
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(layers)))
    optimizer = wrap(model, name, bucket_mb=4, init=lambda module: module.reset_parameters())
    for step in range(3):
        model(torch.ones(1, 1024, dtype=BF16, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            resident.reset_peak() if device.type == "cpu" else torch.cuda.reset_peak_memory_stats()
    memory = optimizer.memory()
    peak = resident.peak() if device.type == "cpu" else torch.cuda.max_memory_allocated()
    return memory.total - memory.buffers, peak


def memory(arguments):
    """From two sizes of model, so that torch's own memory and the buckets in flight drop out."""
    sizes, rows = (arguments.layers, 2 * arguments.layers), []
    count = arguments.layers * 1024**2
    for name, (bits, options) in FORMATS.items():
        small, large = (distopt.launch(bytes_of, name, n, world_size=1)[0] for n in sizes)
        estimate = distopt.estimate_memory(
            nn.Linear(1024, 1024, bias=False), world_size=1, stage=1, state_bits=bits, **options
        )
        found = [(more - less) / count for less, more in zip(small, large, strict=True)]
        each = [(estimate.total - estimate.buffers) / 1024**2, *found]
        rows.append([name, *(f"{number:.2f}" for number in each)])
    titles = ["`estimate_memory`", "`memory()`", "the process's peak"]
    return table("Bytes a parameter on one rank, with bf16 weights:", titles, rows)


def accumulation(arguments):
    """SGD with a rate of 1 shows the gradient that the wrapper has kept."""
    torch.manual_seed(0)
    start, data, rows = GPT().to(distopt.device(), BF16), TextData(), []
    for count in (1, 4, 16, 64, 256):
        found = []
        for dtype in (None, BF16):
            model = copy.deepcopy(start)
            optimizer = distopt.SGD(model.parameters(), lr=1.0)
            optimizer = distopt.ZeroOptimizer(model, optimizer, grad_dtype=dtype)
            for step in range(count):
                (model(*data.batch(step, 4)) / count).backward()
            optimizer.step()
            masters = optimizer.state_dict()["masters"].values()
            pairs = zip(start.parameters(), masters, strict=True)
            found.append(torch.cat([(w.detach().cpu() - m).flatten() for w, m in pairs]))
        rows.append([count, f"{(found[1] - found[0]).norm() / found[0].norm():.2%}"])
    return table("The gradient's error, by the number of micro-batches:", ["error"], rows)


def held_out_loss(build, loss_of, batches, name, seed, lr, count):
    """``batches(seed)`` gives a function from a step to its batch, and the held-out batch."""
    torch.manual_seed(seed)
    model, (batch, held_out) = build().to(distopt.device()).train(), batches(seed)
    if name == "fp32":
        optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    else:
        optimizer = wrap(model, name, lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.05 * count), 1 - step / count)
    )
    for step in range(count):
        loss_of(model, batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model = model if name == "fp32" else optimizer.unwrap()
    with torch.no_grad():
        return loss_of(model.eval(), held_out).item()


def quality(caption, names, *run):
    rows = []
    for name in names:
        losses = [held_out_loss(*run[:3], name, seed, *run[3:]) for seed in SEEDS]
        rows.append([name, *(f"{loss:.4f}" for loss in (*losses, statistics.mean(losses)))])
    return table(caption, [*(f"seed {seed}" for seed in SEEDS), "mean"], rows)


def split_text():
    """Every tenth paragraph is held out."""
    paragraphs = help_text().split("\n\n")
    kept = [each for number, each in enumerate(paragraphs) if number % 10]
    return "\n\n".join(kept), "\n\n".join(paragraphs[::10])


def pretraining(arguments):
    text, held_out = split_text()

    def batches(seed):
        data = TextData(text, seed=seed)
        return lambda step: data.batch(step, 32), TextData(held_out).batch(0, 1024)

    count = arguments.steps or 1000
    caption = f"The small GPT's held-out loss after {count:,} steps:"
    names = ["fp32", "fp32 masters, state and gradients", "all three"]
    return quality(caption, names, GPT, lambda model, batch: model(*batch), batches, 3e-3, count)


def finetuning(arguments):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    texts = (torch.tensor(tokenizer(text, verbose=False).input_ids) for text in split_text())
    rows, held_out = (each.to(distopt.device()).unfold(0, 32, 32) for each in texts)

    def build():
        return transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)

    def batches(seed):
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
        return lambda step: rows[order[2 * step : 2 * step + 2]], held_out[:64]

    def loss_of(model, batch):
        return model(batch, labels=batch).loss

    count = arguments.steps or 100
    caption = f"The held-out loss of {PRETRAINED} after {count} steps:"
    return quality(caption, ["fp32", "all three"], build, loss_of, batches, 5e-5, count)


PARTS = {part.__name__: part for part in (steps, memory, accumulation, pretraining, finetuning)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--elements", type=int, default=25_000_000, help="that a step takes")
    parser.add_argument("--layers", type=int, default=100, help="of a million parameters each")
    parser.add_argument("--steps", type=int, help="of each training run")
    arguments = parser.parse_args()
    for name in arguments.parts:
        print(PARTS[name](arguments), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
