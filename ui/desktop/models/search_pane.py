"""The Search tab, which finds GGUF models on Hugging Face and says of each file whether it runs here and fits."""

from __future__ import annotations  # so that naming a type of `models` does not import onnx

import asyncio

from PySide6.QtWidgets import QFrame, QLineEdit, QVBoxLayout

from engine import models
from engine.base import UserError, describe, in_thread, off_loop
from ui.desktop.controller import Controller
from ui.desktop.models.cards import card, sizes, verdict
from ui.desktop.widgets import PANE_MARGINS, Button, Icon, Label, Page, announce, clear, column, frame, row

_MOST_HITS = 12
_PRIVACY = "Your words go to Hugging Face when you search. To judge a file, only its header is downloaded."


class SearchPane(Page):
    def __init__(self, controller: Controller) -> None:
        self.query = QLineEdit(placeholderText="A model's name, or the address of its page")
        self.query.setAccessibleName("Search Hugging Face")
        self.token = QLineEdit(placeholderText="hf_…", echoMode=QLineEdit.EchoMode.Password)
        self.token.setAccessibleName("Access token")
        self.status, self._list = Label(role="muted", wrap=True), column()
        about = (
            "Gated and private models need a token, which is kept on this computer. To delete it, save an empty field."
        )
        self._token_form = frame(
            column(row(self.token, Button("Save", self._on_token_given)), Label(about, "small", wrap=True))
        )
        search = column(
            row(self.query, Button("Search", self._on_search, "magnify", "primary")),
            row(Label(_PRIVACY, "small", wrap=True), Button("Access token…", self._on_token_clicked, role="flat")),
            self._token_form,
            margins=14,
        )
        super().__init__(column(frame(search, "card"), self.status, self._list, None, spacing=12, margins=PANE_MARGINS))
        self._controller = controller
        self._asking: asyncio.Task[None] | None = None
        self._token_form.hide()
        self.query.returnPressed.connect(self._on_search)
        self.token.returnPressed.connect(self._on_token_given)

    def _on_search(self) -> None:
        self._asking = self._controller.spawn_instead(self._asking, self._search(self.query.text()))

    async def _search(self, text: str) -> None:
        clear(self._list)
        self._say("Searching Hugging Face…")
        try:
            hits = await in_thread(lambda report: models.search_hub(text, _MOST_HITS, report))
        except UserError as error:
            self._say(describe(error))
            return
        self._say("" if hits else "No repository with GGUF files has such a name. Try fewer words.")
        self._show_hits(hits, opened=None)
        if len(hits) == 1:
            await self._open(hits, hits[0])

    def _show_hits(self, hits: list[models.Hit], opened: models.Hit | None) -> QVBoxLayout:
        """List the repositories, and return the place for the files of the one that is opened."""
        clear(self._list)
        files = column(margins=(28, 0, 0, 8))
        for hit in hits:
            self._list.addWidget(self._hit_card(hits, hit, is_open=hit == opened))
            if hit == opened:
                self._list.addWidget(frame(files))
        return files

    def _hit_card(self, hits: list[models.Hit], hit: models.Hit, *, is_open: bool) -> QFrame:
        def show_files() -> None:
            self._asking = self._controller.spawn_instead(self._asking, self._open(hits, hit))

        button = Button("Look again" if is_open else "Show files", show_files)
        button.setAccessibleName(f"Show the files of {hit.address}")
        downloads = None if hit.downloads is None else f"Downloads in the last month: {hit.downloads:,}"
        return card(Icon("folder-outline", "accent" if is_open else "muted", 24), hit.address, [downloads], button)

    async def _open(self, hits: list[models.Hit], hit: models.Hit) -> None:
        controller, place = self._controller, self._show_hits(hits, hit)
        place.addWidget(note := Label("Reading the files' headers…", "muted", wrap=True))
        try:
            device, context = controller.service.device(controller.device), controller.context
            budget = await off_loop(controller.service.budget_bytes, controller.device)
            files = await in_thread(lambda r: models.judge_files(hit.address, device.layout, context, budget, r))
        except UserError as error:
            note.setText(describe(error))
        else:
            note.setText(f"On {device.name}:" if files else "This repository has no GGUF model.")
            for file in files:
                place.addWidget(self._file_card(file))
        announce(self, note.text())

    def _file_card(self, file: models.FileVerdict) -> QFrame:
        icon, title = Icon("cube-outline", size=24), file.quantisation or file.name
        if not file.runs:
            return card(
                icon, title, [file.why_not], Label("Not read" if file.runs is None else "Does not run", "warning")
            )
        get = Button("Download", lambda: self._controller.pull(file.address), "download")
        get.setAccessibleName(f"Download {file.name}")
        facts: list[str | None] = [f"{file.name}\n{sizes(file.bytes, file.needs_bytes)}"]
        return card(icon, title, facts, verdict(file.fits), get, abilities=file.abilities)

    def _on_token_clicked(self) -> None:
        async def show() -> None:
            self.token.setText(await off_loop(models.saved_token) or "")
            self._token_form.show()
            self.token.setFocus()

        self._controller.spawn(show())

    def _on_token_given(self) -> None:
        async def save(token: str) -> None:
            await off_loop(models.save_token, token)
            self._token_form.hide()
            self._say("The token is saved." if token.strip() else "No token is saved now.")

        self._controller.spawn(save(self.token.text()))

    def _say(self, text: str) -> None:
        self.status.setText(text)
        announce(self, text)
