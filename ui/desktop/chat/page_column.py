"""The widget that shows a message of any length as a column of pages."""

from PySide6.QtWidgets import QLayout, QWidget

from ui.desktop.chat import markdown
from ui.desktop.chat.backlog import backlog
from ui.desktop.chat.markdown_page import MarkdownPage
from ui.desktop.widgets import column

_CUTS_AT_A_TIME = 3
_PAGES_AT_ONCE = 2


class PageColumn(QWidget):
    """Shows a reply, or a message that the user has typed. When the text grows, only the last page is drawn again.

    A short text is drawn at once. A long one is cut into pages and drawn through the backlog, and until then its
    heights are estimates.
    """

    def __init__(self, name: str, *, is_typed: bool = False) -> None:
        super().__init__()
        self.pages: list[MarkdownPage] = []
        self._name, self._is_typed = name, is_typed
        self._text, self._is_growing = "", False
        self._settled = 0  # the length of the text on all pages but the last
        self._layout = column(spacing=0)
        # This makes the widget grow before its pages are placed. Otherwise each frame would squeeze all pages into
        # the old height, and then move them back.
        self._layout.setVerticalSizeConstraint(QLayout.SizeConstraint.SetFixedSize)
        self.setLayout(self._layout)

    def show_text(self, text: str, *, growing: bool = False) -> None:
        if not text.strip() or not text.startswith(self._text[: self._settled]):
            self._clear()
        self._text, self._is_growing = text, growing
        if text.strip() and self not in backlog().jobs:
            self._add_pages(may_draw=True)

    def _add_pages(self, *, may_draw: bool = False) -> None:
        """Cut some more pages from the text, and leave the rest to the backlog."""
        changed = [self.pages[-1] if self.pages else self._add_page(markdown.Joint())]
        while cut := markdown.next_cut(self._text, self._settled, changed[-1].joint, is_typed=self._is_typed):
            end, joint = cut
            changed[-1].end_with(self._text[self._settled : end], following := self._add_page(joint))
            changed.append(following)
            self._settled = end
            if len(changed) > _CUTS_AT_A_TIME:
                following.stand_in_for(self._text, end)
                backlog().add(self, self._add_pages)
                break
        else:
            changed[-1].set_source(self._text[self._settled :], growing=self._is_growing)
        for page in changed[:-1] if cut else changed:
            if may_draw and len(changed) <= _PAGES_AT_ONCE:
                page.draw()
            else:
                page.draw_later()
        self._layout.activate()

    def _add_page(self, joint: markdown.Joint) -> MarkdownPage:
        name = f"{self._name}, continued" if self.pages else self._name
        self.pages.append(page := MarkdownPage(name, joint, is_typed=self._is_typed))
        self._layout.addWidget(page)
        page.resize(self.width(), page.height())
        page.show()
        return page

    def _clear(self) -> None:
        backlog().jobs.pop(self, None)
        for page in self.pages:
            page.hide()
            page.deleteLater()
        self.pages, self._settled = [], 0


def discard(widget: QWidget) -> None:
    """Delete a widget that holds messages. Deleting a page takes time too, so a long one goes a page at a time."""

    def delete_next() -> None:
        if len(pages) <= _PAGES_AT_ONCE:
            widget.deleteLater()
        else:
            pages.pop(0).deleteLater()
            backlog().add(widget, delete_next)

    widget.hide()
    columns = widget.findChildren(PageColumn)
    pages = [page for each in columns for page in each.pages]
    for each in *columns, *pages:
        backlog().jobs.pop(each, None)
    delete_next()
