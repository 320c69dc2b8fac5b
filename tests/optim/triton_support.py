"""Processes for Triton, and batches whose tensors lie between guards."""

import functools
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from distopt.optim.kernels.interface import Batch

# The dtype of the weights, and that of their copies.
FORMATS = {
    "fp32": (torch.float32, None),
    "bf16": (torch.bfloat16, None),
    "fp16": (torch.float16, None),
    "fp32+bf16": (torch.float32, torch.bfloat16),
    "fp32+fp16": (torch.float32, torch.float16),
}
# Of the weights, of their copies or corrections, and of the gradients.
LOW_BIT_FORMATS = {
    "fp32 8-bit": (torch.float32, None, torch.float32),
    "bf16 8-bit": (torch.bfloat16, None, torch.bfloat16),
    "fp32+fp16 8-bit": (torch.float32, torch.float16, torch.bfloat16),
    "24-bit 8-bit": (torch.bfloat16, torch.int8, torch.bfloat16),
    "fp32+bf16": (torch.float32, torch.bfloat16, torch.bfloat16),
    "24-bit": (torch.bfloat16, torch.int8, torch.float32),
}
GUARD, MARGIN = 77.0, 16


def kernels():
    """Imported late, in the process that runs them."""
    return importlib.import_module("distopt.optim.kernels.cuda")


def processes(count, **environment):
    """New processes: Triton chooses between interpreting and compiling when it is imported."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(count, context, _set_environment, (environment,))


def _set_environment(environment):
    os.environ.update(environment)
    torch.set_num_threads(1)


@functools.cache
def _interpreter():
    return processes(1, TRITON_INTERPRET="1")


def interpret(function, *arguments):
    """Call a function of a test module in the interpreter's process."""
    return _interpreter().submit(function, *arguments).result()


def stop_interpreter():
    _interpreter().shutdown()
    _interpreter.cache_clear()


def interpreted_and_on_a_gpu(check):
    """Makes two tests of ``check(device, ...)``."""

    @functools.wraps(check)
    def test(**arguments):
        if arguments["device"] == "cpu":
            interpret(_call, check.__module__, check.__name__, arguments)
        else:
            _call(check.__module__, check.__name__, arguments)

    places = [
        pytest.param("cpu", id="interpreted", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
    return pytest.mark.parametrize("device", places)(test)


def _call(module, name, arguments):
    torch.manual_seed(0)
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def guarded(values, dtype, device, shift=0):
    """The values, ``shift`` elements after an aligned address, with guards on both sides."""
    room = torch.full((2 * MARGIN + shift + len(values),), GUARD, dtype=dtype, device=device)
    return room[MARGIN + shift : -MARGIN].copy_(values)


def assert_guards_stand(batch):
    others = (*batch.beside_weights(), *batch.states, *batch.scales)
    for tensors in (batch.weights, batch.gradients, *others):
        for tensor in tensors:
            room, start = tensor._base, tensor.storage_offset()
            assert (room[:start] == GUARD).all(), "wrote before a tensor"
            assert (room[start + tensor.numel() :] == GUARD).all(), "wrote beyond a tensor"


def random_batch(device, name, states, *, lengths, shifts=None, factor=None):
    """The first state has both signs, and the others are positive. Some copies are edited.

    ``shifts`` maps a tensor's position to the shifts of its weights, copies, gradients and states.
    """
    dtype, copy_dtype = FORMATS[name]

    def operand(number, draw, dtype=dtype):
        moved = [(shifts or {}).get(i, (0, 0, 0, 0))[number] for i in range(len(lengths))]
        return [guarded(draw(i, n), dtype, device, moved[i]) for i, n in enumerate(lengths)]

    def signed(_, length):
        return torch.randn(length)

    def positive(_, length):
        return 0.1 + torch.rand(length)

    def edited(position, length):
        return torch.where(torch.rand(length) < 0.1, torch.randn(length), weights[position].cpu())

    weights = operand(0, signed)
    return Batch(
        weights=weights,
        gradients=operand(2, signed),
        states=[operand(3, positive if kind else signed) for kind in range(states)],
        copies=copy_dtype and operand(1, edited, copy_dtype),
        gradient_factor=None if factor is None else torch.tensor([0, factor], device=device)[1],
    )


def low_bit_batch(device, name, states, *, lengths):
    dtype, beside, grad_dtype = LOW_BIT_FORMATS[name]

    def operand(dtype, draw):
        return [guarded(draw(n), dtype, device) for n in lengths]

    def codes(dtype):
        least, most = (-127, 127) if dtype == torch.int8 else (0, 255)
        return operand(dtype, lambda n: torch.randint(least, most + 1, (n,)))

    weights = operand(dtype, torch.randn)
    if name.endswith("8-bit"):
        kinds = [(torch.int8, torch.bfloat16), *[(torch.uint8, torch.float32)] * 2][:states]
        moments = [codes(kind) for kind, _ in kinds]
        scales = [operand(kind, lambda n: 0.5 + torch.rand(-(-n // 32))) for _, kind in kinds]
    else:
        moments, scales = [operand(torch.float32, torch.rand) for _ in range(states)], []
    has_copies = beside not in (None, torch.int8)
    return Batch(
        weights=weights,
        gradients=operand(grad_dtype, torch.randn),
        states=moments,
        copies=[guarded(each, beside, device) for each in weights] if has_copies else None,
        gradient_factor=torch.tensor(0.7, device=device),
        scales=scales,
        corrections=codes(beside) if beside == torch.int8 else None,
    )
