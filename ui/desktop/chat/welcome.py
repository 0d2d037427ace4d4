"""The page that an empty chat shows. It offers a first model to download, or else invites the user to type."""

import asyncio
import contextlib

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QFrame, QLabel, QWidget

from engine.base import UserError, format_bytes, off_loop
from engine.events import Progress
from engine.models import STARTER, Offer, offers, recommended
from engine.providers import CPU
from ui.desktop.activity import ActivityBar
from ui.desktop.controller import Controller
from ui.desktop.theme import app_icon, theme
from ui.desktop.widgets import Button, Label, Scrolling, centred, column, frame, row, set_role

_ROOM_FOR_LOGO = 400


class OfferCard(QWidget):
    """A card that describes one model of the catalog, with a button that downloads it."""

    def __init__(self, controller: Controller, caption: str, action: str, role: str = "") -> None:
        super().__init__()
        self._address = ""
        self.name, self._details = Label(role="heading", wrap=True), Label(role="muted", wrap=True)
        self.button = Button(action, lambda: controller.pull(self._address), "download", role)
        content = column(
            Label(caption, "caption", wrap=True), self.name, self._details, None, 6, self.button, spacing=4, margins=16
        )
        self.setLayout(column(frame(content, "card")))

    def show_offer(self, offer: Offer) -> None:
        self._address = offer.address
        self.name.setText(offer.name)
        self._details.setText(f"{offer.about}.\n{format_bytes(offer.download_bytes)} to download from Hugging Face.")


class Welcome(Scrolling):
    models_requested = Signal()

    def __init__(self, controller: Controller) -> None:
        super().__init__(page := QFrame())
        self._controller = controller
        self._recommending: asyncio.Task[None] | None = None
        logo, self._title = QLabel(), Label(role="title", wrap=True)
        text = Label("The model runs on this computer, and nothing you write leaves it.", "muted", wrap=True)
        logo.setPixmap(app_icon().pixmap(56, 56))
        for label in logo, self._title, text:
            label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.starter = OfferCard(controller, "QUICK START", "Get the starter", "primary")
        self.starter.show_offer(
            next(offer for offer in offers(controller.service.device(CPU), None, None) if offer.address == STARTER)
        )
        self.best = OfferCard(controller, "RECOMMENDED FOR THIS COMPUTER", "Get this model")
        self.best.hide()
        other = row(None, Button("See all models", self.models_requested.emit, "cube-outline", "flat"), None)
        self._choices = frame(column(row(self.starter, self.best, spacing=12), other))
        self.activity = ActivityBar(controller.cancel_transfer)
        content = column(logo, self._title, text, 8, self._choices, self.activity, spacing=10, margins=(20, 10, 20, 0))
        self._trimmings = logo, text  # what a low window leaves out
        page.setLayout(column(None, centred(content, 680), None))
        controller.selection_changed.connect(self._on_selection_changed)
        controller.transfer_changed.connect(self._on_transfer_changed)

    def resizeEvent(self, event: QResizeEvent) -> None:
        is_tall = self.height() > theme().widened(_ROOM_FOR_LOGO)
        for label in self._trimmings:
            label.setVisible(is_tall)
        set_role(self._title, "title" if is_tall else "heading")
        super().resizeEvent(event)

    def _on_selection_changed(self) -> None:
        controller = self._controller
        is_first_start = not controller.model and not controller.models
        title = "Welcome to DML Chat" if is_first_start else "Choose a model at the top"
        self._title.setText("What shall we talk about?" if controller.model else title)
        self._choices.setVisible(is_first_start)
        if is_first_start:
            self._recommending = controller.spawn_instead(self._recommending, self._recommend())

    async def _recommend(self) -> None:
        """Offer the best model that fits the chosen device, unless that is the starter."""
        service, device, best = self._controller.service, self._controller.device, None
        with contextlib.suppress(UserError):  # the chosen GPU is not connected
            best = recommended(service.device(device), await off_loop(service.budget_bytes, device))
        if best:
            self.best.show_offer(best)
        self.best.setVisible(best is not None and best.address != STARTER)

    def _on_transfer_changed(self, progress: Progress | None) -> None:
        self.activity.show_progress(progress)
        self._choices.setEnabled(progress is None)
