"""Where a message is typed. Enter sends, and Shift+Enter breaks a line."""

from PySide6.QtCore import QMimeData, Qt, Signal
from PySide6.QtGui import QKeyEvent, QTextCursor
from PySide6.QtWidgets import QFrame, QPlainTextEdit

from ui.desktop.widgets import Button, Label, column, row

_MOST_LINES = 8


class _Editor(QPlainTextEdit):
    submitted = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.setAccessibleName("Message")
        self.setTabChangesFocus(True)
        self.document().documentLayout().documentSizeChanged.connect(self._fit)
        self._fit()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() not in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            super().keyPressEvent(event)
        elif event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self.insertPlainText("\n")
            self.ensureCursorVisible()
        else:
            self.submitted.emit()

    def canInsertFromMimeData(self, source: QMimeData) -> bool:
        """A dropped file is the window's to handle."""
        return not any(url.isLocalFile() for url in source.urls()) and super().canInsertFromMimeData(source)

    def _fit(self) -> None:
        lines = max(1, min(_MOST_LINES, int(self.document().size().height())))  # this layout counts in lines
        self.setFixedHeight(lines * (self.fontMetrics().lineSpacing() + 1) + 12)


class Composer(QFrame):
    send_requested = Signal(str)
    stop_requested = Signal()
    new_chat_requested = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.setProperty("role", "composer")
        self._busy = self._has_model = False
        self.editor = _Editor()
        self.button = Button("Send", self._on_button_clicked, "arrow-up", "primary")
        self.new_chat = Button("New chat", self.new_chat_requested.emit, "plus", "flat")
        self._hint = Label(role="small")
        self._hint.setMinimumWidth(1)
        self.setLayout(
            column(self.editor, row(self.new_chat, None, self._hint, 4, self.button), spacing=2, margins=(10, 8, 8, 8))
        )
        self.setFocusProxy(self.editor)
        self.editor.submitted.connect(self._on_submitted)
        self.editor.textChanged.connect(self._refresh)

    def set_state(self, *, busy: bool, model: str | None) -> None:
        self._busy, self._has_model = busy, model is not None
        self.editor.setPlaceholderText(f"Message {model}" if model else "Get a model first")
        self.button.present(*(("Stop", "stop") if busy else ("Send", "arrow-up")))
        self._hint.setText("Esc stops" if busy else "Enter sends · Shift+Enter breaks a line")
        self.new_chat.setEnabled(not busy)
        self._refresh()

    def put_back(self, text: str) -> None:
        self.editor.setPlainText("\n\n".join(filter(None, (text, self.editor.toPlainText()))))
        self.editor.moveCursor(QTextCursor.MoveOperation.End)

    def _can_send(self) -> bool:
        return self._has_model and not self._busy and bool(self.editor.toPlainText().strip())

    def _refresh(self) -> None:
        self.button.setEnabled(self._busy or self._can_send())

    def _on_submitted(self) -> None:
        if self._can_send():
            text = self.editor.toPlainText().strip("\n").rstrip()
            self.editor.clear()
            self.send_requested.emit(text)

    def _on_button_clicked(self) -> None:
        if self._busy:
            self.stop_requested.emit()
        else:
            self._on_submitted()
