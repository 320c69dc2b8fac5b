"""The types of a config's values, which take them as people write them."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

_DTYPES = {
    "float32": "fp32",
    "float": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
}
# The arguments of torch's optimizers and schedulers that count something. Some refuse a float.
_COUNTING = re.compile("steps|epoch|iters|size|^T_")
# The classes compare these with 0 at most, which infinity passes, and text fails obscurely.
_FINITE = ("lr", "betas", "eps", "weight_decay", "momentum")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def dtype_name(value: Any) -> Any:
    """``"fp16"`` for ``"float16"``, ``"half"``, ``"torch.float16"`` or the dtype itself."""
    name = str(value).strip().lower().removeprefix("torch.")
    return _DTYPES.get(name, name)


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _never_for_infinity(value: Any) -> Any:
    """Accelerate writes infinity for a period that is never due."""
    return None if lower(value) in (math.inf, "inf") else value


def _patterns(value: Any) -> Any:
    """As transformers reads them: regular expressions in which * stands for any text."""
    patterns = [] if value is False else value
    if not isinstance(patterns, list) or not all(isinstance(each, str) for each in patterns):
        raise ValueError('It should be "auto", or a list of patterns such as ["router", "*.norm"]')
    for pattern in patterns:
        if not pattern:
            raise ValueError("An empty pattern would match every parameter. Remove it")
        try:
            re.compile(pattern.replace("*", ".*"))
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(
                f"{pattern!r:.80} is no pattern: {getattr(error, 'msg', error)}. Write a part of "
                "a parameter's name, with * for any text"
            ) from None
    return patterns


def _arguments(params: dict[str, Any]) -> dict[str, Any]:
    return {name: _argument(name, value) for name, value in params.items()}


def _argument(name: str, value: Any) -> Any:
    """As the class expects it. Unconverted, the text "false" would count as true."""
    if isinstance(value, list):
        return [_argument(name, item) for item in value]
    if isinstance(value, str):
        try:
            value = float(value)
        except ValueError:
            value = {"true": True, "false": False}.get(lower(value), value)
    if _is_no_number(name, value):
        raise ValueError(f"{name} is {value!r:.80}. It should be a finite number")
    if isinstance(value, float) and value.is_integer() and _COUNTING.search(name):
        return int(value)
    return float(value) if name == "betas" and isinstance(value, int) else value


def _is_no_number(name: str, value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value) or (math.isinf(value) and name in _FINITE)
    # Adafactor takes None for one of its eps.
    is_word = isinstance(value, str | bool) or (value is None and name != "eps")
    return name in _FINITE and is_word and not is_auto(value)


Arguments = Annotated[dict[str, Any], AfterValidator(_arguments)]
Integer = Annotated[int, BeforeValidator(_no_boolean)]
Number = Annotated[float, BeforeValidator(_no_boolean)]
Patterns = Annotated[tuple[str, ...], BeforeValidator(_patterns)]
Count = Annotated[Integer, Field(ge=1)]
Period = Annotated[Annotated[Integer, Field(ge=0)] | None, BeforeValidator(_never_for_infinity)]
Dtype = Annotated[Literal["fp32", "fp16", "bf16"], BeforeValidator(dtype_name)]
