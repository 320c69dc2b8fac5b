"""Offloaded weights, pinned memory, and the threads of an offloaded step."""

import gc
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import distopt
from distopt.comm import streams
from tests.ranks import Cases
from tests.zero.support import Net, assert_close, assert_same, both, compare

case = Cases(world_size=3)


@case(recomputes=[False, True])
def test_offloaded_weights_train_as_one_process(recomputes):
    def call(block, x):
        return checkpoint(block, x, use_reentrant=False) if recomputes else block(x)

    compare(lambda side: side.train(call=call), stage=3, offload="all")


@case()
def test_offloaded_weights_can_be_edited_and_unwrapped():
    zero, plain = both(stage=3, offload="all")
    zero.train()
    plain.train()
    with zero.optimizer.gathered(), torch.no_grad():
        for side in (zero, plain):
            side.model.blocks[0].up.weight.mul_(2)
            side.model.blocks[1].up.weight.data.add_(1)
    zero.train([3])
    plain.train([3])
    assert_same(zero, plain)
    assert_close(zero.optimizer.unwrap().state_dict(), plain.model.state_dict())


@case()
def test_a_frozen_model_leaves_nothing_on_the_device():
    plain, model = Net(), Net()
    model.load_state_dict(plain.state_dict())
    holder = distopt.ZeroOptimizer(model, None, stage=3, offload="all", device=distopt.device())
    tokens = torch.arange(5)
    assert_close(model(tokens.to(distopt.device())), plain(tokens).detach())
    assert holder.memory().weights == 0 < holder.memory().offloaded


def test_the_next_unit_is_copied_before_the_present_one_runs(monkeypatch):
    model, events, copy = Net(), [], streams.SideStream.copy
    optimizer = distopt.ZeroOptimizer(model, None, stage=3, offload="all")

    def noting(stream, target, source, then=None):
        events.extend(["copy"] * (then is not None))
        return copy(stream, target, source, then or streams.Handle)

    for block in model.blocks:
        block.norm.register_forward_hook(lambda *_: events.append("run"))
    model(torch.arange(5))
    events.clear()
    monkeypatch.setattr(streams.SideStream, "copy", noting)
    model(torch.arange(5))
    # The root unit, and then each block one ahead of its turn.
    assert events == ["copy", "copy", "copy", "run", "copy", "run", "run"]
    assert optimizer.memory().weights == 0


def test_exactly_the_bytes_are_pinned_until_the_last_view_is_gone(monkeypatch):
    calls = []
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, _: calls.append((address, size)),
        cudaHostUnregister=calls.append,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", lambda _: None)
    stream = SimpleNamespace(synchronize=lambda: calls.append("wait"))
    buffer = streams.pinned(2**16 + 1, torch.float32, stream)
    address, view = buffer.data_ptr(), buffer[5:].fill_(1)
    del buffer
    gc.collect()
    assert calls == [(address, 2**18 + 4)]
    del view
    assert calls[1:] == ["wait", address]


@pytest.mark.gpu
def test_on_a_gpu_only_what_is_copied_is_pinned():
    model = Net().cuda()
    optimizer = distopt.AdamW(model.parameters())
    optimizer = distopt.ZeroOptimizer(
        model, optimizer, stage=3, offload="all", dtype=torch.bfloat16
    )
    for bucket in optimizer._core.gradients.buckets:
        assert bucket.shard.is_pinned()
        assert bucket.grad.is_pinned()
        assert not bucket.master.is_pinned()


THREADS = """
import os, torch, distopt
os.cpu_count, os.sched_getaffinity = lambda: 8, lambda _: range(8)
distopt.comm.cores.within_quota = lambda cores: cores
distopt.init()

class Noting(torch.optim.SGD):
    def step(self):
        seen.append(torch.get_num_threads())

for offload in (False, True):
    model = torch.nn.Linear(2, 2)
    seen = []
    optimizer = distopt.ZeroOptimizer(model, Noting(model.parameters()), offload=offload)
    optimizer.step()
    assert (seen[-1], torch.get_num_threads()) == (4 if offload else 1, 1), seen
"""


@pytest.mark.slow
def test_under_torchrun_an_offloaded_step_takes_its_share_of_the_cores(tmp_path):
    (script := tmp_path / "script.py").write_text(THREADS)
    variables = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", script]
    variables["CUDA_VISIBLE_DEVICES"] = ""
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
