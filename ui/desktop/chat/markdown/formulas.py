r"""Find the formulas in a text, and tell them from prices, shell variables and regular expressions.

A formula is LaTeX between \( and \) or $ and $. Between \[ and \] or $$ and $$, it is a display formula.
"""

import re
from typing import NamedTuple

_DELIMITED = re.compile(
    r"""
      (?<![\\/^]) \\\( (?P<round> (?:[^\\`]|\\[^()])+ ) \\\) (?!/\\)
    | (?<![\\/^]) \\\[ (?P<square> (?:[^\\`]|\\[^\[\]])+ ) \\\]
    | (?<![\\$]) \$\$ (?P<double> (?:[^\\$`]|\\.)+ ) \$\$ (?![$0-9A-Za-z])
    | (?<![\\$0-9A-Za-z]) \$ (?P<single> (?:[^\\$`\n]|\\.)+ ) \$ (?=th\b|(?![$0-9A-Za-z_({]))
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMAND = re.compile(r"\\(?:[A-Za-z]{2,}|[{|,;%$])")
_OPERATOR = re.compile(r"[=^_+<>]")
_PROSE = re.compile(r"(?<!\S)(?:[^\W\d_]{2,}[,.]?\s+[^\W\d_]{2,}|and|or|to|vs\.?|per|for)(?!\S)")
_WORD = re.compile(r"[a-z]{4}")
_CITATION_OR_RANGE = re.compile(r"\d+|(?:\w-\w)+")  # \[1\] or \[a-z\]
_PATTERN_OR_CODE = re.compile(r"""^[*?)\]},;:"']|"|\.[*+]|\][*+?](?:$|\[)|(?<![\\^_])[-+*/,:;(]$|^[A-Z]{2,}_[A-Z]{2}""")


class Formula(NamedTuple):
    source: str  # as it was written, with its delimiters
    latex: str
    is_display: bool


def formula_at(text: str, start: int, end: int) -> Formula | None:
    """Return the formula that starts at `start` and ends by `end`, if there is one."""
    if not (match := _DELIMITED.match(text, start, end)) or not (kind := match.lastgroup):
        return None
    inside = match[kind]
    latex, is_display = inside.strip(), kind in ("square", "double")
    stands_alone = is_display and not text[:start].strip() and not text[match.end() :].strip()
    has_command = bool(_COMMAND.search(latex))
    is_evident = has_command or bool(_OPERATOR.search(latex))
    if kind == "single" and inside != latex:  # "$ x $" is a formula, but "$5 or $ 6" and "5 $ 6 $" are not
        is_possible = inside[0] == inside[-1] == " " and (is_evident or (latex.isalpha() and len(latex) == 1))
    else:
        is_possible = kind != "square" or is_evident or (stands_alone and not _CITATION_OR_RANGE.fullmatch(inside))
    if not has_command:
        is_code = _PATTERN_OR_CODE.search(latex.rstrip(",") if is_display else latex)
        is_possible = is_possible and not (is_code or _PROSE.search(latex) or (_WORD.search(latex) and not is_evident))
    return Formula(match[0], latex, is_display) if latex and is_possible else None
