"""The Catalog tab, which lists models to download and says whether each fits the chosen device and context."""

import asyncio

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QFrame

from engine.base import UserError, format_bytes, off_loop
from engine.models import Offer, offers
from ui.desktop.controller import Controller
from ui.desktop.models.cards import card, sizes, verdict
from ui.desktop.widgets import PANE_MARGINS, Button, Dropdown, Icon, Label, Page, column, refill, row, set_tooltip

_CONTEXTS = [2**power for power in range(8, 18)]


class CatalogPane(Page):
    def __init__(self, controller: Controller) -> None:
        self._budget, self.context, self._list = Label(role="muted", wrap=True), Dropdown("Context"), column()
        self.context.addItem("Automatic", 0)
        set_tooltip(self.context, "Automatic gives each model as long a context as the memory comfortably allows.")
        for tokens in _CONTEXTS:
            self.context.addItem(f"{tokens:,} tokens", tokens)
        header = row(self._budget, Label("Context for chat", "caption"), self.context)
        super().__init__(column(header, self._list, None, spacing=12, margins=PANE_MARGINS))
        self._controller = controller
        self._reading: asyncio.Task[None] | None = None
        self.context.activated.connect(lambda: controller.set_context(self.context.currentData() or None))
        controller.selection_changed.connect(self._refresh)

    def showEvent(self, event: QShowEvent) -> None:
        super().showEvent(event)
        self._refresh()

    def _refresh(self) -> None:
        if self.isVisible():  # reading the free memory can wake a sleeping GPU, so do it only when it is shown
            self._reading = self._controller.spawn_instead(self._reading, self._read())

    async def _read(self) -> None:
        controller, service = self._controller, self._controller.service
        tokens = controller.context or 0
        self.context.setPlaceholderText(f"{tokens:,} tokens")  # a failure card's fix can set one that is not listed
        self.context.setCurrentIndex(self.context.findData(tokens))
        try:
            device, budget = service.device(controller.device), await off_loop(service.budget_bytes, controller.device)
        except UserError as error:
            refill(self._list, [])
            self._budget.setText(str(error))
            return
        available = f"{format_bytes(budget)} of memory is available on {device.name}." if budget else device.name
        self._budget.setText(available)
        listed = offers(device, controller.context, budget)
        refill(self._list, (self._card(offer) for offer in listed if not offer.is_older))

    def _card(self, offer: Offer) -> QFrame:
        get = Button("Download", lambda: self._controller.pull(offer.address), "download")
        get.setAccessibleName(f"Download {offer.name}")
        return card(
            Icon("cube-outline", size=24),
            offer.name,
            [offer.about, f"{offer.licence}\n{sizes(offer.download_bytes, offer.needs_bytes)}"],
            Label("Fits, but slow", "muted") if offer.fits and not offer.is_fast_enough else verdict(offer.fits),
            Label("In your library", "muted") if offer.is_among(self._controller.models) else get,
            abilities=offer.abilities,
        )
