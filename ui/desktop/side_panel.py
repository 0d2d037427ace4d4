"""The panel at the window's right edge, which shows the device in use, the reply's speed and the worker's memory.

It shows what the worker was seen to use, which is not always what the user asked for.
"""

import time
from collections import deque

import psutil
from PySide6.QtCore import QPointF, Qt, QTimer
from PySide6.QtGui import QColor, QPainter, QPaintEvent, QPen, QPolygonF
from PySide6.QtWidgets import QFrame, QWidget

from engine.base import format_bytes
from engine.case import Outcome
from engine.events import AdapterInUse, Event, GpuMemory, ModelLoaded, ModelUnloaded, Progress, ProgressEnded, ReplyGrew
from engine.inference import BACKEND_TITLES
from engine.providers import memory_bytes, provider_of
from ui.desktop.controller import Controller
from ui.desktop.lab.verdict import VerdictRow
from ui.desktop.theme import theme
from ui.desktop.widgets import Bar, Button, Icon, Label, Page, column, frame, row, set_role, set_tooltip

NOTHING = "–"
_SPILL = (
    "The model needs more GPU memory than is available, which slows it down. Use a shorter context or a smaller model."
)
_SHORTEST_SAMPLE_S = 0.2
_REPLY_INTERVAL_MS = 500  # drawing at every token would take processor time from the worker


class Sparkline(QWidget):
    """A small chart of the generation speed, over the last 60 samples."""

    def __init__(self) -> None:
        super().__init__()
        self.setFixedHeight(34)
        self._speeds: deque[float] = deque(maxlen=60)
        self._sampled_at_s, self._sampled_tokens = 0.0, 0

    def count(self, tokens: int) -> None:
        """Take a sample, given how many tokens the reply has so far. Pass 0 when a new reply is about to begin."""
        now_s = time.monotonic()
        if tokens > self._sampled_tokens > 0 and now_s - self._sampled_at_s > _SHORTEST_SAMPLE_S:
            self._speeds.append((tokens - self._sampled_tokens) / (now_s - self._sampled_at_s))
            self.update()
        self._sampled_at_s, self._sampled_tokens = now_s, tokens

    def clear(self) -> None:
        self._speeds.clear()
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        width, floor = self.width(), self.height() - 1
        with QPainter(self) as painter:
            painter.setPen(QColor(theme().colours.border))
            painter.drawLine(0, floor, width, floor)
            if len(self._speeds) < 2:
                return
            step, scale = width / (len(self._speeds) - 1), (floor - 3) / (max(self._speeds) or 1)
            points = [QPointF(index * step, floor - speed * scale) for index, speed in enumerate(self._speeds)]
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(QColor(theme().colours.accent_soft))
            painter.drawPolygon(QPolygonF([QPointF(0, floor), *points, QPointF(width, floor)]))
            painter.setPen(QPen(QColor(theme().colours.accent), 1.5))
            painter.drawPolyline(QPolygonF(points))


class Reading(QWidget):
    """One named figure in the panel. With `meter`, a bar below it shows how much of a total is used."""

    def __init__(self, name: str, *, meter: bool = False) -> None:
        super().__init__()
        self.value, self._bar = Label(NOTHING, "strong"), Bar(name)
        self.value.setAccessibleDescription(name)
        self.setLayout(column(row(Label(name, "muted"), None, self.value, spacing=2), self._bar, spacing=5))
        self._bar.setVisible(meter)

    def show_value(self, text: str = NOTHING, used: float = 0, total: float = 0) -> None:
        self.value.setText(text)
        self._bar.set_share(used, total or 1)


class SidePanel(QFrame):
    """Follows the engine's events to show what is loaded and how it performs, and has the Load or Eject button."""

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self.setObjectName("side")
        self._controller = controller
        self.loaded: ModelLoaded | None = None
        self._measured: tuple[str, str] | None = None  # the model and the device that the figures belong to
        self.device, self.provider = Label(role="heading", wrap=True), Label(role="muted", wrap=True)
        self._badge, self.verdict, self.evidence = Icon("sleep"), Label(wrap=True), Label(role="small", wrap=True)
        self.adapter, self.spill = Label(role="muted", wrap=True), Label(_SPILL, "warning", wrap=True)
        self._worker = Label(role="small", wrap=True)
        self.speed, self._history, self.first_token = Reading("Speed"), Sparkline(), Reading("Time to first token")
        self.context, self.gpu_memory = Reading("Context used", meter=True), Reading("GPU memory", meter=True)
        self.memory = Reading("Memory (RAM)", meter=True)
        set_tooltip(self.speed, "How fast the last reply was written. A token is a word or part of one.")
        set_tooltip(self.first_token, "How long the model took to begin the last reply")
        set_tooltip(self.context, "The tokens of the conversation, out of how many the model can see at once")
        set_tooltip(self.gpu_memory, "The GPU memory that the model uses, out of what the system allows it")
        set_tooltip(self.memory, "The main memory that the model uses")
        self.backend, self.backend_reason = Label(role="strong"), Label(role="small", wrap=True)
        set_tooltip(self.backend, "The code that runs the model. You can choose it under Settings.")
        self.backend.setContentsMargins(0, 6, 0, 0)
        self.comparison = VerdictRow(controller)
        self.comparison.decided.connect(self.backend_reason.setText)
        self.eject = Button("Load", self._on_eject_clicked)
        in_use = column(
            self.device, self.provider, self.adapter, row(self._badge, self.verdict, spacing=5), self.evidence,
            self.backend, self.backend_reason, self.comparison, spacing=4, margins=12,
        )  # fmt: skip
        page = Page(
            column(
                Label("IN USE", "caption"), frame(in_use, "card"), 8,
                Label("PERFORMANCE", "caption"), column(self.speed, self._history, spacing=2), self.first_token, 2,
                self.context, 2, self.gpu_memory, 2, self.memory, self.spill, None, self._worker, self.eject,
                spacing=9, margins=(16, 14, 16, 16),
            )
        )  # fmt: skip
        page.setAccessibleName("In use")
        self.setLayout(column(page, margins=(1, 0, 0, 0)))
        self._unshown: Outcome | None = None  # the reply's latest figures, until they are drawn
        self._reply_clock = QTimer(self, singleShot=True, interval=_REPLY_INTERVAL_MS)
        self._reply_clock.timeout.connect(self._show_reply)
        self._memory_clock = QTimer(self, interval=1000)
        self._memory_clock.timeout.connect(self._on_memory_clock)
        controller.happened.connect(self._on_event)
        controller.selection_changed.connect(lambda: self.eject.setEnabled(controller.model is not None))
        theme().changed.connect(self._fit)
        self._fit()
        self._show_unloaded()

    def forget_reply(self) -> None:
        """Clear the figures of the last reply, as when another chat is opened."""
        for reading in self.speed, self.first_token, self.context:
            reading.show_value()
        self._history.clear()

    def _fit(self) -> None:
        self.setFixedWidth(theme().widened(276))

    def _on_event(self, event: Event) -> None:
        match event:
            case ModelLoaded():
                self._show_loaded(event)
            case AdapterInUse(name, as_constants):
                self.adapter.setText(f"Adapter: {name or 'none'}{' (built in)' if name and as_constants else ''}")
                self.adapter.show()
            case Progress():  # a reply is about to begin
                self._history.count(0)
            case ModelUnloaded():
                self._show_unloaded()
            case ReplyGrew(_, outcome):
                self._unshown = outcome
                if not self._reply_clock.isActive():
                    self._show_reply()
            case ProgressEnded():
                self._show_reply()
            case GpuMemory(used, budget):
                self.gpu_memory.show_value(f"{format_bytes(used)} / {format_bytes(budget)}", used, budget)
                self.spill.setVisible(used > budget)

    def _show_loaded(self, event: ModelLoaded) -> None:
        if self._measured != (event.model, event.device.id):  # the figures are of another model or device
            self.forget_reply()
        self.loaded, device, self._measured = event, event.device, (event.model, event.device.id)
        self.device.setText(device.name)
        provider = provider_of(device)
        self.provider.setText(f"{event.model}\non the {f'GPU, with {provider.title}' if provider.is_gpu else 'CPU'}")
        if device.verified:
            self._show_verdict("Confirmed: running on this device", "check-decagram", "ok")
        else:
            self._show_verdict("Could not confirm that it runs on this device", "help-circle-outline", "warning")
        self.evidence.setText(device.evidence)
        self.backend.setText(f"Backend: {BACKEND_TITLES[event.backend]}")
        self.backend_reason.setText(event.backend_reason)
        for part in self.backend, self.backend_reason:
            part.show()
        self._worker.setText(f"{event.runtime}\nProcess ID {event.pid}")
        if not provider.is_gpu:
            self.gpu_memory.show_value("not used")
        self.eject.present("Eject model", "eject-outline")
        self._on_memory_clock()
        self._memory_clock.start()

    def _show_unloaded(self) -> None:
        self.loaded = None
        self.device.setText("No model is loaded")
        self.provider.setText("The chosen model loads when you send a message.")
        for part in self._badge, self.verdict, self.evidence, self.backend, self.backend_reason:
            part.hide()
        self._worker.clear()
        self.adapter.hide()
        self.spill.hide()
        self.gpu_memory.show_value()
        self.memory.show_value()
        self.eject.present("Load model", "play-outline")
        self._memory_clock.stop()

    def _show_verdict(self, text: str, icon: str, role: str) -> None:
        self.verdict.setText(text)
        set_role(self.verdict, role)
        self._badge.show_icon(icon, role)
        for part in self._badge, self.verdict, self.evidence:
            part.show()

    def _show_reply(self) -> None:
        """Draw the reply's latest figures, if there are new ones, and start the wait before the next drawing."""
        outcome, self._unshown = self._unshown, None
        if outcome is None:
            return
        self._reply_clock.start()
        self.backend_reason.setText(outcome.backend_reason or "")
        used, context = outcome.prompt_tokens + outcome.output_tokens, outcome.context or 0
        self.speed.show_value(f"{outcome.tokens_per_second:.1f} tokens/s" if outcome.tokens_per_second else NOTHING)
        self.first_token.show_value(f"{outcome.first_token_seconds:.2f} s" if outcome.first_token_seconds else NOTHING)
        self.context.show_value(f"{used:,} / {context:,}", used, context)
        self._history.count(outcome.output_tokens)

    def _on_memory_clock(self) -> None:
        if self.loaded and (used := memory_bytes(self.loaded.pid)) is not None:
            self.memory.show_value(format_bytes(used), used, psutil.virtual_memory().total)

    def _on_eject_clicked(self) -> None:
        if self.loaded:
            self._controller.eject()
        else:
            self._controller.load()
