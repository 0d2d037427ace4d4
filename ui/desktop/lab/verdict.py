"""The row in the side panel that says whether the loaded model gives the same results on the GPU as on the CPU."""

from __future__ import annotations  # so that the lab, with onnx, is imported only on a thread

import asyncio
import contextlib
from typing import TYPE_CHECKING

from PySide6.QtCore import QTimer, Signal
from PySide6.QtWidgets import QWidget

from engine import lab
from engine.base import UserError, describe, off_loop
from engine.events import Event, ModelLoaded, ModelUnloaded, Progress, ProgressEnded, ReplyGrew
from engine.inference import SpotCheckResult
from engine.providers import provider_of
from ui.desktop.controller import Controller
from ui.desktop.widgets import Button, Icon, Label, column, row, set_role

if TYPE_CHECKING:
    from engine.diagnostics import Run

QUIET_MS = 5_000  # how long chat must have been idle before the check starts


class VerdictRow(QWidget):
    """Shows the remembered result of the comparison, or runs a short check if there is none yet.

    That check also decides what the backend `auto` means. It must not slow chat down, so it starts only after chat has
    been idle for a while, and a new message cancels it until the next pause.
    """

    decided = Signal(str)  # why `auto` stays with the backend that is loaded

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self._controller = controller
        self._loaded: ModelLoaded | None = None
        self._check: lab.SpotCheck | None = None  # the check that has yet to finish, if any
        self._failure: Run | None = None  # of the direct backend in the latest check
        self._is_making_room = False
        self._task: asyncio.Task[None] | None = None
        self._looking_up: asyncio.Task[None] | None = None
        self._icon, self.title, self.detail = Icon("clock-outline"), Label(wrap=True), Label(role="small", wrap=True)
        self.why = Button("Find out why", controller.comparison_requested.emit, "flask-outline")
        self.report = Button("Report the failed check", self._on_report_clicked, "bug-outline")
        self.again = Button("Try direct again", lambda: controller.spawn(self._try_again()), "refresh")
        heading, buttons = row(self._icon, self.title, spacing=5), (self.why, self.report, self.again)
        self.setLayout(column(heading, self.detail, *buttons, spacing=3, margins=(0, 6, 0, 0)))
        self._quiet = QTimer(self, singleShot=True, interval=QUIET_MS)
        self._quiet.timeout.connect(self._on_quiet)
        controller.happened.connect(self._on_event)
        self.hide()

    def _on_event(self, event: Event) -> None:
        match event:
            case ModelLoaded():
                if self._loaded and (self._loaded.model, self._loaded.device) != (event.model, event.device):
                    self._failure = None
                self._loaded = event
                self._looking_up = self._controller.spawn_instead(self._looking_up, self._look_up(event))
            case ModelUnloaded() if not self._is_making_room:
                if self._looking_up:
                    self._looking_up.cancel()
                self._give_way()
                self._check = None
                self.hide()
            case Progress() | ReplyGrew():
                self._give_way()
            case ProgressEnded() if self._check:
                self._quiet.start()

    async def _look_up(self, loaded: ModelLoaded) -> None:
        """Show the result of an earlier check of this model and GPU, and plan a new one if anything is undecided."""
        service, is_gpu = self._controller.service, provider_of(loaded.device).is_gpu
        with contextlib.suppress(UserError, OSError):
            pick = await off_loop(lambda: service.host.pairing().pick())
            pick = pick if service.host.choice.backend == "auto" else None
            if pick and pick.name == loaded.backend:
                self.decided.emit(pick.reason)
            self.again.setVisible(bool(pick and pick.after_failure))
            self.report.setVisible(self._failure is not None)
            for part in self._icon, self.title, self.detail, self.why:
                part.hide()
            if not is_gpu:
                self.setHidden(self.again.isHidden())
                return
            check = await off_loop(lambda: lab.SpotCheck(service.library, service.devices, service.host.choice))
            verdict = await off_loop(check.pairing.comparison, loaded.backend)
            self._conclude(verdict) if verdict else self._show_pending()
            self._check = check if verdict is None or await off_loop(check.decides_backend) else None
            if self._check and not service.host.replies:
                self._quiet.start()

    def _give_way(self) -> None:
        """Cancel the check, or the wait for it, because chat is busy or its model was unloaded."""
        self._quiet.stop()
        if self._task and self._task.cancel():
            self._task = None
            self._show_pending()

    def _on_quiet(self) -> None:
        if self._check and self._loaded and not self._controller.service.host.replies:
            self._show("Comparing with the CPU…", "", "progress-clock", "muted")
            self._task = self._controller.spawn(self._run(self._check, self._loaded))

    async def _run(self, check: lab.SpotCheck, loaded: ModelLoaded) -> None:
        try:
            await check.run(loaded.backend, self._make_room)
        except (UserError, OSError) as error:  # the user did not ask for this, so it gets no banner
            self._check = None
            self._show("Not compared with the CPU", describe(error), "help-circle-outline", "muted")
            return
        self._check, self._task, self._failure = None, None, check.failure
        if check.failure:
            self._controller.problem.emit(
                "The direct backend failed its check on this GPU. The side panel has a button to report that."
            )
        await self._look_up(loaded)
        self._controller.load()  # on the backend that `auto` now means

    async def _make_room(self) -> None:
        self._is_making_room = True
        try:
            await self._controller.service.host.unload()
        finally:
            self._is_making_room = False

    async def _try_again(self) -> None:
        host, self._failure = self._controller.service.host, None
        await off_loop(lambda: host.pairing().forget())
        if self._loaded:
            await self._look_up(self._loaded)
        self._controller.load()

    def _on_report_clicked(self) -> None:
        self._controller.report_requested.emit(self._failure)

    def _conclude(self, verdict: SpotCheckResult) -> None:
        if verdict.status == "ok":
            self._show("Matches the CPU", verdict.summary, "check-circle-outline", "ok")
        elif verdict.status == "wrong":
            self._show(
                "Differs from the CPU", f"{verdict.summary} Replies may make no sense.", "alert-outline", "danger"
            )
        else:
            self._show("Not compared with the CPU", verdict.summary[:200], "help-circle-outline", "muted")

    def _show_pending(self) -> None:
        self._show(
            "Not yet compared with the CPU",
            "This check runs once, during a pause in the chat.",
            "clock-outline",
            "muted",
        )

    def _show(self, title: str, detail: str, icon: str, role: str) -> None:
        self.title.setText(title)
        set_role(self.title, role)
        self._icon.show_icon(icon, role)
        self.detail.setText(detail)
        for part in self._icon, self.title, self.detail, self:
            part.show()
        self.why.setVisible(role == "danger")
