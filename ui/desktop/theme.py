"""Light and dark colours, chosen by the system unless the user says otherwise."""

import functools
from dataclasses import asdict, dataclass
from string import Template

import qtawesome
from PySide6.QtCore import QObject, Qt, Signal
from PySide6.QtGui import QColor, QFont, QFontDatabase, QIcon, QPalette
from PySide6.QtWidgets import QApplication

import resources
from engine.settings import Theme as Choice

_TEXT_FAMILIES = ["Segoe UI Variable Text", "Segoe UI", "Inter"]
_CODE_FAMILIES = ["Cascadia Mono", "Consolas", "Menlo", "DejaVu Sans Mono"]
_SMALLEST_POINTS = 10.5


@dataclass(frozen=True)
class Colours:
    window: str
    surface: str
    raised: str
    bubble: str
    code: str
    border: str
    border_strong: str
    text: str
    muted: str
    accent: str
    accent_soft: str
    on_accent: str
    ok: str
    warning: str
    warning_soft: str
    danger: str
    danger_soft: str
    danger_border: str
    code_style: str  # a Pygments style


LIGHT = Colours(
    window="#f5f6f9", surface="#ffffff", raised="#ffffff", bubble="#eceff5", code="#f5f6f9",
    border="#e3e6ec", border_strong="#ced3dd", text="#1a1e26", muted="#5f6877",
    accent="#3b5ce8", accent_soft="#e1e7fd", on_accent="#ffffff",
    ok="#14753a", warning="#99540a", warning_soft="#fff7e6",
    danger="#bb2424", danger_soft="#fef4f3", danger_border="#f3c9c5", code_style="default",
)  # fmt: skip
DARK = Colours(
    window="#14161b", surface="#1a1d24", raised="#21252e", bubble="#2a2f3a", code="#12141a",
    border="#2b303b", border_strong="#3c4351", text="#e7e9ee", muted="#9aa3b2",
    accent="#7c98ff", accent_soft="#2a3352", on_accent="#0e1220",
    ok="#5fd08a", warning="#f0b45a", warning_soft="#2e281c",
    danger="#ff8f87", danger_soft="#2a1e21", danger_border="#5a3034", code_style="github-dark",
)  # fmt: skip


class Theme(QObject):
    changed = Signal()

    def __init__(self, app: QApplication) -> None:
        super().__init__(app)
        self._app = app
        self._choice: Choice = "system"
        self.colours = LIGHT
        app.setStyle("Fusion")
        font = app.font()
        font.setFamilies([*(name for name in _TEXT_FAMILIES if QFontDatabase.hasFamily(name)), font.family()])
        font.setPointSizeF(max(font.pointSizeF(), _SMALLEST_POINTS))
        app.setFont(font)
        fixed = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont).family()
        self.code_font = QFont(next(filter(QFontDatabase.hasFamily, _CODE_FAMILIES), fixed))
        self.code_font.setPointSizeF(font.pointSizeF() * 0.9)
        app.styleHints().colorSchemeChanged.connect(self._on_system_scheme)

    def choose(self, choice: Choice) -> None:
        self._choice = choice
        schemes = {"system": Qt.ColorScheme.Unknown, "light": Qt.ColorScheme.Light, "dark": Qt.ColorScheme.Dark}
        self._app.styleHints().setColorScheme(schemes[choice])  # for the title bar and native dialogs
        self._on_system_scheme(self._app.styleHints().colorScheme())

    def icon(self, name: str, colour: str = "muted") -> QIcon:
        icon: QIcon = qtawesome.icon(
            f"mdi6.{name}", color=getattr(self.colours, colour), color_disabled=self.colours.muted
        )
        return icon

    def _on_system_scheme(self, scheme: Qt.ColorScheme) -> None:
        dark = scheme == Qt.ColorScheme.Dark if self._choice == "system" else self._choice == "dark"
        self.colours = colours = DARK if dark else LIGHT
        palette, role = QPalette(QColor(colours.raised), QColor(colours.surface)), QPalette.ColorRole
        for roles, colour in (
            ((role.WindowText, role.Text, role.ButtonText, role.ToolTipText), colours.text),
            ((role.Base, role.ToolTipBase), colours.raised),
            ((role.Highlight, role.Link, role.Accent), colours.accent),
            ((role.HighlightedText,), colours.on_accent),
            ((role.PlaceholderText,), colours.muted),
        ):
            for each in roles:
                palette.setColor(each, QColor(colour))
                palette.setColor(QPalette.ColorGroup.Disabled, each, QColor(colours.muted))
        self._app.setPalette(palette)
        points = self._app.font().pointSizeF()
        sizes = {name: f"{points * scale:.1f}pt" for name, scale in (("small", 0.86), ("large", 1.2), ("huge", 1.8))}
        template = Template(resources.read_text("style.qss"))
        self._app.setStyleSheet(template.substitute(asdict(colours), resources=resources.FOLDER.as_posix(), **sizes))
        self.changed.emit()


@functools.cache
def theme() -> Theme:
    app = QApplication.instance()
    assert isinstance(app, QApplication)
    return Theme(app)


def app_icon() -> QIcon:
    return QIcon(str(resources.FOLDER / "icon.svg"))
