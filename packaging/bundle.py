"""Assemble the app's folder: a real CPython with the app's wheels, less what the app never loads.

Pruning breaks features silently. tests/install/features.py therefore uses each of them from an installed copy.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import pefile
import uv
from toolchain import PYTHON, Toolchain, licence_folders

HERE = Path(__file__).resolve().parent
_MINGW = "x86_64-w64-mingw32-"

_UNUSED_IN_PYTHON = (
    "Lib/test Lib/idlelib Lib/tkinter Lib/turtle* Lib/lib2to3 Lib/ensurepip Lib/venv Lib/pydoc_data Lib/site-packages "
    "DLLs/_test* DLLs/_ctypes_test* DLLs/_tkinter* DLLs/xx* DLLs/_msi* DLLs/*.ico **/*.pdb **/__pycache__"
)
_UNUSED_IN_PACKAGES = (
    "bin Scripts .lock sympy* isympy.py mpmath* share [Qq]t[Pp]y* numpy/**/tests numpy/f2py onnx/backend "
    "onnx/reference onnxruntime/transformers onnxruntime/quantization onnxruntime/tools onnxruntime_genai/models "
    "hf_xet* PIL/_imagingft* PIL/_imagingtk* lxml/includes lxml/objectify* qtawesome/fonts/[cefpr]* "
    "qtawesome/fonts/materialdesignicons5* **/*.lib **/*.h */direct_url.json "
    # Of pywin32, the package mcp uses only win32api and win32job.
    "pythonwin win32com* adodbapi isapi *.chm pywin32_system32/pythoncom* win32/Demos win32/test win32/*.exe "
    "win32/[mopst]*.pyd win32/*.dll win32/win32[!aj]*.pyd"
)
_USED_IN_QT = (
    "__init__.py _config.py _git_pyside_version.py support/**/*.py QtCore.pyd QtGui.pyd QtWidgets.pyd QtNetwork.pyd "
    "QtSvg.pyd plugins/platforms/qwindows.dll plugins/platforms/qoffscreen.dll plugins/styles/*.dll "
    "plugins/iconengines/*.dll plugins/imageformats/qsvg.dll plugins/imageformats/qico.dll "
    "plugins/imageformats/qjpeg.dll plugins/imageformats/qwebp.dll plugins/imageformats/qgif.dll"
)
_VC_RUNTIME = "vcruntime140.dll vcruntime140_1.dll msvcp140*.dll"  # all of it, for releases that are installed later
_UNUSED_IN_SHIBOKEN = f"{_VC_RUNTIME} concrt140.dll vcamp140.dll vccorlib140.dll vcomp140.dll include lib"
_NOT_SHIPPED_FROM_CONDA = "pip", "setuptools", "wheel", "tk", "ucrt", "vcomp14"
_PART_OF_WINDOWS = re.compile(
    r"(api-ms-win-.*|advapi32|authz|bcrypt|bcryptprimitives|cfgmgr32|combase|comctl32|comdlg32|crypt32|d3d9|d3d11"
    r"|d3d12|dbghelp|oleacc|urlmon"
    r"|dnsapi|dwmapi|dwrite|dxgi|gdi32|icuuc|imm32|iphlpapi|kernel32|mpr|msimg32|msvcrt|netapi32|ntdll|ole32|oleaut32|pdh"
    r"|powrprof|propsys|psapi|rpcrt4|secur32|setupapi|shell32|shlwapi|uiautomationcore|user32|userenv|uxtheme|version"
    r"|windowscodecs|winhttp|winmm|ws2_32|wtsapi32|mswsock|ntdsapi|sfc|lz32|wininet|odbc32|rasapi32|wevtapi|ktmw32"
    r"|credui|winspool)\.(dll|drv)"
)


def assemble(tools: Toolchain, wheel: Path, tree: Path, app: Path) -> None:
    """Fill `app`, which is one version's folder in `tree`, and put the two launchers into `tree`."""
    _add_python(tools.shipped, app)
    _add_packages(tools, wheel, app)
    _add_licences(tools, app / "licenses")
    shutil.copy(HERE / "setup_steps.py", app)
    # By hash, and unchecked: archives shift modification times, which would make every file look stale.
    options = "-q", "-j0", "--invalidation-mode", "unchecked-hash", "-s", app
    tools.run(tools.python, "-W", "ignore", "-m", "compileall", *options, app / "Lib")
    version = wheel.name.split("-")[1]
    _add_launcher(tools, tree / "DML Chat.exe", app.name, version, "-mwindows", "-DGUI")
    _add_launcher(tools, tree / "bin" / "dmlchat.exe", f"../{app.name}", version)
    _add_launcher(tools, app / "python.exe", ".", version, "-DINTERPRETER")
    _check_imports(tree)


def binaries_in(folder: Path) -> list[Path]:
    return _matching(folder, "**/*.dll **/*.pyd **/*.exe")


def _add_python(conda: Path, app: Path) -> None:
    """conda's Library/bin is left out. The libraries that Python needs go beside it, where Windows looks first."""
    for folder in "Lib", "DLLs":
        shutil.copytree(conda / folder, app / folder)
    _remove(_matching(app, _UNUSED_IN_PYTHON))
    for path in _matching(conda, f"python3*.dll {_VC_RUNTIME}"):
        shutil.copy(path, app)
    for path in _needed(_matching(app, "*.dll DLLs/*.pyd"), conda / "Library" / "bin"):
        shutil.copy(path, app)


def _add_packages(tools: Toolchain, wheel: Path, app: Path) -> None:
    site = app / "Lib" / "site-packages"
    target = "--python-platform", "x86_64-pc-windows-msvc", "--python-version", PYTHON, "--target", site
    options = "--python", tools.python, "--only-binary", ":all:", "--link-mode", "copy"
    tools.run(uv.find_uv_bin(), "pip", "install", "--quiet", *target, *options, wheel)
    (app / "Scripts").mkdir()
    shutil.move(_matching(site, "bin/uv.exe Scripts/uv.exe")[0], app / "Scripts")
    _remove(_matching(site, _UNUSED_IN_PACKAGES))
    # A process holds one msvcp140.dll, the first that it loads. conda's is the newest, so Qt's copies go.
    qt = site / "PySide6"
    _remove([*_matching(qt, _VC_RUNTIME), *_matching(site / "shiboken6", _UNUSED_IN_SHIBOKEN)])
    keep = set(_matching(qt, _USED_IN_QT))
    keep |= _needed([path for path in keep if path.suffix != ".py"], qt)
    keep |= {parent for path in keep for parent in path.parents}
    _remove([path for path in qt.rglob("*") if path not in keep])


def _add_licences(tools: Toolchain, folder: Path) -> None:
    """Add those that no wheel holds. The wheels' own stay in site-packages, where About finds them."""
    for name, texts in licence_folders(tools.shipped).items():
        if name not in _NOT_SHIPPED_FROM_CONDA:
            shutil.copytree(texts, folder / name)
    shutil.copytree(HERE / "notices", folder, dirs_exist_ok=True)
    others = licence_folders(tools.tools)
    shutil.copytree(others["nsis"], folder / "NSIS")
    shutil.copytree(others["mingw-w64-ucrt-x86_64-crt-git"], folder / "MinGW-w64")
    for source, name in ("COPYING3.LIB", "LGPL-3.txt"), ("COPYING3", "GPL-3.txt"):  # Qt's wheels lack these texts
        shutil.copy(others["binutils_impl_win-64"] / source, folder / "Qt" / name)


def _add_launcher(tools: Toolchain, program: Path, bundle: str, version: str, *flags: str) -> None:
    program.parent.mkdir(exist_ok=True)
    source, compiled = program.with_suffix(".rc"), program.with_suffix(".o")
    values = {"VERSION": f'"{version}"', "VERSION_NUMBERS": version.replace(".", ","), "FILE_NAME": f'"{program.name}"'}
    defines = "".join(f"#define {name} {value}\n" for name, value in values.items())
    source.write_text(defines + (HERE / "launcher.rc").read_text("utf-8"), "utf-8")
    tools.run(f"{_MINGW}windres", "-I", HERE.parent / "resources", "-I", HERE, source, compiled)
    options = "-Os", "-s", "-Wall", "-municode", "-static", "-I", tools.shipped / "include"
    place = f"-DBUNDLE=L{json.dumps(bundle.replace('/', chr(92)))}"
    tools.run(f"{_MINGW}gcc", *options, place, *flags, HERE / "launcher.c", compiled, "-lpathcch", "-o", program)
    _remove([source, compiled])


def _check_imports(tree: Path) -> None:
    """Wine and a developer's Windows both supply libraries that a new PC lacks, so running the app cannot show this."""
    shipped = {path.name.lower() for path in binaries_in(tree)}
    if missing := [
        f"{path.name} needs {name}" for path in binaries_in(tree) for name in sorted(_imports(path) - shipped)
    ]:
        raise SystemExit("\n".join(["These libraries are neither shipped nor known to be part of Windows:", *missing]))


def _needed(binaries: Iterable[Path], folder: Path) -> set[Path]:
    """Return the libraries in `folder` that `binaries` load, directly or through each other."""
    available = {path.name.lower(): path for path in folder.glob("*.dll")}
    found, pending = set[Path](), list(binaries)
    while pending:
        new = {available[name] for name in _imports(pending.pop()) if name in available} - found
        found |= new
        pending += new
    return found


def _imports(binary: Path) -> set[str]:
    with pefile.PE(os.fspath(binary), fast_load=True) as image:
        image.parse_data_directories(
            [pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_IMPORT"]], import_dllnames_only=True
        )
        names = {entry.dll.decode().lower() for entry in getattr(image, "DIRECTORY_ENTRY_IMPORT", [])}
    return {name for name in names if not _PART_OF_WINDOWS.fullmatch(name)}


def _matching(folder: Path, patterns: str) -> list[Path]:
    return [path for pattern in patterns.split() for path in folder.glob(pattern)]


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
