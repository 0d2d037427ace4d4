"""Move the library to another folder, which may be on another drive."""

import shutil
from collections.abc import Callable
from pathlib import Path

from engine.base.background import in_thread, off_loop
from engine.base.errors import UserError
from engine.base.progress import Reporter
from engine.base.settings import SettingsFile
from engine.models.library import Library


async def move_library(
    library: Library, settings: SettingsFile, folder: Path, report: Reporter, on_moved: Callable[[], object]
) -> Path:
    """Move the library to `folder`, or to a subfolder if that has other content, and return its new place.

    The old copy is deleted only once the new one is whole and the settings name it. `on_moved` is called just before
    that.
    """

    def copy(report: Reporter) -> tuple[Path, list[Path]]:
        _require_writable(settings)
        target = folder.expanduser().absolute()
        if any(target.glob("[!.]*")) and target.resolve() != library.root.resolve():
            target /= "dmlchat-models"  # the library deletes its own subfolders, so it never shares a folder
        return target, library.copy_to(target, report)

    def switch() -> None:
        settings.update(library=str(target))
        _require_writable(settings)  # a newer release may have saved the settings meanwhile
        library.root = target

    target, old_homes = await in_thread(copy, report)
    await off_loop(switch)
    on_moved()
    for home in old_homes:
        await off_loop(shutil.rmtree, home, ignore_errors=True)
    return target


def _require_writable(settings: SettingsFile) -> None:
    if not settings.is_writable:
        raise UserError(settings.problem)
