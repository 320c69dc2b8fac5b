"""The doctor's trials: a few steps of ZeRO on the ranks, compared with one plain process."""

import copy
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

import distopt
from distopt.examples import GPT, GPTConfig

_MODEL = GPTConfig(vocab_size=61, context=8, width=24, layers=2, heads=2)
_STEPS, _ROWS = 3, 4
_BUCKET_MB = 0.02  # so that even this model has several
_MAX_NORM = 0.5
# With the usual eps, Adam would turn the rounding of a tiny gradient into a whole step.
_LR, _EPS = 0.02, 0.01


@dataclass(frozen=True)
class Trial:
    """One way to train. ``optimizer`` must compute what torch's AdamW does."""

    stage: int
    bf16: bool = False
    offload: bool = False
    fused: bool = False
    optimizer: type[torch.optim.Optimizer] = torch.optim.AdamW

    def __str__(self) -> str:
        options = [name for name in ("bf16", "offload", "fused") if getattr(self, name)]
        return ", ".join([f"stage {self.stage}", *options])

    @property
    def tolerance(self) -> float:
        """Masters that differ in their last bit can round apart in bf16, which adds about 0.5%."""
        return 2e-2 if self.bf16 else 1e-4


TRIALS = (
    *(Trial(stage) for stage in (0, 1, 2, 3)),
    *(Trial(stage, bf16=True) for stage in (1, 2, 3)),
    *(Trial(stage, bf16=True, offload=True) for stage in (2, 3)),
    Trial(1, fused=True, optimizer=distopt.AdamW),
    *(Trial(stage, bf16=True, fused=True, optimizer=distopt.AdamW) for stage in (2, 3)),
)


def difference(trial: Trial) -> float:
    """How far the worst rank is from one process, in the weights' change or in a gradient norm.

    Collective. The difference is relative, and a NaN counts as infinite.
    """
    torch.manual_seed(0)
    model = GPT(_MODEL).to(distopt.device())
    start = _flat(model.parameters())
    expected, expected_norms = _train_plain(copy.deepcopy(model), trial)
    with warnings.catch_warnings():
        # Or foreach would quietly take the place of a wrong kernel, and pass.
        warnings.filterwarnings("error", "The fused .* failed its check")
        weights, norms = _train_zero(model, trial)
    in_weights = (weights - expected).norm() / (expected - start).norm()
    in_norms = (norms / expected_norms - 1).abs().max()
    worst = torch.maximum(in_weights, in_norms).nan_to_num(torch.inf, torch.inf)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst.item()


def _train_zero(model: GPT, trial: Trial) -> tuple[Tensor, Tensor]:
    settings: dict = {"lr": _LR, "eps": _EPS} | ({"fused": True} if trial.fused else {})
    optimizer = distopt.ZeroOptimizer(
        model,
        trial.optimizer(model.parameters(), **settings),
        stage=trial.stage,
        dtype=torch.bfloat16 if trial.bf16 else None,
        offload=trial.offload,
        max_grad_norm=_MAX_NORM,
        bucket_mb=_BUCKET_MB,
    )
    norms = []
    for step in range(_STEPS):
        model(*_batch(step, distopt.rank())).backward()
        optimizer.step()
        norms.append(optimizer.grad_norm())
        optimizer.zero_grad()
    return _flat(optimizer.unwrap().parameters()), _flat(norms)


def _train_plain(masters: GPT, trial: Trial) -> tuple[Tensor, Tensor]:
    """The textbook's mixed precision, on every rank's batch in turn, with torch alone."""
    optimizer = torch.optim.AdamW(masters.parameters(), lr=_LR, eps=_EPS, foreach=False)
    ranks, norms = distopt.world_size(), []
    for step in range(_STEPS):
        working = copy.deepcopy(masters).to(torch.bfloat16 if trial.bf16 else torch.float32)
        by_rank = [
            torch.autograd.grad(working(*_batch(step, rank)), list(working.parameters()))
            for rank in range(ranks)
        ]
        for master, *gradients in zip(masters.parameters(), *by_rank, strict=True):
            master.grad = torch.stack(gradients).float().mean(0)
        norms.append(torch.nn.utils.clip_grad_norm_(masters.parameters(), _MAX_NORM))
        optimizer.step()
    return _flat(masters.parameters()), _flat(norms)


def _batch(step: int, rank: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(_STEPS * rank + step)
    tokens = torch.randint(_MODEL.vocab_size, (_ROWS, _MODEL.context + 1), generator=generator)
    return tokens[:, :-1].to(distopt.device()), tokens[:, 1:].to(distopt.device())


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().cpu().double() for tensor in tensors])
