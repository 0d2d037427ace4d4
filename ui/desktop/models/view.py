"""The Models view: its four tabs, and below them the progress of a download or a conversion."""

from PySide6.QtWidgets import QTabWidget, QWidget

from ui.desktop.activity import ActivityBar
from ui.desktop.controller import Controller
from ui.desktop.models.adapters_pane import AdaptersPane
from ui.desktop.models.catalog_pane import CatalogPane
from ui.desktop.models.library_pane import LibraryPane
from ui.desktop.models.search_pane import SearchPane
from ui.desktop.widgets import centred, column


class ModelsView(QWidget):
    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self.library, self.catalog = LibraryPane(controller), CatalogPane(controller)
        self.search, self.adapters = SearchPane(controller), AdaptersPane(controller)
        self.tabs, activity = QTabWidget(), ActivityBar(controller.cancel_transfer)
        titles = {
            self.library: "Library",
            self.catalog: "Catalog",
            self.search: "Search",
            self.adapters: "LoRA adapters",
        }
        for pane, title in titles.items():
            self.tabs.addTab(pane, title)
        layout = column(self.tabs, centred(column(activity, margins=(20, 4, 20, 12))), spacing=0)
        layout.setStretch(0, 1)
        self.setLayout(layout)
        controller.transfer_changed.connect(activity.show_progress)
