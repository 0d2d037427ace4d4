"""Write one page of a message as HTML, in the subset that Qt's rich text understands."""

import html
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from markdown_it.token import Token

from ui.desktop.chat.markdown import blocks, code
from ui.desktop.chat.markdown.formulas import Formula, formula_at
from ui.desktop.chat.markdown.paging import Joint

Picture = Callable[[Formula], str | None]  # gives the HTML that shows a formula typeset, or None to show its source


@dataclass
class Rendered:
    """The HTML of one page, and the code blocks in it."""

    html: str = ""
    blocks: list[code.CodeBlock] = field(default_factory=list)
    awaited: list[Future[Any]] = field(default_factory=list)  # lexers that still load, whose code lacks its colours


def render(
    source: str,
    code_style: str,
    picture: Picture = lambda _: None,
    joints: tuple[Joint, Joint] = (Joint(), Joint()),
    *,
    is_typed: bool = False,
) -> Rendered:
    """Render a page, with code highlighted in the Pygments style `code_style`.

    `joints` say how it continues the previous page, and how the next one continues it. Each code block becomes a table
    without a border, and no other table lacks one. That is how MarkdownPage finds the code blocks in Qt's document.
    """
    return _Writer(
        blocks.parse(joints[0].lead + source, is_typed=is_typed), code_style, picture, joints, is_typed
    ).write()


def code_blocks(source: str, *, is_typed: bool) -> list[code.CodeBlock]:
    """Return the code blocks of a page, without rendering it."""
    return [_code_block(token) for token in blocks.parse(source, is_typed=is_typed) if token.tag == "code"]


def _code_block(token: Token) -> code.CodeBlock:
    return code.CodeBlock(code.language_of(token.info), token.content.removesuffix("\n"))


def warm_up(code_style: str) -> None:
    """Do the slow first-time work of parsing and highlighting now, so that it does not hold up the first reply."""
    render("*a* [b](http://c)", code_style)
    render("a", code_style, is_typed=True)
    code.highlight("a", code.NO_LEXER, code_style)


def _escape(text: str) -> str:
    return html.escape(text, quote=False).replace("\n", "<br>")


@dataclass
class _Writer:
    tokens: list[Token]
    code_style: str
    picture: Picture
    joints: tuple[Joint, Joint]
    is_typed: bool
    rendered: Rendered = field(default_factory=Rendered)
    marker: str = ""  # the number of a list item, until the item's first text is written

    def write(self) -> Rendered:
        parts, closers = [], []
        for index, token in enumerate(self.tokens):
            if token.nesting > 0:
                opener, closer = self._open(index, token)
                parts.append(opener)
                closers.append(closer)
            elif token.nesting < 0:
                parts += self._take_marker(), closers.pop()
            elif token.type == "inline":
                parts += self._take_marker(), self._text(index, token)
            else:
                parts += self._take_marker(), "<hr>" if token.type == "hr" else self._code(token)
        self.rendered.html = "".join(parts)
        return self.rendered

    def _take_marker(self) -> str:
        marker, self.marker = self.marker, ""
        return marker

    def _is_repeated(self, token: Token) -> bool:
        """Return whether a block starts in the lines that only restore the context of the previous page."""
        return bool(token.map and token.map[0] < self.joints[0].lead.count("\n"))

    def _open(self, index: int, token: Token) -> tuple[str, str]:
        """Return the HTML before and after the content of a block."""
        tag, attributes = token.tag, ""
        match token.type:
            case "list_item_open" | "heading_open" if self._is_repeated(token):
                return "", ""
            case "ordered_list_open" if self._is_lone_line(index):
                return "<p>", "</p>"
            case "ordered_list_open":
                tag, attributes = "ul", ' class="numbered"'
            case "list_item_open":
                # Numbers are written as text. Qt would count for itself, and leave them out of a copied selection.
                is_empty = self.tokens[index + 1].nesting < 0
                self.marker = f"{token.info}{token.markup} " if token.info or is_empty else ""
                if self._is_lone_line(index - 1):
                    return "", ""
                attributes = f' class="digits{len(token.info)}"' if token.info else ""
            case "paragraph_open" | "heading_open" if (item := self.tokens[index - 1]).type == "list_item_open":
                return ("", "") if tag == "p" or self._is_repeated(item) else ("<b>", "</b>")
            case "paragraph_open" if self._is_display_formula(self.tokens[index + 1]):
                attributes = ' class="formula" align="center"'
            case "paragraph_open":
                is_last = index + 3 == len(self.tokens)
                attributes = ' class="open"' if is_last and (self.is_typed or self.joints[1].in_paragraph) else ""
            case "table_open":
                table = '<table class="data" border="1" cellspacing="0" cellpadding="6">'
                return self._take_marker() + table, "</table>"
            case "cell_open":
                attributes = f' class="cell" align="{token.info}"'
        return f"<{tag}{attributes}>", f"</{tag}>"

    def _is_lone_line(self, index: int) -> bool:
        """Return whether a numbered list at this index is no more than a line such as "1984. A good year."."""
        kinds = [token.type for token in self.tokens[index : index + 7 : 2]]
        is_short = kinds == ["ordered_list_open", "paragraph_open", "paragraph_close", "ordered_list_close"]
        return is_short and self.tokens[index].level == 0

    def _is_display_formula(self, text: Token) -> bool:
        """Return whether a paragraph is one typeset display formula, perhaps with a full stop or a comma."""
        formula = None if self.is_typed else formula_at(text.content, 0, len(text.content))
        is_alone = formula and formula.is_display and text.content.removeprefix(formula.source) in ("", ".", ",")
        return bool(formula and is_alone and self.picture(formula))

    def _parse(self, text: str, *, in_cell: bool = False) -> list[Token]:
        parser = blocks.parser(False)
        return parser.inline.parse(text, parser, {"in_cell": in_cell}, [])

    def _text(self, index: int, text: Token) -> str:
        parent = self.tokens[index - 1]
        if self.is_typed:
            return _escape(text.content)
        if parent.type == "heading_open" and self._is_repeated(parent):
            return ""
        return "".join(map(self._span, self._parse(text.content, in_cell=parent.type == "cell_open")))

    def _span(self, token: Token) -> str:
        match token.type:
            case "text":
                return _escape(token.content)
            case "code_inline":
                return f"<code>{_escape(token.content)}</code>"
            case "formula":
                return self.picture(token.meta["formula"]) or _escape(token.meta["formula"].source)
            case "link_open":
                return f'<a href="{html.escape(str(token.attrs["href"]))}">'
        return f"</{token.tag}>" if token.nesting < 0 else f"<{token.tag}>"

    def _code(self, token: Token) -> str:
        info, block = token.info.strip(), _code_block(token)
        above = self.joints[0].in_code and not self.rendered.blocks
        below = self.joints[1].in_code and token is next(each for each in reversed(self.tokens) if each.nesting == 0)
        self.rendered.blocks.append(block)
        lexer = code.lexer_for(block.language) if block.language else None
        if lexer and not lexer.done():
            self.rendered.awaited.append(lexer)
        body = code.highlight(block.text, lexer.result() if lexer and lexer.done() else code.NO_LEXER, self.code_style)
        if block.text.endswith("\n"):
            body += " "  # Qt would drop an empty last line
        if block.text.startswith("\n"):
            body = " " + body  # and an empty first one
        kind = "code" + " above" * above + " below" * below
        caption = "" if above or info == block.language else f'<p class="caption">{_escape(info)}</p>'
        cell = f'<td class="{kind}"><pre>{body}</pre></td>'
        return f'{caption}<table class="{kind}" width="100%" border="0" cellspacing="0"><tr>{cell}</tr></table>'
