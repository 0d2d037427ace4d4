"""What the installer has the bundled Python do:  setup_steps.py add-path|remove-path|delete-data FOLDER

NSIS would cut a PATH at 1,024 characters, and would follow a junction out of the data folder.
"""

import sys

assert sys.platform == "win32"

import os
import shutil
import winreg


def edit_path(folder: str, *, add: bool) -> None:
    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, "Environment") as key:
        try:
            value, kind = winreg.QueryValueEx(key, "Path")
        except FileNotFoundError:
            value, kind = "", winreg.REG_EXPAND_SZ
        entries = value.split(";") if value else []
        others = [entry for entry in entries if os.path.normcase(entry) != os.path.normcase(folder)]
        if add == (others == entries):
            winreg.SetValueEx(key, "Path", 0, kind, ";".join([*entries, folder] if add else others))


if __name__ == "__main__":
    step, folder = sys.argv[1:]
    shutil.rmtree(folder, ignore_errors=True) if step == "delete-data" else edit_path(folder, add=step == "add-path")
