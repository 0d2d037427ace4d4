"""Models to download, and whether each fits the chosen device at the chosen context."""

from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QFrame

from engine.base.errors import UserError
from engine.base.units import format_bytes
from engine.models.catalog import Offer, offers
from engine.models.names import DEFAULT_CONTEXT
from ui.desktop.controller import Controller
from ui.desktop.models.cards import card
from ui.desktop.widgets import PANE_MARGINS, Button, Dropdown, Icon, Label, Page, clear, column, row

_CONTEXTS = [2**power for power in range(8, 18)]
_VERDICTS = {True: ("Fits", "ok"), False: ("Too large", "warning"), None: ("Not known", "muted")}


class CatalogPane(Page):
    def __init__(self, controller: Controller) -> None:
        self._budget, self.context, self._list = Label(role="muted", wrap=True), Dropdown("Context"), column()
        for tokens in _CONTEXTS:
            self.context.addItem(f"{tokens:,} tokens", tokens)
        header = row(self._budget, Label("Context for chat", "caption"), self.context)
        super().__init__(column(header, self._list, None, spacing=12, margins=PANE_MARGINS))
        self._controller = controller
        self.context.activated.connect(lambda: controller.set_context(self.context.currentData()))
        controller.selection_changed.connect(self._refresh)

    def showEvent(self, event: QShowEvent) -> None:
        super().showEvent(event)
        self._refresh()

    def _refresh(self) -> None:
        if not self.isVisible():  # a hidden list must not wake the GPU for its budget
            return
        controller, service = self._controller, self._controller.service
        self.context.setCurrentIndex(self.context.findData(controller.context or DEFAULT_CONTEXT))
        clear(self._list)
        try:
            device, budget = service.device(controller.device), service.budget_bytes(controller.device)
        except UserError as error:
            self._budget.setText(str(error))
            return
        self._budget.setText(f"{device.name} has {format_bytes(budget)} to give." if budget else device.name)
        owned = {model.entry.source for model in service.library.models()}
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
