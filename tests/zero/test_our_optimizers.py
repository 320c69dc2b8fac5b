"""Our own optimizers clip and write the 16-bit weights themselves. No result may show it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import distopt
from tests import transports
from tests.ranks import Cases
from tests.zero import test_contract
from tests.zero.support import STAGES, Net, assert_close, assert_same, both, compare
from tests.zero.test_precision import Dot, masters, step

case = Cases(3)
PATHS = {"for-loop": {"foreach": False}, "foreach": {}, "fused": {"fused": True}}


class PlainLamb(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for w in (param for param in group["params"] if param.grad is not None):
                state = self.state[w]
                t = state["step"] = state.get("step", torch.tensor(0.0)) + 1
                m = state["exp_avg"] = 0.9 * state.get("exp_avg", 0) + 0.1 * w.grad
                v = state["exp_avg_sq"] = 0.999 * state.get("exp_avg_sq", 0) + 0.001 * w.grad**2
                u = m / (1 - 0.9 ** int(t)) / ((v / (1 - 0.999 ** int(t))).sqrt() + 1e-6) + 0.01 * w
                w -= group["lr"] * (w.norm() / u.norm() if w.any() else 1) * u


# Ours, the reference, and the settings of both.
KINDS = {
    "AdamW": (distopt.AdamW, torch.optim.AdamW, {"amsgrad": True}),
    "SGD": (distopt.SGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    "Lamb": (distopt.Lamb, PlainLamb, {}),
}


def check(kind, path, precision, **options):
    ours, reference, settings = KINDS[kind]
    builders = (
        test_contract.one(ours, **settings, **PATHS[path]),
        test_contract.one(reference, **settings),
    )
    test_contract.check(*builders, precision, "strict", **options)


@pytest.mark.slow
@case.pairs(
    stage=STAGES, kind=KINDS, precision=["float32", "bfloat16", "float16"], offload=[False, True]
)
def test_the_fused_step_matches_one_plain_process(stage, kind, precision, offload):
    check(kind, "fused", precision, stage=stage, offload=offload)


@pytest.mark.slow
@case.pairs(stage=STAGES, kind=KINDS, path=["for-loop", "foreach"])
def test_the_other_paths_match_one_plain_process(stage, kind, path):
    check(kind, path, "bfloat16", stage=stage)


@pytest.mark.slow
@case(stage=[0, 2], offload=[False, True], path=PATHS)
def test_an_edit_reaches_the_masters_in_the_same_pass(stage, offload, path):
    model = Dot()
    inner = distopt.SGD(model.parameters(), lr=2**-12, **PATHS[path])
    optimizer = distopt.ZeroOptimizer(
        model, inner, stage=stage, dtype=torch.bfloat16, offload=offload
    )
    step(model, optimizer, torch.ones(32).index_fill(0, torch.arange(1, 32, 2), -4096))
    model.weight.data.clamp_(max=1.5)
    step(model, optimizer, 1.0)
    assert masters(optimizer).tolist() == [1 - 2**-11, 1.5 - 2**-12] * 16


@case(stage=STAGES, then=["nothing", "norm", "zero one layer"])
def test_gradients_that_are_kept_after_a_step_are_clipped(stage, then):
    def loop(side):
        seen = []
        for number in range(3):
            side.loss(number).backward()
            if not side.is_zero:
                torch.nn.utils.clip_grad_norm_(side.model.parameters(), 0.1)
            side.optimizer.step()
            if then == "norm":
                seen.append(side.model.head.bias.grad.norm())
            elif then == "zero one layer":
                side.model.head.zero_grad(set_to_none=False)
        return seen

    compare(
        loop, Net, lambda m: distopt.SGD(m.parameters(), lr=0.1), stage=stage, max_grad_norm=0.1
    )


@case(stage=[1, 2])
def test_ours_and_torchs_may_share_a_bucket(stage):
    def run(kind):
        def build(model):
            return [
                kind(model.blocks.parameters(), lr=0.1),
                torch.optim.SGD(model.head.parameters()),
            ]

        options = {"dtype": torch.bfloat16, "max_grad_norm": 0.5, "bucket_mb": 1}
        zero, _ = both(Net, build, precision=torch.float32, stage=stage, **options)
        zero.train([0])
        return zero.optimizer.state_dict()["masters"], zero.model.state_dict()

    assert_close(run(distopt.SGD), run(torch.optim.SGD))


@case(stage=[1, 3])
def test_lamb_on_a_rank_without_a_piece_and_after_a_load(stage):
    def build():
        return Dot(size=3)

    with transports.using("strict"):
        zero, plain = both(build, lambda model: distopt.Lamb(model.parameters(), 0.1), stage=stage)
        for side in (zero, plain):
            for number in range(3):
                side.mean(lambda rank, s=side, n=number: s.model([1.0, rank, -n])).backward()
                side.finish_step()
                side.optimizer.load_state_dict(side.optimizer.state_dict())
        assert_same(zero, plain)


@case()
def test_lamb_sends_only_its_norms_beyond_what_adam_sends():
    def sent(kind):
        zero, _ = both(Net, lambda model: kind(model.parameters()), stage=2)
        zero.train([0])
        before = zero.optimizer._core.comm.channel.collectives
        zero.train([1])
        return zero.optimizer.traffic(), zero.optimizer._core.comm.channel.collectives - before

    (lamb, lambs_calls), (adam, adams_calls) = sent(distopt.Lamb), sent(distopt.Adam)
    assert (lamb.gradients, lamb.weights) == (adam.gradients, adam.weights)
    assert lambs_calls == adams_calls + 1


class LargeOperations(TorchDispatchMode):
    """Notes each operation of torch's that reads or writes a large tensor."""

    def __init__(self, size):
        super().__init__()
        self.size, self.seen = size, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        leaves = torch.utils._pytree.tree_leaves(args)
        if not func.is_view and any(torch.is_tensor(t) and t.numel() >= self.size for t in leaves):
            self.seen.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.slow
@pytest.mark.parametrize("path", ["foreach", "fused"])
def test_only_the_kernels_touch_the_weights_in_a_fused_step(path):
    model = Dot(size=5000)
    inner = distopt.AdamW(model.parameters(), lr=0.25, weight_decay=0, **PATHS[path])
    optimizer = distopt.ZeroOptimizer(model, inner, dtype=torch.bfloat16, max_grad_norm=1.0)
    step(model, optimizer, 1.0)
    model(1.0).backward()
    with LargeOperations(5000) as operations:
        optimizer.step()
    assert (operations.seen == []) == (path == "fused")
    assert model.weight.tolist() == [0.5] * 5000


@pytest.mark.slow
@case(stage=[0, 3], path=PATHS)
def test_a_skipped_first_step_writes_no_momentum(stage, path):
    model = Dot()
    inner = distopt.SGD(model.parameters(), lr=0.5, momentum=0.5, dampening=0.5, **PATHS[path])
    scaler = distopt.LossScaler(2)
    optimizer = distopt.ZeroOptimizer(
        model, inner, stage=stage, dtype=torch.float16, loss_scaler=scaler
    )
    step(model, optimizer, 60000.0)
    assert optimizer.overflow
    step(model, optimizer, 1.0)
    assert masters(optimizer).tolist() == [0.5] * 32
