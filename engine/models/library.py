"""Keep the models that the user has, each in a folder of its own:

    NAME/model.json    the entry, which says where the files are and where they came from
    NAME/source/       a downloaded checkpoint, kept so that it can be converted for another provider
    NAME/cpu/          a conversion, which is a whole GenAI folder; likewise dml/ and webgpu/
    NAME/ready/        a downloaded GenAI folder

A model is built in a workspace under .partial, and appears in the library by one rename, so it is never seen half
made. A folder that belongs to the user is only ever read. engine.models.conversions says how a conversion is replaced.
"""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from engine.base.background import AbandonedError
from engine.base.errors import UserError
from engine.base.files import publish, write_json
from engine.base.formats import JsonFormat
from engine.base.units import format_bytes
from engine.case import ModelRef
from engine.events import Progress, Reporter
from engine.models import conversions
from engine.models.folder import (
    CONFIG_NAME,
    choose_variant,
    file_hashes,
    is_checkpoint,
    open_folder,
    variants_in,
)
from engine.models.names import DEFAULT_PRECISION, Precision, cached_repository, legal_name, natural_name, require_name
from engine.providers.table import provider_named

LIBRARY_VERSION = 1
ENTRY_NAME = "model.json"

_log = logging.getLogger(__name__)


class ModelEntry(msgspec.Struct, frozen=True, kw_only=True):
    """The content of a model's model.json, which says where its files are and where they came from.

    Paths are relative to the entry's folder when the files are ours, and absolute when they are the user's.
    """

    version: int = LIBRARY_VERSION
    folder: str  # the GenAI folder; for a converted model, the first one made
    checkpoint: str | None = None  # set only for a model that we convert
    precision: Precision | None = None
    source: str | None = None  # its address on the hub, if it was downloaded
    revision: str | None = None  # the commit that was downloaded


_ENTRY_FORMAT = JsonFormat(ModelEntry, LIBRARY_VERSION)


@dataclass(frozen=True)
class Model:
    """A model in the library, or a GenAI folder that the user named by its path. `home` holds its entry."""

    name: str
    home: Path
    entry: ModelEntry

    @property
    def path(self) -> Path:
        """The model's GenAI folder. Of a model with several conversions, it is the one that was made first."""
        folder = self.home / self.entry.folder
        return conversions.folder_in_use(folder) if self.entry.checkpoint else folder

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.path.glob("*") if file.is_file())

    @property
    def repository(self) -> str | None:
        """The Hugging Face repository that the weights came from, as OWNER/NAME, or None if that is not known."""
        if self.entry.source:
            return "/".join(self.entry.source.split("/")[:2])
        return cached_repository(self.home / (self.entry.checkpoint or self.entry.folder))

    def path_for(self, provider: str) -> Path:
        """Return the folder to load for `provider`, which may not exist until `Library.prepare` has converted it.

        If the checkpoint is gone, a GPU provider that can run the CPU's graphs borrows the first conversion.
        """
        if not self.entry.checkpoint:
            return self.path
        own = conversions.folder_in_use(self.home / provider)
        can_have = own.exists() or (self.home / self.entry.checkpoint).is_dir()
        can_borrow = provider_named(provider).is_gpu and provider_named(provider).runs_cpu_graphs
        return self.path if can_borrow and not can_have else own

    def reference(self, provider: str) -> ModelRef:
        """Return what identifies this model in a Case, including the hashes of its files for `provider`.

        It reads every file, so it takes a second or two for each gigabyte.
        """
        path, entry = self.path_for(provider), self.entry
        return ModelRef(
            self.name, entry.source, entry.revision, entry.precision, file_hashes(path) if path.is_dir() else {}
        )


class Library:
    """Lists, adds, converts and removes the models under one folder. Several processes may share that folder."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def scan(self) -> tuple[list[Model], list[str]]:
        """Return the models, and a message for each entry that cannot be read."""
        models, problems = [], []
        for path in sorted(self.root.glob(f"*/{ENTRY_NAME}"), key=lambda path: path.parent.name.casefold()):
            try:
                models.append(self._read(path.parent))
            except UserError as error:
                problems.append(str(error))
        return models, problems

    def models(self) -> list[Model]:
        return self.scan()[0]

    def get(self, name: str) -> Model | None:
        """Return the model of this name, whatever its capitals, or None if the library has none."""
        home = self._home_of(name)
        return self._read(home) if home else None

    def find(self, name_or_path: str) -> Model:
        """Return the model that a user means: by its name, by the repository that it was pulled from, or by a path."""
        model = self.get(name_or_path) or next((m for m in self.models() if m.entry.source == name_or_path), None)
        if model:
            return model
        path = _as_folder(Path(name_or_path))
        if not name_or_path or not path.exists():
            raise UserError(f"There is no model named '{name_or_path}', and no such folder. {self._offer()}")
        return Model(str(path), path, ModelEntry(folder=str(path)))

    def prepare(self, model: Model, provider: str, report: Reporter) -> Path:
        """Return the model's folder for `provider`, after converting it if that folder is missing or out of date.

        Only a first conversion can fail. If an out-of-date one cannot be replaced, it stays in use.
        """
        path = model.path_for(provider)
        if not model.entry.checkpoint:
            return path
        checkpoint = model.home / model.entry.checkpoint
        if path.exists():
            with contextlib.suppress(OSError):  # such as a library on a read-only drive
                self._update_conversion(model, checkpoint, provider, report)
        else:
            with self.workspace(model.name, report) as workspace:
                if not model.path_for(provider).exists():  # another process may have been quicker
                    publish(_convert(checkpoint, workspace, provider, model.entry, report), path)
        return model.path_for(provider)

    def add(self, path: Path, name: str | None, precision: Precision | None, provider: str, report: Reporter) -> Model:
        """Add a model from the disk. A GenAI folder is used where it is, and a checkpoint is converted.

        If `path` holds several variants in subfolders, the one for `provider` is taken. Adding the same model again
        returns the existing one.
        """
        path = _as_folder(path)
        if not path.exists():
            raise UserError(f"There is no folder {path}. Check the path.")
        natural = natural_name(path)
        if not is_checkpoint(path) and not (path / CONFIG_NAME).exists():
            variants = [variant.relative_to(path).as_posix() for variant in variants_in(path)]
            if chosen := variants[0] if len(variants) == 1 else choose_variant(variants, provider):
                path = path / chosen
                natural = f"{natural}-{path.name}"
        if is_checkpoint(path):
            entry = ModelEntry(folder=provider, checkpoint=str(path), precision=precision or DEFAULT_PRECISION)
        else:
            open_folder(path)
            entry = ModelEntry(folder=str(path))
        name, existing = self.choose_name(name, natural, entry)
        if existing:
            return existing
        with self.workspace(name, report) as workspace:
            return self.install(workspace, name, entry, report)

    def remove(self, name: str) -> Path:
        """Delete a model's entry and what we downloaded or converted for it, and return the folder that held them."""
        home = self._home_of(name)
        if home is None:
            raise UserError(f"There is no model named '{name}'. {self._offer()}")
        # On Windows the rename fails while a worker has the files open, and then nothing is lost.
        with tempfile.TemporaryDirectory(prefix=".removed-", dir=self.root, ignore_cleanup_errors=True) as bin_:
            try:
                home.rename(Path(bin_) / "model")
            except PermissionError as error:
                raise UserError(f"{home.name} is in use. Eject it in every DML Chat window, then try again.") from error
        return home

    def copy_to(self, root: Path, report: Reporter) -> list[Path]:
        """Copy the library to `root`, as the first half of a move, and return the folders that were copied.

        The caller deletes those once it has switched to the new place.
        """
        homes = [path.parent for path in self.root.glob(f"*/{ENTRY_NAME}")]
        if root.resolve().is_relative_to(self.root.resolve()):
            raise UserError(f"{root} is the library's own folder, or inside it. Choose another one.")
        if any(root.glob("[!.]*")):
            raise UserError(f"{root} is not empty. Choose an empty folder.")
        total, done = sum(file.stat().st_size for home in homes for file in home.rglob("*") if file.is_file()), 0
        root.mkdir(parents=True, exist_ok=True)
        if total > (free := shutil.disk_usage(root).free):
            raise UserError(f"The library needs {format_bytes(total)}, and {root} has {format_bytes(free)} free.")

        def copy(source: str, target: str) -> None:
            nonlocal done
            report(Progress("Moving the library", done, total, "bytes"))
            done += Path(shutil.copy2(source, target)).stat().st_size

        with tempfile.TemporaryDirectory(prefix=".moving-", dir=root) as scratch:
            copies = [shutil.copytree(home, Path(scratch, home.name), copy_function=copy) for home in homes]
            report(Progress("Moving the library", total, total, "bytes"))
            for folder in copies:
                publish(folder, root / folder.name)
        return homes

    def choose_name(self, wanted: str | None, natural: str, entry: ModelEntry) -> tuple[str, Model | None]:
        """Return a name for `entry`, and the model of that name if the library already has this very model.

        A name that the user `wanted` is taken as it is, or refused. Otherwise the `natural` name gets a suffix until it
        is free.
        """
        base = legal_name(natural) if wanted is None else require_name(wanted)
        names = [wanted] if wanted else [base, *([f"{base}-{entry.precision}"] if entry.precision else [])]
        for name in names if wanted else [*names, *(f"{base}-{number}" for number in range(2, 100))]:
            other = self.get(name)
            if other is None:
                return name, None
            if _origin(other.entry) == _origin(entry):
                return name, other
        raise UserError(f"Another model is named '{names[0]}'. Choose another name, or remove that model first.")

    @contextlib.contextmanager
    def workspace(self, key: str, report: Reporter) -> Iterator[Path]:
        """Lock and yield a folder in which to build a model. Another process that asks for the same `key` waits.

        Downloads in it outlast a failure, so that they can resume. Unfinished conversions do not.
        """
        from filelock import FileLock, Timeout  # takes about 20 ms, and the window starts without it

        folder = self.root / ".partial" / key
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_name(f"{key}.lock"))
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.5)
            except Timeout:
                report(Progress("Waiting for another DML Chat that is preparing this model"))
        try:
            folder.mkdir(exist_ok=True)
            yield folder
        finally:
            with contextlib.suppress(OSError):
                folder.rmdir()
            lock.release()

    def install(self, workspace: Path, name: str, entry: ModelEntry, report: Reporter) -> Model:
        """Turn `workspace` into the folder of a new model, after converting its checkpoint if `entry` names one."""
        for leftover in set(workspace.iterdir()) - {
            workspace / part for part in (entry.folder, entry.checkpoint or "")
        }:
            shutil.rmtree(leftover, ignore_errors=True)  # from a killed app, and perhaps of another model of this name
        if entry.checkpoint:
            _convert(workspace / entry.checkpoint, workspace, entry.folder, entry, report)
        write_json(workspace / ENTRY_NAME, entry)
        return Model(name, publish(workspace, self.root / name), entry)

    def _update_conversion(self, model: Model, checkpoint: Path, provider: str, report: Reporter) -> None:
        """Finish a swap that was refused or interrupted, and redo a conversion that an older converter made."""
        folder = model.home / provider
        pending = conversions.pending_folder(folder)

        def can_redo() -> bool:
            return conversions.is_due_for_redo(folder) and checkpoint.is_dir()

        if not pending.exists() and not can_redo():
            return  # the usual case, which comes before every message and so takes no lock
        with self.workspace(model.name, report) as workspace:
            conversions.swap_in_pending(folder, workspace)
            if pending.exists() or not can_redo():  # the swap was refused, or another process was quicker
                return
            try:
                publish(_convert(checkpoint, workspace, provider, model.entry, report), pending)
            except AbandonedError:
                raise  # the user pressed Stop, which is no failure
            except Exception:
                _log.exception("Converter %d could not redo a conversion", conversions.CONVERTER_VERSION)
                shutil.rmtree(workspace / provider, ignore_errors=True)
                conversions.record_failed_redo(folder)
            conversions.swap_in_pending(folder, workspace)

    def _home_of(self, name: str) -> Path | None:
        homes = (path.parent for path in self.root.glob(f"*/{ENTRY_NAME}"))
        return next((home for home in homes if home.name.casefold() == name.casefold()), None)

    def _read(self, home: Path) -> Model:
        return Model(home.name, home, _ENTRY_FORMAT.read(home / ENTRY_NAME))

    def _offer(self) -> str:
        """Return a sentence for an error message, which says what models there are to choose from."""
        names = ", ".join(model.name for model in self.models())
        return f"The library has: {names}." if names else "The library is empty: get one with 'dmlchat models pull'."


def _as_folder(path: Path) -> Path:
    """Return the absolute form of `path`. A file inside a GenAI folder stands for that folder."""
    path = path.expanduser()
    return (path.parent if path.is_file() and (path.parent / CONFIG_NAME).is_file() else path).resolve()


def _origin(entry: ModelEntry) -> tuple[str, str | None]:
    """Return what two entries have in common when they are the same model."""
    return entry.source or entry.checkpoint or entry.folder, entry.precision


def _convert(checkpoint: Path, workspace: Path, provider: str, entry: ModelEntry, report: Reporter) -> Path:
    """Convert a checkpoint into a new folder inside `workspace`, and return that. A failure leaves no folder."""
    from engine.models.convert import convert  # imports numpy and onnx, which the window starts without

    if not checkpoint.is_dir():
        raise UserError(f"This device needs a new conversion, but the checkpoint {checkpoint} is gone. Put it back.")
    if not (checkpoint / "tokenizer.json").is_file():
        raise UserError(f"{checkpoint} has no tokenizer.json. Copy it there from the model's repository.")
    out = workspace / provider
    shutil.rmtree(out, ignore_errors=True)  # left by a killed app
    try:
        convert(checkpoint, out, provider, entry.precision or DEFAULT_PRECISION, report)
    except BaseException:
        shutil.rmtree(out, ignore_errors=True)
        raise
    return out
