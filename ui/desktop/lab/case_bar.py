"""The card at the top of the Lab's tabs that opens a Case and describes it."""

import asyncio
import dataclasses
from pathlib import Path

from msgspec.structs import asdict, replace
from PySide6.QtWidgets import QFrame

from engine.base import off_loop
from engine.case import Case
from engine.inference import Choice
from engine.lab import Choices, Subject, size_of
from engine.runtimes import own_runtime
from ui.desktop.diagnostics.findings import shortened
from ui.desktop.dialogs import choose_file, choose_folder
from ui.desktop.lab.workbench import Workbench
from ui.desktop.widgets import Button, Dropdown, Icon, Label, SpinBox, column, field, frame, row, set_tooltip

_AS_WRITTEN, _CHOOSE, _NEW_TOKENS = "As in the Case", "*", 32
_WHAT_TO_OPEN = (
    "A Case is a saved run: a model, its options and the messages. Drop a report (.zip) or a Case (.json) here, or "
    "start from the last run or from the model that is chosen at the top."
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
        self.new = Button("New", self._on_new_clicked, "plus")
        self.new.describe("New Case, from the model that is chosen at the top")
        open_file = Button("Open…", lambda: choose_file(self, "Open a report or a Case", bench.open), "folder-outline")
        fields = row(spacing=10)
        for dropdown in self.models, self.devices, self.runtimes:
            fields.addLayout(field(dropdown), 1)
            dropdown.activated.connect(self._on_chosen)
        fields.addLayout(field(self.repeat))
        self._fields = frame(fields)
        head = row(Icon("flask-outline", "accent", 24), column(self.title, self.details, spacing=2), spacing=10)
        self.setLayout(column(row(head, self.new, self.last_run, open_file), self._fields, spacing=10, margins=14))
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
        self._fill()

    def _fill(self) -> None:
        self._filling = self._bench.controller.spawn_instead(self._filling, self._list_choices())

    async def _list_choices(self) -> None:
        service = self._bench.controller.service
        runtimes = await off_loop(lambda: (own_runtime(), *service.runtimes.installed()))
        choices, is_bare = self._bench.choices, bool(self._bench.subject and self._bench.subject.case.graph)
        library = [] if is_bare else [model.name for model in self._bench.controller.models]
        names = dict.fromkeys(filter(None, [*library, choices.model]))
        for dropdown, chosen, entries in (
            (self.models, choices.model, [(name, name) for name in names] + [("Choose a folder…", _CHOOSE)]),
            (self.devices, choices.device, [(d.label, d.id) for d in service.devices.usable()]),
            (
                self.runtimes,
                choices.runtime,
                [(r.bare_name if is_bare else r.name, r.name) for r in runtimes if is_bare or r.has_genai],
            ),
        ):
            dropdown.clear()
            for text, data in [(_AS_WRITTEN, None), *entries]:
                dropdown.addItem(text, data)
            dropdown.setCurrentIndex(max(0, dropdown.findData(chosen)))

    def use_folder(self, folder: Path) -> None:
        """Run the Case on the model in this folder."""
        self._bench.choices = dataclasses.replace(self._bench.choices, model=str(folder))
        self._fill()

    def _on_new_clicked(self) -> None:
        controller = self._bench.controller
        if controller.model is None:
            self._bench.noticed.emit("Choose a model at the top of the window first.")
            return
        case = Choice(controller.model, controller.device, controller.adapter, backend="auto").as_case()
        self._bench.show(Subject("A new Case", replace(case, options=replace(case.options, max_tokens=_NEW_TOKENS))))

    def _on_chosen(self) -> None:
        if self.models.currentData() == _CHOOSE:
            self.models.setCurrentIndex(max(0, self.models.findData(self._bench.choices.model)))
            choose_folder(self, "Choose the model's folder", self.use_folder)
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
    if case.graph:
        parts = (
            case.model.name,
            case.device,
            case.runtime,
            size_of(case),
            f"optimisation {case.options.optimization or 'all'}",
        )
        return " · ".join(filter(None, parts))
    given = asdict(case.options) | {"json_schema": None if case.options.json_schema is None else "set"}
    options = [
        f"{name} {value}" for name, value in {"backend": case.backend, **given}.items() if value not in (None, ())
    ]
    model = case.model.name + (f" + {case.adapter}" if case.adapter else "")
    return " · ".join(
        filter(None, (model, case.device, case.runtime and f"runtime {case.runtime}", size_of(case), *options))
    )
