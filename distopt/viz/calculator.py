"""``estimate_memory`` with controls, for a notebook."""

import base64
import io
import math
from typing import TYPE_CHECKING, Any

import torch

from distopt.viz.memory import draw_memory
from distopt.zero import STATE_TENSORS, estimate_memory

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def memory_calculator(
    parameters: float = 7.5e9,
    *,
    world_size: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    device_gb: float = 40,
) -> "Calculator":
    """Controls for a model and a cluster, above a picture of each stage's bytes on a rank.

    End a cell with it. Where no kernel runs, as on a web page, the picture stands in for it.

    Args:
        parameters: How many the model has, at first.
        world_size: The number of ranks, at first.
        dtype: That of the weights, at first.
        device_gb: One device's memory in GB, at first.

    Example:
        >>> calculator = memory_calculator(1e9, world_size=8)
        >>> calculator.controls["world_size"].value = 16
        >>> calculator
        <Memory calculator: 1 billion parameters on 16 ranks>
    """
    try:
        import ipywidgets
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "The memory calculator needs ipywidgets, which is not installed. "
            "Run `pip install ipywidgets`, or use `distopt estimate` in a terminal."
        ) from error

    # A control would round a bad value, or refuse it in its own words.
    estimate_memory(parameters, world_size=world_size, stage=0, dtype=dtype)
    _check_device(device_gb)
    wide = {"style": {"description_width": "150px"}}
    controls = {
        "billions": ipywidgets.FloatText(
            parameters / 1e9, step=None, description="parameters, billions", **wide
        ),
        "world_size": ipywidgets.IntText(world_size, description="ranks", **wide),
        "dtype": ipywidgets.Dropdown(
            options=list(_DTYPES.items()),
            value=dtype or torch.float32,
            description="weights",
            **wide,
        ),
        "optimizer": ipywidgets.Dropdown(
            options=list(STATE_TENSORS), value="adamw", description="optimizer", **wide
        ),
        "device_gb": ipywidgets.FloatText(device_gb, description="device memory, GB", **wide),
        "offload": ipywidgets.Checkbox(description="offload to the host", **wide),
    }
    picture = ipywidgets.Image(format="png", layout={"width": "700px", "max_width": "100%"})
    complaint = ipywidgets.Label()
    rows = ipywidgets.Box(
        list(controls.values()), layout={"flex_flow": "row wrap", "max_width": "700px"}
    )
    return Calculator(controls, picture, complaint, ipywidgets.VBox([rows, complaint, picture]))


class Calculator:
    """Keeps the picture in step with the controls.

    Attributes:
        controls: The widgets that take input, by name.
        picture: The widget that holds the PNG. It is hidden while a control has a bad value.
        complaint: The widget that then says what is wrong.
    """

    def __init__(self, controls: dict[str, Any], picture: Any, complaint: Any, box: Any) -> None:
        self.controls, self.picture, self.complaint, self._box = controls, picture, complaint, box
        for control in controls.values():
            control.observe(self._redraw, names="value")
        self._redraw()

    def draw(self) -> "Figure":
        """The picture for what the controls hold now."""
        chosen = {name: control.value for name, control in self.controls.items()}
        billions, device_gb = chosen.pop("billions"), chosen.pop("device_gb")
        _check_device(device_gb)
        count = round(billions * 1e9, 0)
        stages = {f"stage {s}": estimate_memory(count, stage=s, **chosen) for s in range(4)}
        fig = draw_memory(stages, limit=device_gb * 1e9)
        dtype, optimizer = self.controls["dtype"].label, chosen["optimizer"]
        (ax,) = fig.axes
        ax.set_title(f"{self._job()}, {dtype}, {optimizer}", fontsize=10)
        ax.set_xlabel(f"{ax.get_xlabel()}, without activations")
        return fig

    def _job(self) -> str:
        billions, ranks = self.controls["billions"].value, self.controls["world_size"].value
        return f"{billions:g} billion parameters on {ranks} rank{'s' * (ranks != 1)}"

    def _redraw(self, _change: object = None) -> None:
        # An exception in a widget's callback goes to a log, and the old picture would stay.
        try:
            fig = self.draw()
        except ValueError as error:
            self.complaint.value, self.picture.layout.display = str(error), "none"
            return
        png = io.BytesIO()
        fig.savefig(png, format="png")
        self.picture.value = png.getvalue()
        self.complaint.value, self.picture.layout.display = "", None

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        bundle = {**self._box._repr_mimebundle_(**options), "text/plain": repr(self)}
        if not self.complaint.value:
            bundle["image/png"] = base64.b64encode(self.picture.value).decode()
        return bundle

    def __repr__(self) -> str:
        return f"<Memory calculator: {self._job()}>"


def _check_device(device_gb: float) -> None:
    if not (isinstance(device_gb, int | float) and 0 < device_gb < math.inf):
        raise ValueError(f"The device's memory is {device_gb!r} GB. Give a positive number.")
