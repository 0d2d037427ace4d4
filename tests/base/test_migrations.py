import contextlib
import json
import os
import sqlite3
import subprocess
import sys

import msgspec
import pytest

from engine.base.errors import TooNewError
from engine.base.files import write_json
from engine.base.formats import JsonFormat
from engine.base.migrations import backups_of, migrate
from tests.support import ROOT


def create(db):
    db.execute("CREATE TABLE things (name TEXT)")
    db.execute("INSERT INTO things VALUES ('one')")


def shout(db):
    db.execute("UPDATE things SET name = upper(name)")


def fail_halfway(db):
    db.execute("DROP TABLE things")
    raise RuntimeError("halfway")


def open_with(path, *migrations):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        migrate(db, path, migrations)


def state_of(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return db.execute("SELECT user_version, name FROM pragma_user_version, things").fetchone()


def test_each_migration_runs_once_after_a_backup_and_a_failed_one_changes_nothing(tmp_path):
    open_with(path := tmp_path / "data.sqlite", create)
    assert backups_of(path) == []

    with pytest.raises(RuntimeError, match="halfway"):
        open_with(path, create, shout, fail_halfway)
    open_with(path, fail_halfway, fail_halfway)

    assert state_of(path) == (2, "ONE")
    assert list(map(state_of, backups_of(path))) == [(1, "one")]
    with pytest.raises(TooNewError):
        open_with(path, create)


def test_a_kill_in_a_migration_leaves_the_earlier_format(tmp_path):
    open_with(path := tmp_path / "data.sqlite", create)
    script = f"""
import os, pathlib, sqlite3
from engine.base.migrations import migrate
path = pathlib.Path({str(path)!r})
die = lambda db: (db.execute("DROP TABLE things"), os._exit(9))
migrate(sqlite3.connect(path, isolation_level=None), path, [None, die])
"""

    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 9

    assert state_of(path) == (1, "one")
    open_with(path, create, shout)
    assert state_of(path) == (2, "ONE")


def test_no_migration_runs_if_its_backup_cannot_be_made(tmp_path):
    open_with(path := tmp_path / "data.sqlite", create)
    (tmp_path / "backups").write_text("a file in the folder's place")

    with pytest.raises(FileExistsError):
        open_with(path, create, shout)

    assert state_of(path) == (1, "one")


class Box(msgspec.Struct):
    version: int
    millimetres: int


BOX = JsonFormat(Box, 3, {3: lambda box: box.update(millimetres=box.pop("metres") * 1000)})


def test_a_json_file_is_migrated_in_memory_and_backed_up_before_it_is_replaced(tmp_path):
    (path := tmp_path / "box.json").write_text(old := '{"version": 1, "metres": 2}')

    box = BOX.read(path)
    assert (box, path.read_text()) == (Box(3, 2000), old)
    BOX.write(path, box)
    BOX.write(path, BOX.read(path))

    assert json.loads(path.read_bytes()) == {"version": 3, "millimetres": 2000}
    assert [backup.read_text() for backup in backups_of(path)] == [old]


def test_a_file_is_on_the_disk_before_it_replaces_another(tmp_path, monkeypatch):
    (path := tmp_path / "file.json").write_text("old")
    flushed, flush = [], os.fsync

    def record(descriptor):
        flush(descriptor)
        flushed.append((os.fstat(descriptor).st_ino, path.read_text()))

    monkeypatch.setattr(os, "fsync", record)

    write_json(path, "new")

    assert flushed[0] == (path.stat().st_ino, "old")
