"""The Probe tab, which runs any ONNX file on the chosen GPU and isolates the node that fails."""

from pathlib import Path

from PySide6.QtWidgets import QLineEdit, QWidget

from engine.base import UserError
from engine.lab import Job, Prober, Probing, Trial, parse_sizes
from ui.desktop.dialogs import choose_file
from ui.desktop.lab.parts import Pane, at_bottom, card, folder_button, grid_of, result_card
from ui.desktop.lab.workbench import Workbench
from ui.desktop.widgets import Button, field, row, set_tooltip

_ABOUT = (
    "Runs any ONNX file, chat model or not, on the device that is chosen at the top. If one node of the graph fails, "
    "it is saved as a small model of its own."
)


class ProbePane(Pane):
    def __init__(self, bench: Workbench) -> None:
        self.file = QLineEdit(placeholderText="Drop or choose an .onnx file")
        self.sizes = QLineEdit(placeholderText="batch=1, length=8")
        set_tooltip(self.sizes, "Sizes for the dimensions that the model's inputs leave open")
        browse = Button("Choose…", lambda: choose_file(self, "Choose an ONNX file", self.open), "folder-outline")
        controls = row(spacing=10)
        controls.addLayout(field(self.file, "File"), 2)
        controls.addLayout(at_bottom(browse))
        controls.addLayout(field(self.sizes, "Input sizes"), 1)
        super().__init__(bench, _ABOUT, controls)
        self.start = self.start_button("Probe", lambda: bench.begin(self._run))
        controls.addLayout(at_bottom(self.start))
        for box in self.file, self.sizes:
            box.returnPressed.connect(self.start.click)
        self.result: Probing | None = None

    def open(self, path: Path) -> None:
        self.file.setText(str(path))

    async def _run(self, job: Job) -> None:
        trials: list[Trial] = []

        def trials_card() -> QWidget:
            rows = ((trial.status, (trial.device, trial.optimization, trial.result)) for trial in trials)
            return card("What was tried", grid_of(("Device", "Optimisation", "Result"), rows))

        def on_trial(trial: Trial) -> None:
            trials.append(trial)
            self.show_results(trials_card())

        if not (name := self.file.text().strip(' "')):
            raise UserError("Choose an .onnx file to probe.")
        self.result, out = None, self.bench.new_folder("probe")
        self.show_results()
        prober = Prober(job, job.devices.resolve(self.bench.controller.device), on_trial)
        self.result = result = await prober.run(Path(name), out, parse_sizes(self.sizes.text()))
        title, *lines = result.sentences()
        buttons = [row(folder_button(out), None)] if result.repro else []
        self.show_results(result_card(result.status, title, lines, *buttons), trials_card())
