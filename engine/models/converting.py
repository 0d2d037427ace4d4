"""Convert a model of the library from its checkpoint, when a provider needs that or the converter was corrected."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path

from engine.base.background import AbandonedError
from engine.base.errors import UserError
from engine.base.files import delete, flush_all, publish
from engine.base.progress import Reporter
from engine.base.staging import Job, Staging
from engine.models import conversions
from engine.models.entries import Model, ModelEntry, read_model
from engine.models.gguf.files import parts_of
from engine.models.manifest import write_manifest
from engine.models.names import DEFAULT_PRECISION

_SAMPLES, _SAMPLE_BYTES = 256, 4096
_log = logging.getLogger(__name__)


def prepare(staging: Staging, model: Model, provider: str, report: Reporter) -> Path:
    """Return the model's folder for `provider`, after converting it if that folder is missing or out of date.

    Only a first conversion can fail. If an out-of-date one cannot be replaced, it stays in use.
    """
    if model.checkpoint and not model.path_for(provider).exists():
        with working_on(staging, model, report) as (job, model):
            if not model.path_for(provider).exists():  # another process may have been quicker
                reconvert(staging, job, model, provider, report)
    elif _is_due(model, provider) or (model.is_ours and conversions.pending_folder(_own(model, provider)).exists()):
        with contextlib.suppress(UserError, OSError), working_on(staging, model, report) as (job, model):
            _update(staging, job, model, provider, report)
    return model.path_for(provider)


@contextlib.contextmanager
def working_on(staging: Staging, model: Model, report: Reporter) -> Iterator[tuple[Job, Model]]:
    """Run a job on a model of the library. It yields the model as it is by then, since it may have been moved."""
    with staging.job(f"model {model.name}", report) as job:
        model = still_there(job, model)
        try:
            yield job, model
        except (UserError, OSError):
            still_there(job, model)  # if it was removed, that is the cause
            raise


def reconvert(staging: Staging, job: Job, model: Model, provider: str, report: Reporter) -> bool:
    """Convert a model for `provider`, and return whether the result could take its place at once."""
    checkpoint, entry = model.checkpoint, model.entry
    if not checkpoint or not checkpoint.exists():
        fetch = f'Download it again with Repair in Models → Library, or with: dmlchat models repair "{model.name}"'
        step = fetch if entry.source else "Put it back."
        raise UserError(f"{model.name} needs a new conversion, but its checkpoint {checkpoint} is gone. {step}")
    if entry.fingerprint not in (None, fingerprint(checkpoint)):
        raise UserError(
            f"{model.name} needs a new conversion, but the checkpoint {checkpoint} has changed since it was added. "
            "Put the same weights back, or add it again, as a new model."
        )
    convert_into(job.work / provider, checkpoint, entry, report)
    return put_in_place(staging, job, model, job.work / provider, provider)


def put_in_place(staging: Staging, job: Job, model: Model, new: Path, name: str) -> bool:
    """Make the folder `new` the part `name` of a model's home. Return False if it has to wait for the old one."""
    flush_all(new)
    with staging.guard():
        folder = still_there(job, model).home / name
        conversions.swap_in_pending(folder, job.work)
        delete(pending := conversions.pending_folder(folder))
        publish(new, pending if folder.exists() else folder)
        conversions.swap_in_pending(folder, job.work)
        return not pending.exists()


def convert_into(out: Path, checkpoint: Path, entry: ModelEntry, report: Reporter) -> None:
    """Convert a checkpoint into the new folder `out`, whose name is that of the provider."""
    from engine.models.convert import convert  # imports numpy and onnx, which the window starts without

    convert(checkpoint, out, out.name, entry.precision or (None if entry.quantisation else DEFAULT_PRECISION), report)
    write_manifest(out)


def holds_encoder(checkpoint: Path) -> bool:
    """Return whether a checkpoint's folder holds an embedding model of BERT's kind."""
    from engine.models.convert.sources.encoder import open_encoder  # as above

    return open_encoder(checkpoint) is not None


def fingerprint(checkpoint: Path) -> str:
    """Return a hash of samples from all over a checkpoint's weights, which tells it from a retrained one at once."""
    digest = hashlib.sha256()
    shards = parts_of(checkpoint) if checkpoint.is_file() else sorted(checkpoint.glob("model*.safetensors"))
    for shard in filter(Path.is_file, shards):
        digest.update(b"%d" % (size := shard.stat().st_size))
        with shard.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]


def still_there(job: Job, model: Model) -> Model:
    """Read a model again, or raise a UserError if it was removed, so that no job's result lands in another model."""
    with contextlib.suppress(UserError):
        if (now := read_model(job.root / model.name)).entry == model.entry:
            return now
    raise UserError(f"{model.name} was removed or replaced meanwhile. Choose a model, and try again.")


def _own(model: Model, provider: str) -> Path:
    return model.home / (provider if model.checkpoint else model.entry.folder)


def _is_due(model: Model, provider: str) -> bool:
    checkpoint = model.checkpoint
    return bool(checkpoint and conversions.is_due_for_redo(model.home / provider) and checkpoint.exists())


def _update(staging: Staging, job: Job, model: Model, provider: str, report: Reporter) -> None:
    """Finish a swap that was refused or interrupted, and redo a conversion that an older converter made."""
    folder = _own(model, provider)
    with staging.guard():
        conversions.swap_in_pending(folder, job.work)
    if conversions.pending_folder(folder).exists() or not _is_due(model, provider):
        return  # the swap was refused, or another process was quicker
    try:
        reconvert(staging, job, model, provider, report)
    except AbandonedError:
        raise  # the user pressed Stop, which is no failure
    except Exception:
        _log.exception("Converter %d could not redo a conversion", conversions.CONVERTER_VERSION)
        delete(job.work / provider)  # a full disk needs the room for the record
        with staging.guard():
            conversions.record_failed_redo(folder)
