"""The main window, which lays out the rail, the toolbar, the current view and the side panel."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QCloseEvent, QDragEnterEvent, QDropEvent, QResizeEvent, QShowEvent
from PySide6.QtWidgets import QMainWindow, QStackedWidget, QWidget

from engine.base import off_loop
from engine.diagnostics import Run
from engine.events import Event, Logged
from engine.inference import TAIL_LINES
from engine.models import CONFIG_NAME, is_adapter, is_gguf
from ui.desktop import dialogs
from ui.desktop.banners import Banners, Notice, Suggestion
from ui.desktop.bugs import BugCard
from ui.desktop.chat.view import ChatView
from ui.desktop.controller import Controller
from ui.desktop.fitting import restore_place, saved_place
from ui.desktop.keyboard import Shortcuts, move_focus
from ui.desktop.preferences import Preferences
from ui.desktop.rail import Rail, RailButton
from ui.desktop.seeing_model import SeeingModelOffer
from ui.desktop.server.control import ServerControl
from ui.desktop.server.tray import Tray, has_tray
from ui.desktop.side_panel import SidePanel
from ui.desktop.slow_imports import import_tools
from ui.desktop.stronger_model import StrongerModelOffer
from ui.desktop.theme import app_icon, theme
from ui.desktop.toolbar import Toolbar
from ui.desktop.widgets import Scrolling, column, files_in, frame, row

if TYPE_CHECKING:
    from ui.desktop.diagnostics.view import DiagnosticsView
    from ui.desktop.lab.view import LabView
    from ui.desktop.models.view import ModelsView
    from ui.desktop.server.view import ServerView

View = TypeVar("View", bound=QWidget)
USUAL_SIZE = QSize(1360, 840)
_ROOM_FOR_BOTH_PANELS = 1200  # the width in pixels from which the list of chats and the side panel both show
_SMALLEST_SIZE = QSize(640, 400)
_ROOM_FOR_ONE_PANEL = 760  # below this width, a panel shows only when it is asked for
_ROOM_FOR_CAPTIONS = 900, 560  # a smaller window has no captions on the rail and the toolbar
_MODEL_SUFFIXES = (".onnx", ".safetensors")
_TOGETHER_S = 1.0  # problems that arrive within this time share one banner


class Window(QMainWindow):
    """Creates the Controller and the views, and passes requests between them, such as opening a run in the Lab."""

    def __init__(self) -> None:
        theme()  # sets the application's font, which must happen before the first widget is made
        super().__init__()
        self.closed = asyncio.Event()
        self.controller = controller = Controller()
        self.server_control = ServerControl(controller)
        self.tray: Tray | None = None  # shows while the window is closed, and the app goes on for its server
        self.setWindowTitle("DML Chat")
        self.setAcceptDrops(True)
        self.setWindowIcon(app_icon())
        self.toolbar = Toolbar(controller, self.toggle_side_panel)
        self.notice, self.side, self.chat = Notice(), SidePanel(controller), ChatView(controller)
        self.bug_card, self.suggestion = BugCard(self._on_bug_report_clicked), Suggestion()
        self.banners = Banners(self.notice, self.bug_card, self.suggestion)
        self.buttons = {
            "chat": RailButton("Chat", "message-text-outline"),
            "models": RailButton("Models", "cube-outline"),
            "diagnostics": RailButton("Diagnostics", "stethoscope"),
            "lab": RailButton("Lab", "flask-outline"),
            "server": RailButton("Server", "server-network"),
        }
        for name, button in self.buttons.items():
            button.clicked.connect(partial(self._on_rail_clicked, name))
        self._views = QStackedWidget()
        self._views.addWidget(self.chat)
        self._names: dict[QWidget, str] = {self.chat: "chat"}
        self._early_log: deque[Logged] = deque(maxlen=TAIL_LINES)  # the worker's log, until Diagnostics is built
        self._asked_for: QWidget | None = None  # the panel to show while the window has no room for both
        self._problem_at_s = 0.0
        self._chosen = controller.model, controller.adapter
        self._rail = Rail(list(self.buttons.values()), self.show_preferences)
        middle = column(self.toolbar, self._views, spacing=0)
        middle.setStretchFactor(self._views, 1)
        self.setCentralWidget(frame(row(self._rail, middle, self.side, spacing=0)))
        self.setMinimumSize(_SMALLEST_SIZE)
        self.banners.float_over(self.chat.page_area)
        settings = controller.service.settings.values
        # The style sheet is applied only now, because Qt restyles a widget each time it is moved into a layout.
        theme().choose(settings.theme, settings.text_percent)
        restore_place(self, settings.window_geometry, USUAL_SIZE)

        self.shortcuts = Shortcuts(self, self.chat, controller, list(self.buttons.values()))
        controller.problem.connect(self._on_problem)
        controller.suggested.connect(lambda text, switch: self.suggestion.offer(text, "Use it", switch))
        controller.selection_changed.connect(self._on_selection_changed)
        controller.bugs.caught.connect(self.bug_card.show_bug, Qt.ConnectionType.QueuedConnection)
        controller.happened.connect(self._keep_log)
        controller.transfer_started.connect(self.notice.hide)
        controller.report_requested.connect(self._on_report_requested)
        controller.lab_requested.connect(self._on_lab_requested)
        controller.probe_requested.connect(self._on_probe_requested)
        controller.comparison_requested.connect(self._on_comparison_requested)
        theme().changed.connect(self._fit_panels)
        self.chat.state.reply_started.connect(self.notice.hide)
        self._stronger_model = StrongerModelOffer(controller, self.suggestion)
        self.chat.state.reply_ended.connect(self._stronger_model.on_reply_ended)
        self._seeing_model = SeeingModelOffer(self.chat.state, self.suggestion)
        self.chat.state.opened.connect(self.side.forget_reply)
        self.chat.fold_requested.connect(self.toggle_history)
        self.chat.welcome.models_requested.connect(self._on_models_requested)
        controller.start()
        self.chat.state.start()
        self.server_control.start()
        self._fit_panels()
        self.show_view(self.chat)

    # The other views are imported and built on first use, so that the window is ready for typing sooner.

    @cached_property
    def models(self) -> "ModelsView":
        from ui.desktop.models.view import ModelsView

        return self._add_view("models", ModelsView(self.controller))

    @cached_property
    def diagnostics(self) -> "DiagnosticsView":
        from ui.desktop.diagnostics.view import DiagnosticsView

        view = self._add_view("diagnostics", DiagnosticsView(self.controller))
        self.controller.happened.disconnect(self._keep_log)
        while self._early_log:
            self.controller.happened.emit(self._early_log.popleft())
        return view

    @cached_property
    def lab(self) -> "LabView":
        from ui.desktop.lab.view import LabView

        return self._add_view("lab", LabView(self.controller))

    @cached_property
    def server(self) -> "ServerView":
        from ui.desktop.server.view import ServerView

        return self._add_view("server", ServerView(self.server_control))

    def show_view(self, view: QWidget) -> None:
        self.buttons[self._names[view]].setChecked(True)
        if view is self.chat:
            self._views.setCurrentWidget(view)
            self.banners.float_over(self.chat.page_area)
        else:  # their tabs and fields are at the top, and their progress is in the last line
            self._views.setCurrentIndex(list(self._names).index(view))
            self.banners.float_over(self._views, above_bottom=lambda: self.fontMetrics().height() + 16)
        view.setFocus()

    def show_preferences(self) -> None:
        dialogs.show(Preferences(self.controller, self.shortcuts.show_list, self))

    def search_chats(self) -> None:
        if self.chat.history.isHidden():
            self.toggle_history()
        self.chat.history.search.setFocus()
        self.chat.history.search.selectAll()

    def toggle_history(self) -> None:
        show = self.chat.history.isHidden()
        self._asked_for = self.chat.history if show else None
        self.controller.remember(show_history=show)
        self._fit_panels()

    def toggle_side_panel(self) -> None:
        if self._is_narrow:
            self._asked_for = self.side if self.side.isHidden() else None
        else:
            self.controller.remember(show_side_panel=self.side.isHidden())
        self._fit_panels()

    def escape(self) -> None:
        """Handle Esc. If the chat has nothing to stop or cancel, it dismisses the banners."""
        if not self.chat.escape():
            self.banners.dismiss()

    def focusNextPrevChild(self, next: bool) -> bool:
        move_focus(self, 1 if next else -1)
        return True

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._fit_panels()

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        if files_in(event.mimeData()):
            event.acceptProposedAction()

    def dropEvent(self, event: QDropEvent) -> None:
        """Hand a dropped file to the view that is showing, if it has a use for it, or else add it to the library."""
        paths = files_in(event.mimeData())
        path, shown = paths[0], list(self._names.values())[self._views.currentIndex()]
        if is_gguf(path):
            self.controller.add(path)
        elif shown == "diagnostics" and path.is_file():
            self.diagnostics.setCurrentWidget(self.diagnostics.explain)
            self.diagnostics.explain.open(path)
        elif shown == "lab" and path.is_file():
            self.lab.open(path)
        elif shown == "chat" and path.is_dir():
            self.controller.spawn(self._take_folders(paths))
        elif shown == "chat" and not _is_for_the_library(path):
            self.chat.composer.take(paths)
        else:
            self.controller.add(path)

    def closeEvent(self, event: QCloseEvent) -> None:
        settings = self.controller.service.settings
        settings.change(window_geometry=saved_place(self))  # the controller saves it
        if settings.values.server_stays_in_tray and self.server_control.url and has_tray():
            self.tray = self.tray or Tray(self, self.server_control, self.closed.set)
            self.tray.show()
        else:
            self.closed.set()
        super().closeEvent(event)

    def showEvent(self, event: QShowEvent) -> None:
        super().showEvent(event)
        if self.tray:
            self.tray.hide()

    @property
    def _is_narrow(self) -> bool:
        return self.width() < theme().widened(_ROOM_FOR_BOTH_PANELS)

    async def _take_folders(self, paths: list[Path]) -> None:
        if await off_loop(_holds_a_model, paths[0]):
            self.controller.add(paths[0])
        else:
            self.chat.composer.take(paths)

    def _fit_panels(self) -> None:
        """Show or hide the list of chats and the side panel. A narrow window has room for only one of them."""
        settings = self.controller.service.settings.values
        side = self._asked_for is self.side if self._is_narrow else settings.show_side_panel
        has_room = self.width() >= theme().widened(_ROOM_FOR_ONE_PANEL) or self._asked_for is self.chat.history
        history = settings.show_history and has_room and not (self._is_narrow and side)
        width, height = map(theme().widened, _ROOM_FOR_CAPTIONS)
        is_compact = self.width() < width or self.height() < height
        self._rail.set_compact(is_compact)
        self.toolbar.set_compact(is_compact)
        self.side.setVisible(side)
        self.chat.history.setVisible(history)
        self.chat.header.new_chat.setVisible(not history)

    def _add_view(self, name: str, view: View) -> View:
        self._names[view] = name
        self._views.addWidget(Scrolling(view))
        self.controller.selection_changed.emit()  # the new view missed these signals at start-up
        self.controller.adapters_changed.emit()
        return view

    def _keep_log(self, event: Event) -> None:
        if isinstance(event, Logged):
            self._early_log.append(event)

    def _on_rail_clicked(self, name: str) -> None:
        if name == "lab":
            self._show_lab(lambda _: None)
        else:
            self.show_view(getattr(self, name))

    def _show_lab(self, then: Callable[["LabView"], object]) -> None:
        """Show the Lab once its tools are imported, unless the user has chosen another view meanwhile."""

        async def show() -> None:
            await import_tools()
            then(self.lab)
            if self.buttons["lab"].isChecked():
                self.show_view(self.lab)

        self.buttons["lab"].setChecked(True)
        self.controller.spawn(show())

    def _on_problem(self, text: str) -> None:
        """Show a problem in the banner. If another was shown a moment ago, as at start-up, keep that one too."""
        is_together = not self.notice.isHidden() and time.monotonic() - self._problem_at_s < _TOGETHER_S
        earlier = self.notice.label.text() if is_together else ""
        self._problem_at_s = time.monotonic()
        self.notice.show_text(earlier if text in earlier else f"{earlier}\n{text}".lstrip())

    def _on_selection_changed(self) -> None:
        """Withdraw a suggestion once the user has chosen a model or an adapter in another way."""
        before, self._chosen = self._chosen, (self.controller.model, self.controller.adapter)
        if before != self._chosen:
            self.suggestion.hide()

    def _on_models_requested(self) -> None:
        self.models.tabs.setCurrentWidget(self.models.catalog)
        self.show_view(self.models)

    def _on_lab_requested(self, run: Run) -> None:
        self._show_lab(lambda lab: lab.open_run(run))

    def _on_probe_requested(self, path: str) -> None:
        self._show_lab(lambda lab: lab.show_probe(path))

    def _on_comparison_requested(self) -> None:
        self._show_lab(lambda lab: lab.start_comparison())

    def _on_bug_report_clicked(self) -> None:
        self.bug_card.hide()
        self._on_report_requested(None)

    def _on_report_requested(self, run: Run | None) -> None:
        async def open_dialog() -> None:
            await self.chat.state.finish_turn()  # a reply under way is stopped, and becomes the run to report
            await import_tools()
            from ui.desktop.diagnostics.report_dialog import ReportDialog  # which needs those tools

            chosen = run or await off_loop(self.controller.service.run_to_report)
            dialogs.show(ReportDialog(self.controller, chosen, self))

        self.controller.spawn(open_dialog())


def _is_for_the_library(path: Path) -> bool:
    """Return whether a path that was dropped on the chat is a model or a LoRA adapter, and not a file to attach."""
    is_part_of_an_adapter = path.name.startswith("adapter_") or path.suffix == ".onnx_adapter"
    is_part_of_a_model = path.suffix in _MODEL_SUFFIXES or path.name == CONFIG_NAME
    return is_part_of_a_model or (is_part_of_an_adapter and is_adapter(path))


def _holds_a_model(folder: Path) -> bool:
    """Return whether a dropped folder is a model, an adapter, or a download that has a model for each device."""
    patterns = (
        *(f"*{suffix}" for suffix in (*_MODEL_SUFFIXES, ".gguf")),
        *("*/" * depth + CONFIG_NAME for depth in range(4)),
    )
    return is_adapter(folder) or any(any(folder.glob(pattern)) for pattern in patterns)
