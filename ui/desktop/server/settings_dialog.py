"""The dialog for the server's settings. Saving them starts a running server again."""

import secrets

from PySide6.QtWidgets import QCheckBox, QDialog, QLineEdit, QWidget

from engine.base import UsageError
from ui.desktop.server.control import ServerControl
from ui.desktop.widgets import Button, CopyButton, Label, MessageLabel, SpinBox, column, field, row
from ui.server.access import Access
from ui.server.limits import DEFAULT_PORT

_ABOUT_SHARING = "They need the API key. The connection is not encrypted, so share it only on a network that you trust."
_ABOUT_ORIGINS = "No web page can use the server unless it is listed here. Separate entries with spaces."
_ABOUT_PROMPTS = "Otherwise nothing that a program sends or gets is ever written to the disk."


class ServerSettings(QDialog):
    def __init__(self, server: ServerControl, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Server settings")
        self._server, settings = server, server.controller.service.settings.values
        self.port, self.key = SpinBox("Port", 0, 65535), QLineEdit(server.api_key, placeholderText="None is needed")
        self.port.setSpecialValueText("Any free port")
        self.port.setValue(DEFAULT_PORT if settings.server_port is None else settings.server_port)
        self.key.setEchoMode(QLineEdit.EchoMode.PasswordEchoOnEdit)
        self.key.setAccessibleName("API key")
        self.shared = QCheckBox("Let other computers on the network connect")
        self.origins = QLineEdit(" ".join(settings.server_origins), placeholderText="Such as app://obsidian.md")
        self.names = QLineEdit(" ".join(settings.server_host_names), placeholderText="Such as host.docker.internal")
        self.prompts = QCheckBox("Save the latest request with its text, for reports")
        self.shared.setChecked(settings.server_is_shared)
        self.prompts.setChecked(settings.server_keeps_prompts)
        self.problem = MessageLabel("alarm")
        key_buttons = Button("Make one", self._make_key), CopyButton(self.key.text, role="")
        self.setLayout(
            column(
                row(field(self.port), None), Label("API key", "caption"), row(self.key, *key_buttons), 4,
                self.shared, Label(_ABOUT_SHARING, "small", wrap=True), 4,
                field(self.origins, "Allowed web pages and apps (origins)"), Label(_ABOUT_ORIGINS, "small", wrap=True),
                field(self.names, "Further names that the server answers to"), 4,
                self.prompts, Label(_ABOUT_PROMPTS, "small", wrap=True), self.problem, None,
                row(None, Button("Cancel", self.reject), Button("Save", self._save, role="primary")),
                margins=18,
            )
        )  # fmt: skip
        self.resize(520, self.sizeHint().height())
        self.shared.toggled.connect(lambda is_on: self._make_key() if is_on and not self.key.text() else None)

    def _make_key(self) -> None:
        self.key.setText(f"dml-{secrets.token_urlsafe(24)}")

    def _save(self) -> None:
        key, origins = self.key.text().strip(), self.origins.text().replace(",", " ").split()
        try:
            if self.shared.isChecked() and not key:
                raise UsageError("Other computers need an API key. Press Make one.")
            Access(api_key=key, origins=tuple(origins))
        except UsageError as error:
            self.problem.say(str(error))
            return
        self._server.configure(
            key,
            server_port=self.port.value(),
            server_is_shared=self.shared.isChecked(),
            server_origins=origins,
            server_host_names=self.names.text().replace(",", " ").split(),
            server_keeps_prompts=self.prompts.isChecked(),
        )
        self.accept()
