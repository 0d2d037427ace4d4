"""The composer: the box in which a message is typed, with its attachments, its token count and the Send button."""

from pathlib import Path

from msgspec.structs import replace
from PySide6.QtCore import QBuffer, QMimeData, Qt, Signal
from PySide6.QtGui import QImage, QKeyEvent, QTextCursor
from PySide6.QtWidgets import QFrame, QPlainTextEdit

from engine.prompt import Attachment, image_attachment
from ui.desktop import dialogs
from ui.desktop.chat.attachment_chips import AttachmentChips
from ui.desktop.chat.compare_bar import CompareBar
from ui.desktop.chat.context_meter import ContextMeter
from ui.desktop.chat.state import ChatState
from ui.desktop.chat.tools_menu import ToolsButton
from ui.desktop.theme import theme
from ui.desktop.widgets import Button, Icon, ShortenedLabel, column, files_in, frame, row, set_tooltip, typed_text

_MOST_LINES = 8


class _Editor(QPlainTextEdit):
    """The text box, which grows with its text. Enter sends the message, and Shift+Enter starts a new line."""

    submitted = Signal()
    recalled = Signal()  # Up was pressed in an empty box, to edit the last message
    paged = Signal(int)  # -1 for Page Up and 1 for Page Down, unless the box has text of its own to scroll
    files_pasted = Signal(list)
    image_pasted = Signal(QImage)

    def __init__(self) -> None:
        super().__init__()
        self._most_height = 0
        self.setAccessibleName("Message")
        self.setTabChangesFocus(True)
        self.document().documentLayout().documentSizeChanged.connect(self._fit)
        theme().changed.connect(self._fit)
        self._fit()

    def text(self) -> str:
        return typed_text(self)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        key = event.key()
        if key == Qt.Key.Key_Up and self.document().isEmpty():
            self.recalled.emit()
        elif key in (Qt.Key.Key_PageUp, Qt.Key.Key_PageDown) and not self.verticalScrollBar().maximum():
            self.paged.emit(-1 if key == Qt.Key.Key_PageUp else 1)
        elif key not in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            super().keyPressEvent(event)
        elif event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self.insertPlainText("\n")
            self.ensureCursorVisible()
        else:
            self.submitted.emit()

    def canInsertFromMimeData(self, source: QMimeData) -> bool:
        """Refuse dropped files, so that the window gets them and attaches them."""
        return not files_in(source) and (source.hasImage() or super().canInsertFromMimeData(source))

    def insertFromMimeData(self, source: QMimeData) -> None:
        """Paste files, an image or text. Spreadsheet cells are also an image, so text wins unless it is an address."""
        if files := files_in(source):
            self.files_pasted.emit(files)
        elif source.hasImage() and (source.hasUrls() or not source.text().strip()):
            self.image_pasted.emit(QImage(source.imageData()))
        else:
            super().insertFromMimeData(source)

    def set_most_height(self, pixels: int) -> None:
        self._most_height = pixels
        self._fit()

    def _fit(self) -> None:
        line = self.fontMetrics().lineSpacing() + 1
        lines = int(self.document().size().height())  # Qt gives this height in lines
        self.setFixedHeight(max(1, min(_MOST_LINES, self._most_height // line, lines)) * line + 12)


class Composer(QFrame):
    """Shows the open chat's draft and keeps it in step with ChatState. Its button is Stop while a reply is written."""

    def __init__(self, state: ChatState) -> None:
        super().__init__()
        self.setProperty("role", "composer")
        self._state, self._shown = state, state.draft
        self.editor, self.chips, self.meter = _Editor(), AttachmentChips(state.detach), ContextMeter(state)
        self.editor.setAccessibleDescription("Enter sends, and Shift+Enter starts a new line")
        self.button = Button("Send", self._on_button_clicked, "arrow-up", "primary")
        self.attach = Button("Attach", self._on_attach_clicked, "paperclip", "flat")
        set_tooltip(
            self.attach,
            "Attach text, PDFs, Office files, web pages or images. You can also drop or paste them, or a folder.",
        )
        self.think = Button("Think", self._on_think_clicked, "lightbulb-outline", "flat")
        self.think.setObjectName("think")
        self.think.setCheckable(True)
        set_tooltip(
            self.think, "Let the model reason before it answers. That is slower, and helps with hard questions."
        )
        note = ShortenedLabel("small")
        note.setText("Editing a message. Sending it adds a new version, and keeps the old one.")
        cancel = Button("Cancel", state.cancel_edit, role="flat")
        self.editing = frame(row(Icon("pencil-outline", "accent", 16), note, cancel, margins=(4, 0, 0, 2)))
        self.comparison = CompareBar(state)
        self.tools = ToolsButton(state, self.comparison.toggle)
        bottom = row(self.attach, self.tools, self.think, None, self.meter, 4, self.button)
        self.setLayout(
            column(
                self.editing,
                self.comparison,
                self.tools.chips,
                self.chips,
                self.editor,
                bottom,
                spacing=2,
                margins=(10, 8, 8, 8),
            )
        )
        self.editing.hide()
        self.think.hide()
        self.setFocusProxy(self.editor)
        self.editor.submitted.connect(state.send)
        self.editor.files_pasted.connect(self.take)
        self.editor.image_pasted.connect(self._on_image_pasted)
        self.editor.recalled.connect(self._on_recalled)
        self.editor.textChanged.connect(self._on_typed)
        self.meter.measured.connect(self._show_costs)
        self.meter.measured.connect(self._show_thinking)
        state.draft_changed.connect(self._on_draft_changed)
        state.changed.connect(self._refresh)
        state.attaching.changed.connect(self._refresh)
        state.controller.selection_changed.connect(self._refresh)

    def take(self, paths: list[Path]) -> None:
        """Attach files and folders."""
        folders = [path for path in paths if path.is_dir()]
        if files := [path for path in paths if path not in folders]:
            self._state.attach(files)
        for folder in folders:
            self._state.controller.spawn(self.tools.take_folder(folder))

    def _refresh(self) -> None:
        state, model = self._state, self._state.controller.model
        if state.is_busy:
            hint = "Esc stops the reply" if state.is_writing_here else "A reply is being written in another chat"
        elif model:
            hint = f"Message {model}"
        else:
            hint = "Choose a model first" if state.controller.models else "Get a model first"
        if hint != self.editor.placeholderText():
            self.editor.setPlaceholderText(hint)
            self.editor.viewport().update()  # Qt does not repaint when the placeholder changes
        self.button.present(*(("Stop", "stop") if state.is_busy else ("Send", "arrow-up")))
        is_reading = bool(state.attaching.for_draft_of(state.conversation))
        self.button.setEnabled(state.is_busy or is_reading or not state.draft.is_blank)

    def _show_costs(self) -> None:
        self.chips.show_costs(self.meter.usage.attachments if self.meter.usage else {})

    def _show_thinking(self) -> None:
        thinks = self.meter.usage.thinks if self.meter.usage else None
        chosen = self._state.conversation.chat.settings.think  # which may have changed since the meter began
        self.think.setVisible(thinks is not None)
        self.think.setChecked(bool(thinks if chosen is None else chosen))

    def _on_think_clicked(self) -> None:
        think = self.think.isChecked()
        self._state.adjust(lambda settings: replace(settings, think=think))

    def _on_draft_changed(self) -> None:
        before, self._shown = self._shown, (draft := self._state.draft)
        if draft.text != before.text:
            self.editor.setPlainText(draft.text)
            self.editor.moveCursor(QTextCursor.MoveOperation.End)
        if draft.attachments != before.attachments:
            self.chips.show_files(draft.attachments)
            self._show_costs()
        if (draft.editing, draft.attachments) != (before.editing, before.attachments):
            self.editing.setVisible(draft.editing is not None)
            self.setFocus()
        self._refresh()

    def _on_typed(self) -> None:
        if (text := self.editor.text()) != self._shown.text:
            self._shown = replace(self._shown, text=text)
            self._state.set_draft(self._shown)

    def _on_recalled(self) -> None:
        if self._state.can_ask and (turns := self._state.conversation.turns) and not self._shown.editing:
            self._state.edit(turns[-1])

    def _on_image_pasted(self, image: QImage) -> None:
        def read(path: Path) -> Attachment:
            image.save(file := QBuffer(), "PNG")  # type: ignore[call-overload]
            return image_attachment(path.name, bytes(file.data().data()))

        self._state.attach([Path("Pasted image.png")], read)

    def _on_attach_clicked(self) -> None:
        dialogs.choose_files(self, "Attach files", self._state.attach)

    def _on_button_clicked(self) -> None:
        if self._state.is_busy:
            self._state.stop()
        else:
            self._state.send()
