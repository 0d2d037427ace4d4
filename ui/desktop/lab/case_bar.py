"""The card at the top of the Lab's tabs that opens a Case and describes it."""

import asyncio

from msgspec.structs import asdict
from PySide6.QtWidgets import QFrame

from engine.base import off_loop
from engine.case import Case
from engine.lab import Choices, size_of
from engine.runtimes import own_runtime
from ui.desktop.diagnostics.findings import shortened
from ui.desktop.dialogs import choose_file
from ui.desktop.lab.workbench import Workbench
from ui.desktop.widgets import Button, Dropdown, Icon, Label, SpinBox, column, field, frame, row, set_tooltip

_AS_WRITTEN = "As in the Case"
_WHAT_TO_OPEN = (
    "A Case is a saved run: a model, its options and the messages. Drop a report (.zip) or a Case (.json) here, or "
    "open the chat's last run."
)


class CaseBar(QFrame):
    """Shows the open Case, with dropdowns to run it on another model, device or runtime than the one it names."""

    def __init__(self, bench: Workbench) -> None:
        super().__init__()
        self.setProperty("role", "card")
        self._bench = bench
        self._filling: asyncio.Task[None] | None = None
        self.title = Label("No Case is open", "strong", wrap=True)
        self.details = Label(_WHAT_TO_OPEN, "small", wrap=True)
        self.models, self.devices, self.runtimes = (Dropdown(name, 7) for name in ("Model", "Device", "Runtime"))
        self.repeat = SpinBox("Runs of each", 1, 1000)
        set_tooltip(self.repeat, "How often each test is run. Raise it for a failure that does not happen every time.")
        self.last_run = Button("Last run", self._on_last_run_clicked, "history")
        open_file = Button("Open…", lambda: choose_file(self, "Open a report or a Case", bench.open), "folder-outline")
        fields = row(spacing=10)
        for dropdown in self.models, self.devices, self.runtimes:
            fields.addLayout(field(dropdown), 1)
            dropdown.activated.connect(self._on_chosen)
        fields.addLayout(field(self.repeat))
        self._fields = frame(fields)
        head = row(Icon("flask-outline", "accent", 24), column(self.title, self.details, spacing=2), spacing=10)
        self.setLayout(column(row(head, self.last_run, open_file), self._fields, spacing=10, margins=14))
        self._fields.hide()
        self.repeat.valueChanged.connect(self._on_chosen)
        bench.opened.connect(self._on_opened)
        bench.controller.selection_changed.connect(self._fill)
        bench.progressed.connect(lambda progress: None if progress else self._fill())

    def _on_opened(self) -> None:
        assert self._bench.subject
        self.title.setText(self._bench.subject.name)
        self.details.setText(shortened(describe(self._bench.subject.case)))
        self._fields.show()

    def _fill(self) -> None:
        self._filling = self._bench.controller.spawn_instead(self._filling, self._list_choices())

    async def _list_choices(self) -> None:
        service = self._bench.controller.service
        runtimes = await off_loop(lambda: (own_runtime(), *service.runtimes.installed()))
        choices = self._bench.choices
        for dropdown, chosen, entries in (
            (self.models, choices.model, [(model.name, model.name) for model in self._bench.controller.models]),
            (self.devices, choices.device, [(d.name, d.id) for d in service.devices.usable()]),
            (
                self.runtimes,
                choices.runtime,
                [(r.name, r.name) for r in runtimes],
            ),
        ):
            dropdown.clear()
            for text, data in [(_AS_WRITTEN, None), *entries]:
                dropdown.addItem(text, data)
            dropdown.setCurrentIndex(max(0, dropdown.findData(chosen)))

    def _on_chosen(self) -> None:
        self._bench.choices = Choices(
            self.models.currentData(), self.devices.currentData(), self.runtimes.currentData()
        )
        self._bench.repeat = self.repeat.value()

    def _on_last_run_clicked(self) -> None:
        self._bench.controller.spawn(self._open_last_run())

    async def _open_last_run(self) -> None:
        if run := await off_loop(self._bench.controller.service.run_to_report):
            self._bench.open_run(run)
        else:
            self._bench.noticed.emit("Nothing has run yet. Send a message in the chat, or open a file.")


def describe(case: Case) -> str:
    """Return a one-line summary of a Case: its model, device, runtime and size, and the options that it sets."""
    given = asdict(case.options) | {"json_schema": None if case.options.json_schema is None else "set"}
    options = [
        f"{name} {value}" for name, value in {"backend": case.backend, **given}.items() if value not in (None, ())
    ]
    model = case.model.name + (f" + {case.adapter}" if case.adapter else "")
    return " · ".join(
        filter(None, (model, case.device, case.runtime and f"runtime {case.runtime}", size_of(case), *options))
    )
