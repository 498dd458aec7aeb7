"""What the reports share. Each is one HTML file without scripts, and everything in it from the user is escaped."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#1f66b3", "#d9730d", "#69727d"


def render(path: Path, template: str, **values: Any) -> None:
    loader = PackageLoader(__name__)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    # JSON can hold half of a surrogate pair, which UTF-8 cannot.
    path.write_text(environment.get_template(template).render(values), encoding="utf-8", errors="replace")


def new_axes(x: str, y: str) -> Axes:
    axes = Figure(figsize=(4.8, 3.2)).add_axes((0.155, 0.15, 0.825, 0.74))
    axes.set(xlabel=x, ylabel=y, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e9ed")
    return axes


def as_image(axes: Axes) -> str:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize=9, columnspacing=0.8)
    figure, buffer = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    figure.savefig(buffer, format="svg", dpi=200, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
