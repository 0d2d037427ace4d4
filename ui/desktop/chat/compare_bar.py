"""The row in the composer that chooses a second model, device and LoRA adapter, which answers each message too."""

import asyncio
import contextlib

from PySide6.QtWidgets import QWidget

from engine.base import UserError
from ui.desktop.chat.state import ChatState, Contender
from ui.desktop.choices import list_adapters, list_devices, list_models
from ui.desktop.widgets import Dropdown, IconButton, Label, row


class CompareBar(QWidget):
    def __init__(self, state: ChatState) -> None:
        super().__init__()
        self._state, self._controller = state, state.controller
        self._listing: asyncio.Task[None] | None = None
        self.models, self.devices = Dropdown("Model to compare with", 4), Dropdown("Device to compare with", 4)
        self.adapters = Dropdown("LoRA adapter to compare with", 4)
        layout = row(Label("Compare with", "caption"), spacing=6, margins=(4, 0, 0, 4))
        for dropdown, share in (self.models, 5), (self.devices, 4), (self.adapters, 3):
            dropdown.setMinimumWidth(50)
            dropdown.activated.connect(self._on_chosen)
            layout.addWidget(dropdown, share)
        layout.addWidget(IconButton("Stop comparing", "close", self.toggle))
        self.setLayout(layout)
        self._controller.selection_changed.connect(lambda: self._choose(state.rival))
        self.hide()

    def toggle(self) -> None:
        self._choose(None if self._state.rival else self._likeliest())

    def _likeliest(self) -> Contender | None:
        """Guess what is to be compared: the model with and without an adapter, or else another model."""
        controller = self._controller
        if not (model := controller.model):
            return None
        if controller.adapters:
            return Contender(model, controller.device, None if controller.adapter else controller.adapters[0])
        other = next((each.name for each in controller.models if each.name != model), None)
        return Contender(other, controller.device, None) if other else Contender(model, "cpu", None)

    def _on_chosen(self) -> None:
        model, before = self.models.currentData(), self._state.rival
        adapter = self.adapters.currentData() if before and before.model == model else None
        self._choose(Contender(model, self.devices.currentData(), adapter))

    def _choose(self, rival: Contender | None) -> None:
        async def list_fitting(rival: Contender) -> None:
            with contextlib.suppress(UserError, OSError):  # the reply says what is wrong with the model
                list_adapters(self.adapters, await controller.service.adapters_for(rival.model), rival.adapter)

        controller = self._controller
        self._state.rival = rival = rival if rival and any(rival.model == m.name for m in controller.models) else None
        self.setVisible(rival is not None)
        if rival:
            list_models(self.models, controller, rival.model)
            list_devices(self.devices, controller, rival.device)
            list_adapters(self.adapters, [], rival.adapter)
            self._listing = controller.spawn_instead(self._listing, list_fitting(rival))
