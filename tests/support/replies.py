"""Show a reply in the real widgets, and read back what is on the screen."""

import contextlib

from PySide6.QtCore import QEvent

from tests.support import until
from tests.support.window import application
from ui.desktop.chat.backlog import backlog
from ui.desktop.chat.markdown_page import MarkdownPage
from ui.desktop.chat.reply_view import ReplyView
from ui.desktop.theme import theme

FORMULA = "\ufffc"  # what a typeset formula leaves in a page's plain text


@contextlib.contextmanager
def showing(*pieces, width=600):
    """Yield the view of a reply that has arrived in these pieces, with a frame drawn after each."""
    if not application().styleSheet():
        theme().choose("light")
    view = ReplyView()
    view.resize(width, 400)
    view.show()
    for piece in pieces:
        view.append(piece)
        view._draw()
    view.flush()
    try:
        yield view
    finally:
        view.deleteLater()
        application().sendPostedEvents(view, QEvent.Type.DeferredDelete)


def in_pieces(text, length):
    return [text[at : at + length] for at in range(0, len(text), length)]


def finish_drawing():
    while backlog().jobs:
        backlog()._run_one()


async def drawn(widget):
    """Wait until every page in the widget is drawn, with its colours and the formulas that are on the screen."""
    await until(lambda: not backlog().jobs, 60)
    widget.repaint()
    await until(lambda: not backlog().jobs and all(page.is_settled for page in widget.findChildren(MarkdownPage)), 60)


def on_screen(view):
    return "\n".join(page.toPlainText() for page in view.pages).strip("\n")


def blocks_of(page):
    block = page.document().begin()
    while block.isValid():
        yield block
        block = block.next()


def styled(view, has_style):
    """Return the pieces of text whose QTextCharFormat passes the test."""
    fragments = (each.fragment() for page in view.pages for block in blocks_of(page) for each in block)
    return [fragment.text() for fragment in fragments if has_style(fragment.charFormat())]
