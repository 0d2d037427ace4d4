"""The choices that the app remembers from one start to the next."""

import contextlib
import threading
import time
from pathlib import Path
from typing import Literal

import msgspec

from engine.base.errors import TooNewError, UserError
from engine.base.files import lock_for, remove_leftovers
from engine.base.formats import Document, JsonFormat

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
    marked_library: str | None = None  # `library`, if a marker file was put in it: see engine.models.place
    library_leftovers: list[str] = []  # what a move of the library has left to delete: see engine.models.moving
    runtime: str | None = None  # a release that is installed side by side, instead of the app's own
    backend: Literal["auto", "direct", "genai"] = "auto"
    guess_ahead: bool = False
    quick_prefill: bool = False
    text_percent: int = 100
    idle_minutes: int = 30  # the window unloads a model that was unused for this long; 0 means never
    model_writes_titles: bool = True
    show_history: bool = True
    show_side_panel: bool = True  # in a window that is wide enough for it
    window_geometry: str | None = None  # the window's size, place and state: Qt's saveGeometry, in Base64
    # The window's server. Its API key is in a file of its own.
    server_is_on: bool = False
    server_port: int | None = None  # None is the default port
    server_is_shared: bool = False  # with other computers
    server_origins: list[str] = []  # of the web pages and apps that may use it
    server_host_names: list[str] = []  # further names that it answers to
    server_stays_in_tray: bool = False
    server_keeps_prompts: bool = False


_FORMAT = JsonFormat(Settings, SETTINGS_VERSION)


class SettingsFile:
    """The settings, and the file that keeps them, which other processes may change too.

    A damaged file is set aside and a newer release's is left alone. `problem` then says so, in words for the user.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unsaved: dict[str, object] = {}
        self._values_lock, self._file_lock = threading.Lock(), threading.Lock()
        self.values = Settings()
        self.is_writable = True
        self.problem: str | None = None
        self.default_library_folder = path.parent / "models"
        self._stamp: object = None  # of the file, as it was last read
        self._read()

    @property
    def library_folder(self) -> Path:
        return Path(self.values.library) if self.values.library else self.default_library_folder

    def refresh(self, *, always: bool = False) -> None:
        """Take over what another process has saved. If nothing has changed, this costs one look at the file."""
        if always or self._stamp_now() != self._stamp:
            with self._file_lock, contextlib.suppress(OSError):
                self._read()

    def update(self, **changes: object) -> None:
        """Change settings and save them. This waits for the disk."""
        self.change(**changes)
        self.save()

    def change(self, **changes: object) -> None:
        """Change `values` at once, without waiting for the disk. Call `save` afterwards, on any thread."""
        with self._values_lock:
            self._unsaved = self._unsaved | changes
            self.values = msgspec.structs.replace(self.values, **changes)

    def save(self) -> None:
        """Write the changes over what the file holds now, keeping settings that only a later release knows."""
        self.commit()

    def commit(self, **changes: object) -> None:
        """Do what `save` does, with further changes that take effect only if they reach the disk."""
        with lock_for(self._path) if self._unsaved or changes else contextlib.nullcontext(), self._file_lock:
            stored = self._read()
            with self._values_lock:
                saving, values = self._unsaved, self.values
            if (saving or changes) and self.is_writable:
                remove_leftovers(self._path)
                _FORMAT.write(self._path, stored | msgspec.structs.asdict(values) | changes)
                with self._values_lock:
                    if self._unsaved is saving:  # otherwise more has changed meanwhile, and another save follows
                        self._unsaved = {}
                self._read()

    def _stamp_now(self) -> object:
        with contextlib.suppress(OSError):
            status = self._path.stat()
            return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
        return None

    def _read(self) -> Document:
        """Take the file's values, under the changes that are not saved yet, and return all that the file holds."""
        stored: Document = {}
        self._stamp = self._stamp_now()
        try:
            values = _FORMAT.read(self._path, stored.update)
        except FileNotFoundError:
            return {}
        except TooNewError as error:
            self.is_writable, self.problem = False, f"{error} Until then, your choices are not remembered."
            return {}
        except UserError:
            aside = self._path.replace(self._path.with_suffix(f".damaged-{time.strftime('%Y%m%d-%H%M%S')}.json"))
            self.problem = f"The settings file was damaged, so the defaults are in use. It was kept as {aside}."
            return {}
        with self._values_lock:
            self.values = msgspec.structs.replace(values, **self._unsaved)
        return stored
