"""`Config`: the honoured keys, and the way from a user's document to them."""

import json
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from distopt.engine.config import batch, editing, reading
from distopt.engine.config.batch import MICRO, TOTAL, BatchSizes
from distopt.engine.config.sections import (
    Autocast,
    Bf16,
    DataTypes,
    Fp16,
    Optimizer,
    Scheduler,
    TensorBoard,
    Zero,
)
from distopt.engine.config.sorting import Sorted
from distopt.engine.config.values import Count, Dtype, Number, Period, Section, lower


class Config(Section):
    """A DeepSpeed config, checked. Its attributes are the honoured keys, under their own names.

    :meth:`load` reads one. The three batch sizes are as written, and None where they are absent or
    ``"auto"``: :meth:`batch_sizes` derives them, so that one config serves any world size.

    Attributes:
        skipped: The paths of the keys that were given and that only tune DeepSpeed's internals.

    Example:
        >>> from distopt import Config
        >>> config = Config.load(
        ...     {
        ...         "train_batch_size": 64,
        ...         "train_micro_batch_size_per_gpu": 4,
        ...         "optimizer": {"type": "adamw", "params": {"lr": "auto"}},
        ...         "zero_optimization": {"stage": 2, "overlap_comm": True},
        ...     },
        ...     overrides={"optimizer.params.lr": 3e-4},
        ... )
        >>> config.zero_optimization.stage, config.optimizer.params, config.skipped
        (2, {'lr': 0.0003}, ('zero_optimization.overlap_comm',))
        >>> config.batch_sizes(world_size=2)
        BatchSizes(total=64, micro=4, accumulation=8)
    """

    train_batch_size: Count | None = Field(
        default=None, description="Samples in one update, over all ranks."
    )
    train_micro_batch_size_per_gpu: Count | None = Field(
        default=None, description="Samples in one forward on one rank."
    )
    gradient_accumulation_steps: Count | None = Field(
        default=None, description="Micro-batches in one update."
    )
    dataloader_drop_last: bool = Field(default=False, description="Leave out a short last batch.")
    optimizer: Optimizer | None = None
    scheduler: Scheduler | None = None
    gradient_clipping: Number = Field(
        default=0, ge=0, description="The largest 2-norm of the gradients, or 0 for no clipping."
    )
    fp16: Fp16 = Fp16()
    bf16: Bf16 = Bf16()
    torch_autocast: Autocast = Autocast()
    data_types: DataTypes = DataTypes()
    zero_optimization: Zero = Zero()
    communication_data_type: Dtype | None = Field(
        default=None, description="`fp32`, `fp16` or `bf16`: what gradients travel in."
    )
    gradient_allreduce_op: Annotated[Literal["mean", "sum"], BeforeValidator(lower)] = Field(
        default="mean", description="`mean` or `sum` of the ranks' gradients."
    )
    sparse_gradients: bool = Field(
        default=False, description="Below stage 3, send only the used rows of an embedding."
    )
    steps_per_print: Period = Field(
        default=None, description="Print the progress after this many updates."
    )
    wall_clock_breakdown: bool = Field(
        default=False, description="Time the forward, the backward and the step."
    )
    tensorboard: TensorBoard = TensorBoard()
    skipped: tuple[str, ...] = Field(default=(), exclude=True)

    @classmethod
    def load(
        cls,
        source: object,
        *,
        overrides: Mapping[str, Any] | None = None,
        without: Collection[str] = (),
    ) -> Self:
        """Read and check a config. One ``ValueError`` lists all that is wrong with it.

        Args:
            source: A JSON file's path, a dict, a ``Config``, or parsed arguments that hold one of
                these as ``deepspeed_config``. It is not changed.
            overrides: Values by dotted path, such as ``{"optimizer.params.lr": 3e-4}``. Each
                replaces what is there, and None removes it.
            without: Sections to skip unread: ``"optimizer"`` or ``"scheduler"``, when the caller
                has its own.
        """
        skipped: tuple[str, ...] = ()
        if isinstance(held := getattr(source, "deepspeed_config", source), Config):
            source, skipped = held.model_dump(exclude_unset=True), held.skipped
        document, name = reading.read(source)
        editing.modernise(document)
        editing.override(document, overrides or {})
        skipped += tuple(f"{key} (yours replaces it)" for key in without if document.pop(key, None))

        keys = Sorted(document, cls)
        try:
            config = cls.model_validate(keys)
        except ValidationError as error:
            problems = [*_problems(keys), *_invalid(error.errors(), keys.missing)]
        else:
            problems = _problems(keys)
        if problems:
            raise ValueError("\n- ".join([f"Can't use {name}:", *problems]))
        return config.model_copy(update={"skipped": (*dict.fromkeys(skipped + config.skipped),)})

    def batch_sizes(self, world_size: int) -> BatchSizes:
        """``(total, micro, accumulation)`` on this many data-parallel ranks.

        Raises ``ValueError`` if the sizes don't multiply out exactly.
        """
        return batch.derive(
            self.train_batch_size,
            self.train_micro_batch_size_per_gpu,
            self.gradient_accumulation_steps,
            world_size,
        )

    @model_validator(mode="before")
    @classmethod
    def _keep_honoured(cls, data: Any) -> Any:
        """`load` has sorted the keys already. ``Config(**keys)`` gets the same rules here."""
        if isinstance(data, Mapping):
            document = reading.copy(data)
            editing.modernise(document)
            data = Sorted(document, cls)
            if problems := _problems(data):
                raise ValueError("\n- ".join(["Can't use the config:", *problems]))
        return {**data.kept, "skipped": data.skipped} if isinstance(data, Sorted) else data

    @model_validator(mode="after")
    def _one_precision(self) -> Self:
        if self.fp16.enabled and self.bf16.enabled:
            raise ValueError("fp16.enabled and bf16.enabled are both true. Turn one off.")
        return self


def _problems(keys: Sorted) -> list[str]:
    problems, missing = list(keys.problems), list(keys.missing)
    if TOTAL not in keys.kept and MICRO not in keys.kept:
        problems.append(f'There is no batch size. Give {TOTAL} or {MICRO} a number, not "auto".')
        missing = [MICRO, *missing] if missing else []
    if missing:
        example = ", ".join(f"{json.dumps(path)}: ..." for path in missing)
        problems.append(f'Nothing decides the "auto" values. Pass overrides={{{example}}}.')
    return problems


def _invalid(errors: list[ErrorDetails], missing: list[str]) -> list[str]:
    """pydantic's errors, each in one line that starts with the key's path."""
    lines = []
    for error in errors:
        path = ".".join(map(str, error["loc"]))
        message = error["msg"].removeprefix("Value error, ")
        if path in missing:
            continue
        if error["type"] == "missing":
            lines.append(f"{path} is missing.")
        elif isinstance(error["input"], dict | Sorted) and error["type"] == "value_error":
            lines.append(f"In {path}, {message}." if path else message)
        else:
            lines.append(f"{path} is {error['input']!r:.80}. {message}.")
    return lines
