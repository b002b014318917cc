"""One drawn chart, in the look that all pages share. Importing this loads no matplotlib."""

import base64
import io
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.transforms import Bbox

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a51a3", "#555555")
"""After Okabe and Ito, so that readers with any kind of colour vision can tell them apart."""

_INK = "#39424e"
_STYLE: dict[Any, Any] = {
    "font.size": 9.5,
    "text.color": _INK,
    "text.hinting": "no_hinting",  # so that text is as wide in pixels as in a vector file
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
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.hashsalt": "qmetric",  # the same chart gives the same file
}
# Fixed margins: a layout engine would draw every figure twice.
_AXES_BOX = (0.175, 0.165, 0.805, 0.73)
_INCHES = (4.2, 2.9)
_DOTS_PER_INCH = 170
_LEGEND_CHARACTERS = 44


@dataclass(frozen=True, eq=False)
class Picture:
    """A chart: pixels for the page and for TensorBoard, and a vector drawing for a paper."""

    title: str
    caption: str
    """How to read it."""
    pixels: np.ndarray
    """(height, width, 3), uint8: ``writer.add_image(tag, pixels, dataformats="HWC")``."""
    _figure: "Figure" = field(repr=False)
    _box: "Bbox" = field(repr=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.pixels, dtype, copy=copy)

    def export(self, form: Literal["svg", "pdf"]) -> bytes:
        """The content of a vector file."""
        file = io.BytesIO()
        undated = {"Date" if form == "svg" else "CreationDate": None}
        with _our_style():
            self._figure.savefig(file, format=form, bbox_inches=self._box, metadata=undated)
        return file.getvalue()

    def data_url(self) -> str:
        """The picture as a PNG to embed in a page."""
        from PIL import Image

        file = io.BytesIO()
        Image.fromarray(self.pixels).save(file, "png", compress_level=3)
        return data_url("image/png", file.getvalue())

    def svg_url(self) -> str:
        """The picture as an SVG file to offer from a page."""
        return data_url("image/svg+xml", self.export("svg"))


def data_url(media_type: str, content: bytes) -> str:
    """A link that holds its file, and so needs no network."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def draw_picture(title: str, caption: str, draw: Callable[["Axes"], None]) -> Picture:
    """Let `draw` fill one pair of axes. The picture grows to hold every label and legend."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    with _our_style():
        figure = Figure(figsize=_INCHES, dpi=_DOTS_PER_INCH)
        canvas = FigureCanvasAgg(figure)
        draw(axes := figure.add_axes(_AXES_BOX))
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log":  # its own labels are formulas, which are off
                if np.ptp(np.log10(axis.get_view_interval())) < 2:
                    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter("")
        frame = figure.bbox_inches
        box = frame.union([frame, figure.get_tightbbox().padded(0.04)])
        figure.savefig(io.BytesIO(), format="rgba", bbox_inches=box)
    return Picture(title, caption, np.asarray(canvas.buffer_rgba())[..., :3].copy(), figure, box)


def draw_legend(axes: "Axes", artists: Sequence[Any] = (), labels: Sequence[str] = ()) -> None:
    """A legend of `artists`, or else of all that has a label.

    It stands above the axes, where it hides no data, in as many rows as it needs.
    """
    if not artists:
        artists, labels = axes.get_legend_handles_labels()
    lengths = [len(label) + 5 for label in labels]  # with the mark and the gaps
    fit_one_row = sum(lengths) <= _LEGEND_CHARACTERS + 5
    axes.legend(
        artists,
        [textwrap.fill(label, _LEGEND_CHARACTERS) for label in labels],
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=max(1, len(labels) if fit_one_row else (_LEGEND_CHARACTERS + 5) // max(lengths)),
        borderaxespad=0,
        columnspacing=1.0,
        labelspacing=0.25,
        handlelength=1.2,
        handletextpad=0.4,
    )


@contextmanager
def _our_style() -> Iterator[None]:
    """Whatever the user's matplotlib settings and backend."""
    import matplotlib

    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | _STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # names in any script
        yield
