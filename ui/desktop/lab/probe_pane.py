"""The Probe tab, which runs any ONNX file on the chosen GPU and isolates the node that fails."""

import asyncio
from pathlib import Path

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QLineEdit, QWidget

from engine.base import UserError, describe, off_loop
from engine.case import BareGraph
from engine.graphs import parse_shapes, parse_sizes, parse_tolerance
from engine.lab import Job, Prober, Probing, Subject, Trial, declared_inputs, graph_case
from ui.desktop.diagnostics.findings import finding_cards, shortened
from ui.desktop.lab.parts import Pane, at_bottom, card, file_field, folder_button, grid_of, path_in, result_card
from ui.desktop.lab.workbench import Workbench
from ui.desktop.widgets import Label, field, row, set_tooltip

_ABOUT = (
    "Runs any ONNX file, chat model or not, on the device that is chosen at the top. If one node of the graph fails, "
    "it is saved as a small model of its own. The run then becomes the open Case, for Replay, Matrix and Bisect."
)


class ProbePane(Pane):
    def __init__(self, bench: Workbench) -> None:
        self.file = QLineEdit(placeholderText="Drop or choose an .onnx file")
        self.inputs = QLineEdit(placeholderText="An .npz file, or made-up values")
        self.sizes = QLineEdit(placeholderText="input=1x576, batch=2")
        self.tolerance, self.runtime = QLineEdit(placeholderText="25%"), QLineEdit(placeholderText="The app's own")
        self.declared = Label(role="small", wrap=True)
        set_tooltip(self.sizes, "The shapes of inputs, or the sizes of named dimensions. The rest are searched for.")
        set_tooltip(self.tolerance, "How far a result may be from the CPU's, relative to its size")
        files = row(file_field(self.file, "File"), file_field(self.inputs, "Real inputs"), spacing=10)
        controls = row(
            field(self.sizes, "Input sizes"),
            field(self.tolerance, "Tolerance"),
            field(self.runtime, "ONNX Runtime"),
            spacing=10,
        )
        for place, stretch in enumerate((3, 1, 2)):
            controls.setStretch(place, stretch)
        super().__init__(bench, _ABOUT, files, self.declared, controls)
        self.start = self.start_button("Probe", lambda: bench.begin(self._run))
        controls.addLayout(at_bottom(self.start))
        for box in self.file, self.inputs, self.sizes, self.tolerance, self.runtime:
            box.returnPressed.connect(self.start.click)
        self.result: Probing | None = None
        self._listing: asyncio.Task[None] | None = None
        self._pause = QTimer(self, singleShot=True, interval=300)
        self._pause.timeout.connect(self._on_file_changed)
        self.file.textChanged.connect(lambda: self._pause.start())
        self.declared.hide()

    def open(self, path: Path) -> None:
        (self.file if path.suffix.lower() == ".onnx" else self.inputs).setText(str(path))

    def _on_file_changed(self) -> None:
        self._listing = self.bench.controller.spawn_instead(self._listing, self._list_inputs())

    async def _list_inputs(self) -> None:
        try:
            inputs = await off_loop(declared_inputs, path) if (path := path_in(self.file)) else {}
            text = "; ".join(f"{name} ({words})" for name, words in inputs.items())
            self.declared.setText(shortened(f"The file's inputs: {text}." if text else ""))
        except (UserError, OSError) as error:
            self.declared.setText(describe(error))
        self.declared.setVisible(bool(self.declared.text()))

    async def _run(self, job: Job) -> None:
        trials: list[Trial] = []

        def trials_card() -> QWidget:
            rows = ((trial.status, (trial.device, trial.optimization, trial.result)) for trial in trials)
            return card("What was tried", grid_of(("Device", "Optimisation", "Result"), rows))

        def on_trial(trial: Trial) -> None:
            trials.append(trial)
            self.show_results(trials_card())

        if (path := path_in(self.file)) is None:
            raise UserError("Choose an .onnx file to probe.")
        self.result, out = None, self.bench.new_folder("probe")
        self.show_results()
        setup, sizes = await self._setup(path)
        prober = Prober(
            job, graph_case(path, self.bench.controller.device, self.runtime.text().strip() or None, setup), on_trial
        )
        self.result = result = await prober.run(out, sizes)
        title, *lines = result.sentences()
        buttons = [*self.issue_buttons(job), *([folder_button(out)] if result.repro else [])]
        cards = [result_card(result.status, title, lines, row(*buttons, None)), *finding_cards(result.findings[:1])]
        if errors := [(None, each) for each in result.growing_errors()]:
            cards.append(card("Where the error grows", grid_of(("Node", "Operator", "Off by"), errors)))
        self.show_results(*cards, *([trials_card()] if trials else []))
        if job.concluded:
            self.bench.show(Subject(path.name, prober.case, prober.outcome))

    async def _setup(self, path: Path) -> tuple[BareGraph, dict[str, int]]:
        """Read the fields. A name in "Input sizes" is that of an input, or else that of a dimension."""
        parts = [part for part in self.sizes.text().split(",") if part.strip()]
        names = await off_loop(declared_inputs, path)
        shapes = [part for part in parts if part.rpartition("=")[0].strip() in names]
        sizes, real = parse_sizes(",".join(part for part in parts if part not in shapes)), path_in(self.inputs)
        tolerance = parse_tolerance(self.tolerance.text().strip() or self.tolerance.placeholderText())
        return BareGraph(parse_shapes(shapes), str(real.absolute()) if real else None, tolerance=tolerance), sizes
