"""Boxes as an SVG picture."""

import itertools
import unicodedata

from rewrite_engine.ir.terms import OPERAND, Node
from rewrite_engine.report.page.changes import Box, is_permute
from rewrite_engine.report.page.layout import Point, lay_out
from rewrite_engine.report.page.markup import Markup, tag

_HEIGHT = 34
_ROW = 54
_MARGIN = 4
_STUB = 14
_PORT = 16
"""How far from the middle of a box an edge may meet it."""
_LETTERS = 26
"""On one line of a box. Its tooltip has the rest."""
_LETTER_WIDTHS = (6.7, 6.1)
"""Of the two lines, in the style sheet's fonts."""


def draw(boxes: list[Box], description: str) -> Markup:
    labels = [[_shortened(line) for line in _label(box)] for box in boxes]
    widths = list(map(_width, labels))
    layout = lay_out([box.inputs for box in boxes], widths)
    cut = [centre for box, centre in zip(boxes, layout.centres, strict=True) if box.is_cut]
    width = round(layout.width) + 2 * _MARGIN
    height = (layout.rows - 1) * _ROW + _HEIGHT + 2 * _MARGIN + _STUB * bool(cut)
    stubs = "".join(f"M{x:.0f} {row * _ROW + _HEIGHT}v{_STUB}" for x, row in cut)
    return tag(
        "svg",
        tag("path.edge", d="".join(map(_path, layout.edges))),
        tag("path.edge.cut", d=stubs) if cut else "",
        *map(_box, boxes, labels, widths, layout.centres),
        viewBox=f"{-_MARGIN} {-_MARGIN} {width} {height}",
        width=width,
        # A wide picture shrinks only while it can be read, and then scrolls.
        style=f"min-width:{round(0.7 * width)}px",
        role="img",
        **{"aria-label": description},
    )


def _width(lines: list[str]) -> int:
    text = max(_columns(line) * width for line, width in zip(lines, _LETTER_WIDTHS, strict=True))
    return 2 * max(round(text / 2) + 8, _PORT + 6)


def _columns(line: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in line)


def _path(points: list[Point]) -> str:
    points = [_port(points[0], points[1]), *points[1:-1], _port(points[-1], points[-2])]
    steps = [f"M{points[0].x:.0f} {points[0].row * _ROW + _HEIGHT}"]
    for upper, lower in itertools.pairwise(points):
        top = lower.row * _ROW
        middle = top - (_ROW - _HEIGHT) // 2
        steps.append(f"V{top - _ROW + _HEIGHT}")
        steps.append(f"C{upper.x:.0f} {middle + 3} {lower.x:.0f} {middle - 3} {lower.x:.0f} {top}")
    return "".join(steps)


def _port(centre: Point, other: Point) -> Point:
    """Edges leave on the side that they are heading for, which keeps them apart."""
    return Point(centre.x + max(-_PORT, min(_PORT, (other.x - centre.x) / 4)), centre.row)


def _box(box: Box, lines: list[str], width: int, centre: Point) -> Markup:
    return tag(
        f"g.{_style(box)}",
        tag("title", _tooltip(box)),
        tag("rect", x=-width // 2, width=width, height=_HEIGHT, rx=6),
        tag("text", lines[0], y=14 if lines[1] else 21),
        tag("text.shape", lines[1], y=27),
        transform=f"translate({centre.x:.0f} {centre.row * _ROW})",
    )


def _style(box: Box) -> str:
    if not box.is_changed or box.node is None:
        return "same"
    if box.node.type.constant:
        return "constant"
    return "permute" if is_permute(box.node) else "changed"


def _label(box: Box) -> tuple[str, str]:
    node = box.node
    if node is None:
        return box.name, ""
    if node.type.dtype:
        shape = "×".join(map(str, node.type.shape)) or "scalar"
    else:
        shape = "tuple" if node.type.items else ""
    if not node.inputs and not node.op.params:
        return box.name, shape
    return f"{node.op.name.rpartition('::')[2]} {_order(node)}".strip(), shape


def _order(node: Node) -> str:
    if node.op.name != "permute":
        return ""
    lists = [value for value in node.op.params.values() if value is not OPERAND]
    return ",".join(str(axis) for axes in lists if isinstance(axes, tuple) for axis in axes)


def _shortened(line: str) -> str:
    """Long names differ most at their ends."""
    half = _LETTERS // 2
    return line if len(line) <= _LETTERS else f"{line[: half - 1]}…{line[-half:]}"


def _tooltip(box: Box) -> str:
    node = box.node
    if node is None:
        return box.name
    rules = ", ".join(filter(None, node.rules))
    heading = f"for {box.name}" if node.rules else box.name
    return f"{heading}\n{node.op}\n{node.type}" + (f"\nby {rules}" if rules else "")
