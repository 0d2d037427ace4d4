"""The Script tab, which bisects the user's own Python script over the releases of a package."""

from pathlib import Path

from PySide6.QtWidgets import QCheckBox, QLineEdit

from engine.base import UserError
from engine.lab import Bisection, Job, ScriptBisector
from engine.runtimes import known_releases
from ui.desktop.lab.bisection_view import BisectionView
from ui.desktop.lab.parts import Pane, file_field, path_in
from ui.desktop.lab.workbench import Workbench
from ui.desktop.widgets import field, row

_ABOUT = (
    "Finds the release of a package that broke or fixed your own Python script. The script passes if it ends with the "
    "status 0, and 125 skips a release. Each release to test is downloaded, and no environment is changed."
)


class ScriptPane(Pane):
    def __init__(self, bench: Workbench) -> None:
        self.script = QLineEdit(placeholderText="Drop or choose a .py file")
        self.python = QLineEdit(placeholderText="The app's own")
        self.package = QLineEdit(known_releases()[0].package)
        self.first, self.last = QLineEdit(placeholderText="0.4.0"), QLineEdit(placeholderText="0.6.0")
        self.scan = QCheckBox("Test every release")
        files = row(file_field(self.script, "Script"), file_field(self.python, "Python that runs it"), spacing=10)
        releases = row(
            field(self.package, "Package"),
            field(self.first, "From release"),
            field(self.last, "To release"),
            spacing=10,
        )
        releases.setStretch(0, 1)
        super().__init__(bench, _ABOUT, files, releases, controls := row(self.scan, None))
        self.start = self.start_button("Bisect", lambda: bench.begin(self._run))
        controls.addWidget(self.start)
        self.result: Bisection | None = None

    def open(self, path: Path) -> None:
        self.script.setText(str(path))

    async def _run(self, job: Job) -> None:
        if (script := path_in(self.script)) is None:
            raise UserError("Choose a Python script to bisect.")
        self.result, view = None, BisectionView(self)
        bisector = ScriptBisector(
            job, script, self.package.text(), python=path_in(self.python), on_result=view.on_result
        )
        self.result = await bisector.run(self.first.text(), self.last.text(), scan=self.scan.isChecked())
        view.show(self.result, job)
