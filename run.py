"""Set DML Chat up in .venv beside this file, then start it.

    python run.py             open the window
    python run.py ask Hello   any dmlchat command
    python run.py test        run the tests; further arguments go to pytest

This file uses only syntax that every Python can parse, so that an unsupported version gets an explanation instead of
a SyntaxError.
"""

import hashlib
import os
import signal
import subprocess
import sys
import sysconfig

HERE = os.path.dirname(os.path.abspath(__file__))
VENV = os.path.join(HERE, ".venv")
PYTHON = os.path.join(VENV, "Scripts", "python.exe") if os.name == "nt" else os.path.join(VENV, "bin", "python")
LONGEST_INSIDE = 175  # the longest path below VENV, which is one of PySide6's
STAMP = os.path.join(VENV, "installed")


def check_python():
    """Exit with advice if the runtime has no wheels for this Python."""
    if not (3, 11) <= sys.version_info[:2] <= (3, 14):
        example = "py -3.12 run.py" if os.name == "nt" else "python3.12 run.py"
        sys.exit(
            "DML Chat needs Python 3.11 to 3.14, and this is %d.%d. Install one from python.org, then run: %s"
            % (sys.version_info[0], sys.version_info[1], example)
        )
    if os.name == "nt" and sysconfig.get_platform() != "win-amd64":
        sys.exit(
            "The DirectML runtime exists only for x64 Python, and this one is %s. Install the 64-bit (x64) Python "
            "from python.org, on an ARM computer too, and run this file with it." % sysconfig.get_platform()
        )


def check_depth():
    """Exit with advice if the environment's files would pass Windows' limit on the length of a path."""
    if os.name != "nt" or len(VENV) + LONGEST_INSIDE < 260:
        return
    import winreg

    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"SYSTEM\CurrentControlSet\Control") as control:
        try:
            if winreg.QueryValueEx(winreg.OpenKey(control, "FileSystem"), "LongPathsEnabled")[0]:
                return
        except OSError:
            pass  # the setting was never made
    sys.exit(
        "This folder's path is too long: some of the libraries' files would pass Windows' limit of 260 characters. "
        "Move the clone to a folder whose path has at most %d, such as C:\\src\\dmlchat, or switch on long paths."
        % (259 - LONGEST_INSIDE - len(VENV) + len(HERE))
    )


def step(command, advice):
    """Run one set-up command, and exit with `advice` if it fails."""
    # Set-up writes to standard error only, so that a command's --json output stays clean.
    if subprocess.call(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, cwd=HERE) != 0:
        sys.exit(advice)


def set_up():
    """Create .venv and install the app in it, unless that was done for this pyproject.toml in this folder."""
    with open(os.path.join(HERE, "pyproject.toml"), "rb") as project:
        wanted = hashlib.sha256(project.read() + os.fsencode(HERE)).hexdigest()
    if os.path.exists(STAMP) and os.path.exists(PYTHON):
        with open(STAMP) as stamp:
            if stamp.read() == wanted:
                return
    check_depth()
    sys.stderr.write("Setting up DML Chat in %s. This happens once, and takes a minute or two.\n" % VENV)
    step(
        [sys.executable, "-m", "venv", "--clear", VENV],
        "Could not create the environment. On Debian or Ubuntu, run: sudo apt install python3-venv",
    )
    step(
        [PYTHON, "-m", "pip", "install", "--disable-pip-version-check", "--quiet", "--editable", ".[test]"],
        "Could not install the libraries; pip's reason is above. Check the connection and run this again. "
        "The runtime needs 64-bit Windows 10, macOS 14, or Linux with glibc 2.34, or later ones.",
    )
    with open(STAMP, "w") as stamp:
        stamp.write(wanted)


def main():
    check_python()
    set_up()
    if sys.argv[1:2] == ["test"]:
        os.chdir(HERE)
        command = [PYTHON, "-m", "pytest"] + sys.argv[2:]  # noqa: RUF005
    else:
        command = [PYTHON, os.path.join(HERE, "main.py")] + sys.argv[1:]  # noqa: RUF005
    if os.name != "nt":
        os.execv(PYTHON, command)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl+C reaches the app too, which handles it
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main())
