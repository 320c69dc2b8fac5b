"""The optimizers with ``fused=True`` on the Triton kernels: interpreted, and on a GPU."""

import contextlib
import functools
import warnings

import pytest
import torch

import distopt
from distopt.optim.kernels import choice
from distopt.optim.kernels.fused import FusedKernels
from tests.optim.triton_support import interpreted_and_on_a_gpu, kernels, stop_interpreter


@pytest.fixture(scope="module", autouse=True)
def _interpreter():
    yield
    stop_interpreter()


@contextlib.contextmanager
def triton_only():
    """Gives Triton the CPU's tensors too, and fails on a fallback. Yields the kernels' names."""
    launched, table, launch = [], kernels().Table, kernels().Table.launch

    def record(self, kernel, *arguments, **named):
        launched.append(kernel.fn.__name__)
        launch(self, kernel, *arguments, **named)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("error", "The fused")
        patch.setattr(choice, "_fused", functools.cache(lambda device: FusedKernels(kernels)))
        patch.setattr(table, "launch", record)
        yield launched


class PlainLamb(torch.optim.Optimizer):
    def __init__(self, params, lr, eps, weight_decay, foreach):
        super().__init__(params, {})
        self.lr, self.eps, self.decay = lr, eps, weight_decay

    @torch.no_grad()
    def step(self):
        for w in (w for w in self.param_groups[0]["params"] if w.grad is not None):
            t, m, v = self.state[w].get("all", (0, 0, 0))
            t, m, v = t + 1, 0.9 * m + 0.1 * w.grad, 0.999 * v + 0.001 * w.grad**2
            self.state[w]["all"] = t, m, v
            u = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + self.eps) + self.decay * w
            w -= self.lr * w.norm() / u.norm() * u


OPTIMIZERS = {
    "AdamW": (torch.optim.AdamW, {"eps": 0.1, "weight_decay": 0.3, "amsgrad": True}),
    "SGD": (torch.optim.SGD, {"momentum": 0.8, "dampening": 0.4}),
    "Lamb": (PlainLamb, {"eps": 0.1, "weight_decay": 0.3}),
}


@interpreted_and_on_a_gpu
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_awkward_parameters_follow_a_float64_for_loop(device, name):
    def draw(*shape):
        return torch.randn(shape, device=device)

    weights = [
        draw(),
        draw(0, 3),
        draw(40, 30).T,
        draw(6, 5, 7, 7).to(memory_format=torch.channels_last),
        draw(9, 1, 4).transpose(0, 1),
        draw(1101)[1:],
        draw(20, 30),  # its gradient is transposed
        draw(50),  # it has no gradient in the first step
    ]
    exact = [weight.to("cpu", torch.float64) for weight in weights]
    plain, options = OPTIMIZERS[name]
    theirs = plain(exact, lr=0.1, foreach=False, **options)
    with triton_only() as launched:
        lr = torch.tensor(0.1, device=device)
        ours = getattr(distopt, name)(weights, lr=lr, fused=True, **options)
        for step in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            weights[-2].grad = draw(30, 20).T
            if step == 0:
                weights[-1].grad = None
            for weight, twin in zip(weights, exact, strict=True):
                twin.grad = None if weight.grad is None else weight.grad.to("cpu", torch.float64)
            launched.clear()
            ours.step()
            theirs.step()

    # One launch for each step count, where that matters.
    lamb = ["lamb_moments", "add_up_blocks"] * 2 + ["lamb_apply"] * 2
    assert launched == {"AdamW": ["adam"] * 2, "SGD": ["sgd"], "Lamb": lamb}[name]
    for weight, twin in zip(weights, exact, strict=True):
        torch.testing.assert_close(weight.cpu().double(), twin, rtol=2e-6, atol=2e-6)


@interpreted_and_on_a_gpu
def test_a_clipped_mixed_precision_step_is_a_norm_and_one_pass(device):
    model = torch.nn.Linear(41, 30).to(device, torch.bfloat16)
    exact = [param.detach().to("cpu", torch.float64) for param in model.parameters()]
    options = {"lr": 1e-3, "eps": 0.01, "weight_decay": 0.3}
    theirs = torch.optim.AdamW(exact, foreach=False, **options)
    with triton_only() as launched:
        ours = distopt.AdamW(model.parameters(), fused=True, **options)
        ours = distopt.ZeroOptimizer(model, ours, stage=0, max_grad_norm=1.0, device=device)
        for step in range(4):
            if step == 2:
                model.bias.data[3] = exact[1][3] = 0.5
            gradients = [torch.randn_like(param) for param in model.parameters()]
            pairs = zip(model.parameters(), gradients, strict=True)
            sum((param * gradient).sum() for param, gradient in pairs).backward()
            launched.clear()
            ours.step()
            ours.zero_grad()
            for twin, gradient in zip(exact, gradients, strict=True):
                twin.grad = gradient.to("cpu", torch.float64)
            torch.nn.utils.clip_grad_norm_(exact, 1.0)
            theirs.step()

    assert launched == ["squares_by_block", "add_up_blocks", "adam"]
    for param, twin in zip(model.parameters(), exact, strict=True):
        # Half a gap of bf16: one rounding of a master that is right.
        torch.testing.assert_close(param.detach().cpu().double(), twin, rtol=2**-8, atol=1e-7)
