"""Keep the models that the user has, each in a home of its own: see engine.models.entries.

Every change is a job of engine.base.staging, so a model appears or goes in one step, whatever other processes do.
"""

import contextlib
from pathlib import Path

from msgspec.structs import replace

from engine.base.errors import TooNewError, UserError
from engine.base.files import delete, flush_all, publish
from engine.base.progress import Reporter
from engine.base.staging import Staging, set_aside
from engine.models import converting
from engine.models.entries import LostEntryError, Model, ModelEntry, homes_in, read_model, write_entry
from engine.models.folder import CONFIG_NAME, choose_variant, is_checkpoint, open_folder, variant_configs
from engine.models.gguf import files
from engine.models.gguf.header import read_file_header
from engine.models.names import DEFAULT_PRECISION, Precision, legal_name, natural_name, require_name
from engine.models.place import Place


class Library:
    """Lists, adds, converts and removes the models under one folder. Several processes may share that folder."""

    def __init__(self, place: Path | Place) -> None:
        self.place = Place(place) if isinstance(place, Path) else place
        self.staging = Staging(self.place.require, self.place.guard)

    @property
    def root(self) -> Path:
        return self.place.folder

    def scan(self) -> tuple[list[Model], list[str]]:
        """Return the models, and a message for each entry that cannot be read."""
        models, problems = [], []
        for home in homes_in(self.root):
            try:
                models.append(model := read_model(home))
                if model.entry_problem:
                    problems.append(f'{model.entry_problem} Restore it with: dmlchat models repair "{model.name}"')
            except UserError as error:
                problems += [str(error)] if home.exists() else []  # another process may just have removed it
        return models, problems

    def models(self) -> list[Model]:
        return self.scan()[0]

    def get(self, name: str) -> Model | None:
        """Return the model of this name, whatever its capitals, or None if the library has none."""
        with contextlib.suppress(LostEntryError):  # another process may be removing or moving it, so look twice
            return _model_in(self.root, name)
        return _model_in(self.root, name)

    def find(self, name_or_path: str) -> Model:
        """Return the model that a user means: by its name, by the repository that it was pulled from, or by a path."""
        model = self.get(name_or_path) or next((m for m in self.models() if m.entry.source == name_or_path), None)
        if model:
            return model
        path = _as_folder(Path(name_or_path))
        if not name_or_path or not path.exists():
            raise UserError(f"There is no model named '{name_or_path}', and no such folder. {self.offer()}")
        return Model(str(path), path, ModelEntry(folder=str(path)))

    def prepare(self, model: Model, provider: str, report: Reporter) -> Path:
        """Return the model's folder for `provider`, after converting it if that folder is missing or out of date."""
        return converting.prepare(self.staging, model, provider, report)

    def add(self, path: Path, name: str | None, precision: Precision | None, provider: str, report: Reporter) -> Model:
        """Add a model from the disk. A GenAI folder is used where it is, and a checkpoint or GGUF file is converted.

        If `path` holds several variants in subfolders, the one for `provider` is taken. Adding the same model again
        returns the existing one.
        """
        path = _as_folder(path)
        if not path.exists():
            raise UserError(f"There is no file or folder {path}. Check the path.")
        natural = natural_name(path)
        if not is_checkpoint(path) and not (path / CONFIG_NAME).exists():
            variants = variant_configs(path)
            if chosen := next(iter(variants)) if len(variants) == 1 else choose_variant(variants, provider):
                path = path / chosen
                natural = f"{natural}-{path.name}"
        if gguf := None if (path / CONFIG_NAME).exists() else files.gguf_at(path):
            natural, entry = files.name_of(gguf), _gguf_entry(gguf, precision, provider)
        elif is_checkpoint(path):
            is_encoder = converting.holds_encoder(path)
            entry = ModelEntry(
                folder=provider,
                checkpoint=str(path),
                precision="fp32" if is_encoder else precision or DEFAULT_PRECISION,
                fingerprint=converting.fingerprint(path),
                is_encoder=is_encoder,
            )
        else:
            entry = ModelEntry(folder=str(path), is_encoder=open_folder(path).traits.encoding is not None)
        entry = replace(entry, has_own_defaults=True)
        with self.staging.job(entry.origin, report) as job:
            if existing := self.existing(name, natural, entry):
                return existing
            (home := job.work / "home").mkdir()
            if entry.checkpoint:
                converting.convert_into(home / entry.folder, Path(entry.checkpoint), entry, report)
            return self.install(home, name, natural, entry, report)

    def remove(self, name: str) -> Path:
        """Delete a model's entry and what we downloaded or converted for it, and return the folder that held them."""
        with self.staging.guard() as root:
            if (home := _home_of(root, name)) is None:
                raise UserError(f"There is no model named '{name}'. {self.offer()}")
            aside = _set_aside(home)
        delete(aside)
        return home

    def existing(self, wanted: str | None, natural: str, entry: ModelEntry) -> Model | None:
        """Return the model that `entry` describes if the library has it, or raise a UserError if `wanted` is taken."""
        return _choose_name(self.root, wanted, natural, entry)[1]

    def install(self, home: Path, wanted: str | None, natural: str, entry: ModelEntry, report: Reporter) -> Model:
        """Make a folder that a job has built the home of a new model, named `wanted` or else after `natural`."""
        write_entry(home, entry)
        flush_all(home)  # which is slow, and so is done before the guard is taken
        with self.staging.guard(report) as root:
            name, existing = _choose_name(root, wanted, natural, entry)
            if existing:
                return existing
            if without_entry := _home_of(root, name):
                delete(_set_aside(without_entry))
            return Model(name, publish(home, root / name), entry)

    def offer(self) -> str:
        """Return a sentence for an error message, which says what models there are to choose from."""
        names = ", ".join(model.name for model in self.models())
        empty = self.place.problem or "There is no model yet. Get one with 'dmlchat models pull'."
        return f"The library has: {names}." if names else empty


def _gguf_entry(file: Path, precision: Precision | None, provider: str) -> ModelEntry:
    headers = [read_file_header(part) for part in files.parts_of(file)]
    return ModelEntry(
        folder=provider,
        checkpoint=str(file),
        precision=files.precision_for(headers, precision),
        fingerprint=converting.fingerprint(file),
        quantisation=files.quantisation_of(headers[0]),
    )


def _set_aside(home: Path) -> Path:
    try:
        return set_aside(home)
    except PermissionError as error:
        raise UserError(f"{home.name} is in use. Eject it in every DML Chat window, then try again.") from error


def _home_of(root: Path, name: str) -> Path | None:
    return next((home for home in homes_in(root) if home.name.casefold() == name.casefold()), None)


def _model_in(root: Path, name: str) -> Model | None:
    home = _home_of(root, name)
    return read_model(home) if home else None


def _choose_name(root: Path, wanted: str | None, natural: str, entry: ModelEntry) -> tuple[str, Model | None]:
    """Return a name for `entry`, and the model of that name if the library already has this very model.

    A name that the user `wanted` is taken as it is, or refused. Otherwise the `natural` name gets a suffix until it is
    free. A home that has lost its entry counts as free, unless the new model's files are in it.
    """
    base = legal_name(natural) if wanted is None else require_name(wanted)
    suffixes = ["", *([f"-{entry.precision}"] if entry.precision else []), *(f"-{n}" for n in range(2, 100))]
    homes = {home.name.casefold(): home for home in homes_in(root)}
    taken = {path.name.casefold() for path in root.glob("*")}
    free = []
    for name in [base] if wanted else [base + suffix for suffix in suffixes]:
        if home := homes.get(name.casefold()):
            try:
                if (other := read_model(home)).entry.is_same_model(entry):
                    return name, other
            except LostEntryError:
                free += [] if Path(entry.origin).is_relative_to(home.resolve()) else [name]
            except TooNewError:
                pass
        elif name.casefold() not in taken:
            free.append(name)
    if not free:
        raise UserError(f"Another model is named '{base}'. Choose another name, or remove that model first.")
    return free[0], None


def _as_folder(path: Path) -> Path:
    """Return the absolute form of `path`. A file inside a GenAI folder stands for that folder.

    A GGUF file stands for itself. If it is a link, as in Hugging Face's cache, only the link has its name and parts.
    """
    if files.is_gguf(path := path.expanduser()):
        return path.parent.resolve() / path.name
    return (path.parent if path.is_file() and (path.parent / CONFIG_NAME).is_file() else path).resolve()
