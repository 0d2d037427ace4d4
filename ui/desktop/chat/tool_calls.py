"""The widgets for a reply's tool calls: each with its arguments, the question of approval, and its folded result."""

from functools import partial

from PySide6.QtWidgets import QFrame, QPlainTextEdit, QSizePolicy, QWidget

from engine.chats import ToolUse, Turn, call_arguments, call_title
from ui.desktop.chat.reply_view import ReplyView
from ui.desktop.chat.state import ChatState
from ui.desktop.theme import theme
from ui.desktop.widgets import Button, Icon, Label, ShortenedLabel, announce, column, frame, row

_MOST_LINES, _ONE_LINE_CHARACTERS = 10, 80
_STATES = {"waiting": "Waiting", "running": "Running…", "done": "Done", "failed": "Failed", "declined": "Declined"}


class _PlainBox(QPlainTextEdit):
    """Read-only text in which nothing is markup. It is as tall as its text, up to a limit, and then scrolls."""

    def __init__(self, name: str, text: str = "") -> None:
        super().__init__(readOnly=True, tabChangesFocus=True)
        self.setObjectName("plain")
        self.setAccessibleName(name)
        self.setFont(theme().code_font)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.document().documentLayout().documentSizeChanged.connect(self._fit)
        self.setPlainText(text)
        self._fit()

    def _fit(self) -> None:
        lines = min(_MOST_LINES, max(1, int(self.document().size().height())))  # Qt gives this height in lines
        self.setFixedHeight(lines * (self.fontMetrics().lineSpacing() + 1) + 16)


class CallCard(QFrame):
    def __init__(self, state: ChatState, call: ToolUse) -> None:
        super().__init__()
        self.setProperty("role", "card")
        self._state, self.call = state, call
        title, self.status = ShortenedLabel("strong"), Label(role="caption")
        title.setText(call_title(call))
        one_line = call_arguments(call, None)
        self.arguments = _PlainBox(
            "Arguments", one_line if len(one_line) < _ONE_LINE_CHARACTERS else call_arguments(call)
        )
        self.once = Button("Allow once", partial(state.approve, "once"), role="primary")
        self.always = Button("Always allow", partial(state.approve, "always"))
        self.always.describe(f"Always allow {call_title(call)}")
        self.decline = Button("Decline", partial(state.approve, "no"))
        self.question = frame(row(self.once, self.always, self.decline, None))
        self.toggle, self.result = Button("", self.refresh, role="flat"), _PlainBox("Result")
        self.toggle.setCheckable(True)
        heading = row(Icon("wrench-outline", size=16), title, self.status)
        heading.setStretchFactor(title, 1)
        self.setLayout(column(heading, self.arguments, self.question, self.toggle, self.result, spacing=6, margins=10))
        self.question.hide()
        self.refresh()

    def refresh(self) -> None:
        call, is_asking, is_unfolded = self.call, self._state.awaiting_approval is self.call, self.toggle.isChecked()
        is_abandoned = call.state in ("waiting", "running") and not self._state.is_writing_here  # by a kill
        self.status.setText("Run this tool?" if is_asking else "Interrupted" if is_abandoned else _STATES[call.state])
        if is_asking and self.question.isHidden():
            announce(self, f"The model wants to call {call_title(call)}. Allow or decline it in the conversation.")
        self.question.setVisible(is_asking)
        self.toggle.present("Result", "chevron-down" if is_unfolded else "chevron-right")
        self.toggle.setVisible(bool(call.result) and call.state != "declined")
        self.result.setVisible(is_unfolded)
        if is_unfolded and self.result.toPlainText() != call.result:
            self.result.setPlainText(call.result)


class RoundsView(QWidget):
    """Shows the rounds of tool calls that came before a turn's reply, each after what the model said with it."""

    def __init__(self, state: ChatState, turn: Turn) -> None:
        super().__init__()
        self._state, self._turn, self._shown = state, turn, 0
        self.cards: list[CallCard] = []
        self._layout = column()
        self.setLayout(self._layout)
        self.refresh()

    def refresh(self) -> None:
        for each in self._turn.rounds[self._shown :]:
            cards = [CallCard(self._state, call) for call in each.calls]
            for part in *([ReplyView(each.said, lambda: False)] if each.said.strip() else []), *cards:
                self._layout.addWidget(part)
            self.cards += cards
        self._shown = len(self._turn.rounds)
        for card in self.cards:
            card.refresh()
