"""The Runtimes tab, which installs and removes releases of onnxruntime-genai, and chooses the one that chat uses."""

import asyncio
from functools import partial

from PySide6.QtWidgets import QFrame

from engine.base import off_loop
from engine.lab import Job
from engine.runtimes import OLD_PYTHON, NeedsPythonError, Runtime, own_runtime
from ui.desktop.dialogs import confirm
from ui.desktop.lab.bisect_pane import release_dropdown
from ui.desktop.lab.parts import Pane, at_bottom
from ui.desktop.lab.workbench import Workbench
from ui.desktop.widgets import Button, Icon, Label, column, field, frame, row

_ABOUT = (
    "The runtime is the software that runs the models: onnxruntime-genai, with ONNX Runtime. If an update of it broke "
    "your model, install an earlier release here and use that in chat."
)


class RuntimesPane(Pane):
    def __init__(self, bench: Workbench) -> None:
        self.release = release_dropdown("Release", "0.12.2")
        controls = row(field(self.release), spacing=10)
        super().__init__(bench, _ABOUT, controls)
        self.start = self.start_button("Install", lambda: self._install(self.release.currentText()), "download")
        controls.addLayout(at_bottom(self.start))
        controls.addStretch()
        self._service = bench.controller.service
        self._rendering: asyncio.Task[None] | None = None
        bench.progressed.connect(lambda progress: None if progress else self._render())
        bench.controller.selection_changed.connect(self._render)  # which follows a change of runtime, also in Settings
        self._render()

    def use(self, name: str) -> None:
        """Make chat use this release from now on."""
        self.bench.controller.spawn(self._service.use_runtime(name))

    def _install(self, name: str, fetch_python: bool = False) -> None:
        async def work(job: Job) -> None:
            try:
                await self._service.add_runtime(name, job.report, fetch_python=fetch_python)
            except NeedsPythonError:
                question = f"The release {name} needs Python {OLD_PYTHON}. Download one that only DML Chat uses?"
                confirm(self, "Download an older Python", question, "Download", partial(self._install, name, True))

        self.bench.begin(work)

    def _render(self) -> None:
        async def render() -> None:
            found = await off_loop(lambda: (own_runtime(), *self._service.runtimes.installed()[::-1]))
            self.show_results(*map(self._card, found))

        self._rendering = self.bench.controller.spawn_instead(self._rendering, render())

    def _card(self, runtime: Runtime) -> QFrame:
        title = runtime.name + ("" if runtime.site else " (comes with the app)")
        packages = " · ".join(f"{name} {version}" for name, version in sorted(runtime.packages.items()))
        line = row(
            column(Label(title, "strong", wrap=True), Label(packages, "small", wrap=True), spacing=2), margins=12
        )
        if runtime.name == (self._service.host.options.runtime or own_runtime().name):
            line.addLayout(row(Icon("check", "ok"), Label("Used in chat", "ok"), spacing=4))
        elif runtime.has_genai:  # ONNX Runtime alone cannot chat
            line.addWidget(use := Button("Use in chat", partial(self.use, runtime.name)))
            use.setAccessibleName(f"Use {runtime.name} in chat")
        if runtime.site:
            remove = partial(self.bench.begin, lambda _: self._service.remove_runtime(runtime.name))
            line.addWidget(button := Button("Remove", remove, "delete-outline", "flat"))
            button.setAccessibleName(f"Remove {runtime.name}")
        return frame(line, "card")
