"""Install the app as users do, and use it outside the checkout:  python tests/install/check.py [--borrow] [wheel] [git]

Run it with the project's Python. The git route installs the last commit. With --borrow, the libraries are this
Python's own, which saves installing them.
"""

import contextlib
import ctypes
import json
import os
import shlex
import struct
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import psutil
import uv

ROOT = Path(__file__).resolve().parents[2]
WINDOWS = sys.platform == "win32"
_GUI_SUBSYSTEM = 2


def run(*command):
    done = subprocess.run(list(map(str, command)), input=b"", capture_output=True)
    assert done.returncode == 0, f"{command}\n{(done.stdout + done.stderr).decode(errors='replace')}"
    return done.stdout.decode()


def install(route, folder, borrow):
    """Return the folder of its programs."""
    source = f"dmlchat @ git+{ROOT.as_uri()}"
    if route == "wheel":
        run(uv.find_uv_bin(), "build", "--wheel", "--python", sys.executable, "--out-dir", folder, ROOT)
        source = next(folder.glob("*.whl"))
    run(sys.executable, "-m", "venv", "--without-pip", environment := folder / "an environment")
    paths = sysconfig.get_paths("venv", vars={"base": environment, "platbase": environment})
    run(uv.find_uv_bin(), "pip", "install", "--python", environment, *["--no-deps"] * borrow, source)
    if borrow:  # a folder that is named there has its own .pth files ignored, so the checkout stays out
        Path(paths["purelib"], "borrowed.pth").write_text(str(Path(psutil.__file__).parents[1]), encoding="utf-8")
    return Path(paths["scripts"])


def use_commands(scripts, folder):
    def dmlchat(*arguments):
        return json.loads(run(scripts / "dmlchat", *arguments, "--json"))

    make = "import pathlib, engine.models.tiny as t; t.write_tiny_checkpoint(pathlib.Path('tiny')); print(t.__file__)"
    assert Path(run(scripts / "python", "-X", "utf8", "-c", make).strip()).resolve().is_relative_to(folder)
    dmlchat("models", "add", "tiny")
    outcome = dmlchat("ask", "Hello", "--max-tokens", 4, "--backend", "direct")
    assert outcome["output_tokens"] == 4 and outcome["device"]["verified"]
    assert dmlchat("models", "catalog")
    assert Path(dmlchat("report", "--out", "report.zip")["path"]).stat().st_size
    return outcome["device"]["provider"]


def open_from_the_menu(scripts):
    where = "from engine import menu; print(menu.entry_path())"
    entry = Path(run(scripts / "python", "-X", "utf8", "-c", where).strip())
    users_own = entry.read_bytes() if entry.exists() else None
    try:
        run(scripts / "dmlchat", "shortcut")
        if WINDOWS:
            start_link(entry, scripts / "dmlchat-gui.exe")
        else:
            start_desktop_entry(entry)
        run(scripts / "dmlchat", "shortcut", "--remove")
        assert not entry.exists()
    finally:
        entry.write_bytes(users_own) if users_own else entry.unlink(missing_ok=True)


def start_desktop_entry(entry):
    """With no display to ask, a window counts as open if its process lasts and reports no error."""
    fields = dict(line.split("=", 1) for line in entry.read_text(encoding="utf-8").splitlines()[1:])
    assert Path(fields["Icon"]).is_file()
    environment = os.environ | {"QT_QPA_PLATFORM": "offscreen"}
    with subprocess.Popen(shlex.split(fields["Exec"]), env=environment, stderr=subprocess.PIPE) as app:
        time.sleep(8)
        lasted = app.poll() is None
        app.kill()
        assert lasted and b"Traceback" not in app.stderr.read()


def start_link(link, program):
    assert subsystem(program) == _GUI_SUBSYSTEM, "it would open a console"
    assert "icon.ico".encode("utf-16-le") in link.read_bytes()
    os.startfile(link)
    deadline = time.monotonic() + 90
    while not (owner := owner_of_window(program)):
        assert time.monotonic() < deadline, "no window opened"
        time.sleep(0.5)
    owner.kill()


def owner_of_window(program):
    """The process that `program` started, once it shows the app's window."""
    user32, window, pid = ctypes.windll.user32, 0, ctypes.c_ulong()
    while window := user32.FindWindowExW(0, window, None, "DML Chat"):
        user32.GetWindowThreadProcessId(window, ctypes.byref(pid))
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid.value)
            if user32.IsWindowVisible(window) and any(program.samefile(each.exe()) for each in process.parents()):
                return process
    return None


def subsystem(program):
    image = program.read_bytes()
    return struct.unpack_from("<H", image, struct.unpack_from("<I", image, 0x3C)[0] + 92)[0]


def main(arguments):
    os.environ.pop("PYTHONPATH", None)
    for route in [argument for argument in arguments if argument != "--borrow"] or ["wheel", "git"]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, contextlib.chdir(scratch):
            folder = Path(scratch).resolve()
            os.environ["DMLCHAT_HOME"] = str(folder / "home")
            scripts = install(route, folder, "--borrow" in arguments)
            provider = use_commands(scripts, folder)
            open_from_the_menu(scripts)
        print(f"{route}: installed, answered on {provider}, and opened from the menu", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
