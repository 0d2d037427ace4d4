"""The Speed tab, which benchmarks the chosen model on each device and charts the results."""

from __future__ import annotations  # so that the lab is imported only when a benchmark runs

import asyncio

from engine import lab
from engine.base import UserError
from ui.desktop.activity import ActivityBar
from ui.desktop.controller import Controller
from ui.desktop.diagnostics.bar_chart import bar_chart
from ui.desktop.diagnostics.findings import finding_cards
from ui.desktop.slow_imports import import_tools
from ui.desktop.widgets import PANE_MARGINS, Button, CopyButton, Label, Page, clear, column, row

_CHARTS = (  # for each chart: its key in engine.lab.bench_figures, the field of a result to plot, and a hint
    ("Decode", "tokens_per_second", "Writing the reply. More is better."),
    ("Prefill", "prefill_tokens_per_second", "Reading the prompt. More is better."),
    ("First token", "first_token_seconds", "Less is better."),
    ("Next turn", "next_turn_seconds", "The first token of the reply to a further message. Less is better."),
    ("Load", "load_seconds", "Less is better."),
    ("Peak RAM", "peak_memory_bytes", "Less is better."),
    ("GPU memory", "gpu_memory_bytes", "Less is better."),
)


class BenchPane(Page):
    def __init__(self, controller: Controller) -> None:
        self.start = Button("Run the benchmark", self._on_start, "speedometer", "primary")
        self.copy = CopyButton(lambda: self._markdown, "Copy the result", role="")
        self.activity, self._results = ActivityBar(self._on_cancel), column(spacing=10)
        text = Label(
            "Measures the chosen model on each device and backend. The chat's model is ejected first.",
            "muted",
            wrap=True,
        )
        header = row(text, self.copy, self.start)
        super().__init__(column(header, self.activity, self._results, None, spacing=12, margins=PANE_MARGINS))
        self._controller, self._markdown = controller, ""
        self._task: asyncio.Task[None] | None = None
        self.copy.hide()

    def _on_start(self) -> None:
        self.start.setEnabled(False)
        self._task = self._controller.spawn(self._measure())
        self._task.add_done_callback(lambda _: self._on_done())

    def _on_cancel(self) -> None:
        if self._task:
            self._task.cancel()

    def _on_done(self) -> None:
        self.activity.show_progress(None)
        self.start.setEnabled(True)

    async def _measure(self) -> None:
        service, model, report = self._controller.service, self._controller.model, self.activity.show_progress
        if model is None:
            raise UserError("There is no model to measure. Get one under Models.")
        await import_tools()
        await service.host.unload()  # two copies of the model might not fit
        self._show(
            await lab.run_bench(
                service.library, service.devices, model, None, lab.Workload(), report, service.host.options.runtime
            )
        )

    def _show(self, bench: lab.Bench) -> None:
        self._markdown = lab.bench_as_markdown(bench)
        self.copy.show()
        clear(self._results)
        self._results.addWidget(Label(bench.model, "strong", wrap=True))
        for heading, field, hint in _CHARTS:
            if bars := [
                (r.label, value, lab.bench_figures(r)[heading])
                for r in bench.side_by_side
                if (value := getattr(r, field))
            ]:
                self._results.addWidget(bar_chart(heading, hint, bars))
        for result in bench.side_by_side:
            text, role = (result.error, "danger") if result.error else (lab.bench_method(result), "small")
            for widget in Label(f"{result.label}: {text}", role, wrap=True), *finding_cards(result.findings):
                self._results.addWidget(widget)
