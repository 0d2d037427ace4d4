"""The Library tab, which lists the user's models, adds new ones, and offers those that other programs downloaded."""

import asyncio
from typing import get_args

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QFrame, QLineEdit

from engine.base import format_bytes, off_loop
from engine.models import DEFAULT_PRECISION, STARTER, Found, Model, Precision, discover
from ui.desktop.controller import Controller
from ui.desktop.dialogs import choose_folder, confirm
from ui.desktop.models.cards import card
from ui.desktop.widgets import PANE_MARGINS, Button, Dropdown, Icon, Label, Page, clear, column, frame, row, set_tooltip


class LibraryPane(Page):
    def __init__(self, controller: Controller) -> None:
        self._list, self._found = column(), column()
        self.address = QLineEdit(placeholderText="OWNER/NAME on Hugging Face, or its address")
        self.address.setAccessibleName("Hugging Face repository")
        self._precision = Dropdown("Precision", characters=3)
        self._precision.addItems(get_args(Precision))
        self._precision.setCurrentText(DEFAULT_PRECISION)
        set_tooltip(self._precision, "The precision of the weights, if the model has to be converted")
        self._place = Label(role="small", wrap=True)
        hint = Label("Or drop a folder on the window. A GenAI model is used in place, not copied.", "small", wrap=True)
        get = column(
            row(self.address, self._precision, Button("Download", self._on_download, "download", "primary")),
            row(hint, Button("Add a folder…", self._on_add_clicked, "folder-outline")),
            margins=14,
        )
        move = Button("Move…", lambda: choose_folder(self, "Move the library to", controller.move_library), role="flat")
        library = column(Label("YOUR LIBRARY", "caption"), self._list, row(self._place, move))
        super().__init__(column(frame(get, "card"), library, self._found, None, spacing=18, margins=PANE_MARGINS))
        self._controller = controller
        self._reading: asyncio.Task[None] | None = None
        self.address.returnPressed.connect(self._on_download)
        controller.selection_changed.connect(self._refresh)

    def showEvent(self, event: QShowEvent) -> None:
        super().showEvent(event)
        self._refresh()

    def _refresh(self) -> None:
        if self.isVisible():
            self._reading = self._controller.spawn_instead(self._reading, self._read())

    async def _read(self) -> None:
        """Show the library's models, and then those that other programs have downloaded."""
        library = self._controller.service.library
        sized = await off_loop(lambda: [(model, model.size_bytes) for model in library.models()])
        clear(self._list)
        for widget in [self._card(*each) for each in sized] or [Label("No models yet. See the catalog.", "muted")]:
            self._list.addWidget(widget)
        self._place.setText(f"Kept in {library.root}")
        found = await off_loop(discover, library)
        clear(self._found)
        for widget in [Label("ALREADY ON THIS COMPUTER", "caption"), *map(self._found_card, found)] if found else []:
            self._found.addWidget(widget)

    def _card(self, model: Model, size_bytes: int) -> QFrame:
        entry, selected = model.entry, model.name == self._controller.model
        return card(
            Icon("cube-outline", "accent" if selected else "muted", 24),
            model.name,
            [entry.precision, format_bytes(size_bytes), entry.source or entry.checkpoint or str(model.path)],
            Label("Selected", "ok") if selected else Button("Use", lambda: self._controller.select(model=model.name)),
            Button("Remove", lambda: self._ask_to_remove(model), "trash-can-outline", "flat"),
        )

    def _found_card(self, found: Found) -> QFrame:
        add = Button("Add", lambda: self._controller.add(found.path))
        return card(Icon("folder-search-outline", size=24), found.name, [f"In the cache of {found.owner}"], add)

    def _chosen_precision(self) -> Precision:
        precision: Precision = get_args(Precision)[self._precision.currentIndex()]
        return precision

    def _on_download(self) -> None:
        self._controller.pull(self.address.text().strip() or STARTER, self._chosen_precision())

    def _on_add_clicked(self) -> None:
        choose_folder(self, "Choose a model folder", lambda path: self._controller.add(path, self._chosen_precision()))

    def _ask_to_remove(self, model: Model) -> None:
        fate = "Your folder stays as it is." if model.entry.source is None else "Its downloaded files are deleted."
        controller, question = self._controller, f"Remove {model.name}? {fate}"
        confirm(
            self, "Remove model", question, "Remove", lambda: controller.spawn(controller.service.remove(model.name))
        )
