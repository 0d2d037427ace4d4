"""Turn the text of a message into the HTML that Qt shows. Nothing here imports Qt.

Markdown may style a reply, but must never drop or change its characters. Models write paths, code and arithmetic
without escaping them, so this dialect is stricter than CommonMark: what is not clearly markup is text.

A reply is not trusted: any HTML in it is shown as text, images are never loaded, and only web addresses become links.
"""

from ui.desktop.chat.markdown.code import CodeBlock
from ui.desktop.chat.markdown.growth import plain_addition
from ui.desktop.chat.markdown.inline import WEB_LINK
from ui.desktop.chat.markdown.paging import Joint, next_cut
from ui.desktop.chat.markdown.writer import Rendered, code_blocks, render, warm_up

__all__ = [
    "WEB_LINK",
    "CodeBlock",
    "Joint",
    "Rendered",
    "code_blocks",
    "next_cut",
    "plain_addition",
    "render",
    "warm_up",
]
