"""Small widgets and layout helpers that take their look from the theme.

A `role`, such as "muted" or "card", selects a style in resources/style.qss. Text is always shown as plain text and
never as HTML, because much of it comes from models, logs and other people's files.
"""

import html
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from PySide6.QtCore import QMimeData, QPoint, QRect, QSize, Qt, QTimer
from PySide6.QtGui import QAccessible, QAccessibleAnnouncementEvent, QGuiApplication, QPainter, QPaintEvent, QWheelEvent
from PySide6.QtWidgets import (
    QBoxLayout,
    QComboBox,
    QFrame,
    QHBoxLayout,
    QLabel,
    QLayout,
    QMenu,
    QPlainTextEdit,
    QProgressBar,
    QPushButton,
    QScrollArea,
    QSizePolicy,
    QSpinBox,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionComboBox,
    QStylePainter,
    QVBoxLayout,
    QWidget,
)

from ui.desktop.theme import theme

Box = TypeVar("Box", bound=QBoxLayout)
Item = QWidget | QLayout | int | None  # in a row or a column, a number is a gap in pixels and None is a stretch
Margins = int | tuple[int, int, int, int]
PAGE_WIDTH = 820
PANE_MARGINS = (24, 12, 24, 20)


def _fill(box: Box, items: tuple[Item, ...], spacing: int, margins: Margins) -> Box:
    box.setSpacing(spacing)
    box.setContentsMargins(*(margins if isinstance(margins, tuple) else (margins,) * 4))
    for item in items:
        if item is None:
            box.addStretch()
        elif isinstance(item, int):
            box.addSpacing(item)
        elif isinstance(item, QLayout):
            box.addLayout(item)
        else:
            box.addWidget(item)
    return box


def row(*items: Item, spacing: int = 8, margins: Margins = 0) -> QHBoxLayout:
    return _fill(QHBoxLayout(), items, spacing, margins)


def column(*items: Item, spacing: int = 8, margins: Margins = 0) -> QVBoxLayout:
    return _fill(QVBoxLayout(), items, spacing, margins)


def frame(layout: QLayout, role: str = "") -> QFrame:
    """Wrap a layout in a widget, so that it can be styled, shown and hidden as one."""
    widget = QFrame()
    widget.setProperty("role", role)
    widget.setLayout(layout)
    return widget


def field(widget: QWidget, caption: str = "") -> QVBoxLayout:
    """Return a column with the widget below a caption. The caption is also the widget's name for screen readers.

    Without `caption`, the accessible name that the widget already has is shown.
    """
    widget.setAccessibleName(caption or widget.accessibleName())
    return column(caption_for(widget, "caption"), widget, spacing=3)


def caption_for(widget: QWidget, role: str = "") -> "Label":
    """Return a label that shows a widget's accessible name, and that screen readers know to belong to it."""
    label = Label(widget.accessibleName(), role)
    label.setBuddy(widget)
    return label


def keep_room_for(widget: QWidget) -> None:
    """Reserve a widget's place while it is hidden, so that nothing moves when it appears."""
    policy = widget.sizePolicy()
    policy.setRetainSizeWhenHidden(True)
    widget.setSizePolicy(policy)


def centred(layout: QLayout, width: int = PAGE_WIDTH) -> QHBoxLayout:
    """Centre a layout and let it fill the available width, up to `width`, so that its text stays easy to read."""
    middle = frame(layout)
    middle.setMaximumWidth(width)
    outer = row(None, middle, None, spacing=0)
    outer.setStretchFactor(middle, 1)
    return outer


def clear(layout: QLayout) -> None:
    """Remove everything from a layout, and delete the widgets that were directly in it."""
    while item := layout.takeAt(0):
        if widget := item.widget():
            widget.hide()
            widget.deleteLater()


def refill(layout: QLayout, widgets: Iterable[QWidget]) -> None:
    """Replace everything in a layout with these widgets."""
    clear(layout)
    for widget in widgets:
        layout.addWidget(widget)


def typed_text(box: QPlainTextEdit) -> str:
    """Return a box's text exactly as it was typed. Qt's toPlainText would turn no-break spaces into ordinary ones."""
    return box.document().toRawText().replace("\u2029", "\n")


def files_in(source: QMimeData) -> list[Path]:
    """Return the files and folders among what was dropped or pasted."""
    return [Path(url.toLocalFile()) for url in source.urls() if url.isLocalFile()]


def set_role(widget: QWidget, role: str) -> None:
    """Change a widget's role, and have Qt apply the style of the new one."""
    if widget.property("role") != role:
        widget.setProperty("role", role)
        widget.style().polish(widget)


def set_tooltip(widget: QWidget, text: str) -> None:
    """Set a tooltip that wraps, and that shows any HTML in `text` as plain text."""
    widget.setToolTip(f"<p style='white-space: pre-wrap'>{html.escape(text)}</p>" if text else "")
    widget.setAccessibleDescription(text)  # without one, a screen reader would be given the tooltip's HTML


def announce(widget: QWidget, text: str) -> None:
    """Have a screen reader speak the text, without moving the focus."""
    if text and QAccessible.isActive():
        QAccessible.updateAccessibility(QAccessibleAnnouncementEvent(widget, text))


def pop_up(parent: QWidget, point: QPoint, fill: Callable[[QMenu], None], *, upwards: bool = False) -> None:
    """Show a menu below or above a point on the screen. `fill` adds its entries. It is deleted when it closes."""
    menu = QMenu(parent)
    menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    fill(menu)
    menu.popup(point - QPoint(0, menu.sizeHint().height() * upwards))


def add_action(
    menu: QMenu, text: str, on_chosen: Callable[[], object], *, enabled: bool = True, checked: bool | None = None
) -> None:
    """Add an entry to a menu. An & in `text` is shown as it is, and does not mark a shortcut key."""
    action = menu.addAction(text.replace("&", "&&"))
    action.setEnabled(enabled)
    action.setCheckable(checked is not None)
    action.setChecked(bool(checked))
    action.triggered.connect(lambda: on_chosen())


class Scrolling(QScrollArea):
    """Fills its room with a widget, and scrolls only if that widget cannot shrink enough."""

    def __init__(self, content: QWidget) -> None:
        super().__init__()
        self.setObjectName("page")
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setWidgetResizable(True)
        self.setWidget(content)


class Page(Scrolling):
    """A page that scrolls, with its content centred at a readable width."""

    def __init__(self, layout: QLayout) -> None:
        super().__init__(frame(centred(layout)))
        self.setAccessibleName("Page")
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self._content = layout.parentWidget()
        theme().changed.connect(self._fit)
        self._fit()

    def _fit(self) -> None:
        assert self._content
        self._content.setMaximumWidth(theme().widened(PAGE_WIDTH))


class Label(QLabel):
    """A plain-text label. With `wrap`, it breaks into lines and its text can be selected with the mouse."""

    def __init__(self, text: str = "", role: str = "", *, wrap: bool = False) -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setText(text)
        self.setProperty("role", role)
        if wrap:
            self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Preferred)
            self.setWordWrap(True)
            self.setMinimumWidth(1)  # or else one long path would widen the whole page
            self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)


class MessageLabel(Label):
    """A dialog's line for a problem or a result. It is hidden while it is empty, and screen readers announce it."""

    def __init__(self, role: str = "") -> None:
        super().__init__(role=role, wrap=True)
        self.hide()

    def say(self, text: str) -> None:
        self.setText(text)
        self.setVisible(bool(text))
        announce(self, text)


class ShortenedLabel(Label):
    """A one-line label that takes whatever width is left, and ends in an ellipsis if its text does not fit."""

    def __init__(self, role: str = "") -> None:
        super().__init__(role=role)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)

    def setText(self, text: str) -> None:
        super().setText(text)
        set_tooltip(self, text)

    def paintEvent(self, event: QPaintEvent) -> None:
        text = self.fontMetrics().elidedText(self.text(), Qt.TextElideMode.ElideRight, self.width())
        with QPainter(self) as painter:
            painter.drawText(self.rect(), Qt.AlignmentFlag.AlignVCenter, text)


class Icon(QWidget):
    def __init__(self, name: str, colour: str = "muted", size: int = 18) -> None:
        super().__init__()
        self.setFixedSize(size, size)
        self.show_icon(name, colour)

    def show_icon(self, name: str, colour: str) -> None:
        self._name, self._colour = name, colour
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            theme().icon(self._name, self._colour).paint(painter, self.rect())


class Button(QPushButton):
    """A push button whose icon follows the theme. It takes the focus from Tab, but not from a click."""

    def __init__(self, text: str, on_click: Callable[[], object], icon: str = "", role: str = "") -> None:
        super().__init__()
        self.setProperty("role", role)
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)  # so that a click leaves the cursor in the message box
        self._icon_pixels = 14 if role == "flat" and text else 17
        self.setSizePolicy(QSizePolicy.Policy.Fixed, QSizePolicy.Policy.Fixed)
        self.setAutoDefault(False)
        self._icon = ""
        self.present(text, icon)
        self.clicked.connect(lambda: on_click())
        theme().changed.connect(self._on_theme_changed)

    def present(self, text: str, icon: str) -> None:
        """Change the button's text and icon."""
        self.setText(text.replace("&", "&&"))
        if icon != self._icon:
            self._icon = icon
            self._on_theme_changed()

    def describe(self, name: str) -> None:
        """Set the button's tooltip and its name for screen readers, where its own text says too little."""
        self.setAccessibleName(name)
        set_tooltip(self, name)

    def _on_theme_changed(self) -> None:
        if self._icon:
            colour = {"primary": "on_accent", "flat": "muted"}.get(self.property("role"), "text")
            self.setIcon(theme().icon(self._icon, colour))
            self.setIconSize(QSize(*[theme().widened(self._icon_pixels)] * 2))


class IconButton(Button):
    """A button with only an icon. `name` is its tooltip, and what a screen reader calls it."""

    def __init__(self, name: str, icon: str, on_click: Callable[[], object]) -> None:
        super().__init__("", on_click, icon, "flat")
        self.describe(name)


class MenuButton(IconButton):
    """A "⋯" button. Each click opens a new menu, to which `fill` adds the entries."""

    def __init__(self, name: str, fill: Callable[[QMenu], None]) -> None:
        super().__init__(name, "dots-horizontal", self._on_clicked)
        self._fill = fill

    def _on_clicked(self) -> None:
        pop_up(self.window(), self.mapToGlobal(self.rect().bottomLeft()), self._fill)


class CopyButton(Button):
    """A button that copies the text that `source` returns, and then briefly shows that it did."""

    def __init__(self, source: Callable[[], str], text: str = "Copy", role: str = "flat") -> None:
        super().__init__(text, self._on_clicked, "content-copy", role)
        self._source, self._text = source, text

    def _on_clicked(self) -> None:
        QGuiApplication.clipboard().setText(self._source())
        self.present("Copied" if self._text else "", "check")
        announce(self, "Copied")
        QTimer.singleShot(1500, self, lambda: self.present(self._text, "content-copy"))


class Dropdown(QComboBox):
    """A combo box that can shrink to about `characters` characters, while its open list shows the entries in full.

    The wheel scrolls the page behind it. A click leaves the focus where it was, so that what is typed next does not
    choose another entry.
    """

    def __init__(self, name: str, characters: int = 12) -> None:
        super().__init__()
        self.setAccessibleName(name)
        self.setItemDelegate(QStyledItemDelegate(self))  # the default one ignores the style sheet
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setMinimumContentsLength(characters)
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.view().setAccessibleName(name)

    def setEditable(self, editable: bool) -> None:
        super().setEditable(editable)
        if box := self.lineEdit():
            box.setAccessibleName(self.accessibleName())
            self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()

    def showPopup(self) -> None:
        self.view().setMinimumWidth(self.view().sizeHintForColumn(0) + 24)
        super().showPopup()

    def paintEvent(self, event: QPaintEvent) -> None:
        option = QStyleOptionComboBox()
        self.initStyleOption(option)
        text = self.currentText() if self.currentIndex() >= 0 else self.placeholderText()
        box = self.style().subControlRect(
            QStyle.ComplexControl.CC_ComboBox, option, QStyle.SubControl.SC_ComboBoxEditField, self
        )
        option.currentText = self.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, box.width())
        painter = QStylePainter(self)
        with painter:
            painter.drawComplexControl(QStyle.ComplexControl.CC_ComboBox, option)
            painter.drawControl(QStyle.ControlElement.CE_ComboBoxLabel, option)
            theme().icon("chevron-down").paint(painter, QRect(self.width() - 25, (self.height() - 18) // 2, 18, 18))


class SpinBox(QSpinBox):
    """A field for a whole number. The wheel scrolls the page behind it, and never changes the number."""

    def __init__(self, name: str, least: int, most: int) -> None:
        super().__init__(minimum=least, maximum=most)
        self.setAccessibleName(name)
        self.lineEdit().setAccessibleName(name)
        self.lineEdit().setTextMargins(8, 0, 0, 0)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()


class Bar(QProgressBar):
    """A thin progress bar without text, which also serves as a meter."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.setAccessibleName(name)
        self.setTextVisible(False)
        self.set_share(0, 1)

    def set_share(self, done: float, total: float) -> None:
        """Fill the bar to `done` out of `total`. If `total` is 0, show an animation for progress that is not known."""
        self.setRange(0, 1000 if total else 0)
        self.setValue(min(1000, round(1000 * done / total)) if total else 0)
