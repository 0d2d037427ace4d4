"""Files reach the disk before a rename makes them part of the library or of the adapter store."""

import errno
import os
from pathlib import Path

import pytest

from engine.models import moving
from engine.models.lora.store import AdapterStore, read_adapter
from engine.service import Service
from tests.reference import cases


def quietly(_):
    pass


def identity(status):
    return status.st_dev, status.st_ino


@pytest.fixture
def unflushed(monkeypatch):
    """Map the target of each rename to the names of the files in it that had not been flushed by then."""
    flushed, fsync = set(), os.fsync
    found = {"flushed": flushed}

    def recording_fsync(descriptor):
        flushed.add(identity(os.fstat(descriptor)))
        fsync(descriptor)

    def recording(rename):
        def run(source, target):
            files = [path for path in Path(source).rglob("*") if path.is_file()]
            found[Path(target)] = [file.name for file in files if identity(file.stat()) not in flushed]
            rename(source, target)

        return run

    monkeypatch.setattr(os, "fsync", recording_fsync)
    for name in "rename", "replace":
        monkeypatch.setattr(os, name, recording(getattr(os, name)))
    return found


def test_a_model_is_flushed_when_it_is_added_converted_and_moved(home, checkpoint, tmp_path, unflushed, monkeypatch):
    library = Service().library

    model = library.add(checkpoint, None, None, "cpu", quietly)
    converted = library.prepare(model, "dml", quietly)
    monkeypatch.setattr(moving, "link", lambda *_: False)
    drive = moving.move_library(library, library.place.settings, tmp_path / "drive", quietly)

    assert [unflushed[path] for path in (model.home, converted)] == [[], []]
    assert {identity(file.stat()) for file in drive.rglob("*") if file.is_file()} <= unflushed["flushed"]


def test_an_adapter_is_flushed_when_it_is_stored(home, tmp_path, unflushed):
    name = AdapterStore(home).save(read_adapter(cases.write_adapter(tmp_path / "peft", "q-and-v")), None)

    assert unflushed[home / name] == []


def test_a_stored_adapter_stays_when_its_replacement_cannot_be_flushed(home, tmp_path, monkeypatch):
    store, adapter = AdapterStore(home), read_adapter(cases.write_adapter(tmp_path / "peft", "q-and-v"))
    name, fsync = store.save(adapter, None), os.fsync

    def no_room_for_weights(descriptor):
        if os.fstat(descriptor).st_size > 10_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", no_room_for_weights)
    with pytest.raises(OSError, match="No space"):
        store.save(adapter, None)

    assert store.open(name).lora.keys() == adapter.lora.keys()
