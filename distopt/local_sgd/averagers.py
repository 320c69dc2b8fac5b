"""torch's two schedules for averaging weights."""

import warnings
from collections.abc import Mapping

import torch.distributed as dist
from torch import Tensor, nn

from distopt.comm.subgroups import split_group
from distopt.local_sgd.base import BUCKET_MB, ModelAverager, whole_number
from distopt.local_sgd.group import AveragingGroup


class PeriodicModelAverager(ModelAverager):
    """Averages the ranks' weights after step ``warmup_steps``, and every ``period`` steps then.

    Steps count from 0. Every rank of the group builds it, at the same point.

    Args:
        period: Steps from one averaging to the next.
        warmup_steps: Steps with no averaging, during which DDP keeps the ranks equal.
        process_group: The ranks to average over. By default all.
        buffers: A module whose floating-point buffers are averaged too.
        bucket_mb: The most that travels at once, in MiB.

    Attributes:
        step: How many steps it has counted.

    Example:
        >>> import torch, distopt
        >>> def weights():
        ...     weight = torch.nn.Parameter(torch.zeros(()))
        ...     averager, seen = distopt.PeriodicModelAverager(period=3), []
        ...     for step in range(4):
        ...         weight.data += 2 * distopt.rank()
        ...         averager.average_parameters([weight])
        ...         seen.append(weight.item())
        ...     return seen
        >>> distopt.launch(weights, world_size=2)
        [[1.0, 1.0, 1.0, 4.0], [1.0, 3.0, 5.0, 4.0]]

    Lin et al., `Don't Use Large Mini-Batches, Use Local SGD <https://arxiv.org/abs/1808.07217>`_,
    2020.
    """

    def __init__(
        self,
        period: int,
        warmup_steps: int = 0,
        process_group: "dist.ProcessGroup | None" = None,
        *,
        buffers: nn.Module | None = None,
        bucket_mb: float = BUCKET_MB,
    ) -> None:
        with self._constructing(warmup_steps, process_group, buffers, bucket_mb) as settings:
            settings["period"] = self.period = whole_number("period", period, least=1)
        _warn_if_every_step(self.period)

    def _after_local_step(self, params: dict[int, Tensor]) -> AveragingGroup | None:
        is_due = (self.step - self.warmup_steps) % self.period == 0
        return self._average(self._everyone, params.values()) if is_due else None


class HierarchicalModelAverager(ModelAverager):
    """Averages often within small groups of consecutive ranks, and rarely over all.

    After each step from ``warmup_steps`` on, the longest period that divides the step's number
    decides. Steps count from 0. Every rank of the group builds it, at the same point.

    Args:
        period_group_size_dict: ``{period: ranks in a group}``, with rising periods. Each size
            divides the number of ranks, and the last equals it.
        warmup_steps: Steps with no averaging, during which DDP keeps the ranks equal.
        process_group: The ranks to average over. By default all.
        buffers: A module whose floating-point buffers are averaged too.
        bucket_mb: The most that travels at once, in MiB.

    Attributes:
        step: How many steps it has counted.
        period_process_group_dict: This rank's group for each period.

    Example:
        >>> import torch, distopt
        >>> def weight_after_step_2():
        ...     weight = torch.nn.Parameter(torch.zeros(()))
        ...     averager = distopt.HierarchicalModelAverager({2: 2, 8: 4})
        ...     for step in range(3):
        ...         weight.data.fill_(distopt.rank())
        ...         averager.average_parameters([weight])
        ...     return weight.item()
        >>> distopt.launch(weight_after_step_2, world_size=4)
        [0.5, 0.5, 2.5, 2.5]
    """

    def __init__(
        self,
        period_group_size_dict: Mapping[int, int] | None = None,
        warmup_steps: int = 0,
        process_group: "dist.ProcessGroup | None" = None,
        *,
        buffers: nn.Module | None = None,
        bucket_mb: float = BUCKET_MB,
    ) -> None:
        with self._constructing(warmup_steps, process_group, buffers, bucket_mb) as settings:
            sizes = _check_levels(period_group_size_dict, self._everyone.size)
            settings["period_group_size_dict"] = sizes
        _warn_if_every_step(max(sizes))
        everyone, phase = self._everyone, "HierarchicalModelAverager()"
        by_size = {everyone.size: everyone}
        for size in sorted(set(sizes.values()) - {everyone.size}):
            by_size[size] = AveragingGroup(
                split_group(everyone.group, everyone.rank // size, phase), phase
            )
        self._groups = list(by_size.values())
        self._levels = {period: by_size[size] for period, size in sizes.items()}
        self.period_process_group_dict = {period: c.group for period, c in self._levels.items()}

    def _after_local_step(self, params: dict[int, Tensor]) -> AveragingGroup | None:
        due = [period for period in self._levels if self.step % period == 0]
        return self._average(self._levels[max(due)], params.values()) if due else None


def check_group_size(name: str, size: object, ranks: int) -> int:
    size = whole_number(name, size, least=1)
    if ranks % size:
        raise ValueError(f"{name} is {size}, which doesn't divide {ranks} ranks. Pass a divisor.")
    return size


def _check_levels(levels: object, ranks: int) -> dict[int, int]:
    if not isinstance(levels, Mapping) or not levels:
        raise ValueError(
            f"period_group_size_dict is {levels!r}. Pass {{period: ranks in a group}}, such as "
            f"{{8: {ranks}}}."
        )
    sizes = {
        whole_number("A period", period, least=1): check_group_size("A group's size", size, ranks)
        for period, size in levels.items()
    }
    if list(sizes) != sorted(sizes):
        raise ValueError(f"The periods are {list(sizes)}. List them from short to long.")
    if sizes[max(sizes)] != ranks:
        raise ValueError(
            f"The last group's size is {sizes[max(sizes)]}, so the {ranks} ranks would never all "
            f"be averaged. Make it {ranks}."
        )
    return sizes


def _warn_if_every_step(period: int) -> None:
    if period == 1:
        warnings.warn(
            "With a period of 1, averaging sends as much as DDP does, and later in the step. "
            "Use a longer period, or DDP alone.",
            stacklevel=3,
        )
