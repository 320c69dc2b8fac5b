"""``Core``: what lies behind a wrapper, and the handshake that opens its collective calls."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distopt.comm.communicator import Communicator
from distopt.comm.fingerprint import Fingerprint
from distopt.comm.spans import span
from distopt.optim.wrapper import parameters_of
from distopt.precision.scalers import LossScaler
from distopt.zero.backward import GradientHooks
from distopt.zero.gradients import Gradients
from distopt.zero.guards.checks import (
    HYPERPARAMETERS,
    MODEL,
    check_membership,
    check_sparse,
    check_tensors,
    describe_groups,
    describe_layout,
)
from distopt.zero.guards.edits import NOBODY, EditWatch, Joined
from distopt.zero.guards.grad_proxy import GradProxies
from distopt.zero.model import ShardedModel
from distopt.zero.params import ParamInfo, collect_params
from distopt.zero.schedule import Schedule
from distopt.zero.sparse import SparseBucket
from distopt.zero.stage3 import Stage3
from distopt.zero.steppers import GradientOf
from distopt.zero.wrapped import divide, guard

#: Those that are in use.
CORES: "weakref.WeakSet[ZeroCore]" = weakref.WeakSet()


class Core:
    """Weights in buckets, and optimizers whose state and work are divided among the ranks.

    ``ZeroOptimizer`` adds the gradients to it. ``ZeroRedundancyOptimizer`` takes them from DDP.
    """

    def __init__(self, comm: Communicator, optimizers: Sequence[Optimizer]) -> None:
        self.comm, self.optimizers = comm, optimizers

    def sync_state(
        self,
        phase: str,
        same: Fingerprint | None = None,
        *,
        error: Exception | None = None,
        joined: Joined = NOBODY,
    ) -> None:
        """Catch up with what the user has done, and see that all ranks have done the same.

        Afterwards the shards hold the true gradients, and every trainable parameter's state is
        divided. ``error`` is this rank's objection to the call, which all ranks then raise.
        """
        try:
            self._catch_up()
        except (RuntimeError, TypeError, ValueError) as objection:
            error = error or objection
        same = {**self._fingerprint(), **(same or {})}
        edited = 0 if self.comm.rank in joined.ranks else self.edits.report()
        shares = self.comm.check_ranks(
            phase, same=same, share=(self._report(), edited), error=error
        )
        self._take_reports([report for report, _ in shares], phase)
        self.edits.compare([edited for _, edited in shares], phase, joined)
        for optimizer, stepper in self.wrapped:
            stepper.place(optimizer)

    def add_group(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        """Parameters that are new to the wrapper take rank 0's values. Collective."""
        count = len(optimizer.param_groups)
        try:
            with self.comm.checking("add_param_group()") as same:
                optimizer.add_param_group(group)
                new = self._new_params()
                same[MODEL] = describe_layout(new)
        except Exception:
            del optimizer.param_groups[count:]
            raise
        for info in new:
            self.comm.broadcast_tensor(info.param)
        self._follow_groups()

    def _adopt(self, sharded: ShardedModel) -> None:
        """Divide the optimizers' state along these buckets."""
        self.sharded, self.edits = sharded, EditWatch(sharded)
        self.wrapped = [divide(optimizer, sharded) for optimizer in self.optimizers]
        self._members: list[int] = []
        self._layout = describe_layout(sharded.infos)
        self._follow_groups()

    def _follow_groups(self) -> None:
        """Note which parameters the optimizers hold now."""
        members = [number for each in self.optimizers for number in map(id, parameters_of(each))]
        if members == self._members:
            return
        if new := self._new_params():
            self._layout |= describe_layout(new)
            self._add_params(new)
        self._members, held = members, set(members)
        for info in self.sharded.infos:
            info.in_optimizer = id(info.param) in held

    def _new_params(self) -> list[ParamInfo]:
        """Those that the optimizers have gained. Raises if any parameter can't be stepped."""
        raise NotImplementedError

    def _add_params(self, infos: Sequence[ParamInfo]) -> None:
        raise NotImplementedError

    def _catch_up(self) -> None:
        self._follow_groups()

    def _fingerprint(self) -> Fingerprint:
        groups = describe_groups(self.optimizers, [info.param for info in self.sharded.infos])
        return {HYPERPARAMETERS: groups, MODEL: self._layout}

    def _report(self) -> Any:
        """What this rank tells the others in ``sync_state``."""

    def _take_reports(self, reports: list[Any], phase: str) -> None:
        """Act on them."""


class ZeroCore(Core):
    """Only the wrapper holds it. When that is dropped, the hooks and the gradients go too.

    Attributes:
        stage3: None below stage 3.
    """

    def __init__(
        self,
        model: nn.Module,
        schedule: Schedule,
        stage3: Stage3 | None,
        optimizers: Sequence[Optimizer],
        loss_scaler: LossScaler | None,
    ) -> None:
        self.model, self.schedule, self.stage3 = model, schedule, stage3
        self.gradients = Gradients(schedule, loss_scaler)
        self.proxies = GradProxies(self.gradients)
        # The collectives of SyncBatchNorm's backward are the only ones of a model that we can see.
        communicates = any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
        self.hooks = GradientHooks(self.proxies, overlaps=stage3 is not None or not communicates)
        if stage3 is not None:
            stage3.gradient_hooks = weakref.ref(self.hooks)
        super().__init__(schedule.comm, optimizers)
        self._adopt(schedule.sharded)
        for each in self.wrapped:
            guard(each)
        self._update: tuple[object, Update] | None = None
        self._retirement: str | None = None
        CORES.add(self)

    def sync_state(self, phase: str, same: Fingerprint | None = None, **options: Any) -> None:
        self.check_in_use()
        self.gradients.check_free()
        if self.stage3 is not None:
            self.stage3.abandon_calls()
        self.schedule.follow_streams()
        super().sync_state(phase, same, **options)

    def update(self) -> "Update":
        """For the present gradients, after ``sync_state``."""
        basis = (
            self.gradients.live.copy(),
            self._members,
            [len(group["params"]) for each in self.optimizers for group in each.param_groups],
            [len(stepper.placed) for _, stepper in self.wrapped],
            # The masters are new tensors after they have moved.
            [id(bucket.master) for bucket in self.sharded.buckets],
            [bucket.shard.data_ptr() for bucket in self.sharded.buckets],
        )
        if self._update is None or self._update[0] != basis:
            self._update = basis, Update(self, self.gradients.piece_if_live)
        return self._update[1]

    def objection_inside_gathered(self, phase: str) -> Exception | None:
        if self.stage3 is None or not self.stage3.pinned:
            return None
        return RuntimeError(
            f"{phase} can't run inside `with optimizer.gathered():` at stage 3, where the model "
            "uses a copy of the shards. Call it after the block."
        )

    def check_in_use(self) -> None:
        if self._retirement is not None:
            raise RuntimeError(self._retirement)

    def retire(self, reason: str) -> None:
        """Stop following the model. Every later use raises ``reason``."""
        self._retirement, self._update = reason, None
        self.hooks.remove()
        CORES.discard(self)

    def _new_params(self) -> list[ParamInfo]:
        sharded = self.sharded
        check_membership(self.model, self.optimizers)
        check_sparse(self.model, self.optimizers, sharded.options.stage)
        held = (param for each in self.optimizers for param in parameters_of(each))
        new = {id(param) for param in held if sharded.info_of(param) is None}
        infos = collect_params(self.model, dtype=sharded.options.dtype, only=new) if new else []
        check_tensors(infos, sharded.options)
        return infos

    def _add_params(self, infos: Sequence[ParamInfo]) -> None:
        for info in infos:
            info.param.data = info.param.data.to(info.dtype)
            self.sharded.add_param(info)
            self.hooks.watch(info)

    def _catch_up(self) -> None:
        super()._catch_up()
        self.proxies.refresh()

    def _fingerprint(self) -> Fingerprint:
        return {**super()._fingerprint(), **self.proxies.fingerprint()}

    def _report(self) -> Any:
        return self.gradients.report(), self.proxies.exposed()

    def _take_reports(self, reports: list[Any], phase: str) -> None:
        self.proxies.reduce_rest([report for report, _ in reports])
        self.proxies.compare_exposed([exposed for _, exposed in reports], phase)


class Update:
    """The optimizers' step on the masters, and the all-gather of the new weights.

    It can run again for as long as the groups, the masters and the gradients are the same tensors.
    Cutting every parameter's pieces anew would take longer than stepping small ones.

    Attributes:
        takes_factor: Whether the optimizers can multiply the gradients as they read them.
    """

    def __init__(self, core: Core, gradient_of: GradientOf) -> None:
        wrapped = core.wrapped
        changing = [set(each.stepper.may_change(each.optimizer, gradient_of)) for each in wrapped]
        by_any = set().union(*changing)
        unfused = [s for s, each in zip(changing, wrapped, strict=True) if not each.is_fused()]
        self.takes_factor = all(each.stepper.takes_factor for each in wrapped)
        self._edits = core.edits
        self._changes = {
            bucket: infos
            for bucket in core.sharded.buckets
            if (infos := [info for info in bucket.infos if info in by_any])
        }
        # Here the kernel looks for edits and writes the 16-bit weights, in its one pass.
        self._fused = {
            bucket
            for bucket in self._changes
            if bucket.has_rounded_copy() and all(s.isdisjoint(bucket.infos) for s in unfused)
        }
        self._sparse = [bucket for bucket in self._changes if isinstance(bucket, SparseBucket)]
        self._calls = [stepper.plan(each, gradient_of, self._fused) for each, stepper in wrapped]

    def run(self, factor: Tensor | None = None) -> None:
        """Step bucket by bucket. An all-gather travels while the next is stepped. Collective."""
        with span("update"):
            for sparse in self._sparse:
                sparse.before_step()
            for bucket in self._changes.keys() - self._fused:
                bucket.read_master()
            self._call(None, factor)
        gathers = []
        for bucket, infos in self._changes.items():
            with span("update"):
                self._call(bucket.index, factor)
            write = bucket.all_gather_params if bucket in self._fused else bucket.write_master
            gathers.append(write(infos, "weights"))
        for gather in gathers:
            gather.wait()
        self._edits.accept()

    def _call(self, key: int | None, factor: Tensor | None) -> None:
        for calls in self._calls:
            if key in calls:
                calls[key](factor)


def release(sharded: ShardedModel, stage3: Stage3 | None, device: torch.device | None) -> None:
    """Make the model plain again. Collective."""
    if stage3 is not None:
        stage3.close()
    sharded.release(device)
