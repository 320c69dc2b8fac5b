"""What the benchmark measures. A part runs on every rank, and yields a system with its figures."""

import functools
import statistics
from dataclasses import dataclass, replace

import torch

import distopt
from distopt.examples import GPT, GPTConfig
from tests.benchmarks import resident
from tests.benchmarks.systems import BASELINE, STAGES, SYSTEMS, Aim
from tests.benchmarks.trainee import Recipe, Trainee
from tests.benchmarks.turns import WARM_UP, take_turns

MODEL = GPTConfig(vocab_size=8192, context=128, width=512, layers=6, heads=8)
# A block has twelve tensors.
SIZES = {
    "narrow": GPTConfig(width=192, layers=17),
    "wide": GPTConfig(width=608, layers=17),
    "shallow": GPTConfig(width=48, layers=17),
    "deep": GPTConfig(width=48, layers=170),
}
TRAFFIC_MODEL = GPTConfig(width=256, layers=4)
TRAFFIC_RANKS = (2, 4, 8)
#: In a lap, a rank sends every parameter but those of its own shard.
LAPS = {0: 2, 1: 2, 2: 2, 3: 3}
MALLOCS = ("default", "lean")


@dataclass(frozen=True)
class Setting:
    title: str
    rounds: int
    transport: str = ""
    over_link: bool = False
    bf16: bool = False


SETTINGS = {
    "host": Setting("one host", 20),
    "gloo": Setting("gloo forced", 15, transport="gloo"),
    "link": Setting("1 Gbit/s", 6, over_link=True),
    "link-bf16": Setting("1 Gbit/s, bf16", 6, over_link=True, bf16=True),
}


def sized(model, options):
    """``--tiny`` checks that the scripts run, on models too small to say anything."""
    if not options.tiny:
        return model
    return replace(
        model, vocab_size=256, width=model.width // 32 * 8, layers=model.layers // 17 + 1
    )


def count(model):
    with torch.device("meta"):
        sizes = [param.numel() for param in GPT(model).parameters()]
    return {"parameters": sum(sizes), "tensors": len(sizes)}


def step_time(setting, options):
    """One maker's systems at a time, each time beside DDP, which always sends fp32."""
    plain = Recipe(BASELINE, sized(MODEL, options), options.rows, malloc=options.malloc)
    recipes = {
        name: replace(plain, system=name, aim=Aim(bf16=setting.bf16), transport=setting.transport)
        for name in options.systems
        if _differs_in(setting, name)
    }
    for maker in ("distopt", "torch", "deepspeed"):
        heat = {name: each for name, each in recipes.items() if SYSTEMS[name].maker == maker}
        if not heat:
            continue
        # A peer's ratio is far from 1, so it needs fewer rounds.
        rounds = options.rounds or setting.rounds // (1 if maker == "distopt" else 2)
        runs = take_turns({None: plain, **heat}, rounds)
        baseline = runs.pop(None)
        for name, run in runs.items():
            pairs = zip(run.losses, baseline.losses, strict=True)
            gap = torch.tensor([ours / theirs - 1 for ours, theirs in pairs]).abs().max().item()
            yield name, {"seconds": run.seconds, "ddp_seconds": baseline.seconds, "loss_gap": gap}


def _differs_in(setting, name):
    """Whether a run would say more than the baseline, or another setting, already does."""
    if setting.transport:
        return SYSTEMS[name].maker == "distopt"
    return name != ("alone" if setting.bf16 else BASELINE)


def memory(options):
    for name in options.systems:
        recipe = Recipe(name, sized(MODEL, options), options.rows, Aim(lean=True))
        runs = {each: take_turns({name: replace(recipe, malloc=each)}, 1) for each in MALLOCS}
        yield name, {each: run[name].peak_bytes for each, run in runs.items()}


def scaling(options):
    models = {size: sized(model, options) for size, model in SIZES.items()}
    for name in (name for name in options.systems if name in (BASELINE, *STAGES)):
        recipes = {size: Recipe(name, model, options.rows) for size, model in models.items()}
        runs = take_turns(recipes, options.rounds or 3)
        figures = {
            size: {
                **count(models[size]),
                "seconds": statistics.median(run.seconds),
                "peak_bytes": run.peak_bytes,
                "wrap_seconds": run.wrap_seconds,
            }
            for size, run in runs.items()
        }
        yield name, figures


def traffic(options):
    """Rank 0's bytes a step: by the library's count, and by the kernel's with gloo forced."""
    model, ranks = sized(TRAFFIC_MODEL, options), distopt.world_size()
    lap = 4 * count(model)["parameters"] * (ranks - 1) / ranks
    for name in (name for name in options.systems if name in STAGES):
        counted, _ = _sent(Recipe(name, model))
        _, written = _sent(Recipe(name, model, transport="gloo"))
        formula = LAPS[SYSTEMS[name].stage] * lap
        yield name, {str(ranks): {"formula": formula, "counted": counted, "written": written}}


def _sent(recipe):
    trainee = Trainee(recipe)
    for _ in range(WARM_UP):
        trainee.step()
    counted, written = trainee.loop.optimizer.traffic().total, resident.written()
    trainee.step()
    return trainee.loop.optimizer.traffic().total - counted, resident.written() - written


PARTS = {
    **{name: functools.partial(step_time, setting) for name, setting in SETTINGS.items()},
    "memory": memory,
    "scaling": scaling,
    "traffic": traffic,
}
