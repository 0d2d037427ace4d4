"""The Library tab, which lists the user's models, adds new ones, and offers those that other programs downloaded."""

from __future__ import annotations  # so that naming a type of `models` does not import onnx

import asyncio
import contextlib
from pathlib import Path
from typing import get_args

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QFrame, QLineEdit, QWidget

from engine import models
from engine.base import Reporter, Unfinished, UserError, format_bytes, off_loop
from engine.models import Found, Model, Precision, discover
from ui.desktop.controller import Controller
from ui.desktop.dialogs import choose_file, choose_folder, confirm
from ui.desktop.models.cards import card
from ui.desktop.widgets import (
    PANE_MARGINS,
    Button,
    Dropdown,
    Icon,
    Label,
    Page,
    column,
    frame,
    refill,
    row,
    set_tooltip,
)


class LibraryPane(Page):
    def __init__(self, controller: Controller) -> None:
        self._list, self._found = column(), column()
        self.address = QLineEdit(placeholderText="OWNER/NAME or OWNER/NAME:Q4_K_M on Hugging Face, or an address")
        self.address.setAccessibleName("Hugging Face repository")
        self._precision = Dropdown("Precision", characters=3)
        for precision in None, *get_args(Precision):
            self._precision.addItem(precision or "auto", precision)
        set_tooltip(self._precision, "The precision to convert a model to. With auto, a quantised file keeps its own.")
        self._place = Label(role="small", wrap=True)
        hint = Label("Or drop a GGUF file or a model's folder on the window.", "small", wrap=True)
        get = column(
            row(self.address, self._precision, Button("Download", self._on_download, "download", "primary")),
            row(
                hint,
                Button("Add a file…", lambda: choose_file(self, "Choose a GGUF file", self._add), "file-outline"),
                Button(
                    "Add a folder…", lambda: choose_folder(self, "Choose a model folder", self._add), "folder-outline"
                ),
            ),
            margins=14,
        )
        move = Button("Move…", lambda: choose_folder(self, "Move the library to", controller.move_library), role="flat")
        library = column(Label("YOUR LIBRARY", "caption"), self._list, row(self._place, move))
        super().__init__(column(frame(get, "card"), library, self._found, None, spacing=18, margins=PANE_MARGINS))
        self._controller = controller
        self._reading: asyncio.Task[None] | None = None
        self.address.returnPressed.connect(self._on_download)
        controller.selection_changed.connect(self._refresh)
        controller.transfer_changed.connect(lambda progress: None if progress else self._refresh())

    def showEvent(self, event: QShowEvent) -> None:
        super().showEvent(event)
        self._refresh()

    def _refresh(self) -> None:
        if self.isVisible():
            self._reading = self._controller.spawn_instead(self._reading, self._read())

    async def _read(self) -> None:
        """Show the library's models, and then those that other programs have downloaded."""
        library = self._controller.service.library
        conditions, unfinished = await off_loop(lambda: models.inventory(library))
        root, problem = await off_loop(lambda: (library.root, library.place.problem))
        cards: list[QWidget] = [*map(self._card, conditions), *map(self._unfinished_card, unfinished)]
        nothing = problem or "You have no models yet. See the Catalog tab."
        refill(self._list, cards or [Label(nothing, "muted", wrap=True)])
        self._place.setText(f"The library is in {root}")
        cards = [self._found_card(found) for found in await off_loop(discover, library)]
        refill(self._found, [Label("ALREADY ON THIS COMPUTER", "caption"), *cards] if cards else [])

    def _card(self, condition: models.Condition) -> QFrame:
        controller, name, model = self._controller, condition.name, condition.model
        selected, size = name == controller.model, f"{format_bytes(condition.disk_bytes)} on disk"
        facts: list[str | None] = (
            [model.entry.precision or model.entry.quantisation, size, model.entry.origin] if model else []
        )
        controls: list[QWidget] = []
        if condition.damage:
            facts = [size, condition.damage[0]]
            controls.append(Label("Damaged", "alarm"))
        if model and self._offers_repair(condition, model):
            controls.append(Button("Repair", lambda: controller.repair(name), "wrench-outline"))
        if condition.checkpoint_bytes and not condition.damage:
            controls.append(Button("Free space…", lambda: self._ask_to_free(condition), role="flat"))
        if not condition.damage and not (model and model.entry.is_encoder):
            controls.append(
                Label("Selected", "ok") if selected else Button("Use", lambda: controller.select(model=name))
            )
        icon = Icon("cube-outline", "danger" if condition.damage else "accent" if selected else "muted", 24)
        remove = Button("Remove", lambda: self._ask_to_remove(condition), "trash-can-outline", "flat")
        return card(icon, name, facts, *controls, remove, abilities=condition.abilities)

    def _offers_repair(self, condition: models.Condition, model: Model) -> bool:
        """Return whether a model is damaged, or lacks both the checkpoint and a conversion for the chosen device."""
        if condition.damage or not model.entry.source:
            return bool(condition.damage and (model.entry.source or model.checkpoint or model.entry_problem))
        with contextlib.suppress(UserError):  # the chosen GPU is gone
            layout = self._controller.service.device(self._controller.device).layout
            return not condition.checkpoint_bytes and not model.path_for(layout).exists()
        return False

    def _unfinished_card(self, download: Unfinished) -> QFrame:
        controller = self._controller
        staging = controller.service.library.staging
        return card(
            Icon("download", size=24),
            download.address,
            [f"{format_bytes(download.disk_bytes)} of {format_bytes(download.total_bytes)} downloaded"],
            Button("Resume", lambda: controller.pull(download.address, self._chosen_precision())),
            Button(
                "Discard",
                lambda: controller.change_library(lambda _: staging.discard(download)),
                "trash-can-outline",
                "flat",
            ),
        )

    def _found_card(self, found: Found) -> QFrame:
        add = Button("Add", lambda: self._controller.add(found.path))
        add.setAccessibleName(f"Add {found.name}")
        return card(Icon("folder-search-outline", size=24), found.name, [f"Downloaded by {found.owner}"], add)

    def _chosen_precision(self) -> Precision | None:
        precision: Precision | None = self._precision.currentData()
        return precision

    def _on_download(self) -> None:
        if address := self.address.text().strip():
            self._controller.pull(address, self._chosen_precision())
        else:
            self._controller.problem.emit("Type the address of a model first, or choose one in the Catalog tab.")

    def _add(self, path: Path) -> None:
        self._controller.add(path, self._chosen_precision())

    def _ask_to_free(self, condition: models.Condition) -> None:
        controller = self._controller
        question = (
            f"Delete the original download of {condition.name}? The model keeps working on the devices that you have "
            "used it on. For another kind of device, it would have to be downloaded again."
        )

        def free(report: Reporter) -> None:
            models.free_checkpoint(controller.service.library, condition.name, report)

        confirm(self, "Free disk space", question, "Delete", lambda: controller.change_library(free))

    def _ask_to_remove(self, condition: models.Condition) -> None:
        name, is_added = condition.name, condition.model and condition.model.entry.source is None
        fate = "What you added it from stays as it is." if is_added else "Its files are deleted."
        controller, question = self._controller, f"Remove {name}? {fate}"
        confirm(self, "Remove model", question, "Remove", lambda: controller.spawn(controller.service.remove(name)))
