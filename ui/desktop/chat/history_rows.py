"""The rows of the list of chats, and how they are painted."""

from PySide6.QtCore import QModelIndex, QPersistentModelIndex, QRect, QSize, Qt
from PySide6.QtGui import QColor, QFont, QFontMetrics, QPainter
from PySide6.QtWidgets import QListWidgetItem, QStyle, QStyledItemDelegate, QStyleOptionViewItem

from engine.chats import ChatEntry
from ui.desktop.theme import theme

_EXCERPT = Qt.ItemDataRole.AccessibleDescriptionRole
IS_OPEN, _ICON, _IS_INSIDE = (Qt.ItemDataRole.UserRole + number for number in range(3))
Index = QModelIndex | QPersistentModelIndex


class RowPainter(QStyledItemDelegate):
    """Paints a row of the list: a heading, a folder, or a chat's title with the excerpt that a search found.

    The open chat is bold as well as coloured, so that it does not stand out by colour alone.
    """

    def sizeHint(self, option: QStyleOptionViewItem, index: Index) -> QSize:
        return QSize(1, option.fontMetrics.height() * (2 if index.data(_EXCERPT) else 1) + 14)

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        colours, state, box = theme().colours, option.state, option.rect.adjusted(1, 1, -1, -1)
        is_heading, is_open = not index.flags() & Qt.ItemFlag.ItemIsEnabled, index.data(IS_OPEN)
        painter.save()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(QColor(colours.accent) if state & QStyle.StateFlag.State_HasFocus else Qt.PenStyle.NoPen)
        if is_open or (state & QStyle.StateFlag.State_MouseOver and not is_heading):
            painter.setBrush(QColor(colours.accent_soft if is_open else colours.bubble))
        painter.drawRoundedRect(box, 7, 7)
        box.adjust(8, 9 if is_heading else 6, -6, 0)
        side = option.fontMetrics.height()
        if icon := index.data(_ICON):
            theme().icon(icon).paint(painter, QRect(box.left(), box.top(), side, side))
        box.adjust(side + 6 if icon or index.data(_IS_INSIDE) else 0, 0, 0, 0)
        for text, is_small in (index.data(), is_heading), (index.data(_EXCERPT) or "", True):
            font = QFont(option.font)
            font.setPointSizeF(font.pointSizeF() * (0.86 if is_small else 0.96))
            font.setWeight(QFont.Weight.DemiBold if is_heading or (is_open and not is_small) else QFont.Weight.Normal)
            painter.setFont(font)
            painter.setPen(QColor(colours.muted if is_small else colours.text))
            painter.drawText(box, 0, QFontMetrics(font).elidedText(text, Qt.TextElideMode.ElideRight, box.width()))
            box.adjust(0, option.fontMetrics.height(), 0, 0)
        painter.restore()


class ChatItem(QListWidgetItem):
    def __init__(self, entry: ChatEntry, *, is_in_folder: bool = False) -> None:
        super().__init__(entry.title)
        self.entry = entry
        self.setData(_EXCERPT, entry.excerpt)
        self.setData(_IS_INSIDE, is_in_folder)


class FolderItem(QListWidgetItem):
    def __init__(self, name: str, chats: int, *, is_unfolded: bool) -> None:
        super().__init__(name)
        self.name = name
        self.setData(_ICON, "folder-open-outline" if is_unfolded else "folder-outline")
        state = "unfolded" if is_unfolded else "folded"
        self.setData(Qt.ItemDataRole.AccessibleTextRole, f"Folder {name}, {chats:,} chat{'s' * (chats > 1)}, {state}")


def heading_item(text: str) -> QListWidgetItem:
    item = QListWidgetItem(text)
    item.setFlags(Qt.ItemFlag.NoItemFlags)
    return item
