"""A launched function may use what only acts as a module, and then acts on the rank's own."""

import importlib
import sys

import pytest
import torch
import torch._dynamo
import torch._inductor.config

import distopt
from tests.launcher.support import PATIENCE

pytestmark = pytest.mark.slow


def launch(fn, *args):
    return distopt.launch(fn, *args, world_size=2, device="cpu", timeout=PATIENCE)


def flags():
    """Sent by name, so it reads the modules of the process that calls it."""
    return (
        torch._C._get_cudnn_benchmark(),
        torch._C._get_cublas_allow_tf32(),
        torch._dynamo.config.recompile_limit,
        torch._inductor.config.triton.cudagraphs,
    )


def test_flags_that_are_spelled_out():
    def tune():
        torch.backends.cudnn.benchmark = True
        torch.backends.cuda.matmul.allow_tf32 = True
        torch._dynamo.config.recompile_limit = 30 + distopt.rank()
        torch._inductor.config.triton.cudagraphs = True
        return flags(), torch.ops.aten.neg(torch.tensor(3)).item()

    before = flags()
    assert launch(tune) == [((True, True, 30 + rank, True), -3) for rank in range(2)]
    assert flags() == before


def test_flags_and_operators_under_names_of_the_callers():
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    triton, aten = torch._inductor.config.triton, torch.ops.aten
    neg, mul = aten.neg, aten.mul.Scalar

    def tune(config):
        cudnn.benchmark = matmul.allow_tf32 = triton.cudagraphs = True
        config.recompile_limit = 30
        return flags(), aten.sub(mul(neg(torch.tensor(3)), 2), 1).item(), cudnn

    assert launch(tune, torch._dynamo.config) == [((True, True, 30, True), -7, cudnn)] * 2


@pytest.mark.parametrize(
    "replacement",
    [
        "sys.modules[__name__].__class__ = type('Settings', (types.ModuleType,), {})",
        "sys.modules[__name__] = types.SimpleNamespace(level=0)",
    ],
)
def test_another_librarys_module_that_replaces_itself(replacement, tmp_path, monkeypatch, request):
    (tmp_path / "odd_settings.py").write_text(f"import sys, types\nlevel = 0\n{replacement}\n")
    monkeypatch.syspath_prepend(tmp_path)
    settings = importlib.import_module("odd_settings")
    request.addfinalizer(lambda: sys.modules.pop("odd_settings"))

    def tune():
        settings.level = 5
        return importlib.import_module("odd_settings").level

    assert launch(tune) == [5, 5]
    assert settings.level == 0
