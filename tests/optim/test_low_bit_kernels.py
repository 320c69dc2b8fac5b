"""Codes, corrections and bf16 gradients in each set of kernels, against float64."""

import importlib
from dataclasses import replace

import pytest
import torch

from distopt.optim.kernels import foreach, formats
from distopt.optim.kernels.interface import AdamRule, Batch, LambRule, SgdRule
from tests.optim import low_bit_reference as low_bit
from tests.optim import triton_reference as reference
from tests.optim.triton_support import (
    LOW_BIT_FORMATS,
    assert_guards_stand,
    interpret,
    low_bit_batch,
    stop_interpreter,
)

ADAM = AdamRule(0.3, 0.8, 0.9, 0.05, 0.2, 3, decoupled=True, amsgrad=False, maximize=False)
SGD = SgdRule(0.3, 0.8, 0.3, 0.2, nesterov=False, maximize=False, first=False)
LAMB = LambRule(0.8, 0.9, 0.05, 0.2, correction1=0.6, correction2=0.3, maximize=False)
# Around the edges of a group and of a block, and longer than a piece and than a chunk.
LENGTHS, LONG = [1, 31, 32, 33, 1024, 2049], 2**18 + 2**16 + 5

KERNELS = [
    "foreach",
    pytest.param("cpu", marks=pytest.mark.slow),
    pytest.param("interpreted", marks=pytest.mark.slow),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module", autouse=True)
def _interpreter():
    yield
    stop_interpreter()


def run(check, where, *arguments):
    if where == "interpreted":
        interpret(call, check, "cuda", "cpu", LENGTHS, arguments)
    else:
        call(check, where, "cuda" if where == "cuda" else "cpu", [*LENGTHS, LONG], arguments)


def call(check, module, device, lengths, arguments):
    torch.manual_seed(0)
    kernels = importlib.import_module(f"distopt.optim.kernels.{module}")
    check(kernels, lambda *args: low_bit_batch(device, *args, lengths=lengths), *arguments)


def exact(batch):
    """As ``reference.parameters``, with the codes and the corrections read."""
    found = reference.parameters(batch)
    for i, (w, g, states) in enumerate(found):
        if batch.corrections:
            w = low_bit.master_of(batch.weights[i], batch.corrections[i])
        if batch.scales:
            states = [
                low_bit.decode(c[i], s[i]) for c, s in zip(batch.states, batch.scales, strict=True)
            ]
        found[i] = w, g, states
    return found


def assert_holds(batch, expected):
    assert_guards_stand(batch)
    for i, (w, states) in enumerate(expected):
        found, eps = batch.weights[i].cpu(), torch.finfo(batch.weights[i].dtype).eps
        if batch.corrections:
            master = low_bit.master_of(found, batch.corrections[i])
            assert torch.equal(master.bfloat16(), found)
            found, eps = master, 2**-14
        torch.testing.assert_close(found.double(), w, rtol=1e-6 + eps / 2, atol=3e-6)
        if batch.copies:
            assert torch.equal(batch.copies[i], batch.weights[i].to(batch.copies[i].dtype))
        for kind, state in enumerate(states):
            if batch.scales:
                codes, scales = batch.states[kind][i], batch.scales[kind][i]
                low_bit.assert_encodes(codes, scales, state)
            else:
                torch.testing.assert_close(batch.states[kind][i].cpu(), state.float())


def check_adam(kernels, make, name):
    plain = name != "fp32 8-bit"
    rule = replace(ADAM, amsgrad=not plain, decoupled=plain, maximize=not plain, dither=0.3)
    batch = make(name, 2 + rule.amsgrad)
    expected = [reference.adam(*each, rule) for each in exact(batch)]
    kernels.adam(batch, rule)
    assert_holds(batch, expected)


def check_sgd(kernels, make, name):
    rule = replace(SGD, first=name == "bf16 8-bit", nesterov=name == "fp32 8-bit")
    batch = make(name, 1)
    expected = [reference.sgd(*each, rule) for each in exact(batch)]
    kernels.sgd(batch, rule)
    assert_holds(batch, expected)


def check_lamb(kernels, make, name):
    batch, expected, sums = make(name, 2), [], []
    for w, g, states in exact(batch):
        states = reference.lamb_moments(g, states, LAMB)
        direction = reference.lamb_direction(w, states, LAMB)
        expected.append((w - 0.25 * direction, states))
        sums.append([w.square().sum(), direction.square().sum()])
    found = kernels.lamb_moments(batch, LAMB)
    torch.testing.assert_close(found.cpu(), torch.tensor(sums), rtol=1e-5, atol=1e-6)
    kernels.lamb_apply(batch, LAMB, torch.full_like(found[:, 0], 0.25))
    assert_holds(batch, expected)


@pytest.mark.parametrize("where", KERNELS)
@pytest.mark.parametrize("name", LOW_BIT_FORMATS)
@pytest.mark.parametrize("check", [check_adam, check_sgd])
def test_a_step(check, name, where):
    run(check, where, name)


@pytest.mark.parametrize("where", KERNELS)
@pytest.mark.parametrize("name", ["fp32+bf16", "24-bit"])
def test_a_step_of_lamb(name, where):
    run(check_lamb, where, name)


def check_same_codes(kernels, make):
    """The dither is no part of the reference, so this holds each kernel's to that of foreach."""
    batches = []
    for each in (kernels, foreach):
        torch.manual_seed(1)
        batches.append(make("24-bit 8-bit", 2))
        batch = batches[-1]
        each.adam(batch, replace(ADAM, dither=formats.first_dither(7)))
        buffers = replace(batch, states=batch.states[:1], scales=batch.scales[:1])
        each.sgd(buffers, replace(SGD, dither=formats.first_dither(8)))
    for ours, theirs in zip(*(batch.states for batch in batches), strict=True):
        assert (torch.cat(ours) != torch.cat(theirs)).float().mean() < 1e-3


@pytest.mark.parametrize("where", KERNELS[1:])
def test_all_kernels_round_alike(where):
    run(check_same_codes, where)


def check_odd_values(kernels, make):
    batch = make("24-bit 8-bit", 2)
    weights, gradients, corrections = batch.weights[4], batch.gradients[4], batch.corrections[4]
    largest = torch.finfo(torch.bfloat16).max
    edits = torch.tensor([0.0, -0.0, largest, -largest, torch.inf, 1.0, 1.0], dtype=torch.bfloat16)
    weights[:7], corrections[:7] = edits, torch.tensor([-127, -127, 127, 127, -127, 127, -127])
    gradients[:32], gradients[40] = 0, torch.nan
    for codes in batch.states:
        codes[4][:32] = 0
    kernels.adam(batch, replace(ADAM, weight_decay=0.0))
    assert torch.equal(weights[:7].cpu(), edits)
    assert corrections[:7].tolist() == [0, 0, 127, 127, 0, 127, -127]
    assert weights.isnan().nonzero().tolist() == [[40]]
    for codes, scales in zip(batch.states, batch.scales, strict=True):
        values = low_bit.decode(codes[4], scales[4])
        assert not values[:32].any()
        assert values[40].isnan()
        assert values[64:].isfinite().all()


@pytest.mark.parametrize("where", KERNELS)
def test_edited_weights_zeros_and_a_nan(where):
    run(check_odd_values, where)


def test_every_bf16_weight_is_its_master_rounded():
    weights = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    weights = weights[~weights.isnan()]
    for correction in (-127, -1, 0, 1, 127):
        corrections = torch.full_like(weights, correction, dtype=torch.int8)
        master = formats.join(weights, corrections)
        assert torch.equal(master.isfinite(), weights.isfinite())
        assert torch.equal(master == 0, weights == 0)
        again = formats.split(master)
        assert torch.equal(again[0], weights)
        assert torch.equal(formats.join(*again), master)


def test_a_split_keeps_16_bits_of_the_fraction():
    master = torch.randn(10**5, generator=torch.Generator().manual_seed(0)) * 1e-3
    error = (formats.join(*formats.split(master)) - master).abs() / master.abs()
    assert 2**-17 < error.max() <= 2**-15


def test_strided_tensors_are_grouped_as_their_codes_lie():
    torch.manual_seed(0)
    weights, gradients = torch.randn(7, 20)[:, ::2], torch.randn(7, 10)
    expected = weights.double() - 0.3 * gradients.double()
    codes, scales = torch.zeros(10, 7, dtype=torch.int8), torch.zeros(3, dtype=torch.bfloat16)
    batch = Batch([weights], [gradients], [[codes.t()]], scales=[[scales]])
    foreach.sgd(batch, replace(SGD, first=True, weight_decay=0.0))
    torch.testing.assert_close(weights, expected.float())
    low_bit.assert_encodes(codes.flatten(), scales, gradients.t().flatten().double())
