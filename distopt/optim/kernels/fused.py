"""What stands between an optimizer and a set of fused kernels, for every device.

A kernel gets only flat tensors, and only after it has passed a trial. foreach does the rest.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt.optim.kernels import foreach, self_check
from distopt.optim.kernels.interface import AdamRule, Batch, Kernels, LambRule, SgdRule
from distopt.optim.kernels.layout import columns_of, select, sort_rows
from distopt.optim.kernels.rows import join_rows, take_rows

FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class FusedKernels:
    """``Kernels`` for one device that take any layout.

    Args:
        load: Imports the kernels themselves.
    """

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load = load
        self._trusted: dict[Hashable, Kernels] = {}

    def adam(self, batch: Batch, rule: AdamRule) -> None:
        options = (rule.decoupled, rule.amsgrad, isinstance(rule.lr, Tensor))
        for kernels, part, _ in self._parts("Adam", self_check.check_adam, batch, rule, options):
            kernels.adam(part, rule)
        _mark_written(batch.weights, *batch.beside_weights(), *batch.states, *batch.scales)

    def sgd(self, batch: Batch, rule: SgdRule) -> None:
        options = (rule.nesterov, rule.first, bool(rule.dampening), isinstance(rule.lr, Tensor))
        for kernels, part, _ in self._parts("SGD", self_check.check_sgd, batch, rule, options):
            kernels.sgd(part, rule)
        _mark_written(batch.weights, *batch.beside_weights(), *batch.states, *batch.scales)

    def lamb_moments(self, batch: Batch, rule: LambRule) -> Tensor:
        parts = self._parts("Lamb", self_check.check_lamb, batch, rule, ())
        sums = [(rows, kernels.lamb_moments(part, rule)) for kernels, part, rows in parts]
        _mark_written(*batch.states)
        return join_rows(sums, (len(batch.weights), 2), batch.weights[0].device)

    def lamb_apply(self, batch: Batch, rule: LambRule, step_sizes: Tensor) -> None:
        for kernels, part, rows in self._parts("Lamb", self_check.check_lamb, batch, rule, ()):
            kernels.lamb_apply(part, rule, take_rows(step_sizes, rows))
        _mark_written(batch.weights, *batch.beside_weights())

    def sums_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        if not tensors or tensors[0].dtype not in FUSED_DTYPES:
            return foreach.sums_of_squares(tensors)
        first = tensors[0]
        fused = self._tried(
            "norm", first, (), lambda kernels: self_check.check_sums_of_squares(kernels, first)
        )
        sums = [
            (rows, kernels.sums_of_squares([tensors[i] for i in rows]))
            for kernels, rows in zip((fused, foreach), sort_rows([tensors]), strict=True)
            if rows
        ]
        return join_rows(sums, (len(tensors),), first.device)

    def _parts(
        self,
        name: str,
        check: Callable[[Kernels, Batch, Any], None],
        batch: Batch,
        rule: AdamRule | SgdRule | LambRule,
        options: Hashable,
    ) -> Iterator[tuple[Kernels, Batch, Sequence[int]]]:
        flat, strided = sort_rows(columns := columns_of(batch))
        if flat:
            # Whatever a kernel may be compiled for gets a trial of its own.
            variant = (
                options,
                rule.maximize,
                bool(rule.weight_decay),
                *(column[0].dtype for column in columns),
                batch.gradient_factor is None,
            )
            fused = self._tried(name, batch.weights[0], variant, lambda k: check(k, batch, rule))
            yield fused, select(batch, flat), flat
        if strided:
            yield foreach, select(batch, strided), strided

    def _tried(
        self, name: str, like: Tensor, variant: Hashable, check: Callable[[Kernels], None]
    ) -> Kernels:
        key = (name, like.dtype, variant)
        if key not in self._trusted:
            try:
                kernels = self._load()
                check(kernels)
            except Exception as error:
                kernels = foreach
                warnings.warn(
                    f"The fused {name} kernel for {like.dtype} failed its check on {like.device}, "
                    f"so the slower foreach runs in its place. {type(error).__name__}: {error}",
                    RuntimeWarning,
                    stacklevel=2,
                )
            self._trusted[key] = kernels
        return self._trusted[key]


def _mark_written(*columns: Sequence[Tensor]) -> None:
    """Tell autograd, which can't see a write through an address."""
    for column in columns:
        torch.autograd.graph.increment_version(column)
