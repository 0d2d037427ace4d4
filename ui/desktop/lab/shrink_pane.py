"""The Shrink tab, which reduces the open Case to the smallest that still fails, and shows a script that repeats it."""

from engine.case import Case
from engine.lab import Job, Shrinker, Shrunk
from ui.desktop.lab.case_bar import describe
from ui.desktop.lab.parts import Pane, card, folder_button, result_card, text_box
from ui.desktop.lab.workbench import Workbench
from ui.desktop.widgets import Button, CopyButton, Label, row

_ABOUT = (
    "Finds the smallest Case that still fails in the same way, by leaving out messages, words and options. It then "
    "writes a Python script that repeats the failure without DML Chat."
)


class ShrinkPane(Pane):
    def __init__(self, bench: Workbench) -> None:
        controls = row(None)
        super().__init__(bench, _ABOUT, controls, needs_case=True)
        self.start = self.start_button("Shrink", lambda: bench.begin_with_case(self._run))
        controls.addWidget(self.start)
        self.result: Shrunk | None = None

    async def _run(self, job: Job, case: Case) -> None:
        def on_smaller(smaller: Case) -> None:
            self.show_results(card("The smallest so far", Label(describe(smaller), wrap=True)))

        self.result, out = None, self.bench.new_folder("shrink") / "smallest-case.json"
        self.show_results()
        self.result = shrunk = await Shrinker(job, self.bench.repeat, on_smaller).run(case, out)
        if shrunk.script is None:  # the failure is in the direct backend, which no script without the app has
            title, *lines = shrunk.sentences()
            self.show_results(result_card(shrunk.outcome.status, title, lines))
            return
        script, (title, *lines) = shrunk.script.read_text(encoding="utf-8"), shrunk.sentences()
        buttons = row(
            *self.issue_buttons(job),
            CopyButton(lambda: script, "Copy the script", ""),
            folder_button(out.parent),
            Button("Open this Case", lambda: self.bench.open(out), "flask-outline"),
            None,
        )
        self.show_results(result_card(shrunk.outcome.status, title, lines, buttons), text_box("repro.py", script, 340))
