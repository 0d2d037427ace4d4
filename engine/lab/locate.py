"""Adapt a Case from another computer to this one: find its model, adapter, device and runtime, and say what differs."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import get_args

from msgspec.structs import replace

from engine.base import paths
from engine.base.background import in_thread, off_loop
from engine.base.errors import UserError
from engine.case import Backend, Case, ModelRef
from engine.diagnostics import self_test
from engine.diagnostics.report_model import INPUTS_NAME, unpack_model
from engine.events import Progress, Reporter
from engine.graphs.graph import open_graph
from engine.inference.backend_choice import on_named_release
from engine.lab.job import Job
from engine.lab.received import Subject
from engine.models.entries import Model
from engine.models.folder import open_folder, sha256
from engine.models.hazards import require_safe
from engine.models.library import Library
from engine.models.lora.store import AdapterStore
from engine.models.names import Precision
from engine.providers.devices import CPU, Device
from engine.providers.table import provider_of
from engine.runtimes.releases import PACKAGE_VARIANTS, for_bare_graph
from engine.runtimes.store import is_current

_ASK_FOR_IT = "The sender can also include the model, or its graph without weights (report --include-model)."
_MADE_UP = "The report holds the model without its weights, so random ones are used."
_HUB_ADDRESS = re.compile(r"\w[\w.-]*(/\w[\w.-]*)+", re.ASCII)


class ModelNotHereError(UserError):
    """The Case's model is not in the library. `source`, if set, is where to download it once the user agrees."""

    def __init__(self, model: ModelRef) -> None:
        self.source = model.source if model.source and _HUB_ADDRESS.fullmatch(model.source) else None
        self.precision = next((known for known in get_args(Precision) if known == model.precision), None)
        fetch = f"Fetch {self.source} from the hub (--fetch), or choose" if self.source else "Choose"
        self.problem = f"The model '{model.name[:200]}' is not in the library."
        super().__init__(f"{self.problem} {fetch} one to use, by its name or its folder (--model). {_ASK_FOR_IT}")


@dataclass(frozen=True)
class Choices:
    """The model, device, runtime or backend that the user chose to use instead of the Case's own."""

    model: str | None = None
    device: str | None = None
    runtime: str | None = None
    backend: Backend | None = None


async def locate_case(job: Job, subject: Subject, choices: Choices) -> tuple[Case, list[str]]:
    """Return the Case as it can run here, and a notice for each way in which that differs from the original."""
    case, notices = subject.case, list[str]()
    if not case.model.name and not choices.model:
        raise UserError(
            "This report is of a program that was not seen to load a model, so there is nothing to run here."
        )
    runtime = choices.runtime or case.runtime
    runtime = for_bare_graph(runtime) if runtime and case.graph else runtime
    if not choices.runtime and runtime and runtime.startswith("winml-") and "winml" not in PACKAGE_VARIANTS:
        notices.append(f"{runtime} exists only for Windows, so this platform's build of that release is used.")
        runtime = runtime.removeprefix("winml-")
    plugins = is_current(runtime)
    device = (
        job.devices.resolve(choices.device, plugins=plugins)
        if choices.device
        else _device(job, subject, plugins, notices)
    )
    if case.graph:
        job.report(Progress("Looking for the model"))
        case = await off_loop(_with_graph, subject, choices.model, notices)
        return replace(case, device=device.id, runtime=runtime), notices
    library = await job.library_for(choices.model or case.model.name)

    def find(report: Reporter) -> Model:
        report(Progress("Looking for the model"))
        model = library.find(choices.model) if choices.model else _find(library, subject, device, notices)
        path = library.prepare(model, device.layout, report)
        _refuse_early(path)
        if case.model.files and not _has_files(path, case.model.files) and _MADE_UP not in notices:
            notices.append(f"The files of {model.name} are not the ones that this Case was saved with.")
        return model

    model = await in_thread(find, job.report)
    name = model.name if library is job.library else self_test.NAME
    reference = replace(case.model, name=name) if not notices and not choices.model else ModelRef(name)
    if unknown := ", ".join(subject.unknown_options[:10]):
        notices.append(f"A newer DML Chat set the option {unknown}, which this version lacks, so it runs without that.")
    backend = choices.backend or case.backend
    if choices.runtime and not choices.backend and (notice := on_named_release(backend, choices.runtime)):
        backend, notices = "genai", [*notices, notice]
    case = replace(case, model=reference, device=device.id, runtime=runtime, backend=backend)
    return replace(case, adapter=_adapter(subject)), notices


def _with_graph(subject: Subject, chosen: str | None, notices: list[str]) -> Case:
    """Return a bare graph's Case with the paths of its files on this computer."""
    case = subject.case
    assert case.graph

    def own(name: str | None) -> Path | None:  # a path from a report, or on a network share, is never accessed
        return Path(name) if name and subject.report is None and _is_local(name) and Path(name).is_file() else None

    file, inputs = Path(chosen).absolute() if chosen else own(case.model.name), own(case.graph.inputs)
    if file is None and subject.model_in:
        folder = _unpacked(subject.model_in, notices)
        file, inputs = min(folder.glob("*.onnx"), default=None), next(folder.glob(INPUTS_NAME), None)
    if file is None:
        raise ModelNotHereError(ModelRef(PureWindowsPath(case.model.name).name))
    if file.is_dir():
        file /= PureWindowsPath(case.model.name).name
    open_graph(file)  # which refuses an unsafe one, before any release of the runtime is installed for it
    if case.model.files and sha256(file) not in case.model.files.values() and _MADE_UP not in notices:
        notices.append(f"{file.name} is not the file that this Case was saved with.")
    if case.graph.inputs and not inputs:
        notices.append("The real inputs are not here, so made-up ones of the same shapes are used.")
    return replace(case, model=ModelRef(str(file)), graph=replace(case.graph, inputs=inputs and str(inputs)))


def _unpacked(report: Path, notices: list[str]) -> Path:
    folder, is_made_up = unpack_model(report, paths.home() / "lab")
    notices += [_MADE_UP] * is_made_up
    return folder


def _refuse_early(path: Path) -> None:
    """Refuse an unsafe model, as each of its runs would, before any release of the runtime is installed for it."""
    try:
        folder = open_folder(path)
    except UserError:
        return  # the run says what is wrong with it
    require_safe(folder)


def _device(job: Job, subject: Subject, plugins: bool, notices: list[str]) -> Device:
    """Return the local device that is closest to the one that the Case ran on, and add a notice if it differs."""
    wanted, theirs = subject.case.device, subject.expected.device if subject.expected else None
    if theirs and not provider_of(theirs).is_gpu:
        return job.devices.cpu
    if subject.report is None:
        with contextlib.suppress(UserError):
            return job.devices.resolve(wanted, plugins=plugins)
    # Another computer's GPU number means nothing here, so look for a GPU with the same name.
    alike = [d for d in job.devices.usable(plugins=plugins) if theirs and d.provider == theirs.provider]
    twin = next((d for d in alike or job.devices.usable(plugins=plugins) if theirs and d.name == theirs.name), None)
    device = (
        twin
        or next((d for d in alike if d.is_alternative), None)
        or job.devices.resolve(CPU if wanted == CPU else "auto", plugins=plugins)
    )
    if not twin and (theirs or wanted not in ("auto", CPU)):
        notices.append(f"{theirs.name if theirs else wanted} is not in this computer, so {device.label} is used.")
    return device


def _find(library: Library, subject: Subject, device: Device, notices: list[str]) -> Model:
    """Return the model that matches the Case's: by file hashes, by source, the one in the report, or else by name."""
    wanted, models = subject.case.model, library.models()
    # Only the user's own Case may name a folder. A path from a report, or on a network share, is never accessed.
    if subject.report is None and _is_local(wanted.name) and not library.get(wanted.name):
        with contextlib.suppress(UserError):
            models.insert(0, library.find(wanted.name))
    named = PureWindowsPath(wanted.name).name.casefold()
    models.sort(key=lambda model: Path(model.name).name.casefold() != named)

    def candidates() -> Iterator[Model]:
        if wanted.files:
            yield from (
                m for m in models if any(_has_files(p, wanted.files) for p in {m.path, m.path_for(device.layout)})
            )
        if wanted.source:
            yield from (m for m in models if (m.entry.source, m.entry.precision) == (wanted.source, wanted.precision))
        if subject.model_in:
            yield library.find(str(_unpacked(subject.model_in, notices)))
        yield from (model for model in models if Path(model.name).name.casefold() == named)

    if model := next(candidates(), None):
        return model
    raise ModelNotHereError(wanted)


def _has_files(folder: Path, hashes: dict[str, str]) -> bool:
    """Return whether `folder` holds files with these names and SHA-256 hashes.

    The smallest files are hashed first, so that a different model is ruled out before its weights are read.
    """
    files = [file for file in folder.glob("[!.]*") if file.is_file() and file.name in hashes]
    files.sort(key=lambda file: file.stat().st_size)
    return len(files) == len(hashes) and all(sha256(file) == hashes[file.name] for file in files)


def _adapter(subject: Subject) -> str | None:
    name = subject.case.adapter
    if name is None or (subject.report is None and _is_local(name)):
        return name
    stem = PureWindowsPath(name).name
    if stored := [each for each in AdapterStore(paths.adapters()).names() if each.casefold() == stem.casefold()]:
        return stored[0]
    raise UserError(f"It uses the LoRA adapter '{stem[:200]}', which is not here. Add it under that name first.")


def _is_local(name: str) -> bool:
    """Return whether a path is safe to look at. Touching a network path sends Windows credentials to its server."""
    return not re.match(r"[\\/][\\/?]|~[^\\/]", name.strip()) and "\0" not in name
