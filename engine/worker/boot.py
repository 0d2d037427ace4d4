"""The script that starts a worker process: python -E -P boot.py PARENT_PID [SITE]

It loads the `engine` package by its path. Putting the app's folder on sys.path instead would also expose whatever
lies beside it, which in an installed app is a runtime that may not be the chosen one.
SITE is the folder of another release of the runtime. Python is then started with -S, and sees no other packages.
"""

import importlib.util
import sys
from pathlib import Path


def main() -> None:
    sys.path += sys.argv[2:]
    spec = importlib.util.spec_from_file_location("engine", Path(__file__).parents[1] / "__init__.py")
    assert spec and spec.loader
    sys.modules["engine"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)

    from engine.worker.dispatch import serve  # possible only now that `engine` is known

    serve(parent_pid=int(sys.argv[1]))


if __name__ == "__main__":
    main()
