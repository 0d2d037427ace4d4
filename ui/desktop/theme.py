"""The window's colours, fonts and text size. Light or dark follows the system, unless the user chooses one."""

import functools
from dataclasses import asdict, dataclass
from string import Template

from PySide6.QtCore import QObject, Qt, Signal
from PySide6.QtGui import QColor, QFont, QFontDatabase, QIcon, QPalette
from PySide6.QtWidgets import QApplication

import resources
from engine.base import Theme as Choice
from ui.desktop import icons

_TEXT_FAMILIES = ["Segoe UI Variable Text", "Segoe UI", "Inter"]
_CODE_FAMILIES = ["Cascadia Mono", "Consolas", "Menlo", "DejaVu Sans Mono"]
_SMALLEST_POINTS = 10.5
_TEXT_SCALES = {"small": 0.86, "normal": 1.0, "large": 1.2, "huge": 1.8}
TEXT_PERCENTS = (80, 90, 100, 110, 125, 150, 175, 200)


@dataclass(frozen=True)
class Colours:
    """A colour scheme. Each field can be used by name in resources/style.qss, and as the colour of an icon."""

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
    hit: str  # the background of text that a search found
    code_style: str  # the name of the Pygments style for code blocks


LIGHT = Colours(
    window="#f5f6f9", surface="#ffffff", raised="#ffffff", bubble="#eceff5", code="#f5f6f9",
    border="#e3e6ec", border_strong="#ced3dd", text="#1a1e26", muted="#5f6877",
    accent="#3b5ce8", accent_soft="#e1e7fd", on_accent="#ffffff",
    ok="#14753a", warning="#99540a", warning_soft="#fff7e6",
    danger="#bb2424", danger_soft="#fef4f3", danger_border="#f3c9c5", hit="#ffe9a3", code_style="default",
)  # fmt: skip
DARK = Colours(
    window="#14161b", surface="#1a1d24", raised="#21252e", bubble="#2a2f3a", code="#12141a",
    border="#2b303b", border_strong="#3c4351", text="#e7e9ee", muted="#9aa3b2",
    accent="#7c98ff", accent_soft="#2a3352", on_accent="#0e1220",
    ok="#5fd08a", warning="#f0b45a", warning_soft="#2e281c",
    danger="#ff8f87", danger_soft="#2a1e21", danger_border="#5a3034", hit="#5c4a12", code_style="github-dark",
)  # fmt: skip


class Theme(QObject):
    """Applies the colour scheme and the text size to the whole application, and emits `changed` when it has."""

    changed = Signal()

    def __init__(self, app: QApplication) -> None:
        super().__init__(app)
        self._app = app
        self._choice: Choice = "system"
        self.colours = LIGHT
        app.setStyle("Fusion")
        font = app.font()
        font.setFamilies([*(name for name in _TEXT_FAMILIES if QFontDatabase.hasFamily(name)), font.family()])
        self._font, self._points, self.text_percent = font, max(font.pointSizeF(), _SMALLEST_POINTS), 100
        font.setPointSizeF(self._points)
        app.setFont(font)
        fixed = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont).family()
        self.code_font = QFont(next(filter(QFontDatabase.hasFamily, _CODE_FAMILIES), fixed))
        app.styleHints().colorSchemeChanged.connect(self._on_system_scheme)

    def choose(self, choice: Choice, text_percent: int | None = None) -> None:
        """Apply a colour scheme, and optionally a text size, which is rounded to the nearest of TEXT_PERCENTS."""
        self._choice = choice
        self.text_percent = min(TEXT_PERCENTS, key=lambda known: abs(known - (text_percent or self.text_percent)))
        schemes = {"system": Qt.ColorScheme.Unknown, "light": Qt.ColorScheme.Light, "dark": Qt.ColorScheme.Dark}
        self._app.styleHints().setColorScheme(schemes[choice])  # for the title bar and native dialogs
        self._on_system_scheme(self._app.styleHints().colorScheme())

    def set_text_size(self, percent: int) -> None:
        self.choose(self._choice, percent)

    def widened(self, pixels: int) -> int:
        """Scale a width or a height that has to hold text, for the chosen text size.

        Above 100%, it grows half as fast as the text does, so that the window still fits the screen.
        """
        return pixels * (100 + max(100, self.text_percent)) // 200

    def icon(self, name: str, colour: str = "muted") -> QIcon:
        """Return a Material Design icon. `colour` is the name of a field of Colours."""
        disabled = self.colours.border_strong if colour == "muted" else self.colours.muted
        return icons.icon(name, getattr(self.colours, colour), disabled)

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
        points = self._points * self.text_percent / 100
        self._font.setPointSizeF(points)
        self.code_font.setPointSizeF(points * 0.9)
        self._app.setFont(self._font)
        sizes = {name: f"{points * scale:.1f}pt" for name, scale in _TEXT_SCALES.items()}
        template = Template(resources.read_text("style.qss"))
        self._app.setStyleSheet(template.substitute(asdict(colours), resources=resources.FOLDER.as_posix(), **sizes))
        self.changed.emit()


@functools.cache
def theme() -> Theme:
    """Return the application's one Theme. The first call creates it, so the QApplication must exist by then."""
    app = QApplication.instance()
    assert isinstance(app, QApplication)
    return Theme(app)


def app_icon() -> QIcon:
    return QIcon(str(resources.FOLDER / "icon.svg"))
