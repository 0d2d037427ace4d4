"""The row in the side panel that says whether the loaded model gives the same results on the GPU as on the CPU."""

from __future__ import annotations  # so that the lab, with onnx, is imported only on a thread

import asyncio
import contextlib

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QWidget

from engine import lab
from engine.base import UserError, off_loop
from engine.events import Event, ModelLoaded, ModelUnloaded, Progress, ProgressEnded, ReplyGrew
from engine.providers import provider_of
from ui.desktop.controller import Controller
from ui.desktop.widgets import Button, Icon, Label, column, row, set_role

QUIET_MS = 15_000  # how long chat must have been idle before the comparison starts


class VerdictRow(QWidget):
    """Shows the remembered result of the comparison, or runs a short one if there is none yet.

    The comparison must not slow chat down. It starts only after chat has been idle for a while, and a new message
    cancels it until the next pause.
    """

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self._controller = controller
        self._check: lab.SpotCheck | None = None  # the comparison that has yet to finish, if any
        self._task: asyncio.Task[None] | None = None
        self._looking_up: asyncio.Task[None] | None = None
        self._icon, self.title, self.detail = Icon("clock-outline"), Label(wrap=True), Label(role="small", wrap=True)
        self.why = Button("Find out why", controller.comparison_requested.emit, "flask-outline")
        self.setLayout(
            column(row(self._icon, self.title, spacing=5), self.detail, self.why, spacing=3, margins=(0, 6, 0, 0))
        )
        self._quiet = QTimer(self, singleShot=True, interval=QUIET_MS)
        self._quiet.timeout.connect(self._on_quiet)
        controller.happened.connect(self._on_event)
        self.hide()

    def _on_event(self, event: Event) -> None:
        match event:
            case ModelLoaded() if provider_of(event.device).is_gpu:
                self._looking_up = self._controller.spawn_instead(self._looking_up, self._look_up())
            case ModelUnloaded():
                if self._looking_up:
                    self._looking_up.cancel()
                self._give_way()
                self._check = None
                self.hide()
            case Progress() | ReplyGrew():
                self._give_way()
            case ProgressEnded() if self._check:
                self._quiet.start()

    async def _look_up(self) -> None:
        """Show the result of an earlier comparison of this model and GPU, or else plan a new one."""
        service = self._controller.service
        with contextlib.suppress(UserError, OSError):
            check = await off_loop(lambda: lab.SpotCheck(service.library, service.devices, service.host.choice))
            if verdict := await off_loop(check.known):
                self._conclude(verdict)
                return
            self._check = check
            self._show_pending()
            if not service.host.replies:
                self._quiet.start()

    def _give_way(self) -> None:
        """Cancel the comparison, or the wait for it, because chat is busy or its model was unloaded."""
        self._quiet.stop()
        if self._task and self._task.cancel():
            self._task = None
            self._show_pending()

    def _on_quiet(self) -> None:
        if self._check:
            self._show("Comparing with the CPU…", "", "progress-clock", "muted")
            self._task = self._controller.spawn(self._run(self._check))

    async def _run(self, check: lab.SpotCheck) -> None:
        try:
            self._conclude(await check.run())
        except (UserError, OSError) as error:  # the user did not ask for this, so it gets no banner
            self._check = None
            self._show("Not compared with the CPU", str(error), "help-circle-outline", "muted")

    def _conclude(self, verdict: lab.SpotCheckResult) -> None:
        self._check = None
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
        self.why.setVisible(role == "danger")
        self.show()
