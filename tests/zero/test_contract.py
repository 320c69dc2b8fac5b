"""N ranks compute what one plain process computes for the mean of their losses."""

import copy

import pytest
import torch
from torch import optim

import distopt
from tests import transports
from tests.ranks import Cases
from tests.zero.support import SMALL_BUCKETS, STAGES, Net, assert_close, batch


class Trust(optim.Optimizer):
    """A class that the library has never heard of. It needs whole tensors, and counts its calls."""

    def __init__(self, params, lr=0.02):
        super().__init__(params, {"lr": lr, "calls": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for param in (param for param in group["params"] if param.grad is not None):
                state = self.state[param]
                state["rows"] = state.get("rows", 0) + param.grad.square().mean(-1, keepdim=True)
                update = param.grad / (state["rows"].sqrt() + 1e-3)
                param -= group["lr"] / group["calls"] * (1 + param.norm()) * update


class CenteredSGD(optim.SGD):
    """A subclass of an elementwise optimizer that isn't elementwise."""

    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                param.grad -= param.grad.mean(0) / 2
        super().step()


def one(kind, **settings):
    def build(params):
        groups = [{"params": params[::2]}, {"params": params[1::2], "lr": 0.003}]
        return [kind(groups, **{"lr": 0.01, **settings})]

    return build


def muon_and_adamw(params):
    return [
        optim.Muon([param for param in params if param.dim() == 2], lr=0.02),
        optim.AdamW([param for param in params if param.dim() != 2], lr=0.01),
    ]


OPTIMIZERS = {
    "sgd": one(optim.SGD),
    "sgd-nesterov": one(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1, foreach=True),
    "sgd-dampened": one(optim.SGD, momentum=0.9, dampening=0.5, maximize=True),
    "adam-amsgrad": one(optim.Adam, amsgrad=True, weight_decay=0.1),
    "adamw": one(optim.AdamW),
    "adamw-foreach": one(optim.AdamW, foreach=True),
    "adamw-fused": one(optim.AdamW, fused=True),
    "adadelta": one(optim.Adadelta, lr=1.0),
    "adafactor": one(optim.Adafactor),
    "adagrad": one(optim.Adagrad, initial_accumulator_value=0.3, lr_decay=0.1),
    "adamax": one(optim.Adamax),
    "asgd": one(optim.ASGD, t0=1),
    "nadam": one(optim.NAdam),
    "radam": one(optim.RAdam),
    "rmsprop": one(optim.RMSprop, centered=True, momentum=0.5),
    "rprop": one(optim.Rprop),
    "muon+adamw": muon_and_adamw,
    "unknown": one(Trust),
    "subclass": one(CenteredSGD, momentum=0.9),
}
PRECISIONS = ["float64", "float32", "bfloat16", "float16"]
STEPS, MAX_NORM, LOSS_SCALE = 3, 2.0, 256.0


class Plain:
    """One process, with the textbook's mixed precision. It shares no code with the library."""

    def __init__(self, model, build, dtype):
        self.masters, self.working = copy.deepcopy(model), copy.deepcopy(model).to(dtype)
        self.optimizers = build(list(self.masters.parameters()))
        self.scale = LOSS_SCALE if dtype == torch.float16 else 1.0
        for master in self.masters.parameters():
            if not master.requires_grad:
                master.copy_(master.to(dtype))

    def step(self, step):
        masters, ranks = list(self.masters.parameters()), distopt.world_size()
        self.masters.zero_grad()
        for rank in range(ranks):
            self.working.zero_grad()
            (self.working(batch(step, rank)) * self.scale).backward()
            for master, param in zip(masters, self.working.parameters(), strict=True):
                if param.grad is not None:
                    term = param.grad.to(master.dtype) / (ranks * self.scale)
                    master.grad = term if master.grad is None else master.grad + term
        norm = torch.nn.utils.clip_grad_norm_(masters, MAX_NORM)
        for optimizer in self.optimizers:
            optimizer.step()
        self.working.load_state_dict(self.masters.state_dict())
        return norm

    def state(self):
        groups = [(each, group) for each in self.optimizers for group in each.param_groups]
        states = [each.state.get(param) for each, group in groups for param in group["params"]]
        return {number: state for number, state in enumerate(states) if state}


def check(build, build_plain, precision, transport, **options):
    dtype = getattr(torch, precision)
    model = Net().to(distopt.device(), torch.promote_types(dtype, torch.float32))
    plain = Plain(model, build_plain, dtype)
    # Muon rounds to bfloat16 inside, so the last bit of a float32 sum can move its update by 1%.
    rounds = build is muon_and_adamw and dtype != torch.float64
    tolerance = {"atol": 5e-4, "rtol": torch.finfo(dtype).eps} if rounds else {}

    with transports.using(transport):
        optimizer = distopt.ZeroOptimizer(
            model,
            build(list(model.parameters())),
            dtype=dtype if dtype.itemsize == 2 else None,
            loss_scaler=distopt.LossScaler(LOSS_SCALE) if dtype == torch.float16 else None,
            max_grad_norm=MAX_NORM,
            bucket_mb=SMALL_BUCKETS,
            **options,
        )
        for step in range(STEPS):
            optimizer.backward(model(batch(step, distopt.rank())))
            optimizer.step()
            optimizer.zero_grad()
            norm = plain.step(step)
            assert step > 0 or norm > MAX_NORM, "the test must clip"
            assert_close(optimizer.grad_norm(), norm)
            weights = model.state_dict()
            assert_close(weights, plain.working.state_dict(), **tolerance)
            # Masters that differ in their last bit can round apart. Go on from the same rounding.
            plain.working.load_state_dict(weights)
        assert_close(optimizer.state_dict()["state"], plain.state())
        assert_close(optimizer.unwrap().state_dict(), plain.masters.state_dict(), **tolerance)


def check_transport(stage, transport, name, precision, offload):
    check(OPTIMIZERS[name], OPTIMIZERS[name], precision, transport, stage=stage, offload=offload)


TRANSPORT_CHOICES = {
    "stage": STAGES,
    "transport": transports.NAMES,
    "name": ["sgd-nesterov", "unknown"],
    "precision": ["float32", "bfloat16"],
    "offload": [False, True],
}
test_each_transport_on_one_rank = Cases(1).pairs(**TRANSPORT_CHOICES)(check_transport)
test_each_transport_on_two_ranks = pytest.mark.slow(
    Cases(2).pairs(**TRANSPORT_CHOICES)(check_transport)
)
on_three_ranks = Cases(3)
test_each_transport_on_three_ranks = pytest.mark.slow(
    on_three_ranks.pairs(**TRANSPORT_CHOICES)(check_transport)
)


@pytest.mark.slow
@on_three_ranks.pairs(stage=STAGES, name=OPTIMIZERS, precision=PRECISIONS)
def test_each_optimizer_and_precision(stage, name, precision):
    check(OPTIMIZERS[name], OPTIMIZERS[name], precision, "shm", stage=stage)


def test_every_optimizer_of_torch_is_in_the_contract_or_refused_or_sparse():
    kinds = {each for each in vars(optim).values() if isinstance(each, type)} - {optim.Optimizer}
    built = {type(each) for build in OPTIMIZERS.values() for each in build([*Net().parameters()])}
    assert kinds - built == {optim.LBFGS, optim.SparseAdam}
