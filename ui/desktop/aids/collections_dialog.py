"""The dialog that lists the collections, with how far each is indexed and which of its files could not be read."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtWidgets import QWidget

from engine.base import Progress
from engine.chats import SUGGESTED_EMBEDDER, Collection, Summary
from ui.desktop import dialogs
from ui.desktop.aids.indexing import Indexing
from ui.desktop.aids.list_dialog import ListDialog
from ui.desktop.widgets import Bar, Button, Icon, Label, ShortenedLabel, column, frame, row

_ABOUT = (
    "A collection is a folder of documents that stays indexed. Turn one on under Tools, and each message is looked up "
    "in it. The files are only read, and nothing leaves this computer."
)
_BY_WORDS = "Passages are found only by their words. A small embedding model (90 MB) finds them by their meaning too."


class CollectionsDialog(ListDialog):
    def __init__(self, indexing: Indexing, on_added: Callable[[Collection], object], parent: QWidget) -> None:
        add = Button("Add a folder…", lambda: dialogs.choose_folder(self, "Choose a folder", self.add), role="primary")
        super().__init__(indexing.controller, parent, "Collections", _ABOUT, add)
        self._indexing, self._on_added = indexing, on_added
        self._states: dict[str, tuple[Label, Bar]] = {}
        self._download: Bar | None = None
        indexing.changed.connect(self._refresh)
        indexing.progressed.connect(self._show_progress)
        self.controller.adapters_changed.connect(self._refresh)  # which follows each reading of the library
        self.controller.transfer_changed.connect(self._show_download)
        self.controller.problem.connect(self.message.say)
        self._refresh()
        indexing.update_all()

    def add(self, folder: Path) -> None:
        async def work() -> None:
            self.message.say("")
            self._on_added(await self._indexing.add(folder))

        self.begin(work)

    def _refresh(self) -> None:
        self._states, self._download = {}, None
        cards = [self._card(each) for each in self._indexing.collections]
        if cards and not any(model.entry.is_encoder for model in self.controller.library_models):
            get = Button("Get it", partial(self.controller.pull, SUGGESTED_EMBEDDER), "download")
            self._download = Bar("Download")
            cards.append(frame(column(row(Label(_BY_WORDS, wrap=True), get), self._download, margins=12), "chip"))
            self._download.hide()
        self.show_cards(cards)
        self._show_progress()

    def _card(self, collection: Collection) -> QWidget:
        name, folder, state = ShortenedLabel("strong"), ShortenedLabel("small"), Label(wrap=True)
        name.setText(collection.name)
        folder.setText(collection.folder)
        self._states[collection.name] = state, (bar := Bar(f"Indexing {collection.name}"))
        remove = Button("Remove", lambda: self.begin(partial(self._indexing.remove, collection)), role="flat")
        remove.describe(f"Remove {collection.name}. Its folder stays as it is.")
        heading = row(Icon("folder-search-outline"), name, remove)
        if (summary := self._indexing.summaries.get(collection.name)) and summary.unread:
            heading.insertWidget(2, Button("Unread files", partial(self._show_unread, summary), role="flat"))
        return frame(column(heading, folder, state, bar, spacing=4, margins=12), "card")

    def _show_progress(self) -> None:
        indexing = self._indexing
        for name, (label, bar) in self._states.items():
            summary, progress = indexing.summaries.get(name), indexing.progress.get(name)
            bar.setVisible(progress is not None)
            if progress:
                label.setText(f"{progress.label}: {progress.done:,} of {progress.total:,}")
                bar.set_share(progress.done, progress.total)
            else:
                label.setText(f"{summary.in_words()}. {indexing.problems.get(name, '')}" if summary else "Looking…")

    def _show_download(self, progress: Progress | None) -> None:
        if self._download:
            self._download.setVisible(progress is not None)
            self._download.set_share(*((progress.done, progress.total) if progress else (0, 1)))

    def _show_unread(self, summary: Summary) -> None:
        text = "\n\n".join(f"{file.path}\n{file.reason}" for file in summary.unread)
        dialogs.show_text(self, f"Files of {summary.name} that could not be read", text)
