"""The menu under a reply, and the sheet of all that the reply recorded."""

from functools import partial
from typing import TYPE_CHECKING

from PySide6.QtWidgets import QMenu, QWidget

from engine.chats import turn_text
from engine.chats.records import Turn
from ui.desktop import dialogs
from ui.desktop.chat.state import ChatState
from ui.desktop.widgets import add_action

if TYPE_CHECKING:
    from ui.desktop.chat.turn_view import TurnView


def fill(state: ChatState, view: "TurnView", menu: QMenu) -> None:
    """Each choice changes one thing from the reply's own run, for this once, and shows both side by side."""
    controller, turn = state.controller, view.turn
    service, request = controller.service, turn.request
    adapters = controller.adapters if request.model == controller.model else service.adapters.names()
    used_device = turn.outcome.device.id if turn.outcome and turn.outcome.device else None
    choices: dict[str, list[tuple[str, str, str, str | None]]] = {
        "model": [(m.name, m.name, request.device, None) for m in service.library.models() if m.name != request.model],
        "adapter": [
            (name or "None", request.model, request.device, name)
            for name in (None, *adapters)
            if name != request.adapter
        ],
        "GPU": [
            (f"{device.name} ({device.id})", request.model, device.key, request.adapter)
            for device in service.devices.usable()
            if device.id != used_device
        ],
    }
    for kind, others in choices.items():
        submenu = menu.addMenu(f"Regenerate with another {kind}")
        submenu.setEnabled(bool(others) and state.can_ask)
        for label, model, device, adapter in others:
            add_action(submenu, label, partial(state.regenerate_with, turn, model, device, adapter))
    add_action(menu, "Continue", partial(state.extend, turn), enabled=state.can_ask and bool(turn.reply))
    menu.addSeparator()
    add_action(menu, "Details…", partial(_show_details, view.window(), turn))
    add_action(menu, "Open in the lab", lambda: controller.lab_requested.emit(state.run_of(turn)))


def _show_details(parent: QWidget, turn: Turn) -> None:
    dialogs.show_facts(parent, "About this reply", turn_text.turn_details(turn))
