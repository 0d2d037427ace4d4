"""Add the app to the Start menu, or to a Linux desktop's menu of applications."""

import platform
import re
import sys
import sysconfig
from pathlib import Path

import platformdirs

import resources
from engine.base import paths
from engine.base.errors import UserError

if sys.platform == "win32":
    from engine.windows.shell import programs_folder, write_link

_ABOUT = "Chat with local language models"


def entry_path() -> Path:
    """Return where the menu entry's file belongs, whether or not it exists. Raise a UserError on macOS."""
    if platform.system() == "Darwin":
        raise UserError("DML Chat has no entry for macOS's Dock or Launchpad. Start it with dmlchat-gui.")
    if sys.platform == "win32":
        folder, name = programs_folder(), "DML Chat.lnk"
    else:
        folder, name = platformdirs.user_data_path() / "applications", "dmlchat.desktop"
    return folder / name


def add_entry() -> None:
    """Write a menu entry that starts this copy of the app, replacing any earlier entry."""
    path, scripts = entry_path(), sysconfig.get_path("scripts")
    program = Path(scripts, "dmlchat-gui.exe" if sys.platform == "win32" else "dmlchat-gui")
    if installed := paths.bundle():
        program = installed.parent / "DML Chat.exe"
    if not program.exists():
        raise UserError(f"{scripts} has no dmlchat-gui to start. Install DML Chat, or use 'python run.py shortcut'.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        write_link(path, program, resources.FOLDER / "icon.ico", _ABOUT)
    else:
        path.write_text(_desktop_entry(str(program)), encoding="utf-8")


def _desktop_entry(program: str) -> str:
    # The Desktop Entry specification requires escaping twice: once as a quoted argument, and again as a string value.
    quoted = re.sub(r'["`$\\]', r"\\\g<0>", program).replace("\\", "\\\\").replace("%", "%%")
    fields = {
        "Type": "Application",
        "Name": "DML Chat",
        "Comment": _ABOUT,
        "Exec": f'"{quoted}"',
        "Icon": resources.FOLDER / "icon.svg",
        "Categories": "Utility;",
        "StartupWMClass": "DML Chat",
    }
    return "".join(["[Desktop Entry]\n", *(f"{key}={value}\n" for key, value in fields.items())])
