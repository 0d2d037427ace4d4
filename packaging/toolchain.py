"""Fetch the Windows Python that is shipped, and the programs that build around it, from conda-forge."""

import asyncio
import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import rattler

PYTHON = "3.12"  # the newest with wheels for every release of the runtime that the lab installs
_ON_WINDOWS = os.name == "nt"


@dataclass(frozen=True)
class Toolchain:
    shipped: Path  # the environment with the Windows Python
    tools: Path  # the environment with this computer's Python of the same version, MinGW and NSIS
    makensis: Path
    nsis_data: Path

    @property
    def python(self) -> Path:
        return self.tools / ("python.exe" if _ON_WINDOWS else "bin/python")

    @property
    def nsis_target(self) -> str:
        """The installer's architecture. Either kind runs on Windows, but the tests' Wine runs only x64."""
        return "amd64-unicode" if (self.nsis_data / "Stubs" / "zlib-amd64-unicode").exists() else "x86-unicode"

    def run(self, program: str | Path, *arguments: object) -> None:
        """Run a program, which is looked for among the tools first."""
        path = os.pathsep.join([*(str(self.tools / each) for each in ("bin", "Library/bin", ".")), os.environ["PATH"]])
        command = [shutil.which(str(program), path=path) or str(program), *map(str, arguments)]
        subprocess.run(command, check=True, env=os.environ | {"PATH": path, "NSISDIR": str(self.nsis_data)})


def fetch(cache: Path) -> Toolchain:
    shipped, tools = cache / "windows", cache / "tools"
    asyncio.run(_create(shipped, cache, "win-64", f"python={PYTHON}"))
    asyncio.run(_create(tools, cache, None, f"python={PYTHON}", "gcc_impl_win-64", "nsis"))
    if debians := _debians_nsis(cache / "nsis"):
        return Toolchain(shipped, tools, debians / "bin" / "makensis", debians / "share" / "nsis")
    return Toolchain(shipped, tools, tools / ("NSIS/makensis.exe" if _ON_WINDOWS else "bin/makensis"), tools / "NSIS")


def licence_folders(environment: Path) -> dict[str, Path]:
    """Return the folder with each conda package's licences, by the package's name."""
    records = (json.loads(path.read_bytes()) for path in sorted(environment.glob("conda-meta/*.json")))
    folders = {each["name"]: Path(each["extracted_package_dir"], "info", "licenses") for each in records}
    return {name: folder for name, folder in folders.items() if folder.is_dir()}


async def _create(environment: Path, cache: Path, platform: str | None, *wanted: str) -> None:
    options = {"platforms": [platform, "noarch"]} if platform else {"virtual_packages": rattler.VirtualPackage.detect()}
    records = await rattler.solve(["conda-forge"], list(wanted), **options)
    target = {"platform": rattler.Platform(platform)} if platform else {}
    await rattler.install(records, environment, cache_dir=cache / "packages", show_progress=False, **target)


def _debians_nsis(folder: Path) -> Path | None:
    """Return the prefix of Debian's NSIS, which unlike conda-forge's builds for x64. It is unpacked if need be."""
    for prefix in Path("/usr"), folder / "usr":
        if (prefix / "bin" / "makensis").exists() and (prefix / "share" / "nsis").exists():
            return prefix
    folder.mkdir(exist_ok=True)
    if (
        not shutil.which("apt-get")
        or subprocess.run(["apt-get", "download", "nsis", "nsis-common"], cwd=folder, capture_output=True).returncode
    ):
        return None
    for package in folder.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)
    return folder / "usr"
