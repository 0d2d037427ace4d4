"""The "⋯" menu under a reply, and the dialog with the reply's details."""

from functools import partial

from PySide6.QtWidgets import QMenu, QWidget

from engine.chats import Turn, turn_details
from ui.desktop import dialogs
from ui.desktop.chat.message_editor import MessageEditor
from ui.desktop.chat.state import ChatState
from ui.desktop.widgets import add_action


def fill(state: ChatState, turn: Turn, parent: QWidget, menu: QMenu) -> None:
    """Add the entries for one turn to its menu.

    Each "Regenerate with" entry changes the model, the LoRA adapter or the GPU for one reply only, and shows the new
    reply beside the old one. Another model runs without an adapter.
    """
    controller = state.controller
    service, request = controller.service, turn.request
    adapters = controller.adapters if request.model == controller.model else controller.stored_adapters
    used_device = turn.outcome.device.id if turn.outcome and turn.outcome.device else None
    choices: dict[str, list[tuple[str, str, str, str | None]]] = {
        "model": [(m.name, m.name, request.device, None) for m in controller.models if m.name != request.model],
        "adapter": [
            (name or "No adapter", request.model, request.device, name)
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
    editor, is_free = MessageEditor(state, turn, parent.window()), not state.is_writing_here
    add_action(menu, "Edit the reply…", editor.ask_for_reply, enabled=is_free)
    add_action(menu, "Fork the chat from here", editor.fork, enabled=not state.conversation.is_temporary)
    add_action(
        menu, "Delete the reply…", editor.ask_to_delete_reply, enabled=is_free and bool(turn.reply or turn.rounds)
    )
    add_action(menu, "Delete the message and its reply…", editor.ask_to_delete_turn, enabled=is_free)
    menu.addSeparator()
    add_action(menu, "Details…", partial(_show_details, parent.window(), turn))
    add_action(menu, "Open in the lab", lambda: controller.lab_requested.emit(state.run_of(turn)))


def _show_details(parent: QWidget, turn: Turn) -> None:
    dialogs.show_facts(parent, "About this reply", turn_details(turn))
