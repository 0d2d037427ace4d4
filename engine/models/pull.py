"""Download a model from the hub into the library. A GenAI folder is kept as it is, and anything else is converted."""

import contextlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec.structs import replace

from engine.base.download import Download, matches
from engine.base.errors import NoSpaceError, UserError
from engine.base.files import convert_json, decode_json, delete, link, rename
from engine.base.progress import Reporter
from engine.base.staging import Job
from engine.models import converting, remote_gguf
from engine.models.convert import plan_conversion, require_experts
from engine.models.convert.sources.checkpoint import read_config
from engine.models.convert.sources.encoder import is_encoder, read_encoder_config
from engine.models.convert.sources.source import UnsupportedModelError
from engine.models.entries import CHECKPOINT, READY, Model, ModelEntry, homes_in
from engine.models.folder import CONFIG_NAME, choose_variant, open_folder
from engine.models.gguf import files as gguf_files
from engine.models.hub import Address, RemoteFile, Repository, parse_address
from engine.models.library import Library
from engine.models.manifest import write_manifest
from engine.models.names import CHECKPOINT_FILES, DEFAULT_PRECISION, POOLING_NAME, Precision

# The most disk space that a conversion takes, as a multiple of a 16-bit checkpoint's size.
_CONVERTED_SHARE = {"fp32": 2.4, "int8": 0.8, "int4": 0.6}


@dataclass(frozen=True)
class _Wanted:
    """What an address means: the model's entry and default name, its files, and the room that its conversion takes."""

    entry: ModelEntry
    name: str
    files: list[RemoteFile]
    converted_bytes: int
    require_convertible: Callable[[], None] | None = None  # raises a UserError if a checkpoint's settings rule that out


def pull_model(
    library: Library, text: str, name: str | None, precision: Precision | None, provider: str, report: Reporter
) -> Model:
    """Download the model at the address `text` and return it. One that is in the library is not fetched again.

    The same repository at a revision that the address names counts as another model. A model that cannot be converted
    is refused before the long download.
    """
    asked = parse_address(text)
    library.place.require()
    repository = Repository(asked, report)
    wanted = (_want_gguf if _means_gguf(repository) else _want_folder)(repository, precision, provider)
    entry = replace(wanted.entry, revision=repository.revision, has_own_defaults=True)
    with library.staging.job(entry.origin, report) as job:
        is_pinned = asked.revision not in (None, "main")  # a browser's address has "main" in it
        if existing := library.existing(name, wanted.name, entry if is_pinned else replace(entry, revision=None)):
            return existing
        if wanted.require_convertible:
            wanted.require_convertible()
        download = _fetch(repository, wanted, job, report)
        (home := job.work / "home").mkdir()
        try:
            if entry.checkpoint:
                converting.convert_into(home / entry.folder, download, entry, report)
            else:
                open_folder(download)
        except NoSpaceError:
            raise
        except UserError:
            delete(download)  # these very files would fail again
            raise
        rename(download, home / (entry.checkpoint or READY))
        return library.install(home, name, wanted.name, entry, report)


def download_again(library: Library, job: Job, model: Model, report: Reporter) -> bool:
    """Replace a model's downloaded files with those of the same commit, fetching only what is missing or damaged.

    Return False if the new files have to wait, because the model is loaded.
    """
    address, entry = parse_address(model.entry.origin), model.entry
    repository = Repository(Address(address.repository, address.subfolder, entry.revision), report)
    if entry.quantisation:
        files = _want_gguf(repository, entry.precision, entry.folder)
    else:
        files = _want_folder(repository, entry.precision, entry.folder, is_known=True)
    download = _fetch(repository, files, job, report)
    return converting.put_in_place(library.staging, job, model, download, entry.checkpoint or READY)


def _means_gguf(repository: Repository) -> bool:
    """Return whether the address names a GGUF file or a quantisation, or a place that has no other kind of model."""
    address = repository.address
    if address.quantisation or gguf_files.has_gguf_name(address.subfolder):
        return True
    below = (file.path for file in repository.files if file.path.is_relative_to(address.subfolder))
    has_other = any(path.name == CONFIG_NAME or path.match("model*.safetensors") for path in below)
    return not has_other and bool(remote_gguf.models_in(repository))


def _want_gguf(repository: Repository, precision: Precision | None, provider: str) -> _Wanted:
    model = remote_gguf.choose_model(repository)
    opened = remote_gguf.HeaderReader(repository).open(model)
    entry = ModelEntry(
        folder=provider,
        checkpoint=CHECKPOINT,
        precision=gguf_files.precision_for(opened.headers, precision),
        source=f"{repository.address.repository}/{model.path}",
        quantisation=gguf_files.quantisation_of(opened.headers[0]),
    )
    size_bytes = plan_conversion(opened.source, provider, entry.precision).size_bytes
    return _Wanted(entry, gguf_files.stem_of(model.path.name), opened.files, size_bytes)


def _want_folder(
    repository: Repository, precision: Precision | None, provider: str, *, is_known: bool = False
) -> _Wanted:
    """Return the GenAI folder or the checkpoint at the address. If it `is_known`, its config.json is not fetched."""
    repository.address = address = Address(repository.address.repository, _choose_subfolder(repository, provider))
    name = "-".join(filter(None, [address.repository.split("/")[1], PurePosixPath(address.subfolder).name]))
    files = repository.files_in(address.subfolder)
    if any(file.path.name == CONFIG_NAME for file in files):
        return _Wanted(ModelEntry(folder=READY, source=str(address)), name, files, 0)
    poolings = [file for file in repository.files if file.path.parent.parent == PurePosixPath(address.subfolder)]
    files = _checkpoint_files(address, files + [file for file in poolings if file.saved_name == POOLING_NAME][:1])
    named, config_name = {file.saved_name: file for file in files}, f"The config.json of {address}"
    settings = {} if is_known else decode_json(repository.read(named["config.json"]), config_name)
    document = convert_json(settings, dict[str, Any], config_name)
    embeds = is_encoder(document)

    def require_convertible() -> None:
        if embeds:
            read_encoder_config(document, address.repository, has_modules="modules.json" in named)
        else:
            family, config = read_config(document, address.repository)
            require_experts(family.describe(config, {}), address.repository, provider)

    precision = "fp32" if embeds else precision or DEFAULT_PRECISION
    entry = ModelEntry(
        folder=provider, checkpoint=CHECKPOINT, precision=precision, source=str(address), is_encoder=embeds
    )
    converted_bytes = int(sum(file.size for file in files) * _CONVERTED_SHARE[precision])
    return _Wanted(entry, name, files, converted_bytes, require_convertible)


def _fetch(repository: Repository, wanted: _Wanted, job: Job, report: Reporter) -> Path:
    """Return a folder with exactly the wanted files. Those that the library has are shared through hard links."""
    entry, files = wanted.entry, wanted.files
    folder = job.download_folder(entry.origin, sum(file.size for file in files))
    names = {file.saved_name for file in files}
    for path in folder.iterdir():
        if path.name not in names and path.name.removesuffix(".part") not in names:
            delete(path)
    known = [home / (entry.checkpoint or READY) for home in homes_in(job.root)]
    for file in files:
        for candidate in (each / file.saved_name for each in known if not (folder / file.saved_name).exists()):
            with contextlib.suppress(OSError):
                if matches(candidate, Download("", file.size, file.sha256, file.git_hash)):
                    _share(candidate, folder / file.saved_name)
    repository.download(files, folder, report, wanted.converted_bytes)
    for name in names:
        if f"{name}.part" not in names:
            delete(folder / f"{name}.part")
    write_manifest(folder)
    return folder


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
    names = {file.saved_name for file in files}
    weights = [file for file in files if file.path.match("model*.safetensors")]
    missing = [name for name in ("config.json", "tokenizer.json") if name not in names]
    if missing or not weights:
        raise UnsupportedModelError(f"it has no {(missing or ['model.safetensors'])[0]}", address.repository)
    return [file for file in files if file.saved_name in CHECKPOINT_FILES] + weights
