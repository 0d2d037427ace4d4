"""Download a model from the hub into the library. A GenAI folder is kept as it is, and a checkpoint is converted."""

import shutil
from pathlib import PurePosixPath

from engine.base.errors import UserError
from engine.events import Progress, Reporter
from engine.models.convert.architecture import UnsupportedModelError, read_architecture
from engine.models.folder import CONFIG_NAME, choose_variant, open_folder
from engine.models.hub import Address, RemoteFile, Repository, parse_address
from engine.models.library import Library, Model, ModelEntry
from engine.models.names import DEFAULT_PRECISION, TOKENIZER_FILES, Precision

_CHECKPOINT_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES)
# The most disk space that a conversion takes, as a multiple of a 16-bit checkpoint's size.
_CONVERTED_SHARE = {"fp32": 2.4, "int8": 0.8, "int4": 0.6}


def pull_model(
    library: Library, text: str, name: str | None, precision: Precision | None, provider: str, report: Reporter
) -> Model:
    """Download the model at the address `text` and return it. One that is in the library is not fetched again."""
    address = parse_address(text)
    report(Progress(f"Looking up {address.repository}"))
    repository = Repository(address)
    repository.address = address = Address(address.repository, _choose_subfolder(repository, provider))
    files = repository.files_in(address.subfolder)
    natural = address.repository.split("/")[1]
    if address.subfolder:
        natural += f"-{PurePosixPath(address.subfolder).name}"
    if any(file.path.name == CONFIG_NAME for file in files):
        entry = ModelEntry(folder="ready", source=str(address), revision=repository.revision)
    else:
        files = _checkpoint_files(address, files)
        entry = ModelEntry(
            folder=provider,
            checkpoint="source",
            precision=precision or DEFAULT_PRECISION,
            source=str(address),
            revision=repository.revision,
        )
    with library.workspace(repository.key, report) as workspace:
        name, existing = library.choose_name(name, natural, entry)
        if existing:
            return existing
        if entry.precision:
            source = workspace / "source"
            repository.download([file for file in files if file.path.name == "config.json"], source, lambda _: None)
            try:
                read_architecture(source / "config.json", address.repository)  # refuse it before the long download
            except UserError:
                shutil.rmtree(source)
                raise
            spare_bytes = int(sum(file.size for file in files) * _CONVERTED_SHARE[entry.precision])
            repository.download(files, source, report, spare_bytes)
        else:
            repository.download(files, workspace / entry.folder, report)
            open_folder(workspace / entry.folder)
        return library.install(workspace, name, entry, report)


def _choose_subfolder(repository: Repository, provider: str) -> str:
    """Return the repository's folder to download: the one that was asked for, or its variant for `provider`."""
    wanted = PurePosixPath(repository.address.subfolder)
    below = [file.path for file in repository.files if file.path.is_relative_to(wanted)]
    if not below:
        raise UserError(f"{repository.address} has no files. Check the subfolder's spelling.")
    variants = sorted(str(path.parent) for path in below if path.name == CONFIG_NAME)
    if not variants or str(wanted) in variants:
        return repository.address.subfolder
    if chosen := variants[0] if len(variants) == 1 else choose_variant(variants, provider):
        return chosen
    raise UserError(f"No folder of {repository.address} is named for this device. Pull one of: {', '.join(variants)}")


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
