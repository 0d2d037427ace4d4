"""Convert a formula's LaTeX to the MathML that ziamath can draw, and refuse what would come out wrongly.

The converter passes over what it does not understand, which could change a formula's meaning. So its result is checked
against its input.
"""

import re
import unicodedata
from collections import Counter
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ziamath.tex import tex2mml

SYMBOL_TAGS = {"mi", "mn", "mo", "mtext"}
_ARGUMENTS = {"mfrac": 2, "mroot": 2, "msub": 2, "msup": 2, "msubsup": 3, "munder": 2, "mover": 2, "munderover": 3}
_ROW_TAGS = {"math", "mrow", "mtd", "msqrt", "menclose", "mpadded"}
_TAGS = {*SYMBOL_TAGS, *_ARGUMENTS, *_ROW_TAGS, "mstyle", "mspace", "mtable", "mtr"}

_LONGEST_LATEX, _MOST_STEPS = 2000, 30_000
_REFUSED = re.compile(  # macros can expand without end, and the others hide or cover their argument
    r"\\(?:def|let|(?:re)?new[a-z]+|Declare\w+|href|style|class|unicode|rule|[hv]?phantom|(?:math)?[lrc]lap)(?![A-Za-z])"
)
_REWRITES = [  # LaTeX that the converter gets wrong, and an equivalent that it gets right
    (r"(?<!\\)%", r"\\%"),  # models mean a percentage, not a comment
    (r"\\(?:begin|end)\{(?:equation|displaymath)\*?\}|\\nonumber|\\notag", ""),
    (r"\\(begin|end)\{(?:align|aligned|split)\}", r"\\\1{align*}"),  # or else it numbers the rows
    (r"\\(begin|end)\{gather(?:ed|\*)?\}", r"\\\1{matrix}"),
    (r"\\(begin|end)\{dcases\}", r"\\\1{cases}"),
    (r"\\\\\[[\d.]+ ?[a-z]{2}\]", r"\\\\"),
    (r"\\tag\{([^{}]*)\}", r"\\qquad\\text{(\1)}"),
    (r"\\binom\{", r"\\binom {"),
    (r"\\not\s*=", r"\\neq "),
    (r"\\not\s*\\in\b", r"\\notin "),
    (r":=", r"\\coloneq "),
]
_TEXT_ESCAPES = {" ": "\xa0", "\n": "\xa0", "<": "&lt;", "\\&": "&amp;", "&": "&amp;"}
_TEXT_OR_UNIT = re.compile(
    r"(\\(?:text(?:bf|it|rm|sf|tt)?|mbox)\s*\{[^{}]*\})"
    r"|\\hspace\{[^{}]*\}|(\d)(?=\s*(?:in|[cm]m|p[tc]|e[mx]|[bs]p|dd|cc|mu))"
)
_GROUPING = re.compile(r"\\(begin|end)\s*\{([^{}]*)\}|\\left(?![a-z])|\\right(?![a-z])|\\.|[{}]")
_CLOSERS = {"{": "}", "\\left": "\\right"}
_ENVIRONMENTS = {"align*", "array", "cases", "matrix", "smallmatrix", *(f"{kind}matrix" for kind in "pbBvV")}
_INSTRUCTION = re.compile(
    r"\\begin\{array\}\s*\{[^{}]*\}|\\(?:begin|end|color|textcolor|hspace)\s*\{[^{}]*\}|\\[A-Za-z]+|\\."
)
_UNKNOWN_COMMAND = re.compile(r"\\[^%$_#]|(?<!\\)\$.|\{.")
_HUGE_LENGTH = re.compile(r"(?<![.\d])\d{3}|\de\d")

_COLOURS = {"red": "$danger", "green": "$ok", "blue": "$accent", "orange": "$warning"}
_VARIANTS = {"double-struck": "double", "monospace": "mono", "sans-serif": "sans"}  # ziamath's names for them
_BOX_PADDING = {"width": "0.15em", "height": "0.8em", "depth": "0.15em"}
_SPACED = {"\N{COLON EQUALS}", *map(chr, range(0x27F5, 0x2800))}  # with the long arrows


class UnfaithfulError(Exception):
    """The formula would be typeset wrongly, or only at great cost."""


def require(condition: object) -> None:
    if not condition:
        raise UnfaithfulError


def convert(latex: str, is_display: bool) -> Element:
    """Return the MathML of a formula. Each colour in it is $ and the name of one of the theme's colours."""
    require(len(latex) <= _LONGEST_LATEX and not _REFUSED.search(latex))
    for pattern, replacement in _REWRITES:
        latex = re.sub(pattern, replacement, latex)
    require(_is_balanced(latex))
    math = ElementTree.fromstring(tex2mml(_TEXT_OR_UNIT.sub(_protect, latex), inline=not is_display))
    for element in list(math.iter()):
        element.tag = element.tag.rpartition("}")[2]
        _check(element)
        _mend(element)
    require(_steps(math) <= _MOST_STEPS)
    require(characters(_INSTRUCTION.sub("", latex)) <= characters("".join(math.itertext())))
    return math


def characters(text: str) -> Counter[str]:
    """Count the letters, digits and arithmetic signs of a text, whatever their mathematical style."""
    plain = unicodedata.normalize("NFKD", text)
    return Counter(each for each in plain if each.isalnum() or each in "+=<>()!")


def _protect(match: re.Match[str]) -> str:
    """Keep the converter from taking text for XML, and "2ex" or "5 cm" for a length."""
    if match[1]:
        command, brace, text = match[1].partition("{")
        return command + brace + re.sub(r"[ \n<]|\\?&", lambda found: _TEXT_ESCAPES[found[0]], text)
    return f"{match[2]}{{}}" if match[2] else match[0]


def _is_balanced(latex: str) -> bool:
    """Return whether every group and environment is closed, and every environment is one that can be typeset."""
    expected: list[str] = []
    for token in _GROUPING.finditer(latex):
        if token[1] and token[2] not in _ENVIRONMENTS:
            return False
        if token[1] == "begin" or token[0] in _CLOSERS:
            expected.append(token[2] or _CLOSERS[token[0]])
        elif (token[1] or token[0] in _CLOSERS.values()) and (not expected or expected.pop() != (token[2] or token[0])):
            return False
    return not expected


def _check(element: Element) -> None:
    arguments = 0 if element.tag in SYMBOL_TAGS else _ARGUMENTS.get(element.tag, len(element))
    require(element.tag in _TAGS and len(element) == arguments)
    require(not _UNKNOWN_COMMAND.search(element.text or ""))
    require(not {"rowlines", "columnlines"} & {*element.attrib})  # ziamath draws no lines in a table
    require(not {"mathbackground", "style"} & {*element.attrib})
    require(not any(map(_HUGE_LENGTH.search, element.attrib.values())))


def _mend(element: Element) -> None:
    """Adjust an element where ziamath would drop its style or crowd it."""
    if colour := element.get("mathcolor"):
        element.set("mathcolor", _COLOURS.get(colour, "$text"))
    if variant := element.get("mathvariant"):
        element.set("mathvariant", _VARIANTS.get(variant, variant))
    if element.tag == "mtext":
        element.text = re.sub(r"\\(.)", r"\1", element.text or "")
    elif element.text in _SPACED or (element.tag, element.text) == ("mo", "mod"):
        element.tag = "mo"
        element.attrib.update(lspace="0.25em", rspace="0.25em", stretchy="false")
    elif element.tag == "mtable":
        element.attrib = {"columnspacing": "0.7em", **element.attrib, "rowspacing": "0.4em"}
    elif element.get("notation") == "box":
        element.insert(0, Element("mspace", _BOX_PADDING))
        element.append(Element("mspace", _BOX_PADDING))


def _steps(element: Element) -> int:
    """Estimate the work of typesetting. ziamath lays out the content of each row twice, so depth costs dearly."""
    return 1 + len(element.text or "") + sum(map(_steps, element)) * (2 if element.tag in _ROW_TAGS else 1)
