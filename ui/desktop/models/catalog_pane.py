"""The Catalog tab, which lists models to download and says whether each fits the chosen device and context."""

import asyncio

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QFrame

from engine.base import UserError, format_bytes, off_loop
from engine.models import DEFAULT_CONTEXT, Offer, offers
from ui.desktop.controller import Controller
from ui.desktop.models.cards import card
from ui.desktop.widgets import PANE_MARGINS, Button, Dropdown, Icon, Label, Page, clear, column, row

_CONTEXTS = [2**power for power in range(8, 18)]
_VERDICTS = {True: ("Fits", "ok"), False: ("Too large", "warning"), None: ("Unknown", "muted")}


class CatalogPane(Page):
    def __init__(self, controller: Controller) -> None:
        self._budget, self.context, self._list = Label(role="muted", wrap=True), Dropdown("Context"), column()
        for tokens in _CONTEXTS:
            self.context.addItem(f"{tokens:,} tokens", tokens)
        header = row(self._budget, Label("Context for chat", "caption"), self.context)
        super().__init__(column(header, self._list, None, spacing=12, margins=PANE_MARGINS))
        self._controller = controller
        self._reading: asyncio.Task[None] | None = None
        self.context.activated.connect(lambda: controller.set_context(self.context.currentData()))
        controller.selection_changed.connect(self._refresh)

    def showEvent(self, event: QShowEvent) -> None:
        super().showEvent(event)
        self._refresh()

    def _refresh(self) -> None:
        if self.isVisible():  # reading the free memory can wake a sleeping GPU, so do it only when it is shown
            self._reading = self._controller.spawn_instead(self._reading, self._read())

    async def _read(self) -> None:
        controller, service = self._controller, self._controller.service
        self.context.setCurrentIndex(self.context.findData(controller.context or DEFAULT_CONTEXT))
        try:
            device, budget = service.device(controller.device), await off_loop(service.budget_bytes, controller.device)
        except UserError as error:
            clear(self._list)
            self._budget.setText(str(error))
            return
        clear(self._list)
        available = f"{format_bytes(budget)} of memory is available on {device.name}." if budget else device.name
        self._budget.setText(available)
        owned = {model.entry.source for model in controller.models}
        for offer in offers(device.provider, controller.context, budget):
            self._list.addWidget(self._card(offer, offer.address in owned))

    def _card(self, offer: Offer, owned: bool) -> QFrame:
        sizes = f"{format_bytes(offer.download_bytes)} to download, about {format_bytes(offer.needs_bytes)} in memory"
        get = Button("Download", lambda: self._controller.pull(offer.address), "download")
        get.setAccessibleName(f"Download {offer.name}")
        return card(
            Icon("cube-outline", size=24),
            offer.name,
            [offer.about, f"{offer.licence}\n{sizes}"],
            Label(*_VERDICTS[offer.fits]),
            Label("In your library", "muted") if owned else get,
        )
