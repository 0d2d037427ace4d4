"""Install, upgrade and uninstall as a person would:  python -m tests.install.installing BUILD UNPACKED_ZIP

It installs for the current user and fills their data folder, so run it in a throwaway profile, as `installer` does.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import sys
import time
import winreg
from pathlib import Path

import psutil

from tests.install import features
from tests.install.features import DATA, ROOT, dmlchat, step

LINK = Path(os.environ["APPDATA"], "Microsoft/Windows/Start Menu/Programs/DML Chat.lnk")
UNINSTALL_KEY = r"Software\Microsoft\Windows\CurrentVersion\Uninstall\DMLChat"
EXIT_IN_USE, WM_CLOSE = 5, 0x10
LONG_PATH = ";".join(rf"%SystemDrive%\tools\{number}" for number in range(200))  # NSIS itself would cut it
user32 = ctypes.windll.user32


def main(build, unpacked):
    assert not ROOT.exists() and not DATA.exists(), "this profile already has DML Chat"
    sums = dict(line.split()[::-1] for line in (build / "SHA256SUMS.txt").read_text().splitlines())
    assert sums == {name: hashlib.sha256((build / name).read_bytes()).hexdigest() for name in sums}
    (setup,) = (build / name for name in sums if name.endswith(".exe"))
    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, "Environment") as key:
        winreg.SetValueEx(key, "Path", 0, winreg.REG_EXPAND_SZ, LONG_PATH)

    with step("a data folder from a clone"):
        features.fill_as_a_clone_would()
    with step("a silent install"):
        assert status(setup, "/S") == 0 and LINK.exists()  # Wine cannot follow it: it saves the target in ANSI
        assert registry(UNINSTALL_KEY, "DisplayVersion") in dmlchat("--version")
        assert registry("Environment", "Path") == f"{LONG_PATH};{ROOT / 'bin'}"
        assert [chat["title"] for chat in dmlchat("chats", "list", "--json")["chats"]] == ["Keep me"]
    old, new = disguise_as_older_build()
    with step("an upgrade, and no uninstall, while the window is open"), window_of(ROOT):
        assert status(setup, "/S") == 0
        assert (old / "Lib" / "os.py").exists() and (new / "Lib" / "os.py").exists()
        assert registry("Environment", "Path") == f"{LONG_PATH};{ROOT / 'bin'}"
        # Without _?= the uninstaller hands over to a copy of itself, and returns 0 at once.
        assert subprocess.run(f'"{ROOT / "uninstall.exe"}" /S _?={ROOT}').returncode == EXIT_IN_USE
    with step("the next install removes the older build"), features.server():
        assert status(setup, "/S") == 0
        assert list(ROOT.glob("app-*")) == [new]

    features.use_all(new)

    with step("an uninstall leaves the data alone"):
        before = sorted(DATA.rglob("*"))
        uninstall()
        assert not ROOT.exists() and not LINK.exists()
        assert registry("Environment", "Path") == LONG_PATH
        assert sorted(DATA.rglob("*")) == before
    with step("the zip, with its data beside it"):
        (root := unpacked / "DML Chat").joinpath("data").mkdir()
        dmlchat("models", "add", features.FILES / "tiny", root=root)
        features.ask("tiny", root=root)
        assert (root / "data" / "models" / "tiny").is_dir() and sorted(DATA.rglob("*")) == before
    with step("an uninstall that is asked to delete the data"):
        assert status(setup, "/S") == 0
        uninstall("/DELETEDATA")
        assert not DATA.exists() and (features.FILES / "tiny" / "config.json").exists()


def disguise_as_older_build():
    """Give the installed build another name, in its folder and in its launchers. Return that folder and its own."""
    (folder,) = ROOT.glob("app-*")
    older = folder.rename(folder.with_name(f"{folder.name[:-8]}-earlier"))
    for launcher in ROOT / "DML Chat.exe", ROOT / "bin" / "dmlchat.exe":
        launcher.write_bytes(
            launcher.read_bytes().replace(*(each.name.encode("utf-16-le") for each in (folder, older)))
        )
    return older, folder


def uninstall(*options):
    status(ROOT / "uninstall.exe", "/S", *options)
    wait_for(lambda: registry(UNINSTALL_KEY, "DisplayVersion") is None)


@contextlib.contextmanager
def window_of(root):
    os.startfile(root / "DML Chat.exe")
    wait_for(lambda: user32.IsWindowVisible(user32.FindWindowW(None, "DML Chat")))
    window, pid = user32.FindWindowW(None, "DML Chat"), ctypes.c_ulong()
    user32.GetWindowThreadProcessId(window, ctypes.byref(pid))
    process = psutil.Process(pid.value)
    try:
        assert (root / "DML Chat.exe").samefile(process.exe())
        yield
    finally:
        user32.PostMessageW(window, WM_CLOSE, 0, 0)
    assert process.wait(120) == 0


def status(*command):
    return subprocess.run(command).returncode


def registry(key, name):
    with contextlib.suppress(FileNotFoundError), winreg.OpenKey(winreg.HKEY_CURRENT_USER, key) as opened:
        return winreg.QueryValueEx(opened, name)[0]


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
