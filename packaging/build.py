"""Build DML Chat's Windows installer and portable zip, on Linux or on Windows. Any Python from 3.11 on will do.

The tools that the build needs go into a cache folder. No Windows program runs during a build on Linux.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

TOOLS = "py-rattler~=0.30.0", "uv~=0.13.15", "pefile>=2024.8.26"


def main() -> int:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--fast", action="store_true", help="do not compress, for tests")
    parser.add_argument("--sign", metavar="COMMAND", help="sign each program and DLL: the command gets their paths")
    parser.add_argument("--cache", type=Path, default=cache / "dmlchat-build", help="where the tools are kept")
    options = parser.parse_args()
    environment = (
        options.cache.resolve() / f"venv-{hashlib.sha256(repr((TOOLS, sys.version)).encode()).hexdigest()[:8]}"
    )
    if Path(sys.prefix).resolve() == environment:
        import release  # which needs the tools

        release.build(options.out.resolve(), options.cache.resolve(), fast=options.fast, sign=options.sign)
        return 0
    python, ready = environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python"), environment / "ready"
    if not ready.exists():
        venv.create(environment, clear=True, with_pip=True)
        if subprocess.call([str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *TOOLS]):
            sys.exit("The build's tools could not be installed; pip's reason is above. Check the connection.")
        ready.touch()
    return subprocess.call([str(python), __file__, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
