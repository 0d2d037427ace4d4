"""The choices that the window remembers."""

import contextlib
import time
from pathlib import Path
from typing import Literal

import msgspec

from engine.base.errors import UserError
from engine.base.files import TooNewError, read_json, write_json

SETTINGS_VERSION = 1
Theme = Literal["system", "light", "dark"]


class Settings(msgspec.Struct):
    version: int = SETTINGS_VERSION
    model: str | None = None
    device: str = "auto"  # "auto" or a Device.key, which unlike a LUID outlasts a reboot
    theme: Theme = "system"
    capture: bool = False
    adapter: str | None = None
    context: int | None = None
    library: str | None = None  # the models' folder, once it has been moved
    runtime: str | None = None  # a release that is installed side by side, instead of the app's own
    text_percent: int = 100
    idle_minutes: int = 30  # after which the window unloads the model; 0 is never
    show_history: bool = True
    show_side_panel: bool = True  # in a window that is wide enough for it


class SettingsFile:
    """Loads `values`. A file that cannot be read is never overwritten, and `problem` says what happened to it."""

    def __init__(self, path: Path) -> None:
        self._path: Path | None = path
        self._home = path.parent
        self.values = Settings()
        self.problem: str | None = None
        try:
            self.values = read_json(path, Settings, version=SETTINGS_VERSION)
        except FileNotFoundError:
            pass
        except TooNewError as error:
            self._path, self.problem = None, f"{error} Until then, your choices are not remembered."
        except UserError:
            aside = path.replace(path.with_suffix(f".damaged-{time.strftime('%Y%m%d-%H%M%S')}.json"))
            self.problem = f"The settings file was damaged, so the defaults are in use. It was kept as {aside}."

    @property
    def library_folder(self) -> Path:
        return Path(self.values.library) if self.values.library else self._home / "models"

    @property
    def is_writable(self) -> bool:
        return self._path is not None

    def update(self, **changes: object) -> None:
        """The file is read again first: a command may have changed another setting since."""
        if self._path:
            with contextlib.suppress(UserError, FileNotFoundError):
                self.values = read_json(self._path, Settings, version=SETTINGS_VERSION)
        self.values = msgspec.structs.replace(self.values, **changes)
        if self._path:
            write_json(self._path, self.values)
