"""The Server view: one switch, the addresses to give other programs, and the requests that they have sent."""

from PySide6.QtWidgets import QCheckBox, QGridLayout, QWidget

from ui.desktop import dialogs
from ui.desktop.server.control import ServerControl
from ui.desktop.server.request_table import RequestTable
from ui.desktop.server.tray import has_tray
from ui.desktop.slow_imports import import_server
from ui.desktop.switch import Switch
from ui.desktop.widgets import Button, CopyButton, Label, column, frame, row, set_role

_ABOUT = (
    "Let editors, agents and scripts use your models. They share the loaded model with chat, and run on the device "
    "that is chosen above."
)


class ServerView(QWidget):
    def __init__(self, server: ServerControl) -> None:
        super().__init__()
        self._server, controller = server, server.controller
        self.switch, self.status = Switch("Local server"), Label(wrap=True)
        self.openai, self.others, self.model = (Label(role="strong", wrap=True) for _ in range(3))
        self.in_tray = QCheckBox("Keep serving from the tray when the window is closed")
        self.in_tray.setChecked(controller.service.settings.values.server_stays_in_tray)
        self.requests = RequestTable(server)
        grid = QGridLayout()
        grid.setHorizontalSpacing(16)
        grid.setVerticalSpacing(2)
        names = "Address for OpenAI's clients", "Address for Anthropic's and Ollama's", "Name of chat's model"
        for at, (name, value) in enumerate(zip(names, (self.openai, self.others, self.model), strict=True)):
            (copy := CopyButton(value.text)).setAccessibleName(f"Copy: {name}")
            for index, widget in enumerate((Label(name, "muted"), value, copy)):
                grid.addWidget(widget, at, index)
        grid.setColumnStretch(1, 1)
        self._addresses = frame(column(grid, self.in_tray, spacing=10, margins=(0, 6, 0, 0)))
        title = column(Label("Local server", "heading"), self.status, spacing=2)
        settings = Button("Settings…", lambda: controller.spawn(self._show_settings()), "tune-variant")
        top = row(self.switch, title, settings, spacing=14)
        card = frame(column(top, Label(_ABOUT, "muted", wrap=True), self._addresses, spacing=10, margins=16), "card")
        layout = column(card, 6, Label("REQUESTS", "caption"), self.requests, margins=(24, 18, 24, 16))
        layout.setStretchFactor(self.requests, 1)
        self.setLayout(layout)
        self.in_tray.setVisible(has_tray())
        self.switch.clicked.connect(server.switch)
        self.in_tray.toggled.connect(lambda is_on: controller.remember(server_stays_in_tray=is_on))
        server.changed.connect(self._show_state)
        controller.selection_changed.connect(self._show_state)
        self._show_state()

    def _show_state(self) -> None:
        server, controller = self._server, self._server.controller
        is_shared, url = controller.service.settings.values.server_is_shared, server.url
        who = "computers on your network" if is_shared else "programs on this computer"
        on = f"On, for {who}" + (" that have the API key" if server.api_key else "")
        self.switch.setChecked(server.is_wanted)
        self.status.setText(server.problem or (on if url else "Off"))
        set_role(self.status, "alarm" if server.problem else "ok" if url else "muted")
        self._addresses.setVisible(url is not None)
        self.openai.setText(f"{url}/v1")
        self.others.setText(url or "")
        self.model.setText("+".join(filter(None, [controller.model, controller.adapter])) or "No model yet")

    async def _show_settings(self) -> None:
        await import_server()
        from ui.desktop.server.settings_dialog import ServerSettings  # which checks them with the server's own code

        dialogs.show(ServerSettings(self._server, self))
