"""Record which version of the converter made a folder, and replace a folder that is out of date or damaged.

Windows cannot exchange two folders in one step, so a replacement takes three renames:

1. The finished folder leaves its job's folder and becomes the pending folder, such as NAME/.cpu.new.
2. NAME/cpu moves into the job's folder, to be deleted there. Windows refuses this while a worker has its files open.
3. The pending folder becomes NAME/cpu.

At every moment either NAME/cpu or the pending folder is a whole model, and `folder_in_use` returns the one to load.
No file of a model is ever rewritten, which would kill a worker that has it loaded.
"""

import contextlib
import time
import uuid
from pathlib import Path

import msgspec

from engine.base.errors import TooNewError, UserError
from engine.base.files import publish
from engine.base.formats import JsonFormat

# Raise this when a correction to engine.models.convert is worth converting every user's models again.
CONVERTER_VERSION = 1
RECORD_NAME = ".conversion.json"  # a dot-file, so it is part of neither a Case's hashes nor a folder's stamp
RECORD_VERSION = 1
RETRY_AFTER_S = 24 * 3600  # the cause of a failure, such as a full disk, may have gone by then


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """The content of a conversion's dot-file. The defaults describe a conversion that has no such file."""

    version: int = RECORD_VERSION
    converter: int = 1
    failed_converter: int | None = None  # the last converter that tried to redo this conversion, and failed
    failed_at: float = 0  # when that was, in seconds since 1970


_RECORD_FORMAT = JsonFormat(Record, RECORD_VERSION)


def record_conversion(folder: Path) -> None:
    """Note in `folder` that the present converter made it."""
    _RECORD_FORMAT.write(folder / RECORD_NAME, Record(converter=CONVERTER_VERSION))


def record_failed_redo(folder: Path) -> None:
    """Note in `folder` that it could not be converted again, so that no process tries before `RETRY_AFTER_S`."""
    if folder.is_dir() and (record := _read_record(folder)):  # the user may have removed the model meanwhile
        failed = msgspec.structs.replace(record, failed_converter=CONVERTER_VERSION, failed_at=time.time())
        _RECORD_FORMAT.write(folder / RECORD_NAME, failed)


def is_due_for_redo(folder: Path) -> bool:
    """Return whether an older converter made `folder`, and the present one has not recently failed to redo it."""
    record = _read_record(folder)
    if record is None or record.converter >= CONVERTER_VERSION:
        return False
    return record.failed_converter != CONVERTER_VERSION or abs(time.time() - record.failed_at) > RETRY_AFTER_S


def pending_folder(folder: Path) -> Path:
    """Return where a finished conversion waits until it can take the place of `folder`."""
    return folder.with_name(f".{folder.name}.new")


def folder_in_use(folder: Path) -> Path:
    """Return `folder`, or its pending replacement if a swap was interrupted after `folder` had been moved away."""
    pending = pending_folder(folder)
    return pending if not folder.exists() and pending.exists() else folder


def swap_in_pending(folder: Path, work: Path) -> None:
    """Replace `folder` with its pending one, if it has one. The old one goes into `work`, the folder of a job.

    If the system refuses, the pending folder keeps waiting, so the next try needs no new conversion.
    """
    if (pending := pending_folder(folder)).exists():
        with contextlib.suppress(OSError):
            if folder.exists():
                folder.rename(work / f"replaced-{uuid.uuid4().hex[:8]}")  # a worker may hold it for long
            publish(pending, folder)


def _read_record(folder: Path) -> Record | None:
    """Return the folder's record, or None if it may be a newer release's. A damaged record counts as a missing one."""
    try:
        return _RECORD_FORMAT.read(folder / RECORD_NAME)
    except TooNewError:
        return None
    except (FileNotFoundError, UserError):
        return Record()
    except OSError:
        return None
