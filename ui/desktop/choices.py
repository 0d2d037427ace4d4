"""Fill the dropdowns that choose a model, a device and a LoRA adapter."""

from collections.abc import Sequence

from PySide6.QtGui import QStandardItemModel

from engine.base import format_bytes
from engine.providers import Device, provider_of
from ui.desktop.controller import Controller
from ui.desktop.widgets import Dropdown


def list_models(dropdown: Dropdown, controller: Controller, chosen: str | None) -> None:
    dropdown.clear()
    dropdown.setPlaceholderText("Choose a model" if controller.models else "No model yet")
    for model in controller.models:
        dropdown.addItem(model.name, model.name)
    dropdown.setCurrentIndex(dropdown.findData(chosen))
    dropdown.setEnabled(dropdown.count() > 0)


def list_devices(dropdown: Dropdown, controller: Controller, chosen: str) -> None:
    dropdown.clear()
    best = controller.service.device("auto")
    dropdown.addItem(f"Automatic ({best.name if best.is_gpu else 'CPU'})", "auto")
    items = dropdown.model()
    assert isinstance(items, QStandardItemModel)
    for device in controller.service.devices.devices:
        dropdown.addItem(_describe(device), device.key)
        items.item(dropdown.count() - 1).setEnabled(device.usable)
    if dropdown.findData(chosen) < 0:  # it was unplugged, and we never silently use another GPU
        dropdown.addItem("The GPU you chose is not connected", chosen)
    dropdown.setCurrentIndex(dropdown.findData(chosen))


def list_adapters(dropdown: Dropdown, fitting: Sequence[str], chosen: str | None) -> None:
    dropdown.clear()
    dropdown.addItem("No adapter", None)
    for name in dict.fromkeys(filter(None, (*fitting, chosen))):
        dropdown.addItem(name, name)
    dropdown.setCurrentIndex(dropdown.findData(chosen) if chosen else 0)


def _describe(device: Device) -> str:
    if not device.is_gpu:
        return f"CPU · {device.name}"
    if not device.usable:
        return f"{device.name} · software GPU, which {provider_of(device).title} does not use"
    driver = f" · driver {device.driver}" if device.driver else ""
    return f"{device.label} · {device.kind} · {format_bytes(device.memory_bytes)}{driver}"
