"""What an engine times, prints and writes for TensorBoard."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from distopt.comm import world
from distopt.engine.optimizer import EngineOptimizer
from distopt.engine.timers import ThroughputTimer, Timers

if TYPE_CHECKING:
    from distopt.engine.config import Config

_PHASES = ("forward", "backward", "step")


class Monitor:
    """Sends nothing between ranks: the loss and the times are rank 0's own."""

    def __init__(self, config: "Config", batch_size: int) -> None:
        self.timers, self.throughput = Timers(), ThroughputTimer(batch_size)
        self._period, self._is_timing = config.steps_per_print, config.wall_clock_breakdown
        self._speaks = world.rank() == 0
        self._writer = _open_writer(config) if config.tensorboard.enabled and self._speaks else None
        self._loss: Tensor | None = None
        self._backwards = self._timed_updates = 0

    @torch._disable_dynamo
    def note_start(self) -> None:
        """A micro-batch begins, unless one has already."""
        self.throughput.start()

    def timing(self, phase: str) -> AbstractContextManager[Any]:
        return self.timers(phase) if self._is_timing else nullcontext()

    def note_loss(self, loss: Tensor) -> None:
        if self._speaks and (self._period or self._writer):
            value = loss.detach().float().reshape(())
            self._loss = value.clone() if self._loss is None else self._loss + value
            self._backwards += 1

    def note_update(
        self, optimizer: EngineOptimizer, step: int, skipped: int, samples: int
    ) -> None:
        """The host waits for the device only where there is something to print or to write."""
        loss = None if self._loss is None else self._loss / self._backwards
        self._loss, self._backwards = None, 0
        self._timed_updates += 1
        is_due = not self._period or step % self._period == 0
        if self._period and is_due and self._speaks:
            print(self._progress(optimizer, step, skipped, loss), flush=True)
        scalars = {} if self._writer is None else _scalars(optimizer, loss)
        if self._is_timing and is_due:
            count, self._timed_updates = self._timed_updates, 0
            for phase in _PHASES if self._writer is not None else ():
                scalars[f"elapsed_time_ms_{phase}"] = self.timers(phase).elapsed(False) / count
            self.timers.log(_PHASES, normalizer=count)
        if self._writer is not None:
            for name, value in scalars.items():
                self._writer.add_scalar(f"Train/Samples/{name}", value, samples)
            # Nothing tells us when the training ends.
            self._writer.flush()

    def _progress(
        self, optimizer: EngineOptimizer, step: int, skipped: int, loss: Tensor | None
    ) -> str:
        rates = ", ".join(dict.fromkeys(f"{rate:.4g}" for rate in optimizer._learning_rates()))
        parts = [f"step {step}"]
        if loss is not None:
            parts.append(f"loss: {loss.item():.4f}")
        parts.append(f"lr: {rates}")
        if (scale := _scale(optimizer)) is not None:
            parts.append(f"loss scale: {scale:g}")
        if scale is not None or skipped:
            parts.append(f"skipped: {skipped}")
        if speed := self.throughput.avg_samples_per_sec():
            parts.append(f"samples/s: {speed:.1f}")
        return " | ".join(parts)


def _scalars(optimizer: EngineOptimizer, loss: Tensor | None) -> dict[str, float]:
    found = {
        "train_loss": None if loss is None else loss.item(),
        "lr": optimizer._learning_rates()[0],
        "loss_scale": _scale(optimizer),
    }
    return {name: value for name, value in found.items() if value is not None}


def _scale(optimizer: EngineOptimizer) -> float | None:
    scaler = optimizer.loss_scaler
    return None if scaler is None else scaler.loss_scale


def _open_writer(config: "Config") -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ImportError(
            "tensorboard.enabled needs TensorBoard. Run `pip install tensorboard`, or pass "
            'overrides={"tensorboard.enabled": False}.'
        ) from error
    folder = Path(config.tensorboard.output_path).expanduser() / config.tensorboard.job_name
    return SummaryWriter(str(folder))
