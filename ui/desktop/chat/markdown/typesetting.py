"""Typeset a formula as SVG with ziamath. This module is slow to import and to run, so it is used on a thread."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import ziamath

from ui.desktop.chat.markdown import mathml

_EM = 24  # the font size at which ziamath's own lengths are in proportion
_LARGEST_EM = 200
_SYMBOLS_IN_A_PART = 12
_BREAKS_BEFORE = set("=+\N{MINUS SIGN}<>≤≥≈≠⇒⟹→")

ziamath.config.svg2 = False  # Qt cannot draw SVG 2's symbols
ziamath.config.math.color = "$text"


class Part(NamedTuple):
    """A piece of a typeset formula, with its size in em. A line may break between two parts."""

    svg: str  # each colour in it is $ and the name of one of the theme's colours
    width: float
    ascent: float
    descent: float


def typeset(latex: str, is_display: bool) -> list[Part]:
    """Return the parts of the typeset formula, or none if it cannot be typeset faithfully."""
    try:
        return [_draw(part) for part in _split(mathml.convert(latex, is_display))]
    except Exception:  # ziamath and its converter raise errors of any kind on LaTeX that they do not expect
        return []


def _split(math: Element) -> Iterator[Element]:
    """Split a long formula before its outermost relations and signs, so that it can wrap like text."""
    (row,) = math
    parts: list[list[Element]] = [[]]
    depth = symbols = 0
    has_lines = any(child.get("linebreak") for child in row)
    for child in row:
        if symbols >= _SYMBOLS_IN_A_PART and child.text in _BREAKS_BEFORE and depth <= 0 and not has_lines:
            before = parts[-1][-1]
            if before.tag != "mo" or before.text in (")", "]"):
                parts.append([Element("mspace", width="0em")])  # so that the sign is spaced as one between two terms
                symbols = 0
        depth += (child.text in ("(", "[")) - (child.text in (")", "]"))
        symbols += sum(each.tag in mathml.SYMBOL_TAGS for each in child.iter())
        parts[-1].append(child)
    for part in parts:
        whole = Element("math", math.attrib)
        ElementTree.SubElement(whole, "mrow").extend(part)
        yield whole


def _draw(math: Element) -> Part:
    written = mathml.characters("".join(math.itertext()))
    drawn = ziamath.Math(math, size=_EM)
    glyphs = list(_glyphs(drawn.node))
    mathml.require(glyphs and all(glyph.glyph.index != 0 for glyph in glyphs))  # the font has every character
    mathml.require(written <= mathml.characters("".join(glyph.char for glyph in glyphs)))
    box = drawn.node.bbox
    left, ascent, descent = min(0, box.xmin) - 1, box.ymax + 2, 2 - box.ymin
    width = max(box.xmax, drawn.node.xadvance()) + 1 - left
    mathml.require(0 < ascent + descent < _LARGEST_EM * _EM and width < _LARGEST_EM * _EM)
    svg = drawn.svgxml()
    svg.set("viewBox", f"{left} {-ascent} {width} {ascent + descent}")
    for line in svg.iterfind("rect[@fill='black']"):  # ziamath gives overlines and underlines no colour
        line.set("fill", "$text")
    return Part(ElementTree.tostring(svg, encoding="unicode"), width / _EM, ascent / _EM, descent / _EM)


def _glyphs(node: Any) -> Iterator[Any]:
    if isinstance(node, ziamath.drawable.Glyph):
        yield node
    for child in node.nodes:
        yield from _glyphs(child)
