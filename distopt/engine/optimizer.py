"""The optimizer that ``initialize`` returns."""

from torch import Tensor
from torch.optim import Optimizer

from distopt.engine.groups import Groups
from distopt.zero.loss import backpropagate
from distopt.zero.model_parallel import ModelParallel
from distopt.zero.optimizer import ZeroOptimizer


class EngineOptimizer(ZeroOptimizer):
    """A ZeroOptimizer with the names that DeepSpeed scripts read, and what the engine needs."""

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer inside, or the first of several."""
        return self._optimizers[0]

    @property
    def loss_scale(self) -> float:
        return 1.0 if self.loss_scaler is None else self.loss_scaler.loss_scale

    cur_scale = loss_scale

    @property
    def _backwards(self) -> int:
        """How many backward passes have reached the model."""
        return self._core.schedule.backwards

    def backward(
        self, loss: Tensor, *, weight: float | Tensor | None = None, retain_graph: bool = False
    ) -> None:
        backpropagate(self._core, loss, weight, retain_graph=retain_graph)

    def _learning_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.param_groups]

    def _step_and_measure(self) -> Tensor:
        """Step, and return the gradient's norm before clipping."""
        is_measured_anyway = self.max_grad_norm is not None or self.loss_scaler is not None
        norm = None if is_measured_anyway else self.grad_norm()
        self.step()
        return self.grad_norm() if norm is None else norm

    def _span(self, groups: Groups) -> None:
        """From now on, norms and overflows are those of the whole model. Collective."""
        if groups.model is not None:
            device = self._core.weights.device
            self._core.model_parallel = ModelParallel(groups.model, device, groups.is_copy)
