"""Unusual but legal loops give one process's result, or raise on every rank.

Each habit is tried alone, and then several are drawn into one loop. The seed is the test's name.
"""

import collections
import contextlib
import copy
import gc
import random
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distopt
from tests import transports
from tests.ranks import Cases
from tests.zero.optimizers import Averaged, Normalised, used
from tests.zero.support import STAGES, adamw, assert_close, batch, both, sgd, state_of

STEPS = 4
PLACES = ("before", "backward", "after")
Habit = collections.namedtuple("Habit", "act place refusal")
HABITS = {}


def habit(place, refusal=None):
    """``place`` is before, in place of or after backward. Only with a ``refusal`` may it raise."""

    def register(act):
        HABITS[act.__name__] = Habit(act, place, refusal)
        return act

    return register


def gathered(side):
    return side.optimizer.gathered() if side.is_zero else contextlib.nullcontext()


def wrap_again(side, optimizer, step):
    side.inner = optimizer
    if side.is_zero:
        stage = side.stage = (side.stage + step) % 4
        optimizer = distopt.ZeroOptimizer(side.model, optimizer, stage=stage)
    elif hasattr(side.model, "seen"):
        # Wrapping gives every rank the buffers of rank 0.
        side.model.seen = side.seen_by_rank_0
    side.optimizer = optimizer


def shared_folder(side):
    names = [side.stack.enter_context(tempfile.TemporaryDirectory())]
    dist.broadcast_object_list(names)
    return names[0]


@habit("before")
def evaluate_other_weights(side, step):
    kept = copy.deepcopy(dict(side.model.state_dict()))
    side.model.load_state_dict({name: value / 2 for name, value in kept.items()})
    with torch.no_grad():
        side.model(batch(step, 0))
    side.model.load_state_dict(kept)


@habit("before")
def clamp_through_data(side, step):
    with gathered(side):
        for param in side.model.parameters():
            param.data.clamp_(-0.5, 0.5)


@habit("before")
def reset_the_state(side, step):
    side.inner.state = collections.defaultdict(dict)


@habit("before")
def halve_the_state(side, step):
    for state in side.optimizer.state.values():
        for key in state.keys() - {"step"}:
            state[key].mul_(0.5)


@habit("before", refusal="is in shards")
def prune_the_state(side, step):
    for state in side.optimizer.state.values():
        for key in sorted(state.keys() - {"step"}):
            state[key].mul_(state[key].abs() > 0.5 * state[key].abs().max())


@habit("before")
def switch_to_eval_and_back(side, step):
    if hasattr(side.optimizer, "eval"):
        side.optimizer.eval()
        side.results.append(copy.deepcopy(dict(side.model.state_dict())))
        side.inner.train()


@habit("before")
def save_and_load(side, step):
    if side.is_zero:
        folder, things = shared_folder(side), {"model": side.model, "optimizer": side.optimizer}
        distopt.save(folder, things)
        distopt.load(folder, things)


@habit("before", refusal="on the same memory")
def tie_through_data(side, step):
    with gathered(side):
        side.model.blocks[0].down.weight.data = side.model.blocks[2].down.weight.data


@habit("before", refusal="is about to step")
def switch_to_a_plain_optimizer(side, step):
    side.optimizer = side.inner = None
    gc.collect()
    side.optimizer = side.inner = sgd(side.model)
    side.optimizer.zero_grad()
    side.optimizer.step()


@habit("before", refusal="can't be used during backward")
def clamp_in_a_hook(side, step):
    def clamp(param):
        param.grad.clamp_(-0.01, 0.01)

    side.model.head.bias.register_post_accumulate_grad_hook(clamp)
    wrap_again(side, side.inner, step)


@habit("before", refusal="sync_buffers")
def count_in_a_buffer(side, step):
    seen = side.mean(lambda rank: batch(step, rank).double().mean() + rank)
    side.model.register_buffer("seen", seen)
    side.seen_by_rank_0 = batch(step, 0).double().mean()


@habit("backward")
def assign_gradients(side, step):
    params = used(side.model)
    for param, grad in zip(params, torch.autograd.grad(side.loss(step), params), strict=True):
        param.grad = grad


@habit("backward", refusal="assigned to p.grad and changed in place")
def clip_assigned_gradients(side, step):
    assign_gradients(side, step)
    nn.utils.clip_grad_norm_(used(side.model), 0.1)


@habit("backward", refusal="GradScaler can't step")
def unscale_assigned_gradients(side, step):
    scaler, params = torch.GradScaler(distopt.device().type), used(side.model)
    grads = torch.autograd.grad(scaler.scale(side.loss(step)), params)
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    scaler.unscale_(side.optimizer)
    scaler.step(side.optimizer)


@habit("backward")
def let_the_wrapper_clip_assigned_gradients(side, step):
    assign_gradients(side, step)
    if side.is_zero:
        side.results.append(side.optimizer.clip_grad_norm_(0.1))
    else:
        side.results.append(nn.utils.clip_grad_norm_(used(side.model), 0.1))


@habit("backward", refusal="create_graph=True")
def penalise_the_gradient(side, step):
    side.loss(step).backward(create_graph=True)
    penalty = sum(param.grad.norm() ** 2 for param in used(side.model))
    side.optimizer.zero_grad()
    (side.loss(step) + penalty).backward()


@habit("backward")
def fill_with_zeros_under_a_grad_scaler(side, step):
    scaler = torch.GradScaler(distopt.device().type)
    scaler.scale(side.loss(step)).backward()
    side.model.unused.bias.grad = torch.zeros_like(side.model.unused.bias)
    scaler.unscale_(side.optimizer)
    scaler.step(side.optimizer)


@habit("backward")
def log_a_gradient_that_has_a_graph(side, step):
    side.loss(step).backward(create_graph=True)
    side.results.append(side.model.head.bias.grad.detach().norm())
    side.optimizer.zero_grad(set_to_none=False)
    side.loss(step).backward()
    side.results.append(side.model.head.bias.grad.norm())


@habit("after", refusal="is gone")
def drop_the_wrapper_with_gradients_pending(side, step):
    side.optimizer = None
    gc.collect()
    wrap_again(side, side.inner, step)


@habit("after", refusal="p.grad only stands for it")
def keep_a_view_of_a_gradient(side, step):
    side.results.append(side.model.head.bias.grad.view(-1))


@habit("after")
def clip(side, step):
    side.results.append(nn.utils.clip_grad_norm_(used(side.model), 0.3))


@habit("after")
def wrap_again_with_gradients_pending(side, step):
    wrap_again(side, side.inner, step)


@habit("after")
def unwrap_with_gradients_pending(side, step):
    if side.is_zero:
        side.optimizer.unwrap()
    wrap_again(side, side.inner, step)


@habit("after")
def wrap_a_new_optimizer(side, step):
    wrap_again(side, adamw(side.model), step)


OPTIMIZERS = [sgd, adamw, lambda m: Averaged(m.parameters()), lambda m: Normalised(used(m))]


def run(side, habits_by_step):
    for step, habits in enumerate(habits_by_step):
        acts = {each: [h.act for h in habits if h.place == each] for each in PLACES}
        backward = acts["backward"][:1] or [lambda side, step: side.loss(step).backward()]
        for act in (*acts["before"], *backward, *acts["after"]):
            act(side, step)
        side.finish_step()
    side.results.append(dict(side.model.state_dict()))
    side.results.append(state_of(side))


def clips_what_it_has_assigned(habits):
    return {assign_gradients, clip} <= {each.act for each in habits}


def outcome_of(habits_by_step, optimizer, **options):
    """Asserts that all ranks equal one process, or that all raise what a habit may."""
    zero, plain = both(optimizer=optimizer, **options)
    # A difference has two more steps to show.
    habits_by_step = [*habits_by_step, [], []]
    with contextlib.ExitStack() as zero.stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using backward.. with create_graph")
        zero.stage, zero.results, plain.results, error = options["stage"], [], [], None
        run(plain, habits_by_step)
        try:
            run(zero, habits_by_step)
        except (RuntimeError, ValueError) as raised:
            refusals = [each.refusal for habits in habits_by_step for each in habits]
            if any(map(clips_what_it_has_assigned, habits_by_step)):
                refusals.append(HABITS["clip_assigned_gradients"].refusal)
            error = next((each for each in refusals if each and each in str(raised)), None)
            if error is None:
                raise
        errors = [None] * distopt.world_size()
        dist.all_gather_object(errors, error)
    assert errors == [error] * len(errors)
    if error is None:
        assert_close(zero.results, plain.results)
    return error


@pytest.mark.slow
@Cases(2)(name=HABITS, stage=STAGES)
def test_one_habit(name, stage):
    optimizer = OPTIMIZERS[2 if "eval" in name else 0]
    error = outcome_of([[], [HABITS[name]]], optimizer, stage=stage)
    is_whole = name in ("prune_the_state", "keep_a_view_of_a_gradient") and stage == 0
    assert error == (None if is_whole else HABITS[name].refusal)


def check_drawn(seed):
    draw = random.Random(f"{seed} of {distopt.world_size()}")
    habits = list(HABITS.values())
    odds = [1 if each.refusal else 6 for each in habits]
    by_step = [draw.choices(habits, odds, k=draw.randint(0, 3)) for _ in range(STEPS)]
    options = {"offload": draw.random() < 0.2, "bucket_mb": 2 ** draw.uniform(-14, -8)}
    with transports.using(draw.choice(transports.NAMES)):
        outcome_of(by_step, draw.choice(OPTIMIZERS), stage=seed % 4, **options)


test_drawn_on_two_ranks = pytest.mark.slow(Cases(2)(seed=range(40))(check_drawn))
test_drawn_on_three_ranks = pytest.mark.slow(Cases(3)(seed=range(12))(check_drawn))
