"""What Triton makes of the kernels for real GPUs. It needs no GPU to compile them.

The launchers run as they are, up to the launch itself, so these are the programs that users get.
"""

import contextlib
import itertools
import re
import subprocess
import tempfile
from dataclasses import dataclass, replace

import pytest
import torch

from distopt.optim.kernels.interface import AdamRule, LambRule, SgdRule
from tests.optim.triton_support import FORMATS, kernels, low_bit_batch, processes, random_batch

pytestmark = pytest.mark.slow

ARCHITECTURES = [75, 80, 90, 100]  # T4, A100, H100, B200
ADAM = AdamRule(0.1, 0.9, 0.99, 1e-8, 0.1, 1, decoupled=True, amsgrad=False, maximize=False)
SGD = SgdRule(0.1, 0.9, 0.0, 0.1, nesterov=False, maximize=False, first=False)
LAMB = LambRule(0.9, 0.99, 1e-6, 0.1, 1.0, 1.0, maximize=False)
# Between them, the formats meet every option that changes the code.
SGD_OPTIONS = {
    "fp32": {"momentum": 0},
    "bf16": {"first": True},
    "fp16": {"first": True, "nesterov": True},
    "fp32+bf16": {"nesterov": True},
    "fp32+fp16": {},
}


@dataclass(frozen=True)
class Program:
    name: str
    key: str
    threads: int
    ttir: str
    ptx: str
    resources: str

    def vector_bytes(self, instruction):
        """What one program moves by vector instructions."""
        found = re.findall(rf"\b{instruction}\.global\S*\.v(\d)\.[a-z](\d+)", self.ptx)
        return self.threads * sum(int(lanes) * int(bits) // 8 for lanes, bits in found)

    def spilled_bytes(self):
        stack, local = re.search(r"STACK:(\d+).*LOCAL:(\d+)", self.resources).groups()
        return int(stack) + int(local)

    def block_offset_widths(self, block):
        """The widths in bits of the products of a block's number and its length."""
        constants = re.findall(rf"(%\S+) = arith\.constant {block} : i(\d+)", self.ttir)
        factors = re.findall(r"arith\.muli (%\S+), (%\S+)", self.ttir)
        return {bits for name, bits in constants if any(name in pair for pair in factors)}

    def pointer_offset_widths(self):
        """The widths in bits of what is added to a tensor's address."""
        return set(re.findall(r"tt\.addptr .* : !tt\.ptr<(?:f32|f16|i16)>, i(\d+)", self.ttir))


@contextlib.contextmanager
def compiling(architecture, **options):
    """Inside, a launch only compiles. Yields the list of the programs."""
    import triton
    from triton.backends.compiler import GPUTarget

    class Driver:
        def get_current_device(self):
            return architecture  # Triton keeps its programs by device

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", architecture, 32)

    programs, run = [], triton.JITFunction.run

    def compile_only(function, *arguments, **named):
        kernel = run(function, *arguments, **named | options | {"warmup": True})
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            resources = subprocess.check_output(command, text=True)
        code = kernel.asm["ttir"], kernel.asm["ptx"], resources
        programs.append(Program(kernel.name, kernel.hash, 32 * kernel.metadata.num_warps, *code))

    triton.runtime.driver.set_active(Driver())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", compile_only)
        yield programs


def compile_all(architecture, name):
    """Each kernel's program, with the bytes that a block must load and store."""
    dtype, copy = FORMATS[name]
    size, weight = dtype.itemsize, dtype.itemsize + (2 if copy else 0)
    on_device = name in ("fp16", "fp32+bf16")
    lr = torch.tensor(0.1) if on_device else 0.1
    adam = replace(ADAM, lr=lr, amsgrad=name in ("bf16", "fp32+bf16"))
    sgd = replace(SGD, lr=lr, **SGD_OPTIONS[name])
    moments, buffers = 2 + adam.amsgrad, int(sgd.momentum > 0)

    def batch(states):
        return random_batch("cpu", name, states, lengths=[9], factor=0.5 if on_device else None)

    with compiling(architecture) as programs:
        kernels().adam(batch(moments), adam)
        kernels().sgd(batch(buffers), sgd)
        kernels().lamb_moments(batch(2), LAMB)
        kernels().lamb_apply(batch(2), LAMB, torch.ones(1, dtype=torch.float64))
        kernels().sums_of_squares(batch(0).gradients)
    by_element = {
        "adam": (weight + size * (1 + moments), weight + size * moments),
        "sgd": (weight + size * (1 + buffers * (not sgd.first)), weight + size * buffers),
        "lamb_moments": (weight + 3 * size, 2 * size),
        "lamb_apply": (weight + 2 * size, weight),
        "squares_by_block": (size, 0),
    }
    assert {program.name for program in programs} == {*by_element, "add_up_blocks"}
    blocks = dict.fromkeys(by_element, kernels().STEP_BLOCK)
    blocks["squares_by_block"] = kernels().SUM_BLOCK
    return programs, blocks, by_element


@pytest.fixture(scope="module")
def compilers(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("triton"))
    with processes(2, TRITON_INTERPRET="0", TRITON_CACHE_DIR=cache) as pool:
        yield pool


@pytest.fixture(scope="module", params=ARCHITECTURES, ids="sm_{}".format)
def compiled(request, compilers):
    results = compilers.map(compile_all, itertools.repeat(request.param), FORMATS)
    results = dict(zip(FORMATS, results, strict=True))
    for programs, _, _ in results.values():
        assert all(f".target sm_{request.param}" in program.ptx for program in programs)
    return results


def test_a_full_aligned_block_moves_each_byte_once_and_in_vectors(compiled):
    for name, (programs, blocks, by_element) in compiled.items():
        for program in (p for p in programs if p.name in blocks):
            moved = tuple(program.vector_bytes(i) / blocks[program.name] for i in ("ld", "st"))
            assert moved == by_element[program.name], (name, program.name)
            assert "ld.global.v4" in program.ptx
            assert "st.global.v4" in program.ptx or program.name == "squares_by_block"


def test_no_register_spills(compiled):
    for name, (programs, _, _) in compiled.items():
        for program in programs:
            assert program.spilled_bytes() == 0, (name, program.name, program.resources)


def test_offsets_are_64_bits_wide(compiled):
    for name, (programs, blocks, _) in compiled.items():
        for program in (p for p in programs if p.name in blocks):
            assert program.block_offset_widths(blocks[program.name]) == {"64"}, (name, program.name)
            assert program.pointer_offset_widths() == {"64"}, (name, program.name)


def test_no_atomics_and_no_approximations(compiled):
    for name, (programs, _, _) in compiled.items():
        for program in programs:
            found = re.findall(r"\b(?:atom|red)\.\w+|\.approx|\.ftz|div\.full", program.ptx)
            assert not found, (name, program.name)


def compile_low_bit(architecture, name):
    with compiling(architecture) as programs:
        kernels().adam(low_bit_batch("cpu", name, 2, lengths=[9]), ADAM)
        kernels().sgd(low_bit_batch("cpu", name, 1, lengths=[9]), SGD)
    return programs


@pytest.mark.parametrize(
    ("architecture", "name"),
    [(75, "24-bit 8-bit"), (80, "fp32 8-bit"), (90, "24-bit 8-bit"), (100, "fp32+fp16 8-bit")],
)
def test_low_bit_kernels_neither_spill_nor_approximate(compilers, architecture, name):
    for program in compilers.submit(compile_low_bit, architecture, name).result():
        assert program.spilled_bytes() == 0, (program.name, program.resources)
        assert not re.findall(r"\b(?:atom|red)\.\w+|\.approx|div\.full", program.ptx)
        # One vector of 16 bytes for each thread: the weights.
        assert "ld.global.v4" in program.ptx
        assert "st.global.v4" in program.ptx


def compile_faulty_kernels():
    from tests.optim.triton_careless import careless

    with compiling(80) as programs:
        careless[1,](torch.zeros(9)[1:], BLOCK=1024)
    with compiling(80, maxnreg=24) as starved:
        kernels().adam(random_batch("cpu", "fp32", 2, lengths=[9]), ADAM)
    return programs + starved


def test_the_checks_find_faults(compilers):
    careless, starved = compilers.submit(compile_faulty_kernels).result()
    assert careless.vector_bytes("ld") == careless.vector_bytes("st") == 0
    assert careless.block_offset_widths(1024) == careless.pointer_offset_widths() == {"32"}
    assert starved.spilled_bytes() > 0


def compile_a_changing_run():
    with compiling(80) as programs:
        for step, count in enumerate([1, 2, 16, 17], start=1):
            number = [1, 0, 16, 0.3][step - 1]
            scalars = torch.ones(8)[step]  # only the last is aligned
            batch = random_batch("cpu", "fp32+bf16", 2, lengths=[8 * step] * count)
            batch = replace(batch, gradient_factor=scalars)
            changes = {"weight_decay": number, "maximize": step == 2}
            adam = replace(ADAM, lr=scalars, step=step, eps=number, decoupled=step == 3, **changes)
            kernels().adam(batch, adam)
            sgd = replace(SGD, lr=number, momentum=step, dampening=number, **changes)
            kernels().sgd(replace(batch, states=batch.states[:1]), sgd)
            lamb = replace(LAMB, correction1=step, beta1=number, **changes)
            kernels().lamb_moments(batch, lamb)
            kernels().lamb_apply(batch, lamb, torch.ones(count + step, dtype=torch.float64)[step:])
            kernels().sums_of_squares([gradient[step:] for gradient in batch.gradients])
    return sorted(name for name, _ in {(program.name, program.key) for program in programs})


def test_nothing_that_changes_between_steps_compiles_again(compilers):
    once = ["adam", "lamb_apply", "lamb_moments", "sgd", "squares_by_block"]
    by_width = ["add_up_blocks"] * 2
    assert compilers.submit(compile_a_changing_run).result() == sorted(once + by_width)
