"""The bar at the top of the window: the dropdowns for the model, the device and the LoRA adapter, and Report."""

from collections.abc import Callable

from PySide6.QtWidgets import QFrame

from ui.desktop.choices import list_adapters, list_devices, list_models
from ui.desktop.controller import Controller
from ui.desktop.widgets import Button, Dropdown, IconButton, Label, column, field, row, set_role, set_tooltip


class Toolbar(QFrame):
    def __init__(self, controller: Controller, on_fold: Callable[[], None]) -> None:
        super().__init__()
        self.setObjectName("toolbar")
        self._controller = controller
        self.models = Dropdown("Model", 6)
        self.devices = Dropdown("Device", 6)
        self.adapters = Dropdown("LoRA adapter", 4)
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
        list_adapters(self.adapters, self._controller.adapters, self._controller.adapter)

    def _on_selection_changed(self) -> None:
        controller = self._controller
        list_models(self.models, controller, controller.model)
        list_devices(self.devices, controller, controller.device)
        set_tooltip(self.devices, f"Where the model runs: {self.devices.currentText()}")
        set_tooltip(self.models, controller.model or "")
