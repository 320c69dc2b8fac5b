"""What guards the fused kernels: the check at first use, and the choice of what they get."""

import functools
import importlib
import types
import warnings
from dataclasses import replace

import pytest
import torch

import distopt
from distopt.optim.kernels import choice, foreach, loop
from distopt.optim.kernels.fused import FusedKernels
from distopt.optim.kernels.layout import columns_of
from distopt.optim.shard import FusedStepArgs
from tests.optim.support import (
    assert_matches,
    build,
    each_optimizer,
    gradient_for,
    no_fallback,
    random,
    references,
    step_both,
)

NAMES = ("adam", "sgd", "lamb_moments", "lamb_apply", "sums_of_squares")


@pytest.fixture
def install(monkeypatch):
    """Puts the for-loop, with some functions replaced, in the place of the fused kernels."""

    def install(load=None, **replaced):
        kernels = types.SimpleNamespace(**{name: getattr(loop, name) for name in NAMES} | replaced)
        fused = FusedKernels(load or (lambda: kernels))
        monkeypatch.setattr(choice, "_fused", lambda device: fused)
        return fused

    return install


def train(case, params):
    optimizer, expected = build(case, "fused", params), references(case, params)
    for _ in range(3):
        for param in params:
            param.grad = torch.empty_like(param).copy_(gradient_for(param))
        step_both(optimizer, params, expected)
    assert_matches(optimizer, params, expected)
    return optimizer


def skips_the_last_element(kernel):
    def wrong(batch, *arguments):
        last = batch.weights[-1][-1].clone()
        kernel(batch, *arguments)
        batch.weights[-1][-1] = last

    return wrong


def with_rule(kernel, **changes):
    return lambda batch, rule: kernel(batch, replace(rule, **changes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("case", "wrong"),
    [
        ("adamw", {"adam": skips_the_last_element(loop.adam)}),
        ("adamw", {"adam": with_rule(loop.adam, weight_decay=0)}),
        ("adamw", {"adam": with_rule(loop.adam, eps=0)}),
        ("adam-all", {"adam": with_rule(loop.adam, amsgrad=False)}),
        ("adam-all", {"adam": with_rule(loop.adam, maximize=False)}),
        ("sgd", {"sgd": lambda batch, rule: None}),
        ("sgd-dampened", {"sgd": with_rule(loop.sgd, dampening=0)}),
        ("lamb", {"lamb_moments": lambda *arguments: loop.lamb_moments(*arguments).flip(1)}),
        ("lamb", {"lamb_apply": skips_the_last_element(loop.lamb_apply)}),
    ],
)
def test_a_wrong_kernel_is_reported_once_and_foreach_runs(case, wrong, dtype, install):
    install(**wrong)
    with pytest.warns(RuntimeWarning, match="failed its check .* values differ") as caught:
        train(case, [random(50, dtype=dtype)])
    assert len(caught) == 1


@pytest.mark.parametrize("ignored", ["copies", "gradient_factor"])
def test_the_mixed_precision_form_has_a_check_of_its_own(ignored, install):
    install(adam=lambda batch, rule: loop.adam(replace(batch, **{ignored: None}), rule))
    params = [random(50)]
    with warnings.catch_warnings(action="error"):
        optimizer = train("adam", params)
    copy = params[0].bfloat16()
    optimizer._fused_args = FusedStepArgs({id(params[0]): copy}, torch.tensor(0.5))
    with pytest.warns(RuntimeWarning, match="failed its check"):
        optimizer.step()
    assert torch.equal(copy, params[0].bfloat16())


def test_a_sum_that_hides_an_overflow_is_not_used(install):
    fused = install(sums_of_squares=lambda tensors: loop.sums_of_squares(tensors).nan_to_num())
    with pytest.warns(RuntimeWarning, match="fused norm kernel"):
        assert fused.sums_of_squares([random(3) / 0]).isinf().all()


@each_optimizer
def test_a_failed_build_is_reported_and_foreach_runs(case, install):
    def load():
        raise OSError("no C compiler")

    install(load)
    with pytest.warns(RuntimeWarning, match="OSError: no C compiler"):
        train(case, [random(50)])


@no_fallback
@each_optimizer
def test_the_check_draws_no_random_number_and_ignores_defaults(case, install, device):
    install(lambda: importlib.import_module(f"distopt.optim.kernels.{device.type}"))
    param = random(50)
    param.grad = gradient_for(param)
    optimizer, expected = build(case, "fused", [param]), references(case, [param])
    torch.manual_seed(1)
    undisturbed = torch.rand(3), torch.rand(3, device=device)
    torch.manual_seed(1)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.autocast(device.type):
            optimizer.step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(map(torch.equal, (torch.rand(3), torch.rand(3, device=device)), undisturbed))
    expected[0].step(param.grad)
    assert_matches(optimizer, [param], expected)


@no_fallback
def test_a_kernel_gets_every_dense_tensor_in_one_call_and_nothing_else(install):
    calls = []
    install(adam=lambda batch, rule: calls.append(batch) or loop.adam(batch, rule))
    last = random(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    dense = [random(), random(4, 3).t(), last, random(5, 1).t()]
    train("adam", [random(0), *dense, random(10)[::2]])
    assert len(calls) == 1 + 3
    assert list(map(id, calls[-1].weights)) == list(map(id, dense))
    assert all(len(column) == len(dense) for column in columns_of(calls[-1]))


@each_optimizer
@pytest.mark.parametrize(("path", "unused"), [("foreach", [loop]), ("loop", [foreach])])
def test_fused_is_never_chosen_for_the_user(path, unused, case, monkeypatch):
    monkeypatch.setattr(choice, "_fused", None)
    for module in unused:
        for name in NAMES:
            monkeypatch.setattr(module, name, None)
    params = [random(5)]
    optimizer, expected = build(case, path, params), references(case, params)
    optimizer.load_state_dict(build(case, "fused", params).state_dict())
    params[0].grad = gradient_for(params[0])
    step_both(optimizer, params, expected)
    assert_matches(optimizer, params, expected)


@no_fallback
@each_optimizer
def test_fused_really_is_fused(case, monkeypatch):
    train(case, [random(5)])
    for name in NAMES:
        monkeypatch.setattr(foreach, name, None)
    train(case, [random(5)])


def test_without_a_compiler_fused_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(choice, "_fused", functools.cache(choice._fused.__wrapped__))
    with pytest.raises(ImportError, match="pip install"):
        distopt.AdamW([random(2)], fused=True)
    for kind, package in [("cpu", "numba"), ("cuda", "triton")]:
        with pytest.raises(ImportError, match=f"pip install {package}"):
            choice.kernels_for(torch.device(kind), fused=True)
