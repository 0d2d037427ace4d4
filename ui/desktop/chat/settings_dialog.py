"""The dialog for one chat's settings, and for the presets that save such settings under a name."""

import contextlib
import json
import re
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec.structs import replace
from PySide6.QtWidgets import QCheckBox, QDialog, QGridLayout, QLineEdit, QPlainTextEdit, QWidget

from engine import models
from engine.base import UsageError, UserError, describe, off_loop
from engine.case import Options
from engine.chats import ChatSettings, clean_title
from engine.prompt import OptionError, search_options, validate, with_defaults
from ui.desktop import dialogs
from ui.desktop.chat.state import ChatState
from ui.desktop.theme import theme
from ui.desktop.widgets import Button, Dropdown, Label, MessageLabel, column, field, row, set_tooltip

# The label, the type and the tooltip of each numeric field of ChatSettings.
_NUMBERS: dict[str, tuple[str, type[int] | type[float], str]] = {
    "temperature": (
        "Temperature",
        float,
        "Higher values give more varied replies. 0 always takes the likeliest token.",
    ),
    "top_k": ("Top-k", int, "Choose each token from this many of the likeliest. 0 means no limit."),
    "top_p": ("Top-p", float, "Choose each token from the likeliest ones whose probabilities add up to this."),
    "min_p": ("Min-p", float, "Choose each token from those that are at least this share as likely as the likeliest."),
    "repetition_penalty": ("Repetition penalty", float, "Values above 1 make the model repeat itself less."),
    "presence_penalty": (
        "Presence penalty",
        float,
        "Up to 2: how much less likely a token is once it is in the reply.",
    ),
    "frequency_penalty": ("Frequency penalty", float, "Up to 2: how much less likely a token gets with each use."),
    "seed": ("Seed", int, "With the same seed and settings, a reply can be repeated."),
    "max_tokens": ("Reply limit", int, "End a reply after this many tokens. A token is a word or part of one."),
    "context": ("Context length", int, "How many tokens the model can see at once. A longer one takes more memory."),
}
_WHEN_EMPTY = {
    "seed": "Random",
    "max_tokens": "No limit",
    "min_p": "0",
    "presence_penalty": "0",
    "frequency_penalty": "0",
}
_COLUMNS = 4


class SettingsDialog(QDialog):
    """Edits the open chat's settings. An empty field means the model's own value, which it shows in grey."""

    def __init__(self, state: ChatState, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Chat settings")
        self._state = state
        self._presets: dict[str, ChatSettings | None] = {}
        self.presets, self.problem = Dropdown("Preset"), MessageLabel("danger")
        self.system = self._text_box("System prompt", "How the model should behave in this chat", 4)
        self.stop = self._text_box("Stop strings", "Texts that end a reply, one per line. \\n is a line break.", 2)
        self.schema = self._text_box(
            "JSON schema", 'Makes each reply JSON of this shape, such as {"type": "object"}', 2
        )
        self.is_default = QCheckBox("Start new chats with this preset")
        self.is_default.clicked.connect(self._on_default_clicked)
        self._default: str | None = None
        self.fields = {name: QLineEdit(maxLength=16) for name in _NUMBERS}
        grid = QGridLayout()
        grid.setSpacing(10)
        for index, (name, (label, _, about)) in enumerate(_NUMBERS.items()):
            box = self.fields[name]
            box.setAccessibleName(label)
            box.setPlaceholderText(_WHEN_EMPTY.get(name, ""))
            set_tooltip(box, about)
            grid.addLayout(field(box), *divmod(index, _COLUMNS))
        self._remove = Button("Delete", self._on_remove_clicked)
        self._remove.describe("Delete this preset")
        presets = row(self.presets, Button("Save as…", self._on_save_as_clicked), self._remove)
        presets.setStretch(0, 1)
        self.apply = Button("Apply", self._on_apply_clicked, role="primary")
        self.apply.setDefault(True)
        hint = Label("Empty fields use the value in grey. Changes apply from the next reply.", "small", wrap=True)
        self.setLayout(
            column(
                column(Label("Preset", "caption"), presets, self.is_default, spacing=5), field(self.system), grid,
                row(field(self.stop), field(self.schema), spacing=10), self.problem,
                row(hint, Button("Cancel", self.reject), self.apply),
                spacing=12, margins=18,
            )
        )  # fmt: skip
        self.resize(width := theme().widened(620), self.heightForWidth(width))
        self.presets.activated.connect(self._on_preset_chosen)
        self._show(state.conversation.chat.settings)
        self._begin(self._show_defaults)
        self._begin(self._list_presets)
        for changed in (
            self.system.textChanged,
            self.stop.textChanged,
            self.schema.textChanged,
            *(f.textChanged for f in self.fields.values()),
        ):
            changed.connect(self._on_edited)
        self.system.setFocus()

    def save_preset(self, name: str) -> None:
        """Save the fields as a preset, replacing any preset that already has this name."""

        async def save() -> None:
            if not (title := clean_title(name)):
                raise UsageError("A preset needs a name. Give it one.")
            await off_loop(self._state.history.set_note, "preset", title, self._read().as_preset())
            await self._list_presets(title)

        self._begin(save)

    async def _show_defaults(self) -> None:
        """Show the model's own values in the empty fields."""

        def read() -> tuple[Options, models.Config]:
            model = service.library.find(controller.model or "")
            own = models.defaults_of(model, service.device(controller.device), service.host.worker_pid)
            return with_defaults(Options(context=controller.context), own), models.open_folder(model.path).config

        controller, service = self._state.controller, self._state.controller.service
        with contextlib.suppress(UserError, OSError):  # the error is shown when the model is loaded
            options, config = await off_loop(read)
            own, sampling = search_options(options, config), search_options(replace(options, temperature=1.0), config)
            longest = config.model.context_length
            defaults = {
                "temperature": f"{own['temperature']:g}" if own["do_sample"] else "0",
                "top_k": f"{sampling['top_k']}",
                "top_p": f"{sampling['top_p']:g}",
                "repetition_penalty": f"{options.repetition_penalty or config.search.repetition_penalty:g}",
                "min_p": f"{options.min_p or 0:g}",
                "presence_penalty": f"{options.presence_penalty or 0:g}",
                "context": f"{min(own['max_length'], longest):,} of {longest:,}",
            }
            for name, text in defaults.items():
                self.fields[name].setPlaceholderText(text)

    def _show(self, settings: ChatSettings) -> None:
        self._shown = settings  # it may hold what only `dmlchat chat` can set, such as log-probabilities
        self.schema.setPlainText(
            "" if settings.json_schema is None else json.dumps(settings.json_schema, ensure_ascii=False)
        )
        self.system.setPlainText(settings.system)
        self.stop.setPlainText("\n".join(stop.replace("\\", "\\\\").replace("\n", "\\n") for stop in settings.stop))
        for name, box in self.fields.items():
            box.setText("" if (value := getattr(settings, name)) is None else str(value))

    def _read(self) -> ChatSettings:
        """Return the settings in the fields, or raise a UsageError if one of them is not valid."""
        numbers: dict[str, Any] = {name: _number(name, box.text().strip()) for name, box in self.fields.items()}
        lines = filter(None, self.stop.toPlainText().split("\n"))
        stop = tuple(re.sub(r"\\([n\\])", lambda match: match[1].replace("n", "\n"), line) for line in lines)
        own, schema = self._state.conversation.chat.settings, _schema(self.schema.toPlainText())
        settings = replace(
            self._shown, system=self.system.toPlainText().strip(), stop=stop, json_schema=schema, **numbers
        )
        settings = replace(settings, collections=own.collections, tool_servers=own.tool_servers)
        validate(settings.options())
        return settings

    async def _list_presets(self, chosen: str | None = None) -> None:
        """Read the presets, and select `chosen`, or else the one that equals the chat's settings."""
        history, current = self._state.history, self._state.conversation.chat.settings.as_preset()
        self._default = await off_loop(history.note, "window", "default preset", str)
        self._presets = await off_loop(
            lambda: {name: history.note("preset", name, ChatSettings) for name in history.note_names("preset")}
        )
        self.presets.clear()
        self.presets.setPlaceholderText("Custom")
        self.presets.addItem("The model's defaults", None)
        for name, preset in self._presets.items():
            self.presets.addItem(name, name)
            chosen = chosen or (name if preset == current else None)
        self.presets.setCurrentIndex(
            self.presets.findData(chosen) if chosen else 0 if current == ChatSettings() else -1
        )
        self._show_preset(chosen)

    def _begin(self, work: Callable[[], Awaitable[None]]) -> None:
        """Run `work` after the chat's earlier changes have been saved, and show in the dialog why it failed, if so."""

        async def run() -> None:
            self.problem.hide()
            try:
                await work()
            except OptionError as error:
                self.problem.say(f"{_NUMBERS[error.option][0]} {error.problem}")
            except (UserError, OSError) as error:
                self.problem.say(describe(error))

        task = self._state.in_order(run)
        self.finished.connect(lambda: task.cancel())  # the task must not touch a dialog that has been deleted

    def _text_box(self, name: str, placeholder: str, lines: int) -> QPlainTextEdit:
        box = QPlainTextEdit(placeholderText=placeholder, tabChangesFocus=True)
        box.setAccessibleName(name)
        box.setFixedHeight(lines * self.fontMetrics().lineSpacing() + 24)
        return box

    def _on_preset_chosen(self) -> None:
        index, name = self.presets.currentIndex(), self.presets.currentData()
        self._show(self._presets.get(name) or ChatSettings())
        self.presets.setCurrentIndex(index)
        self._show_preset(name)

    def _on_edited(self) -> None:
        self.presets.setCurrentIndex(-1)
        self._show_preset(None)

    def _show_preset(self, name: str | None) -> None:
        for control in self._remove, self.is_default:
            control.setEnabled(name is not None)
        self.is_default.setChecked(name is not None and name == self._default)

    def _on_default_clicked(self) -> None:
        self._default = name = self.presets.currentData() if self.is_default.isChecked() else None
        self._begin(lambda: off_loop(self._state.history.set_note, "window", "default preset", name))

    def _on_save_as_clicked(self) -> None:
        dialogs.ask_text(
            self, "Save as a preset", "Name (a preset with the same name is replaced)", "", self.save_preset
        )

    def _on_remove_clicked(self) -> None:
        async def remove() -> None:
            await off_loop(self._state.history.set_note, "preset", name, None)
            await self._list_presets()

        name = self.presets.currentData()
        self._begin(remove)

    def _on_apply_clicked(self) -> None:
        async def apply() -> None:
            await self._state.configure_now(self._read())
            self.accept()

        self._begin(apply)


def _schema(text: str) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(text, type=dict[str, Any]) if text.strip() else None
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise UsageError(f"The JSON schema is not a JSON object ({error}). Correct it, or leave it empty.") from error


def _number(name: str, text: str) -> float | None:
    """Parse the text of a numeric field, or return None if it is empty.

    In a field for whole numbers, a comma separates thousands. In any other field it is a decimal mark.
    """
    label, kind, _ = _NUMBERS[name]
    try:
        return kind(re.sub(r"[, ](?=\d{3})", "", text) if kind is int else text.replace(",", ".")) if text else None
    except ValueError as error:
        wanted = "a whole number" if kind is int else "a number"
        raise UsageError(f"{label} must be {wanted}, not “{text}”. Change it, or leave it empty.") from error
