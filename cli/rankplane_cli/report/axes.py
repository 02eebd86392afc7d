"""The frame that every chart is drawn in."""

import math
from collections.abc import Callable, Sequence
from xml.etree.ElementTree import Element

from rankplane_cli.report.markup import tag

_WIDTH, _HEIGHT = 440, 250
LEFT, RIGHT, TOP, BOTTOM = 56, 420, 12, 205

Scale = Callable[[float], float]
Ticks = Sequence[tuple[float, str]]


def figure(name: str, x_ticks: Ticks, y_ticks: Ticks, x_axis: str, y_axis: str, shapes: list[Element]) -> Element:
    middle = (TOP + BOTTOM) // 2
    frame = [
        *(tag("line", "grid", x1=LEFT, x2=RIGHT, y1=y, y2=y) for y, _ in y_ticks),
        *(tag("text", "", label, x=LEFT - 6, y=y + 4, text_anchor="end") for y, label in y_ticks),
        *(tag("text", "", label, x=x, y=BOTTOM + 16, text_anchor="middle") for x, label in x_ticks),
        tag("text", "", x_axis, x=(LEFT + RIGHT) // 2, y=_HEIGHT - 8, text_anchor="middle"),
        tag("text", "", y_axis, transform=f"translate(11 {middle}) rotate(-90)", text_anchor="middle"),
    ]
    box, label = f"0 0 {_WIDTH} {_HEIGHT}", f"{name}: {y_axis} by {x_axis}"
    drawing = tag("svg", "", *frame, *shapes, viewBox=box, role="img", aria_label=label)
    return tag("figure", "", tag("figcaption", "", name), drawing)


def scale(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: start + (end - start) * (value - low) / (high - low)


def round_levels(highest: float) -> list[float]:
    """A few round numbers, from zero to no less than the highest."""
    highest = highest if highest > 0 else 1
    magnitude = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude * 5 >= highest)
    return [index * step for index in range(math.ceil(highest / step) + 1)]


def point_list(points: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
