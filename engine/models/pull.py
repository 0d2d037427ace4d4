"""Download a model from the hub into the library. A GenAI folder is kept as it is, and a checkpoint is converted."""

import contextlib
import shutil
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from engine.base.download import Download, matches
from engine.base.errors import UserError
from engine.base.files import delete, link
from engine.base.progress import Reporter
from engine.base.staging import Job
from engine.models import converting
from engine.models.convert.architecture import UnsupportedModelError, read_architecture
from engine.models.entries import CHECKPOINT, READY, Model, ModelEntry, homes_in
from engine.models.folder import CONFIG_NAME, choose_variant, open_folder
from engine.models.hub import Address, RemoteFile, Repository, parse_address
from engine.models.library import Library
from engine.models.manifest import write_manifest
from engine.models.names import DEFAULT_PRECISION, TOKENIZER_FILES, Precision

_CHECKPOINT_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES)
# The most disk space that a conversion takes, as a multiple of a 16-bit checkpoint's size.
_CONVERTED_SHARE = {"fp32": 2.4, "int8": 0.8, "int4": 0.6}


def pull_model(
    library: Library, text: str, name: str | None, precision: Precision | None, provider: str, report: Reporter
) -> Model:
    """Download the model at the address `text` and return it. One that is in the library is not fetched again.

    The same repository at a revision that the address names counts as another model.
    """
    asked = parse_address(text)
    library.place.require()
    repository = Repository(asked, report)
    repository.address = address = Address(asked.repository, _choose_subfolder(repository, provider), asked.revision)
    natural = address.repository.split("/")[1]
    if address.subfolder:
        natural += f"-{PurePosixPath(address.subfolder).name}"
    entry = ModelEntry(folder=READY, source=str(address), revision=repository.revision)
    if not any(file.path.name == CONFIG_NAME for file in repository.files_in(address.subfolder)):
        entry = replace(entry, folder=provider, checkpoint=CHECKPOINT, precision=precision or DEFAULT_PRECISION)
    files = _files_for(entry, repository)
    with library.staging.job(str(address), report) as job:
        is_pinned = asked.revision not in (None, "main")  # a browser's address has "main" in it
        if existing := library.existing(name, natural, entry if is_pinned else replace(entry, revision=None)):
            return existing
        if entry.checkpoint:  # an unsupported model is refused before the long download
            repository.download([file for file in files if file.path.name == "config.json"], job.work, lambda _: None)
            read_architecture(job.work / "config.json", address.repository)
        download = job.download_folder(str(address), sum(file.size for file in files))
        _fetch(repository, files, entry, job, download, report)
        (home := job.work / "home").mkdir()
        try:
            if entry.checkpoint:
                converting.convert_into(home / entry.folder, download, entry, report)
            else:
                open_folder(download)
        except UserError:
            delete(download)  # these very files would fail again
            raise
        download.rename(home / (entry.checkpoint or READY))
        return library.install(home, name, natural, entry, report)


def download_again(library: Library, job: Job, model: Model, report: Reporter) -> bool:
    """Replace a model's downloaded files with those of the same commit, fetching only what is missing or damaged.

    Return False if the new files have to wait, because the model is loaded.
    """
    address = parse_address(model.entry.origin)
    repository = Repository(Address(address.repository, address.subfolder, model.entry.revision), report)
    files = _files_for(model.entry, repository)
    download = job.download_folder(str(address), sum(file.size for file in files))
    _fetch(repository, files, model.entry, job, download, report)
    return converting.put_in_place(library.staging, job, model, download, model.entry.checkpoint or READY)


def _files_for(entry: ModelEntry, repository: Repository) -> list[RemoteFile]:
    files = repository.files_in(repository.address.subfolder)
    return _checkpoint_files(repository.address, files) if entry.checkpoint else files


def _fetch(
    repository: Repository, files: list[RemoteFile], entry: ModelEntry, job: Job, folder: Path, report: Reporter
) -> None:
    """Make `folder` hold exactly `files`. A checkpoint that the library has already is shared through hard links."""
    names = {file.path.name for file in files}
    for path in folder.iterdir():
        if path.name not in names and path.name.removesuffix(".part") not in names:
            delete(path)
    known = [home / (entry.checkpoint or READY) for home in homes_in(job.root)]
    for file in files:
        for candidate in (each / file.path.name for each in known if not (folder / file.path.name).exists()):
            with contextlib.suppress(OSError):
                if matches(candidate, Download("", file.size, file.sha256, file.git_hash)):
                    _share(candidate, folder / file.path.name)
    share = _CONVERTED_SHARE[entry.precision] if entry.precision else 0
    repository.download(files, folder, report, int(sum(file.size for file in files) * share))
    for name in names:
        if f"{name}.part" not in names:
            delete(folder / f"{name}.part")
    write_manifest(folder)


def _share(source: Path, target: Path) -> None:
    """Link a file of weights. Any other file is copied, because an edit of it must change only one model."""
    if source.suffix in (".json", ".jinja") or not link(source, target):
        shutil.copyfile(source, target)


def _choose_subfolder(repository: Repository, provider: str) -> str:
    """Return the repository's folder to download: the one that was asked for, or its variant for `provider`."""
    wanted = PurePosixPath(repository.address.subfolder)
    below = [file for file in repository.files if file.path.is_relative_to(wanted)]
    if not below:
        raise UserError(f"{repository.address} has no files. Check the subfolder's spelling.")
    configs = {str(file.path.parent): file for file in below if file.path.name == CONFIG_NAME}
    if not configs or str(wanted) in configs:
        return repository.address.subfolder
    if len(configs) == 1:
        return next(iter(configs))
    if chosen := choose_variant({name: repository.read(file) for name, file in configs.items()}, provider):
        return chosen
    listed = ", ".join(sorted(configs))
    raise UserError(f"No folder of {repository.address} is made for this device. Pull one of: {listed}")


def _checkpoint_files(address: Address, files: list[RemoteFile]) -> list[RemoteFile]:
    """Return those of `files` that the converter needs, or raise a UserError if they do not make a checkpoint."""
    names = {file.path.name for file in files}
    weights = [file for file in files if file.path.match("model*.safetensors")]
    if any(name.endswith(".gguf") for name in names) and not weights:
        raise UserError(f"{address} holds GGUF files, which ONNX Runtime cannot run. Pull the original repository.")
    missing = [name for name in ("config.json", "tokenizer.json") if name not in names]
    if missing or not weights:
        raise UnsupportedModelError(f"it has no {(missing or ['model.safetensors'])[0]}", address.repository)
    return [file for file in files if file.path.name in _CHECKPOINT_FILES] + weights
