"""The steps of a build, from the source to the installer, the zip and their checksums. build.py starts it."""

import contextlib
import hashlib
import shlex
import subprocess
import tempfile
import time
import uuid
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import bundle
import pefile
import toolchain
import uv

_SIGNED_AT_ONCE = 40  # which keeps a command line short enough for Windows


def build(out: Path, cache: Path, *, fast: bool, sign: str | None) -> None:
    out.mkdir(parents=True, exist_ok=True)
    with _step("Fetching the tools"):
        tools = toolchain.fetch(cache)
    with tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True) as scratch:
        work = Path(scratch)
        with _step("Assembling"):
            options = "--quiet", "--wheel", "--python", tools.python, "--out-dir", work
            tools.run(uv.find_uv_bin(), "build", *options, bundle.HERE.parent)
            wheel = next(work.glob("*.whl"))
            version, tree = wheel.name.split("-")[1], work / "DML Chat"
            # Each build has a folder of its own, so that it can be installed while another one runs.
            app = tree / f"app-{version}-{uuid.uuid4().hex[:8]}"
            bundle.assemble(tools, wheel, tree, app)
        if sign:
            with _step("Signing"):
                _sign(sign, [path for path in bundle.binaries_in(tree) if not _is_signed(path)])
        files = sorted(path for path in tree.rglob("*") if path.is_file())
        size = sum(path.stat().st_size for path in files)
        setup, portable = out / f"dmlchat-{version}-setup.exe", out / f"dmlchat-{version}-windows-x64.zip"
        values = {"VERSION": version, "APP": app.name, "TREE": tree, "SIZE_KB": size // 1024, "OUT": setup}
        values |= {"ICON": bundle.HERE.parent / "resources" / "icon.ico", "TARGET": tools.nsis_target}
        values |= ({"FAST": 1} if fast else {}) | ({"SIGN": sign} if sign else {})
        with _step("Packing"), ThreadPoolExecutor(1) as beside:
            zipping = beside.submit(_write_zip, portable, tree, files, 0 if fast else 9)
            defines = (f"-D{name}={value}" for name, value in values.items())
            tools.run(tools.makensis, "-V2", "-WX", *defines, bundle.HERE / "installer.nsi")
            zipping.result()
    if sign:
        _sign(sign, [setup])
    sums = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in (setup, portable)]
    (out / "SHA256SUMS.txt").write_text("".join(sums), "ascii", newline="\n")
    print(f"Installed, it takes {size / 1e6:.0f} MB in {len(files):,} files.")
    for path in setup, portable:
        print(f"{path}: {path.stat().st_size / 1e6:.0f} MB")


def _write_zip(path: Path, tree: Path, files: list[Path], level: int) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=level, strict_timestamps=False) as archive:
        archive.write(bundle.HERE / "portable.txt", f"{tree.name}/Read me.txt")
        for file in files:
            archive.write(file, file.relative_to(tree.parent))


def _is_signed(path: Path) -> bool:
    with pefile.PE(str(path), fast_load=True) as image:
        return bool(image.OPTIONAL_HEADER.DATA_DIRECTORY[pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_SECURITY"]].Size)


def _sign(command: str, paths: list[Path]) -> None:
    words = [word.strip('"') for word in shlex.split(command, posix=False)]  # which keeps a path's backslashes
    for start in range(0, len(paths), _SIGNED_AT_ONCE):
        subprocess.run([*words, *paths[start : start + _SIGNED_AT_ONCE]], check=True)


@contextlib.contextmanager
def _step(name: str) -> Iterator[None]:
    began_s = time.monotonic()
    yield
    print(f"{name}: {time.monotonic() - began_s:.0f} s", flush=True)
