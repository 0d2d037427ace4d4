"""The form in which a tool server is added or changed."""

import shlex
from collections.abc import Awaitable, Callable

from msgspec.structs import replace
from PySide6.QtWidgets import QDialog, QLineEdit, QPlainTextEdit, QWidget

from engine.base import UsageError, UserError, describe, off_loop, words_of
from engine.chats import LONGEST_TIMEOUT_S, Server, can_be_found, parse_pairs
from ui.desktop.controller import Controller
from ui.desktop.theme import theme
from ui.desktop.widgets import Button, Label, MessageLabel, SpinBox, column, field, row

_ABOUT = "A command runs with your own rights on this computer, so add only a server that you trust."


class ServerForm(QDialog):
    def __init__(
        self, controller: Controller, server: Server, save: Callable[[Server], Awaitable[None]], parent: QWidget
    ) -> None:
        """`server` fills the fields. A UserError from `save` is shown, and the form stays open."""
        super().__init__(parent)
        self.setWindowTitle("Tool server")
        self._controller, self._server, self._save = controller, server, save
        self.name, self._target_before = QLineEdit(server.name, readOnly=bool(server.name)), target_of(server)
        self.target = QLineEdit(self._target_before, placeholderText="Such as uvx mcp-server-time, or https://…")
        pairs = "\n".join(f"{name}={value}" for name, value in (server.env | server.headers).items())
        self.pairs = QPlainTextEdit(pairs, placeholderText="NAME=value, one on each line", tabChangesFocus=True)
        self.pairs.setFixedHeight(3 * self.fontMetrics().lineSpacing() + 24)
        self.timeout = SpinBox("Time limit for one call", 1, LONGEST_TIMEOUT_S)
        self.timeout.setSuffix(" seconds")
        self.timeout.setValue(round(server.timeout_s))
        self.problem, self.save = MessageLabel("danger"), Button("Save", self._on_save_clicked, role="primary")
        self.setLayout(
            column(
                field(self.name, "Name"), field(self.target, "Command or address"),
                field(self.pairs, "Environment variables, or for an address HTTP headers"),
                row(field(self.timeout), None), Label(_ABOUT, "small", wrap=True), self.problem,
                row(None, Button("Cancel", self.reject), self.save),
                spacing=10, margins=18,
            )
        )  # fmt: skip
        self.save.setDefault(True)
        self.resize(width := theme().widened(540), self.heightForWidth(width))

    def _read(self) -> Server:
        target, pairs = self.target.text().strip(), parse_pairs(self.pairs.toPlainText().splitlines())
        server = replace(self._server, name=self.name.text().strip(), timeout_s=self.timeout.value())
        if target.startswith(("http://", "https://")):
            return replace(server, url=target, headers=pairs, command=(), env={})
        command = server.command if target == self._target_before else words_of(target)
        return replace(server, command=command, env=pairs, url=None, headers={})

    def _on_save_clicked(self) -> None:
        async def save() -> None:
            try:
                if not await off_loop(can_be_found, server := self._read()):
                    raise UsageError(f"The program {server.command[0]} was not found. Give its whole path.")
                await self._save(server)
            except (UserError, OSError) as error:
                self.problem.say(describe(error))
            else:
                self.accept()

        task = self._controller.spawn(save())
        self.rejected.connect(lambda: task.cancel())


def target_of(server: Server) -> str:
    """Return a server's address, or its command as one line."""
    return server.url or " ".join(
        word if word and not {*word} & {*" \t\"'"} else shlex.quote(word) for word in server.command
    )
