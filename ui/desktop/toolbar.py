"""The bar at the top of the window: the dropdowns for the model, the device and the LoRA adapter, and Report."""

from collections.abc import Callable

from PySide6.QtGui import QStandardItemModel
from PySide6.QtWidgets import QFrame

from engine.base import format_bytes
from engine.providers import Device, provider_of
from ui.desktop.controller import Controller
from ui.desktop.widgets import Button, Dropdown, IconButton, Label, column, field, row, set_role, set_tooltip


class Toolbar(QFrame):
    def __init__(self, controller: Controller, on_fold: Callable[[], None]) -> None:
        super().__init__()
        self.setObjectName("toolbar")
        self._controller = controller
        self.models, self.devices, self.adapters = (
            Dropdown("Model", 6),
            Dropdown("Device", 6),
            Dropdown("LoRA adapter", 4),
        )
        self.report = Button("Report", lambda: controller.report_requested.emit(None), "bug-outline")
        set_tooltip(self.report, "Make a bug report about the last reply. Nothing is uploaded.")
        self.report.setAccessibleName("Report a problem")
        set_tooltip(self.adapters, "A LoRA adapter is a small add-on that changes how a model answers.")
        layout = row(spacing=12, margins=(16, 8, 12, 10))
        for dropdown, share in (self.models, 5), (self.devices, 4), (self.adapters, 3):
            dropdown.setMinimumWidth(60)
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

    def set_compact(self, compact: bool) -> None:
        """Leave out the captions and the Report button's text, to save room in a small window."""
        for caption in self.findChildren(Label):
            caption.setVisible(not compact)
        self.report.present("" if compact else "Report", "bug-outline")
        set_role(self.report, "flat" if compact else "")

    def _on_adapters_changed(self) -> None:
        controller = self._controller
        self.adapters.clear()
        self.adapters.addItem("No adapter", None)
        for name in dict.fromkeys(filter(None, (*controller.adapters, controller.adapter))):
            self.adapters.addItem(name, name)
        self.adapters.setCurrentIndex(self.adapters.findData(controller.adapter) if controller.adapter else 0)

    def _on_selection_changed(self) -> None:
        controller, devices = self._controller, self._controller.service.devices
        self.models.clear()
        self.models.setPlaceholderText("Choose a model" if controller.models else "No model yet")
        for model in controller.models:
            self.models.addItem(model.name, model.name)
        self.models.setCurrentIndex(self.models.findData(controller.model))
        self.models.setEnabled(self.models.count() > 0)

        self.devices.clear()
        best = controller.service.device("auto")
        self.devices.addItem(f"Automatic ({best.name if best.is_gpu else 'CPU'})", "auto")
        items = self.devices.model()
        assert isinstance(items, QStandardItemModel)
        for device in devices.devices:
            self.devices.addItem(_describe(device), device.key)
            items.item(self.devices.count() - 1).setEnabled(device.usable)
        if self.devices.findData(controller.device) < 0:  # it was unplugged, and we never silently use another GPU
            self.devices.addItem("The GPU you chose is not connected", controller.device)
        self.devices.setCurrentIndex(self.devices.findData(controller.device))
        set_tooltip(self.devices, f"Where the model runs: {self.devices.currentText()}")
        set_tooltip(self.models, controller.model or "")


def _describe(device: Device) -> str:
    if not device.is_gpu:
        return f"CPU · {device.name}"
    if not device.usable:
        return f"{device.name} · software GPU, which {provider_of(device).title} does not use"
    driver = f" · driver {device.driver}" if device.driver else ""
    return f"{device.name} · {device.kind} · {format_bytes(device.memory_bytes)}{driver}"
