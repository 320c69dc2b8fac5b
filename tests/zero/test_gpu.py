"""What only a GPU can show about the core."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distopt
from tests.benchmarks.llama_steps import open_fake_group
from tests.ranks import Cases
from tests.zero.support import SMALL_BUCKETS, STAGES, WIDTH, Net, both, compare

pytestmark = pytest.mark.gpu

#: Tens of milliseconds, in which the host queues all the rest of a pass.
DELAY_CYCLES = 50_000_000
one_rank = Cases(1)


class Late(torch.autograd.Function):
    """Holds up its stream, in forward and in backward."""

    @staticmethod
    def forward(ctx, x):
        torch.cuda._sleep(DELAY_CYCLES)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        torch.cuda._sleep(DELAY_CYCLES)
        return gradient.clone()


class Fork(nn.Module):
    """Two layers side by side. Backward queues the late one first, so the last hook isn't its."""

    def __init__(self):
        super().__init__()
        self.here, self.there = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, stream):
        main = torch.cuda.current_stream()
        stream.wait_stream(main)
        # The main stream falls behind, and with it any all-gather that is queued from now on.
        near = self.here(Late.apply(x))
        with torch.cuda.stream(stream):
            far = Late.apply(self.there(x))
        main.wait_stream(stream)
        x.record_stream(stream)
        far.record_stream(main)
        return near * far


class Forks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Fork() for _ in range(2))

    def forward(self, tokens, stream):
        # It needs no gradient, so nothing in backward joins the two streams before the end.
        x = (tokens[:, None] + torch.arange(WIDTH, device=tokens.device)).double().sin()
        return sum(block(x, stream) for block in self.blocks).square().mean()


def check_second_stream(setup):
    options = {"stage": 3, "units": [nn.Linear]} if setup == "3-by-layer" else {"stage": setup}
    stream = torch.cuda.Stream()
    # One bucket holds gradients from both streams.
    compare(lambda side: side.train(stream=stream), Forks, bucket_mb=1, **options)


SETUPS = [1, 2, 3, "3-by-layer"]
test_a_branch_on_a_second_stream_on_one_rank = one_rank(setup=SETUPS)(check_second_stream)
test_a_branch_on_a_second_stream_on_two_ranks = Cases(2)(setup=SETUPS)(check_second_stream)


def compare_and_overwrite(_, shared, expected):
    for weights, values in zip(shared, expected, strict=True):
        assert {name: weight.tolist() for name, weight in weights.items()} == values
        for name in list(weights):
            weights.pop(name).detach().fill_(0.5)  # the owner needs them released
    torch.cuda.synchronize()


def test_wrapped_weights_pass_through_cuda_ipc():
    sides = [both(stage=stage)[0] for stage in (0, 1, 2)]
    for side in sides:
        side.train()
    shared = [dict(side.model.named_parameters()) for side in sides]
    expected = [{name: param.tolist() for name, param in each.items()} for each in shared]
    torch.multiprocessing.spawn(compare_and_overwrite, (shared, expected))
    assert all((param == 0.5).all() for each in shared for param in each.values())


class WithCpuBuffer(Net):
    def to(self, *args):
        super().to(*args)
        self.register_buffer("on_host", torch.tensor([distopt.rank() + 1.0]), persistent=False)
        return self


def train_with_a_cpu_buffer(store):
    rank, ranks = distopt.rank(), distopt.world_size()
    dist.destroy_process_group()
    dist.init_process_group("nccl", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    for stage in STAGES:
        zero, _ = compare(lambda side: side.train(), WithCpuBuffer, stage=stage)
        assert zero.model.on_host.device.type == "cpu"
        assert zero.model.on_host.item() == 1  # rank 0's


def test_a_model_with_a_cpu_buffer_wraps_on_a_group_with_only_nccl(tmp_path):
    distopt.launch(train_with_a_cpu_buffer, str(tmp_path / "store"), device="cuda")


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Stack(nn.Sequential):
    """Unlike an embedding's, its backward never waits."""

    def __init__(self):
        super().__init__(*(nn.Linear(WIDTH, WIDTH) for _ in range(6)))


def check_no_wait(stage, kind, dtype):
    model = Stack().to(distopt.device())
    build = {"torch": torch.optim.AdamW, "ours": distopt.AdamW}[kind]
    optimizer = distopt.ZeroOptimizer(
        model,
        build(model.parameters(), fused=True),
        stage=stage,
        dtype=getattr(torch, dtype),
        max_grad_norm=1.0,
        bucket_mb=SMALL_BUCKETS,
        **({"units": [nn.Linear]} if stage == 3 else {}),
    )
    inputs = torch.randn(5, WIDTH, device=distopt.device(), dtype=getattr(torch, dtype))

    def step():
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    with no_waiting():
        step()
        step()
        with pytest.raises(RuntimeError, match="synchroniz"):
            inputs.sum().item()


KINDS, DTYPES = ["torch", "ours"], ["float32", "bfloat16"]
test_a_warm_step_never_waits = one_rank(stage=STAGES, kind=KINDS, dtype=DTYPES)(check_no_wait)


def check_no_wait_as_one_of_eight():
    dist.destroy_process_group()
    open_fake_group(8)
    for stage in STAGES:
        for kind in KINDS:
            check_no_wait(stage, kind, "bfloat16")


def test_a_warm_step_never_waits_as_rank_0_of_8():
    """A rank alone skips its collectives, and ranks that share a GPU have to wait for it."""
    distopt.launch(check_no_wait_as_one_of_eight, world_size=1, device="cuda", timeout=120)
