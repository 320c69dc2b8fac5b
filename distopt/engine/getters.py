"""The config's values and the last update's, as the methods that DeepSpeed scripts call."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from distopt.engine.optimizer import EngineOptimizer

if TYPE_CHECKING:
    from distopt.engine.config import BatchSizes, Config


class Getters:
    """A part of ``Engine``. Any other value is an attribute of ``engine.config``."""

    config: "Config"
    _batch: "BatchSizes"
    _zero: EngineOptimizer
    _was_applied: bool
    _grad_norm: Tensor | None

    def was_step_applied(self) -> bool:
        """Whether the last :meth:`step` changed the weights."""
        return self._was_applied

    def get_global_grad_norm(self) -> float | None:
        """The 2-norm of the last update's gradient before clipping. One rank may ask alone."""
        return None if self._grad_norm is None else self._grad_norm.item()

    def get_lr(self) -> list[float]:
        """Each group's rate for the next update."""
        return self._zero._learning_rates()

    def get_mom(self) -> list[Any]:
        """Each group's ``betas``, or else its ``momentum``, or 0."""
        return [g.get("betas", g.get("momentum", 0.0)) for g in self._zero.param_groups]

    def train_batch_size(self) -> int:
        """The samples in one update, over all ranks and micro-batches."""
        return self._batch.total

    def train_micro_batch_size_per_gpu(self) -> int:
        """The samples in one forward on one rank."""
        return self._batch.micro

    def gradient_accumulation_steps(self) -> int:
        """The micro-batches in one update."""
        return self._batch.accumulation

    def get_batch_info(self) -> tuple[int, int, int]:
        """The batch size, the micro-batch size and the accumulation steps."""
        return self._batch

    def gradient_clipping(self) -> float:
        return self.config.gradient_clipping

    def fp16_enabled(self) -> bool:
        return self.config.fp16.enabled

    def bfloat16_enabled(self) -> bool:
        return self.config.bf16.enabled

    def torch_autocast_enabled(self) -> bool:
        return self.config.torch_autocast.enabled

    def loss_scale(self) -> float:
        """The fixed scale, or 0. The present one is ``engine.optimizer.loss_scale``."""
        return self.config.fp16.loss_scale

    def dynamic_loss_scale(self) -> bool:
        return self.config.fp16.loss_scale == 0

    def zero_optimization(self) -> bool:
        return self.config.zero_optimization.stage > 0

    def zero_optimization_stage(self) -> int:
        return self.config.zero_optimization.stage

    def zero_optimization_partition_weights(self) -> bool:
        return self.config.zero_optimization.stage == 3

    def sparse_gradients_enabled(self) -> bool:
        return self.config.sparse_gradients

    def optimizer_name(self) -> str | None:
        """In lower case. None unless the config's optimizer is in use."""
        return None if self.config.optimizer is None else self.config.optimizer.type.lower()

    def scheduler_name(self) -> str | None:
        return None if self.config.scheduler is None else self.config.scheduler.type

    def steps_per_print(self) -> int | None:
        return self.config.steps_per_print

    def wall_clock_breakdown(self) -> bool:
        return self.config.wall_clock_breakdown
