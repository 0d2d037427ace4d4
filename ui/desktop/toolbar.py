"""The bar at the top of the window: the dropdowns for the model, the GPU and the LoRA adapter, and Report."""

from collections.abc import Callable

from PySide6.QtGui import QStandardItemModel
from PySide6.QtWidgets import QFrame

from engine.base import format_bytes
from engine.providers import Device, provider_of
from ui.desktop.controller import Controller
from ui.desktop.widgets import Button, Dropdown, IconButton, column, field, row, set_tooltip


class Toolbar(QFrame):
    def __init__(self, controller: Controller, on_fold: Callable[[], None]) -> None:
        super().__init__()
        self.setObjectName("toolbar")
        self._controller = controller
        self.models, self.devices, self.adapters = Dropdown("Model", 8), Dropdown("GPU", 8), Dropdown("LoRA adapter", 6)
        self.models.setPlaceholderText("No model yet")
        self.report = Button("Report", lambda: controller.report_requested.emit(None), "bug-outline")
        set_tooltip(self.report, "Run the last message again with debug logs, and pack a zip. Nothing is uploaded.")
        layout = row(spacing=12, margins=(16, 8, 12, 10))
        for dropdown, share in (self.models, 5), (self.devices, 5), (self.adapters, 3):
            layout.addLayout(field(dropdown), share)
        layout.addLayout(
            column(None, row(self.report, IconButton("Show or hide the side panel", "dock-right", on_fold), spacing=6))
        )
        self.setLayout(layout)
        self.models.activated.connect(lambda: controller.select(model=self.models.currentData()))
        self.devices.activated.connect(lambda: controller.select(device=self.devices.currentData()))
        self.adapters.activated.connect(lambda: controller.select_adapter(self.adapters.currentData()))
        controller.selection_changed.connect(self._on_selection_changed)
        controller.adapters_changed.connect(self._on_adapters_changed)

    def _on_adapters_changed(self) -> None:
        controller = self._controller
        self.adapters.clear()
        self.adapters.addItem("None", None)
        for name in dict.fromkeys(filter(None, (*controller.adapters, controller.adapter))):
            self.adapters.addItem(name, name)
        self.adapters.setCurrentIndex(self.adapters.findData(controller.adapter) if controller.adapter else 0)

    def _on_selection_changed(self) -> None:
        controller, devices = self._controller, self._controller.service.devices
        self.models.clear()
        for model in controller.models:
            self.models.addItem(model.name, model.name)
        self.models.setCurrentIndex(self.models.findData(controller.model))
        self.models.setEnabled(self.models.count() > 0)

        self.devices.clear()
        self.devices.addItem(f"Auto: {controller.service.device('auto').name}", "auto")
        items = self.devices.model()
        assert isinstance(items, QStandardItemModel)
        for device in devices.devices:
            self.devices.addItem(_describe(device), device.key)
            items.item(self.devices.count() - 1).setEnabled(device.usable)
        if self.devices.findData(controller.device) < 0:  # it was unplugged, and we never silently use another GPU
            self.devices.addItem("The GPU you chose is not connected", controller.device)
        self.devices.setCurrentIndex(self.devices.findData(controller.device))
        set_tooltip(self.devices, self.devices.currentText())


def _describe(device: Device) -> str:
    if not device.is_gpu:
        return f"CPU · {device.name}"
    if not device.usable:
        return f"{device.name} · software GPU, which {provider_of(device).title} does not use"
    driver = f" · driver {device.driver}" if device.driver else ""
    return f"{device.name} · {device.kind} · {format_bytes(device.memory_bytes)}{driver}"
