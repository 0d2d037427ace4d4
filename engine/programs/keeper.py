"""The script that starts a watched program on Linux and macOS, and leaves none of its processes behind.

python -I keeper.py CONTROL ANSWER GRACE_SECONDS VARIABLES COMMAND...

CONTROL and ANSWER are descriptors of pipes. The program is ended when CONTROL closes, which also happens if the app
dies. On Linux, processes that detach themselves become this one's children, and so are still found.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def main(control: str, answer: str, grace_s: str, variables: str, *command: str) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    for name in "SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP":
        signal.signal(getattr(signal, name), lambda *_: None)  # unlike ignoring, the program does not inherit this
    result: dict[str, object]
    try:
        program = subprocess.Popen(command, env=os.environ | json.loads(variables))
    except OSError as error:
        result = {"error": error.strerror}
    else:
        threading.Thread(target=lambda: (os.read(int(control), 1), _end_all()), daemon=True).start()
        code, until_s = program.wait(), time.monotonic() + float(grace_s)
        while _living() and time.monotonic() < until_s:
            time.sleep(0.05)
        result = {"code": code, "left": _end_all()}
    with contextlib.suppress(OSError):
        os.write(int(answer), json.dumps(result).encode())
    os._exit(0)


def _living() -> list[psutil.Process]:
    living = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            living += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return living


def _end_all() -> list[str]:
    """Kill every descendant, and return their names."""
    names, until_s = {}, time.monotonic() + 10  # a process that is stuck in a driver can outlast its kill
    while (living := _living()) and time.monotonic() < until_s:
        for process in living:
            with contextlib.suppress(psutil.Error):
                names[process.pid] = process.name()
                process.kill()
        time.sleep(0.01)
    return list(names.values())[:100]


if __name__ == "__main__":
    main(*sys.argv[1:])
