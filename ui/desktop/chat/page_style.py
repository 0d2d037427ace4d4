"""The style sheet for the HTML of a page, in the theme's colours and text size."""

from PySide6.QtGui import QFontMetricsF
from PySide6.QtWidgets import QApplication

from ui.desktop.theme import theme

_HEADER_HEIGHT = 30


def header_height() -> int:
    """Return the height of the strip at the top of a code block."""
    return theme().widened(_HEADER_HEIGHT)


def list_indent() -> float:
    return _number_width(2)


def _number_width(digits: int) -> int:
    return round(QFontMetricsF(QApplication.font()).horizontalAdvance("0" * digits + ". "))


def style_sheet(*, is_typed: bool) -> str:
    colours, code = theme().colours, theme().code_font
    monospace = f"font-family: '{code.family()}'; font-size: {code.pointSizeF():.1f}pt"
    numbers = "".join(  # an item's number hangs to the left of its text
        f"li.digits{digits} {{ text-indent: -{width}px; margin-left: {max(0, width - list_indent())}px; }}"
        for digits, width in ((digits, _number_width(digits)) for digits in range(1, 7))
    )
    return f"""
        p, li, td, th, h1, h2, h3, h4, h5, h6 {{ white-space: pre-wrap; }}
        p, li, ul, table, pre, h1, h2, h3, h4, h5, h6 {{ text-indent: 0px; }}
        p, li {{ line-height: {100 if is_typed else 125}%; }}
        p {{ margin: 0 0 8px 0; }}
        p.open {{ margin-bottom: 0; }}
        p.formula {{ line-height: 100%; margin: 4px 0 10px 0; }}
        p.caption {{ color: {colours.muted}; margin-bottom: 0; }}
        ul {{ margin: 0 0 8px 0; list-style-type: disc; }}
        ul ul {{ margin-bottom: 0; list-style-type: circle; }}
        li p {{ margin-top: 4px; }}
        ul.numbered, ul ul.numbered {{ list-style-type: none; }}
        li {{ margin-bottom: 2px; }}
        {numbers}
        h1, h2, h3, h4, h5, h6 {{ margin: 10px 0 6px 0; font-weight: 600; }}
        h1 {{ font-size: x-large; }} h2 {{ font-size: large; }} h3, h4, h5, h6 {{ font-size: medium; }}
        a {{ color: {colours.accent}; }}
        blockquote {{ color: {colours.muted}; margin: 0 0 0 18px; }}
        code {{ {monospace}; background-color: {colours.bubble}; }}
        pre {{ {monospace}; white-space: pre-wrap; margin: 0; line-height: 110%; }}
        table.code {{ margin-top: 4px; margin-bottom: {4 if is_typed else 12}px; }}
        td.code {{ padding: {header_height() + 2}px 12px 10px 12px; }}
        table.above {{ margin-top: 0; }} td.above {{ padding-top: 0; }}
        table.below {{ margin-bottom: 0; }} td.below {{ padding-bottom: 0; }}
        table.data {{ border-collapse: collapse; border-color: {colours.border_strong}; margin: 4px 0 12px 0; }}
        td.cell, th.cell {{ border: 1px solid {colours.border_strong}; padding: 6px 10px; }}
        hr {{ background-color: {colours.border_strong}; }}
        th {{ background-color: {colours.code}; font-weight: 600; }}
    """
