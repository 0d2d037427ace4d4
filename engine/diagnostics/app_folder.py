"""Check the folder of a .NET or C++ app by its DLLs and its deps.json. Nothing in it is loaded or run."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pefile

from engine import known_issues
from engine.base.errors import UserError
from engine.base.files import JSON_LIMIT_BYTES, read_text
from engine.base.log_search import as_bytes
from engine.diagnostics import packages, versions
from engine.diagnostics.compatibility import UNKNOWN, Judgement, bad, judge, judge_package, judge_pair
from engine.diagnostics.doctor import Checkup, assessed
from engine.diagnostics.faults import FaultingModule
from engine.providers.device_list import DeviceList

_NATIVE = re.compile(r"(onnxruntime[\w-]*|directml|d3d12core|msvcp140|vcruntime140)\.dll", re.IGNORECASE)
_MACHINES = {0x8664: "x64", 0x14C: "x86", 0xAA64: "ARM64"}
_GENAI, _ORT, _DIRECTML = "onnxruntime-genai.dll", "onnxruntime.dll", "directml.dll"
_MOST_FOLDERS, _DEEPEST = 2000, 4


@dataclass(frozen=True)
class _Dll:
    path: Path
    version: str | None = None
    machine: str | None = None  # None if the file is no DLL at all
    has_directml: bool = False  # whether it is a build of ONNX Runtime with that provider


def check_folder(folder: Path, devices: DeviceList) -> Checkup:
    """Do as `check_up` for an app's folder, without self-tests. This waits for the disk."""
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}. Give the folder that holds the app's .exe.")
    if (folder / "pyvenv.cfg").exists():
        raise UserError(f'{folder} is a Python environment. Check it with: dmlchat doctor --python "{folder}"')
    files, nuget = list(_files_in(folder)), dict[str, str]()
    for path in (path for path in files if path.name.lower().endswith(".deps.json")):
        with path.open("rb") as stream:
            nuget |= packages.nuget_in(as_bytes(read_text(stream, JSON_LIMIT_BYTES, path)))
    # Of several copies, the one nearest to the program counts.
    nearest = {path.name.lower(): path for path in reversed(files) if _NATIVE.fullmatch(path.name)}
    dlls = {name: _read(path) for name, path in sorted(nearest.items())}
    if not nuget and not dlls.keys() & {_GENAI, _ORT, _DIRECTML}:
        raise UserError(
            f"{folder} holds neither the runtime's DLLs nor a deps.json that names it. Give the folder that holds the "
            "app's .exe, such as bin/Debug/net8.0."
        )
    rows = versions.section("NuGet packages", lambda: _nuget_lines(nuget))
    rows += versions.section("In the folder", lambda: _dll_lines(folder, dlls, nuget))
    not_run = dict.fromkeys(devices.usable(), "an app's own code is never run. Use 'dmlchat capture' for that.")
    checkup, facts = assessed(rows, {}, not_run), packages.nuget_facts(nuget) | packages.LISTED
    if _GENAI in dlls and _wants_directml(dlls, nuget):
        facts |= FaultingModule(_GENAI, dlls[_GENAI].version).release_facts(f"{_GENAI} is {dlls[_GENAI].version}.")
    return Checkup(
        known_issues.first_of_each([*known_issues.match("", facts), *checkup.findings]), rows, checkup.self_tests
    )


def _files_in(folder: Path) -> Iterator[Path]:
    """Yield the files, the shallowest first. Of .NET's folders for each platform, only that for x64 Windows counts."""
    found: list[Path] = []
    for parent, folders, names in itertools.islice(os.walk(folder), _MOST_FOLDERS):
        here = Path(parent)
        is_deep = len(here.relative_to(folder).parts) >= _DEEPEST
        folders[:] = [] if is_deep else sorted(each for each in folders if here.name != "runtimes" or each == "win-x64")
        found += [here / name for name in sorted(names)]
    yield from sorted(found, key=lambda path: len(path.parts))


def _read(path: Path) -> _Dll:
    with contextlib.suppress(pefile.PEFormatError, ValueError), pefile.PE(str(path), fast_load=True) as image:
        image.parse_data_directories(
            [pefile.DIRECTORY_ENTRY[f"IMAGE_DIRECTORY_ENTRY_{each}"] for each in ("RESOURCE", "EXPORT")]
        )
        fixed = next(iter(getattr(image, "VS_FIXEDFILEINFO", [])), None)
        halves = (fixed.FileVersionMS, fixed.FileVersionLS) if fixed else ()
        version = ".".join(str(part) for half in halves for part in divmod(half, 2**16)) or None
        exports = getattr(getattr(image, "DIRECTORY_ENTRY_EXPORT", None), "symbols", [])
        has_directml = any((each.name or b"").endswith(b"_DML") for each in exports)
        return _Dll(path, version, _MACHINES.get(image.FILE_HEADER.Machine, "another processor"), has_directml)
    return _Dll(path)


def _wants_directml(dlls: dict[str, _Dll], nuget: dict[str, str]) -> bool:
    return any("directml" in name.lower() for name in nuget) or (_ORT in dlls and dlls[_ORT].has_directml)


def _nuget_lines(nuget: dict[str, str]) -> Iterator[versions.Line]:
    wheels = {str(packages.as_wheel(name)): version for name, version in nuget.items()}
    genai = next((wheel for wheel in wheels if "genai" in wheel), None)
    for name, version in nuget.items():
        judgement = judge_package(wheel := str(packages.as_wheel(name)), version, None)
        if wheel in packages.clashes(wheels):
            judgement = bad("Another of these packages brings DLLs of the same names.", "provider-not-in-build")
        elif judgement.finding == "no-matching-wheel":  # which concerns only Python
            judgement = UNKNOWN
        elif genai and "genai" not in wheel:
            judgement = judge_pair(genai, wheels[genai], _with_any_patch(version)) or judgement
        yield name, version, judgement


def _dll_lines(folder: Path, dlls: dict[str, _Dll], nuget: dict[str, str]) -> Iterator[versions.Line]:
    for name, dll in dlls.items():
        place = dll.path.relative_to(folder).as_posix()
        yield (
            dll.path.name,
            f"{dll.version or 'no version'}, {dll.machine or 'unreadable'}, {place}",
            _judge(name, dlls, nuget),
        )
    if _ORT not in dlls and (nuget or _GENAI in dlls):
        yield _ORT, "missing", bad("Windows 11 then supplies its own, older copy.", "stale-runtime-dll")
    if _DIRECTML not in dlls and _wants_directml(dlls, nuget):
        reason = "Windows then supplies its own, older copy. A .NET app gets this file only if it is built for x64."
        yield "DirectML.dll", "missing", bad(reason, "feature-level-unsupported")


def _judge(name: str, dlls: dict[str, _Dll], nuget: dict[str, str]) -> Judgement:
    dll, first = dlls[name], dlls.get(_ORT, dlls[name])
    if dll.machine is None:
        return bad("This file is damaged, or is no DLL.", "dll-load-failed")
    if first.machine and dll.machine != first.machine:
        return bad(f"It is built for {dll.machine}, but {_ORT} for {first.machine}.", "dll-load-failed")
    if name == _ORT and _wants_directml(dlls, nuget) and not dll.has_directml:
        return bad("The app references DirectML, but this build lacks it.", "provider-not-in-build")
    if name == _ORT and _GENAI in dlls and dll.has_directml:
        genai = str(dlls[_GENAI].version).rpartition(".")[0]
        return judge_pair("onnxruntime-genai-directml", genai, _with_any_patch(dll.version or "")) or UNKNOWN
    return judge(name, dll.version)


def _with_any_patch(version: str) -> str:
    """Keep a version's first two numbers, which decide ONNX Runtime's API. In its DLL, the others are a date."""
    return ".".join([*version.split(".")[:2], "99"])
