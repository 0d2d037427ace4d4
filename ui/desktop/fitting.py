"""Keep the window and its dialogs within the screen, however small the screen or large the text."""

from PySide6.QtCore import QByteArray, QEvent, QMargins, QObject, QRect, QSize, Qt
from PySide6.QtWidgets import QDialog, QLayout, QScrollArea, QVBoxLayout, QWidget

from ui.desktop.widgets import Scrolling, column, frame

_FRAME = QMargins(4, 36, 4, 4)  # the title bar and the borders, whose real size is known only once they are shown
_SCROLL_BAR_WIDTH = 12


def room_for(window: QWidget) -> QRect:
    """Return the part of its screen that a window's content may take: all but the taskbar and the window's frame."""
    return window.screen().availableGeometry().marginsRemoved(_FRAME)


def saved_place(window: QWidget) -> str:
    """Return a window's size, position and maximised state, as text for `restore_place`."""
    return bytes(window.saveGeometry().toBase64().data()).decode("ascii")


def restore_place(window: QWidget, saved: str | None, usual_size: QSize) -> None:
    """Put a window where it was, or else in the middle of the screen. Qt brings it back from a screen that is gone."""
    if saved and window.restoreGeometry(QByteArray.fromBase64(saved.encode())):
        return
    room = room_for(window)
    place = QRect(room.topLeft(), usual_size.boundedTo(room.size()))
    place.moveCenter(room.center())
    window.setGeometry(place)


class DialogFitter(QObject):
    """Watches a dialog. If its content outgrows the screen, the content scrolls and the row of buttons stays."""

    def __init__(self, dialog: QDialog) -> None:
        super().__init__(dialog)
        self._scrolling: QScrollArea | None = None
        dialog.ensurePolished()
        self._fit(dialog)
        dialog.installEventFilter(self)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() in (QEvent.Type.Show, QEvent.Type.LayoutRequest) and isinstance(watched, QDialog):
            self._fit(watched)
        return False

    def _fit(self, dialog: QDialog) -> None:
        if not (layout := dialog.layout()):
            return
        room = room_for((dialog.parentWidget() or dialog).window())
        least = layout.totalMinimumSize()
        has_size = dialog.testAttribute(Qt.WidgetAttribute.WA_Resized)
        size = (dialog.size() if has_size else dialog.sizeHint()).expandedTo(least)
        size.setWidth(min(size.width(), room.width()))
        least.setHeight(max(least.height(), layout.minimumHeightForWidth(size.width())))
        if not self._scrolling and least.boundedTo(room.size()) != least:
            focus = dialog.focusWidget()
            self._scrolling = _scroll_all_but_the_last_row(layout)
            if focus:
                focus.setFocus()
            layout.activate()
            size += QSize(_SCROLL_BAR_WIDTH, 0)
        place = QRect(dialog.geometry().topLeft(), size.expandedTo(least).boundedTo(room.size()))
        if not dialog.isVisible():  # Qt has yet to centre it on its parent
            dialog.resize(place.size())
        elif not dialog.isMaximized():
            place.moveLeft(max(room.left(), min(place.left(), room.right() + 1 - place.width())))
            place.moveTop(max(room.top(), min(place.top(), room.bottom() + 1 - place.height())))
            dialog.setGeometry(place)


def _scroll_all_but_the_last_row(layout: QLayout) -> QScrollArea:
    assert isinstance(layout, QVBoxLayout)
    content = column(spacing=layout.spacing(), margins=(0, 0, 4, 0))
    scrolling = Scrolling(frame(content))
    while layout.count() > 1:
        stretch, item = layout.stretch(0), layout.takeAt(0)
        assert item
        if widget := item.widget():
            content.addWidget(widget, stretch)
        elif inner := item.layout():
            content.addLayout(inner, stretch)
        else:
            content.addItem(item)
    layout.insertWidget(0, scrolling, 1)
    return scrolling
