"""Where the library is. Another process can move it at any time, and its drive can be unplugged."""

from pathlib import Path

from engine.base.errors import UserError
from engine.base.settings import SettingsFile

MARKER_NAME = ".dmlchat-library"  # tells a moved library from the empty folder at which its drive would be mounted


class Place:
    """A library's folder that never changes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.guard = folder.with_name(f"{folder.name}.lock")

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def problem(self) -> str | None:
        """Why the library cannot be reached, in words for the user."""
        return None

    def require(self) -> Path:
        """Return the folder, or raise a UserError if it cannot be reached."""
        if problem := self.problem:
            raise UserError(problem)
        return self.folder


class SettingsPlace(Place):
    """The folder that the settings name at this moment."""

    def __init__(self, settings: SettingsFile) -> None:
        super().__init__(settings.default_library_folder)
        self.settings = settings

    @property
    def folder(self) -> Path:
        self.settings.refresh()
        return self.settings.library_folder

    def require(self) -> Path:
        self.settings.refresh(always=True)  # two saves within one tick of the clock can look alike
        return super().require()

    @property
    def problem(self) -> str | None:
        folder, values = self.folder, self.settings.values
        is_marked = values.marked_library == values.library
        if not values.library or (folder / MARKER_NAME if is_marked else folder).exists():
            return None
        return (
            f"The library's folder {folder} is not there. Connect its drive. If the folder has another path now, or is "
            "gone for good, choose its place with: dmlchat models move FOLDER --no-copy"
        )
