"""Build the version matrix of reports and of `doctor`: the system, packages, GPUs, loaded libraries and model.

Each section is gathered separately, so that an error in one does not lose the others.
"""

import os
import platform
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from pathlib import Path

import psutil

import engine
from engine import known_issues
from engine.base import paths
from engine.base.errors import UserError
from engine.base.units import format_bytes
from engine.case import Finding
from engine.diagnostics import packages
from engine.diagnostics.compatibility import FINE, UNKNOWN, Judgement, bad, judge, judge_package, judge_pair
from engine.diagnostics.machine_query import MachineFacts
from engine.diagnostics.records import Row
from engine.models.entries import Model
from engine.models.folder import GenaiFolder, open_folder
from engine.models.graph_facts import outline, read_graph_facts
from engine.models.lora.base_model import open_base
from engine.models.lora.store import AdapterStore
from engine.providers.cpu import cpu_name
from engine.providers.devices import Device
from engine.providers.table import provider_named, provider_of
from engine.runtimes.store import Runtime

if sys.platform == "win32":
    from engine.windows.modules import is_emulated

# These names are stored in reports, and a replay matches its rows by them, so they must never be reworded.
PACKAGES_SECTION, LIBRARIES_SECTION, MODEL_SECTION = "Packages", "Loaded in the worker", "Model"
SYSTEM_SECTION, GPUS_SECTION, PROGRAM_SECTION = "System", "GPUs", "Loaded in the program"
RAM_ROW, NAME_ROW = "RAM", "Name"

Line = tuple[str, str, Judgement]  # a row's name, its value, and what is known about that value
# These libraries must be loaded from the wheels. Windows has older copies of some in System32.
_SHIPPED = re.compile(r"(lib)?onnxruntime([-_]genai)?\.|directml\.dll", re.IGNORECASE)
_WHEEL_FOLDERS = "capi", "onnxruntime_genai"


def comparable_value(section: str, name: str, value: str) -> str:
    """Return the part of a row's value that tells two computers apart, without paths, free memory or local names."""
    if section in (LIBRARIES_SECTION, PROGRAM_SECTION) or name == RAM_ROW:
        return value.partition(", ")[0]
    return "" if (section, name) == (MODEL_SECTION, NAME_ROW) else value


def section(title: str, lines: Callable[[], Iterable[Line]]) -> list[Row]:
    """Return the rows that `lines` yields. If it raises, keep the rows so far and add one that shows the error."""
    rows = []
    try:
        for name, value, judgement in lines():
            rows.append(Row(title, name, value, judgement.verdict, judgement.reason, judgement.finding))
    except Exception as error:
        rows.append(Row(title, "Could not be read", f"{type(error).__name__}: {error}", "unknown"))
    return rows


def installation_rows(runtime: Runtime | None = None) -> list[Row]:
    """Return the rows about the system and the runtime's packages, which need no worker."""
    return section(SYSTEM_SECTION, lambda: [*_own_python(), *_system()]) + section(
        PACKAGES_SECTION, lambda: _own_packages(runtime)
    )


def environment_rows(python: str | None, path: list[str], devices: list[Device], machine: MachineFacts) -> list[Row]:
    """Return the rows about the system and the GPUs, and about any other Python, whose sys.path is `path`."""
    theirs = [Row(SYSTEM_SECTION, "Python", python, "unknown")] if python else []
    installed = section(
        PACKAGES_SECTION, lambda: _packages(packages.installed(path), packages.everything(path).get("numpy"))
    )
    return theirs + section(SYSTEM_SECTION, _system) + installed + gpu_rows(devices, machine)


def gpu_rows(devices: list[Device], machine: MachineFacts | None = None) -> list[Row]:
    return section(GPUS_SECTION, lambda: _gpus(devices, machine or MachineFacts()))


def program_library_rows(libraries: dict[str, str | None]) -> list[Row]:
    """Return the rows about the native libraries that another program loaded, which may bring its own copies."""
    return section(PROGRAM_SECTION, lambda: _judged(libraries, lambda folder: folder in ("system32", "syswow64")))


def worker_rows(devices: list[Device], machine: MachineFacts, libraries: dict[str, str | None]) -> list[Row]:
    """Return the rows about the GPUs and the native libraries that a worker loads.

    `libraries` come from a worker that ran a model. They are preferred to `machine`'s, because such a worker loads
    more.
    """
    return gpu_rows(devices, machine) + section(
        LIBRARIES_SECTION, lambda: _libraries(machine, libraries or machine.libraries)
    )


def model_rows(model: Model, provider: str, adapter: str | None) -> list[Row]:
    return section(MODEL_SECTION, lambda: _model(model, provider, adapter))


def graph_rows(path: Path) -> list[Row]:
    """Return the rows about a bare ONNX file."""

    def lines() -> Iterator[Line]:
        yield NAME_ROW, path.name, UNKNOWN
        model = outline(path)
        opsets = ", ".join(f"{entry.domain or 'ai.onnx'} {entry.version}" for entry in model.opset_import)
        yield "Opset", f"{opsets}, IR {model.ir_version}, from {model.producer_name or 'an unnamed exporter'}", UNKNOWN
        yield "Size", f"{len(model.graph.node):,} nodes, {format_bytes(path.stat().st_size)}", UNKNOWN

    return section(MODEL_SECTION, lines)


def findings_of(rows: list[Row]) -> list[Finding]:
    """Return the problems that the rows reveal, with one finding for each cause."""
    versions = {
        row.name: row.value for row in rows if row.section == PACKAGES_SECTION and row.name.startswith(("onnx", "ort"))
    }
    found = known_issues.match("", packages.facts(versions) | packages.LISTED)
    for row in rows:
        if row.verdict == "known bad":
            evidence = f"{row.name}: {row.value}. {row.reason}".strip()
            if row.finding:
                found.append(known_issues.general_issue(row.finding).finding(evidence))
            else:
                fix = "Use a supported system. If this is one, install DML Chat again."
                found.append(Finding("installation", "The installation cannot work", evidence, fix))
    return known_issues.first_of_each(found)


def _own_python() -> Iterator[Line]:
    yield "DML Chat", engine.__version__, FINE
    python, architecture = platform.python_version(), sysconfig.get_platform()
    is_wrong_kind = architecture.startswith("win") and architecture != "win-amd64"
    wrong_kind = bad("The DirectML wheels exist only for x64 Python.", "no-matching-wheel")
    yield "Python", f"{python} ({architecture})", wrong_kind if is_wrong_kind else judge("python", python)


def _system() -> Iterator[Line]:
    if sys.platform == "win32":
        yield "Operating system", platform.platform(), judge("windows-build", str(sys.getwindowsversion().build))
        yield ("Emulation", "x64 on ARM64", UNKNOWN) if is_emulated() else ("Emulation", "none", FINE)
    else:
        subject = ("glibc", platform.libc_ver()[1]) if sys.platform == "linux" else ("macos", platform.mac_ver()[0])
        yield "Operating system", platform.platform(), judge(*subject)
    yield "CPU", f"{cpu_name()}, {psutil.cpu_count(logical=False)} cores, {os.cpu_count()} threads", UNKNOWN
    memory = psutil.virtual_memory()
    ram = f"{format_bytes(memory.total)}, {format_bytes(memory.available)} available"
    yield RAM_ROW, ram, judge("memory-gb", str(round(memory.total / 2**30)))


def _own_packages(runtime: Runtime | None) -> Iterator[Line]:
    installed = packages.installed([str(runtime.site)] if runtime and runtime.site else None)
    yield from _packages(
        installed, runtime.packages["numpy"] if runtime and runtime.site else metadata.version("numpy")
    )
    if not any("genai" in name for name in installed) and (runtime is None or runtime.has_genai):
        yield "GenAI", "not installed", bad("No onnxruntime-genai package is installed.")


def _packages(installed: dict[str, metadata.Distribution], numpy: str | None) -> Iterator[Line]:
    versions = {name: distribution.version for name, distribution in installed.items()}
    clashing = packages.clashes(versions)
    genai = next((name for name in versions if packages.family(name, versions[name]) == "genai"), None)
    for name, distribution in installed.items():
        judgement = judge_package(name, versions[name], numpy)
        if name in clashing:
            others = ", ".join(other for other in clashing if other != name)
            judgement = bad(f"It shares its files with {others}.", "provider-not-in-build")
        elif altered := packages.altered_files(distribution):
            judgement = bad(f"Overwritten or removed since it was installed: {altered[0]}.", "provider-not-in-build")
        elif genai and packages.family(name, versions[name]) == "runtime":
            judgement = judge_pair(genai, versions[genai], versions[name]) or judgement
        yield name, versions[name], judgement
    if numpy:
        yield "numpy", numpy, judge("numpy", numpy)


def _gpus(devices: list[Device], machine: MachineFacts) -> Iterator[Line]:
    gpus = [device for device in devices if device.is_gpu and not device.is_alternative]
    for gpu in gpus:
        details, judgement = [gpu.name, gpu.kind, gpu.key, *provider_of(gpu).describe(gpu)], UNKNOWN
        if provider_of(gpu).uses_direct3d:
            level = machine.feature_levels.get(gpu.id)
            details.append(f"feature level {level or 'not asked'}")
            judgement = judge("feature-level", level and level.replace("_", ".").replace("none", "0"))
        yield gpu.id, ", ".join(details), judgement
    if not gpus:
        yield "GPU", "none listed", UNKNOWN


def _libraries(machine: MachineFacts, libraries: dict[str, str | None]) -> Iterator[Line]:
    if machine.error:
        causes = known_issues.match(machine.error, {})
        yield "Runtime", machine.error, bad("It cannot be imported.", causes[0].id if causes else None)
    elif machine.runtime:
        yield "Runtime", machine.runtime, FINE
    yield from _judged(libraries, lambda folder: folder not in _WHEEL_FOLDERS)


def _judged(libraries: dict[str, str | None], is_foreign: Callable[[str], bool]) -> Iterator[Line]:
    """Judge each library. `is_foreign` says, from the name of its folder, that it did not come with the runtime."""
    for path, version in libraries.items():
        *_, folder, name = "", *re.split(r"[\\/]", path)
        judgement = judge(name, version)
        if _SHIPPED.match(name) and is_foreign(folder.lower()):
            judgement = bad("This is not the copy that came with the package.", "stale-runtime-dll")
        elif _SHIPPED.match(name) and judgement is UNKNOWN and folder in _WHEEL_FOLDERS:
            judgement = FINE  # its package's row judges its version
        yield name, f"{version or 'no version'}, {path}", judgement


def _model(model: Model, provider: str, adapter: str | None) -> Iterator[Line]:
    entry, runs_on = model.entry, provider_named(provider)
    yield NAME_ROW, model.name, UNKNOWN
    yield "Source", f"{entry.source} at {entry.revision}" if entry.source else "a local folder", UNKNOWN
    folder = open_folder(model.path_for(provider))
    yield "LoRA adapter", *(_adapter(adapter, model, folder) if adapter else ("none", FINE))
    yield "Type", f"{folder.config.model.type}, context {folder.config.model.context_length}", UNKNOWN
    graph = read_graph_facts(folder)
    yield "Opset", f"{graph.opset}, IR {graph.ir_version}, from {graph.producer}", judge("opset", str(graph.opset))
    unsuited = bad(f"{runs_on.title} cannot run its attention nodes.", "invalid-arg-fused-node")
    yield (
        "Built for",
        graph.built_for,
        unsuited if graph.has_fused_attention and not runs_on.runs_fused_attention else FINE,
    )
    yield "Quantisation", graph.quantisation, UNKNOWN
    if graph.high_rank_matmuls:
        refused = bad(f"{runs_on.title} takes four dimensions at most.", "tensor-rank-unsupported")
        yield (
            "MatMul above 4-D",
            ", ".join(graph.high_rank_matmuls[:5]),
            refused if runs_on.highest_matmul_rank else FINE,
        )


def _adapter(name: str, model: Model, folder: GenaiFolder) -> tuple[str, Judgement]:
    try:
        adapter = AdapterStore(paths.adapters()).open(name)
        open_base(folder).fit(adapter.lora, adapter.name)
    except UserError as error:
        return name, bad(str(error), "adapter-key-mismatch")
    entry = adapter.entry
    return f"{adapter.name}, rank {entry.rank}, on {' '.join(entry.modules)}, for {entry.base_model}", FINE
