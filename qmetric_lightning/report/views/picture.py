"""One drawn chart, in the look that all pages share. Importing this loads no matplotlib."""

import base64
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a51a3", "#555555")
"""After Okabe and Ito, so that readers with any kind of colour vision can tell them apart."""

_INK = "#39424e"
_STYLE: dict[Any, Any] = {
    "font.size": 9.5,
    "text.color": _INK,
    "text.parse_math": False,  # a dollar sign in a user's name stays one
    "axes.prop_cycle": f"cycler(color={list(COLORS)})",
    "axes.edgecolor": "#aab2bd",
    "axes.labelcolor": _INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ee",
    "xtick.color": _INK,
    "ytick.color": _INK,
    "legend.frameon": False,
}
# Fixed margins: a layout engine would draw every figure twice.
_AXES_BOX = (0.175, 0.165, 0.805, 0.73)
_INCHES = (4.2, 2.9)
_DOTS_PER_INCH = 170


@dataclass(frozen=True, eq=False)
class Picture:
    """A chart as pixels, which serve both the HTML page and TensorBoard."""

    title: str
    caption: str
    """How to read it."""
    pixels: np.ndarray
    """(height, width, 3), uint8: ``writer.add_image(tag, pixels, dataformats="HWC")``."""

    def data_url(self) -> str:
        """The picture as a PNG to embed in a page."""
        from PIL import Image

        file = io.BytesIO()
        Image.fromarray(self.pixels).save(file, "png", compress_level=3)
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def draw_picture(title: str, caption: str, draw: Callable[["Axes"], None]) -> Picture:
    """Let `draw` fill one pair of axes, whatever the user's matplotlib settings and backend."""
    import matplotlib
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | _STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # names in any script
        figure = Figure(figsize=_INCHES, dpi=_DOTS_PER_INCH)
        canvas = FigureCanvasAgg(figure)
        draw(figure.add_axes(_AXES_BOX))
        canvas.draw()
    return Picture(title, caption, np.asarray(canvas.buffer_rgba())[..., :3].copy())
