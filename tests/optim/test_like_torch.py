"""Ours stand in for torch's: signatures, state dicts, closures, schedulers and GradScaler."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn

import distopt
from tests.optim.support import (
    CASES,
    PATHS,
    assert_matches,
    assert_near,
    build,
    each_optimizer,
    every_path,
    gradient_for,
    no_fallback,
    random,
    references,
    step_both,
)

pytestmark = [no_fallback, pytest.mark.slow]

TORCH_PATHS = [{"foreach": False}, {"foreach": True}, {"fused": True}]


def steps(optimizer, params, expected, count=2):
    for _ in range(count):
        for param in params:
            param.grad = gradient_for(param)
        step_both(optimizer, params, expected)


def saved(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD"])
def test_signatures_and_groups_are_torchs(name):
    ours, theirs = getattr(distopt, name), getattr(torch.optim, name)
    found, expected = (
        [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (ours, theirs)
    )
    assert found == [*expected, ("state_bits", inspect.Parameter.KEYWORD_ONLY, 32)]
    named = [("weight", random(2))]
    assert ours(named).state_dict() == theirs(named).state_dict()


@every_path
@pytest.mark.parametrize("torch_path", TORCH_PATHS, ids=str)
@pytest.mark.parametrize("case", ["adam-all", "adamw", "sgd-dampened"])
def test_a_run_goes_from_torch_to_ours_and_back(case, torch_path, path):
    name, options = CASES[case]
    params = [random(5, 3), random()]
    expected = references(case, params)
    theirs = getattr(torch.optim, name)(params, **options, **torch_path)
    steps(theirs, params, expected)

    ours = getattr(distopt, name)(params, **PATHS[path])
    ours.load_state_dict(saved(theirs))
    group = ours.param_groups[0]
    assert {key: group[key] for key in ("foreach", "fused") if group[key] is not None} == PATHS[
        path
    ]
    steps(ours, params, expected)
    assert_matches(ours, params, expected)

    theirs = getattr(torch.optim, name)(params)
    state = saved(ours)
    state["param_groups"][0].update({"foreach": None, "fused": None, **torch_path})
    theirs.load_state_dict(state)
    steps(theirs, params, expected)
    for param, reference in zip(params, expected, strict=True):
        assert_near(param, reference.weight)


@every_path
@pytest.mark.parametrize("step", [2, torch.tensor(2.0, dtype=torch.float64)], ids=["int", "double"])
def test_old_and_capturable_state_dicts_load(step, path):
    params = [random(4)]
    expected = references("adam", params)
    theirs = torch.optim.Adam(params, lr=0.1)
    steps(theirs, params, expected)
    state = saved(theirs)
    state["state"][0]["step"] = step
    (group,) = state["param_groups"]
    for key in ("amsgrad", "maximize", "decoupled_weight_decay", "fused", "foreach"):
        del group[key]
    group["capturable"] = torch.is_tensor(step)
    ours = build("adam", path, params)
    ours.load_state_dict(state)
    steps(ours, params, expected)
    assert_matches(ours, params, expected)


@every_path
def test_a_step_count_set_back_to_zero_keeps_the_moments(path):
    params = [random(4)]
    optimizer, expected = build("adam", path, params), references("adam", params)
    steps(optimizer, params, expected)
    optimizer.state[params[0]]["step"] = expected[0].steps = 0
    steps(optimizer, params, expected)
    assert_matches(optimizer, params, expected)


def test_adamw_decouples_whatever_it_loads():
    params = [random(2)]
    optimizer = distopt.AdamW(params)
    optimizer.load_state_dict(torch.optim.Adam(params).state_dict())
    assert optimizer.param_groups[0]["decoupled_weight_decay"]


def test_loaded_state_takes_the_weights_layout_so_that_it_stays_fused():
    plain = [random(2, 3, 4, 5)]
    expected, first = references("lamb", plain), build("lamb", "foreach", plain)
    steps(first, plain, expected)
    params = [plain[0].contiguous(memory_format=torch.channels_last)]
    second = build("lamb", "fused", params)
    second.load_state_dict(saved(first))
    assert second.state[params[0]]["exp_avg"].stride() == params[0].stride()
    steps(second, params, expected)
    assert_matches(second, params, expected)


@every_path
@each_optimizer
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_optimizer_carries_on(clone, case, path):
    params = [random(6)]
    optimizer, expected = build(case, path, params), references(case, params)
    steps(optimizer, params, expected)
    optimizer, params = clone((optimizer, params))
    steps(optimizer, params, expected)
    assert_matches(optimizer, params, expected)


@every_path
@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD"])
def test_closures_hooks_groups_and_a_scheduler_that_moves_the_momentum(name, path, device):
    def train(package, **path):
        torch.manual_seed(0)
        model, inputs = nn.Linear(4, 3).to(device), random(8, 4)
        optimizer = getattr(package, name)([model.weight], weight_decay=0.1, **path)
        optimizer.add_param_group({"params": [model.bias], "weight_decay": 0})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.05], total_steps=8)
        log = []
        optimizer.register_step_post_hook(lambda *_: log.append(model.bias.detach().clone()))

        def closure():
            optimizer.zero_grad()
            loss = model(inputs).square().mean()
            loss.backward()
            return loss.detach()

        for _ in range(6):
            with torch.no_grad():
                log.append(optimizer.step(closure))
            scheduler.step()
        return log, model.weight

    torch.testing.assert_close(train(distopt, **PATHS[path]), train(torch.optim, foreach=False))


@every_path
@pytest.mark.parametrize("case", ["adamw-tensor-lr", "sgd-tensor-lr"])
def test_a_scheduler_changes_a_tensor_rate_in_place(case, path):
    params = [random(6)]
    optimizer, expected = build(case, path, params), references(case, params)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(3):
        expected[0].options = {**expected[0].options, "lr": 0.125 * 0.5**step}
        steps(optimizer, params, expected, 1)
        scheduler.step()
    assert_matches(optimizer, params, expected)


@every_path
@pytest.mark.parametrize("case", ["adam-all", "sgd-dampened", "lamb"])
def test_after_grad_scaler_skips_the_first_step_the_next_is_a_true_first_step(case, path, device):
    param = nn.Parameter(random(40))
    optimizer, expected = build(case, path, [param]), references(case, [param])
    scaler = torch.amp.GradScaler(device.type, init_scale=1024)
    for overflows in (True, False, False, True, False):
        gradient = gradient_for(param)
        if overflows:
            gradient[3] = torch.inf
        else:
            expected[0].step(gradient)
        optimizer.zero_grad()
        scaler.scale((param * gradient).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert_matches(optimizer, [param], expected)


@every_path
@each_optimizer
def test_autograd_notices_a_step_between_forward_and_backward(case, path):
    param = nn.Parameter(random(4))
    param.grad = gradient_for(param)
    loss = param.square().sum()
    build(case, path, [param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("path", ["loop", "foreach"])
@pytest.mark.parametrize("sparse_at", [(0, 1, 2), (0,), (1, 2)], ids=str)
@pytest.mark.parametrize("options", [{}, {"momentum": 0.8}, {"momentum": 0.8, "nesterov": True}])
def test_sgd_takes_sparse_gradients_in_any_order_with_dense_ones(options, sparse_at, path, device):
    ours, theirs = (nn.Parameter(torch.ones(6, 2, device=device)) for _ in range(2))
    optimizers = (
        distopt.SGD([ours], 0.1, **options, **PATHS[path]),
        torch.optim.SGD([theirs], 0.1, **options),
    )
    for step in range(3):
        rows = torch.tensor([step, 4, 4], device=device)
        for weight, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            sparse = weight is ours and step in sparse_at
            nn.functional.embedding(rows, weight, sparse=sparse).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


@every_path
def test_a_step_inside_a_compiled_function(path):
    params = [random(6)]
    optimizer, expected = build("adamw", path, params), references("adamw", params)
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for _ in range(2):
        params[0].grad = gradient_for(params[0])
        expected[0].step(params[0].grad)
        step()
    assert_matches(optimizer, params, expected)
