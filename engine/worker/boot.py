"""The script that starts a worker process: python -E -P boot.py PARENT_PID [SITE [PACKAGE...]]

It loads the `engine` package by its path. Putting the app's folder on sys.path instead would also expose whatever
lies beside it, which in an installed app is a runtime that may not be the chosen one.
SITE is the folder of another release of the runtime. Python is then started with -S, and sees no other packages
but those whose folders follow.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


class _Lent:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        folders = [str(Path(each).parent) for each in sys.argv[3:] if Path(each).name == name]
        return PathFinder.find_spec(name, folders) if folders else None


def main() -> None:
    sys.path += sys.argv[2:3]
    sys.meta_path.append(_Lent)
    spec = importlib.util.spec_from_file_location("engine", Path(__file__).parents[1] / "__init__.py")
    assert spec and spec.loader
    sys.modules["engine"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)

    from engine.worker.dispatch import serve  # possible only now that `engine` is known

    serve(parent_pid=int(sys.argv[1]))


if __name__ == "__main__":
    main()
