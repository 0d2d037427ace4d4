"""The "LoRA adapters" tab, which lists the stored adapters and adds new ones."""

import asyncio

from PySide6.QtWidgets import QFrame, QLineEdit, QWidget

from engine.base import off_loop
from ui.desktop.controller import Controller
from ui.desktop.dialogs import choose_file, confirm
from ui.desktop.models.cards import card
from ui.desktop.widgets import PANE_MARGINS, Button, Icon, Label, Page, column, frame, refill, row


class AdaptersPane(Page):
    def __init__(self, controller: Controller) -> None:
        self._list = column()
        self.source = QLineEdit(placeholderText="OWNER/NAME on Hugging Face, or a path")
        self.source.setAccessibleName("Adapter's repository or path")
        hint = Label("Or drop a PEFT folder or an .onnx_adapter file on the window.", "small", wrap=True)
        title = "Choose adapter_config.json, or an .onnx_adapter"
        browse = Button(
            "Choose a file…", lambda: choose_file(self, title, lambda path: controller.add_adapter(str(path)))
        )
        get = column(row(self.source, Button("Add", self._on_add, "plus", "primary")), row(hint, browse), margins=14)
        stored = column(Label("YOUR ADAPTERS", "caption"), self._list)
        super().__init__(column(frame(get, "card"), stored, None, spacing=18, margins=PANE_MARGINS))
        self._controller = controller
        self._reading: asyncio.Task[None] | None = None
        self.source.returnPressed.connect(self._on_add)
        controller.adapters_changed.connect(self._refresh)

    def _refresh(self) -> None:
        async def read() -> None:
            described = await off_loop(lambda: {name: self._facts(name) for name in self._controller.stored_adapters})
            cards = [self._card(name, *facts) for name, facts in described.items()]
            refill(self._list, cards or [Label("You have no adapters yet.", "muted")])

        self._reading = self._controller.spawn_instead(self._reading, read())

    def _facts(self, name: str) -> tuple[list[str | None], bool]:
        """Return the details to show for an adapter, and whether it is damaged, in which case they say how."""
        store = self._controller.service.adapters
        if damage := store.damage(name):
            return [damage], True
        entry = store.entry(name)
        return [f"rank {entry.rank}", ", ".join(entry.modules), entry.base_model and f"for {entry.base_model}"], False

    def _card(self, name: str, facts: list[str | None], is_damaged: bool) -> QFrame:
        controller = self._controller
        selected, question = name == controller.adapter, f"Remove {name}? Your own files stay."
        state: QWidget = Label("Selected", "ok") if selected else Label("Does not fit the chosen model", "muted")
        if is_damaged:
            state = Label("Damaged", "alarm")
        elif name in controller.adapters and not selected:
            state = Button("Use", lambda: controller.select_adapter(name))
        return card(
            Icon("puzzle-outline", "accent" if selected else "muted", 24),
            name,
            facts,
            state,
            Button(
                "Remove",
                lambda: confirm(self, "Remove adapter", question, "Remove", lambda: controller.remove_adapter(name)),
                "trash-can-outline",
                "flat",
            ),
        )

    def _on_add(self) -> None:
        if source := self.source.text().strip().strip('"'):  # Windows' "Copy as path" adds the quotes
            self._controller.add_adapter(source)
