"""The Models view: the library, and the ways to add to it."""

from typing import get_args

from PySide6.QtWidgets import QFrame, QLineEdit

from engine.models.library import Model
from engine.models.names import DEFAULT_PRECISION, STARTER, Precision
from engine.units import format_bytes
from ui.desktop.activity import ActivityBar
from ui.desktop.controller import Controller
from ui.desktop.dialogs import choose_folder, confirm
from ui.desktop.widgets import Button, Dropdown, Icon, Label, Page, clear, column, frame, row, set_tooltip


class ModelsView(Page):
    def __init__(self, controller: Controller) -> None:
        self._list = column()
        self.address = QLineEdit(placeholderText=f"OWNER/NAME or an address, such as {STARTER}")
        self.address.setAccessibleName("Hugging Face repository")
        self._precision = Dropdown("Precision", characters=3)
        self._precision.addItems(get_args(Precision))
        self._precision.setCurrentText(DEFAULT_PRECISION)
        set_tooltip(self._precision, "The precision of the weights, for a model that is converted here")
        activity = ActivityBar(controller.cancel_transfer)
        get = column(
            Label("Get a model", "strong"),
            row(self.address, self._precision, Button("Download", self._on_download, "download", "primary")),
            row(
                Label(
                    "A GenAI folder is used where it is. A Hugging Face checkpoint is converted.", "small", wrap=True
                ),
                Button("Add a folder…", self._on_add_clicked, "folder-outline"),
            ),
            activity,
            spacing=10,
            margins=14,
        )
        library = Label("YOUR LIBRARY", "caption")
        super().__init__(
            column(Label("Models", "title"), frame(get, "card"), 8, library, self._list, None, spacing=12, margins=24)
        )
        self._controller = controller
        self.address.returnPressed.connect(self._on_download)
        controller.transfer_changed.connect(activity.show_progress)
        controller.selection_changed.connect(self._on_selection_changed)

    def _on_selection_changed(self) -> None:
        clear(self._list)
        for model in self._controller.service.library.models():
            self._list.addWidget(self._card(model))
        if not self._list.count():
            self._list.addWidget(Label("No models yet.", "muted"))

    def _card(self, model: Model) -> QFrame:
        entry, selected = model.entry, model.name == self._controller.model
        facts = (entry.precision, format_bytes(model.size_bytes), entry.source or entry.checkpoint or str(model.path))
        text = column(
            Label(model.name, "strong", wrap=True),
            Label(" · ".join(filter(None, facts)), "small", wrap=True),
            spacing=2,
        )
        use = Label("Selected", "ok") if selected else Button("Use", lambda: self._controller.select(model=model.name))
        remove = Button("Remove", lambda: self._ask_to_remove(model), "trash-can-outline", "flat")
        icon = Icon("cube-outline", "accent" if selected else "muted", 24)
        return frame(row(icon, text, use, remove, spacing=12, margins=12), "card")

    def _on_download(self) -> None:
        self._controller.pull(
            self.address.text().strip() or STARTER, get_args(Precision)[self._precision.currentIndex()]
        )

    def _on_add_clicked(self) -> None:
        precision = get_args(Precision)[self._precision.currentIndex()]
        choose_folder(self, "Choose a model folder", lambda path: self._controller.add(path, precision))

    def _ask_to_remove(self, model: Model) -> None:
        fate = "Your folder stays as it is." if model.entry.source is None else "Its downloaded files are deleted."
        controller, question = self._controller, f"Remove {model.name}? {fate}"
        confirm(
            self, "Remove model", question, "Remove", lambda: controller.spawn(controller.service.remove(model.name))
        )
